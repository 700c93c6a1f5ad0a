"""Phone formats, EXIF faults, TIFF sample formats and the RGB reader."""

import struct

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from mmcore.media.image import convert_to_rgb, read_image, read_rgb_image

COLORS = [[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [90, 90, 90]]]
QUADRANTS = np.kron(COLORS, np.ones((32, 48, 1))).astype(np.uint8)
LEVELS = np.linspace(0, 1, 48).reshape(6, 8)


def pack_tiff_directory(entries):
    """Return a little-endian TIFF header and directory of (tag, type, count, 4 bytes) entries."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "heic", "avif", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_both_readers_turn_the_image_upright(tmp_path, suffix, orientation):
    image, path = Image.fromarray(QUADRANTS), tmp_path / f"a.{suffix}"
    image.getexif()[0x0112] = orientation
    image.save(path, exif=image.getexif().tobytes())
    expected = ImageOps.exif_transpose(image)
    assert np.abs(read_image(path) * 255 - np.asarray(expected.convert("L"))).mean() < 3
    pixels, scale = read_rgb_image(path, max_side=50)
    assert scale == 0.5
    assert np.abs(pixels - np.asarray(expected.reduce(2), dtype=int)).mean() < 6


@pytest.mark.parametrize(
    "entries",
    [
        [(0x011A, 2, 3, b"72\0\0")],
        [(0x011A, 2, 3, b"72\0\0"), (0x0128, 3, 1, b"\2\0\0\0")],
        [(0x011A, 2, 1, b"\0\0\0\0"), (0x0128, 3, 1, b"\2\0\0\0")],
        [(0x0128, 4, 1, b"\0\0\2\0")],
        [(0x0131, 3, 1, b"\7\0\0\0")],
        [(0x8769, 2, 3, b"no\0\0")],
    ],
)
def test_a_mistyped_exif_tag_does_not_matter(tmp_path, entries):
    exif = b"Exif\0\0" + pack_tiff_directory([(0x0112, 3, 1, b"\6\0\0\0"), *entries])
    Image.fromarray(QUADRANTS).save(tmp_path / "plain.jpg")
    Image.fromarray(QUADRANTS).save(tmp_path / "tagged.jpg", exif=exif)
    expected = np.rot90(read_image(tmp_path / "plain.jpg"), -1)
    assert_array_equal(read_image(tmp_path / "tagged.jpg"), expected)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("u1", 255, 0),
        ("u2", 65535, 0),
        ("f4", 1, 0),
        ("i1", -128, 127),
        ("i2", -32768, 32767),
        ("i2", 0, 32767),
        ("u4", 0, 2**32 - 1),
        ("i4", -(2**31), 2**31 - 1),
    ],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_sample_formats_give_the_same_levels(tmp_path, dtype, black, white, compression):
    path, stored = tmp_path / "a.tif", (black + LEVELS * (white - black)).astype(dtype)
    photometric = "miniswhite" if black > white else "minisblack"
    tifffile.imwrite(path, stored, photometric=photometric, compression=compression)
    assert_allclose(read_image(path), LEVELS, atol=0.005)
    assert_allclose(read_rgb_image(path).pixels[..., 1] / 255, LEVELS, atol=0.007)


def test_a_12_bit_tiff_spans_its_range(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 110, 278: 1, 279: 3}
    entries = [(tag, 3, 1, struct.pack("<I", value)) for tag, value in tags.items()]
    (tmp_path / "a.tif").write_bytes(pack_tiff_directory(entries) + b"\x80\x0f\xff")
    assert_allclose(read_image(tmp_path / "a.tif"), [[2048 / 4095, 1]])


def test_an_unsupported_tiff_names_the_cause(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", LEVELS)
    with pytest.raises(ValueError, match="bit depth or sample format"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_truncated_phone_images_are_named(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1")).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=rf"a\.{suffix}: .*damaged"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(("max_side", "factor"), [(None, 1), (1001, 1), (1000, 2), (40, 32)])
def test_the_reported_scale_is_the_reduction(tmp_path, suffix, max_side, factor):
    image = Image.linear_gradient("L").resize((701, 1001)).convert("RGB")
    image.save(tmp_path / f"a.{suffix}")
    pixels, scale = read_rgb_image(tmp_path / f"a.{suffix}", max_side=max_side)
    assert scale == 1 / factor
    assert_allclose(pixels, np.asarray(image.reduce(factor), dtype=int), atol=3)


def test_transparent_rgb_shows_the_background(tmp_path):
    Image.fromarray(np.array([[[9, 8, 7, 255], [9, 8, 7, 0]]], np.uint8)).save(tmp_path / "a.png")
    assert read_rgb_image(tmp_path / "a.png").pixels.tolist() == [[[9, 8, 7], [128, 128, 128]]]


def test_arrays_of_any_depth_become_the_same_rgb():
    expected = np.repeat(np.rint(255 * LEVELS)[..., None], 3, axis=2)
    for array in LEVELS, expected.astype(np.uint8), np.rint(4095 * LEVELS).astype(np.uint16):
        assert_allclose(convert_to_rgb(array), expected, atol=1)
    for array in 255 * LEVELS, np.zeros(5), np.full((2, 2), np.nan):
        with pytest.raises(ValueError, match="image"):
            convert_to_rgb(array)
