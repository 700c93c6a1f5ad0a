"""Image files as upright grey levels or RGB."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from mmcore._types import Array, Floats
from mmcore._validation import as_numeric_array, check_finite

register_heif_opener()

MAX_PIXELS = 64_000_000
# Named, because Pillow would hand a PostScript file with any suffix to an outside program.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "JPEG2000", "AVIF", "HEIF")
_MAX_FLOAT64_PIXELS = 32_000_000
_BACKGROUND = 0.5
_DARK_LEVEL = 0.25
_STRIP_HEIGHT = 256
# For each EXIF orientation: whether to transpose, then the steps along the rows and the columns.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class RgbImage(NamedTuple):
    """An upright colour image.

    Attributes
    ----------
    pixels : uint8 ndarray of shape (height, width, 3)
    scale : float
        Its size over that of the original: divide a coordinate by it to get the original's.
    """

    pixels: Array
    scale: float


def read_image(path: str | os.PathLike[str]) -> Array:
    """Read an image as upright grey levels.

    The EXIF orientation is applied, colour becomes ITU-R 601 luma, and whatever is transparent
    shows a mid-grey background.

    Parameters
    ----------
    path : str or path-like
        A JPEG, PNG, HEIC, AVIF, PNM, BMP, GIF, TIFF, WebP or JPEG 2000 file of at most 64 million
        pixels.

    Returns
    -------
    ndarray of shape (height, width)
        From 0 for black to 1 for white: float64, or float32 above 32 million pixels.

    Raises
    ------
    OSError
        If the file cannot be opened.
    ValueError
        If it is empty, damaged, too large or in an unsupported format.
    """
    with _open_image(path) as image:
        image.load()
        orientation = _get_orientation(image)
        is_large = image.width * image.height > _MAX_FLOAT64_PIXELS
        dtype = np.float32 if is_large else np.float64
        if _has_deep_samples(image):
            return _orient_pixels(_convert_deep_samples(image), orientation).astype(dtype, "C")
        pixels = _convert_pixels(image, "L")
        image.close()
    pixels = _orient_pixels(pixels, orientation)
    levels = np.divide(pixels[..., 0], 255, dtype=dtype, order="C")
    if pixels.shape[2] == 2:
        for top in range(0, len(levels), _STRIP_HEIGHT):
            rows = slice(top, top + _STRIP_HEIGHT)
            levels[rows] = _blend_background(levels[rows], pixels[rows, :, 1] / 255)
    return np.asarray(levels)


def read_rgb_image(path: str | os.PathLike[str], *, max_side: int | None = None) -> RgbImage:
    """Read an image as upright 8-bit RGB, optionally reduced.

    Formats and errors are those of `read_image`. Grey images of more than 8 bits are scaled so
    that their brightest pixel is white, since many use a small part of their range.

    Parameters
    ----------
    path : str or path-like
    max_side : int, optional
        In pixels. The size is halved until no side is longer. A JPEG is decoded at the reduced
        size, which saves most of the time and memory.

    Returns
    -------
    RgbImage
    """
    if max_side is not None and max_side < 1:
        raise ValueError(f"max_side must be at least 1, not {max_side}")
    with _open_image(path) as image:
        width, factor = image.width, 1
        while max_side and max(image.size) > max_side * factor:
            factor *= 2
        draft = image.draft(None, (max(width // factor, 1), max(image.height // factor, 1)))
        remaining_factor = factor // round(width / draft[1][2]) if draft else factor
        image.load()
        orientation = _get_orientation(image)
        if _has_deep_samples(image):
            grey = Image.fromarray(_quantize_levels(_convert_deep_samples(image)))
            pixels = _convert_pixels(grey, "RGB", remaining_factor)
        else:
            pixels = _convert_pixels(image, "RGB", remaining_factor)
    if pixels.shape[2] == 4:
        for top in range(0, len(pixels), _STRIP_HEIGHT):
            strip = pixels[top : top + _STRIP_HEIGHT]
            blended = _blend_background(strip[..., :3] / 255, strip[..., 3:] / 255)
            strip[..., :3] = np.rint(255 * blended)
    return RgbImage(np.ascontiguousarray(_orient_pixels(pixels[..., :3], orientation)), 1 / factor)


def convert_to_rgb(image: ArrayLike) -> Array:
    """Return an array as uint8 of shape (height, width, 3).

    Parameters
    ----------
    image : array-like of shape (height, width) or (height, width, 3)
        Unsigned integers, or levels from 0 to 1. Integers of over 8 bits, and levels that are all
        dark, are scaled so that the brightest value is white.
    """
    pixels: Array = as_numeric_array(image, "image")
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        shapes = "(height, width) or (height, width, 3)"
        raise ValueError(f"image must have shape {shapes}, not {pixels.shape}")
    if pixels.dtype != np.uint8:
        check_finite(pixels, "image")
        # Noise or resampling may overshoot a little.
        if pixels.dtype.kind != "u" and (pixels.min() < -1 or pixels.max() > 2):
            raise ValueError(
                "image must hold levels from 0 to 1, or be of an unsigned integer type"
            )
        if pixels.dtype.kind == "u":
            pixels = _quantize_levels(pixels)
        else:  # The levels of `read_image` give back the file's own pixels, unless they are dark.
            pixels = _quantize_levels(pixels.clip(0, 1), 1 if pixels.max() > _DARK_LEVEL else None)
    return pixels if pixels.ndim == 3 else np.repeat(pixels[..., None], 3, axis=2)


@contextmanager
def _open_image(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Open an image, and turn the errors of opening and decoding it into ValueError."""
    with Path(path).open("rb") as file:
        is_tiff = file.peek(4).startswith((b"II*\0", b"MM\0*"))
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError:
            limit = f"{MAX_PIXELS:,} pixels"
            raise ValueError(f"{path}: the image is over the limit of {limit}") from None
        except UnidentifiedImageError:
            cause = f"empty, damaged, or in a format other than {', '.join(_FORMATS)}"
            if is_tiff:
                cause = "damaged, or a TIFF with an unsupported bit depth or sample format"
            raise ValueError(f"{path}: the image is {cause}") from None
        except (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: the image is damaged ({error})") from error


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied to a loaded image.

    `ImageOps.exif_transpose` would also write the other tags back, and fails on mistyped ones.
    """
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation is not None and orientation in _ORIENTATIONS else 1


def _orient_pixels(pixels: Array, orientation: int) -> Array:
    is_transposed, row_step, column_step = _ORIENTATIONS.get(orientation, (False, 1, 1))
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::row_step, ::column_step]


def _convert_pixels(image: Image.Image, mode: str, factor: int = 1) -> Array:
    """Return uint8 (height, width, n_bands) in `mode`, with alpha last if the image has any.

    It works in strips, since each conversion of a whole image would hold another copy.
    """
    color_mode = "RGB"
    if image.has_transparency_data:
        color_mode, mode = "RGBA", f"{mode}A"
    shape = (-(-image.height // factor), -(-image.width // factor), len(mode))
    pixels = np.empty(shape, np.uint8)
    for top in range(0, len(pixels), _STRIP_HEIGHT):
        bottom = min((top + _STRIP_HEIGHT) * factor, image.height)
        strip = image.crop((0, top * factor, image.width, bottom))
        converted = strip.convert(color_mode).convert(mode).reduce(factor)
        pixels[top : top + _STRIP_HEIGHT] = np.atleast_3d(np.asarray(converted))
    return pixels


def _get_tiff_tag(image: Image.Image, tag: int) -> int | None:
    value = image.tag_v2.get(tag) if isinstance(image, TiffImagePlugin.TiffImageFile) else None
    return None if value is None else int(np.ravel(value)[0])


def _has_deep_samples(image: Image.Image) -> bool:
    """Return whether Pillow's conversions would clip or wrap the image's values."""
    is_signed = _get_tiff_tag(image, TiffImagePlugin.SAMPLEFORMAT) == 2
    return image.mode.startswith(("I", "F")) or (image.mode == "L" and is_signed)


def _convert_deep_samples(image: Image.Image) -> Floats:
    """Return the grey levels of an image whose values Pillow leaves as they are stored."""
    stored = np.asarray(image)
    bit_count = _get_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE) or 16
    is_signed = _get_tiff_tag(image, TiffImagePlugin.SAMPLEFORMAT) == 2
    if image.mode in ("I", "L"):
        stored = stored.view(f"{'i' if is_signed else 'u'}{stored.itemsize}")
    if not np.isfinite(stored).all():
        raise ValueError("some pixels are not finite")
    if image.mode == "F":
        black, white = 0.0, max(1.0, float(stored.max()))
    elif is_signed and stored.min() < 0:
        black, white = -(2.0 ** (bit_count - 1)), 2.0 ** (bit_count - 1) - 1
    elif bit_count == 32 and (is_signed or stored.max() <= 65535):
        black, white = 0.0, max(65535.0, float(stored.max()))  # Pillow saves 16-bit data so.
    else:
        black, white = 0.0, 2.0 ** (bit_count - is_signed) - 1
    levels = stored.astype(np.float64)
    levels -= black
    levels /= white - black
    levels.clip(min=0, out=levels)
    if _get_tiff_tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:
        np.subtract(1, levels, out=levels)
    if "transparency" in image.info:
        levels[stored == image.info["transparency"]] = _BACKGROUND
    return levels


def _quantize_levels(levels: Array, white: float | None = None) -> Array:
    scaled = np.multiply(levels, 255 / (white or float(levels.max()) or 1), dtype=np.float32)
    return np.asarray(np.rint(scaled, out=scaled), dtype=np.uint8)


def _blend_background(levels: Array, opacity: Array) -> Array:
    return np.asarray(levels * opacity + _BACKGROUND * (1 - opacity))
