import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from mmcore.media.image import read_image

RAMP = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


def test_every_sample_file_reads_as_grey_levels(data):
    directory = data / "formats/images"
    portrait = read_image(directory / "hopper.png")
    for path in directory.iterdir():
        grey = read_image(path)
        assert grey.ndim == 2
        assert 0 <= grey.min() < grey.max() <= 1, path
        if path.name.startswith("hopper") and "1bit" not in path.name:
            assert np.abs(grey - portrait).mean() < 0.03, path
    cmyk, rgb = (read_image(directory / f"pil_sample_{mode}.jpg") for mode in ("cmyk", "rgb"))
    assert np.corrcoef(cmyk.ravel(), rgb.ravel())[0, 1] > 0.95
    palette, rgba = (read_image(directory / f"pil123{mode}.png") for mode in ("p", "rgba"))
    assert np.abs(palette - rgba).mean() < 0.02


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("palette.png", Image.fromarray(RAMP).convert("P")),
        ("alpha.png", Image.fromarray(RAMP).convert("RGBA")),
        ("cmyk.tif", Image.fromarray(RAMP).convert("CMYK")),
        ("wide.png", Image.fromarray(RAMP.astype(np.uint16) * 257)),
        ("big-endian.tif", Image.fromarray((RAMP.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(RAMP / np.float32(255))),
    ],
)
def test_every_depth_and_mode_gives_the_same_levels(tmp_path, name, image):
    image.save(tmp_path / name)
    assert_allclose(read_image(tmp_path / name), RAMP / 255, atol=1e-7)


@pytest.mark.parametrize("name", ["turned.png", "turned.tif", "turned.webp"])
def test_orientation_is_applied_once(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / name, exif=exif, lossless=True)
    assert_allclose(read_image(tmp_path / name), RAMP / 255)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_transparent_pixels_show_the_background(tmp_path, dtype):
    white = np.iinfo(dtype).max
    Image.fromarray(np.array([[0, 7, white]], dtype)).save(tmp_path / "a.png", transparency=7)
    assert_allclose(read_image(tmp_path / "a.png"), [[0, 0.5, 1]])


@pytest.mark.parametrize("suffix", ["png", "jpg", "pgm", "bmp", "gif", "tif", "webp"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_files_are_named(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"cut\.{suffix}: .*damaged"):
        read_image(path)


@pytest.mark.parametrize("side", [8001, 100_000])
def test_the_pixel_limit_is_checked_from_the_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(b"P5 %d %d 255\n" % (side, side))
    with pytest.raises(ValueError, match=r"huge\.pgm: .* limit of 64,000,000 pixels"):
        read_image(tmp_path / "huge.pgm")
