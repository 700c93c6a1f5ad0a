"""Colour crops aligned by five landmarks, the input of ArcFace-style networks."""

import math

import numpy as np
from PIL import Image

from mmcore._types import Array, Floats

# The landmarks of ArcFace's crop of 112 pixels, as x + 1j * y in sides of the crop. The published
# values are pixel indices, which are half a pixel less than distances from the corner.
_TEMPLATE_INDICES = np.array(
    [
        38.2946 + 51.6963j,
        73.5318 + 51.5014j,
        56.0252 + 71.7366j,
        41.5493 + 92.3655j,
        70.7299 + 92.2041j,
    ]
)
TEMPLATE = (_TEMPLATE_INDICES + 0.5 + 0.5j) / 112


def align_face(image: Array, landmarks: Floats, size: int = 112) -> Array:
    """Return the crop whose least-squares similarity transform maps `landmarks` to `TEMPLATE`.

    Parameters
    ----------
    image : uint8 ndarray of shape (height, width, 3)
    landmarks : ndarray of shape (5, 2)
        As in `Face`.
    size : int
        The side of the crop in pixels.

    Returns
    -------
    uint8 ndarray of shape (size, size, 3)
        Black outside the image.
    """
    design = np.column_stack([landmarks @ [1, 1j], np.ones(len(TEMPLATE))])
    gain, offset = np.linalg.lstsq(design, size * TEMPLATE)[0]
    return warp_square(image, -offset / gain, 1 / gain, size)


def warp_square(image: Array, origin: complex, step: complex, size: int) -> Array:
    """Return the uint8 RGB square of `size` pixels whose point u is at ``origin + step * u``.

    Points are ``x + 1j * y`` from the top left corner. Interpolation is bilinear, after a box
    filter where `step` is 2 pixels or more. The square is black outside `image`.
    """
    factor = max(1, int(abs(step)))
    corners = origin + step * size * np.array([0, 1, 1j, 1 + 1j])
    left, top = (max(0, math.floor(axis.min()) - factor) for axis in (corners.real, corners.imag))
    right, bottom = (
        max(0, math.ceil(axis.max()) + factor) for axis in (corners.real, corners.imag)
    )
    region = image[top:bottom, left:right]
    if not region.size:
        return np.zeros((size, size, 3), np.uint8)
    origin, step = (origin - complex(left, top)) / factor, step / factor
    matrix = step.real, -step.imag, origin.real, step.imag, step.real, origin.imag
    reduced = Image.fromarray(region).reduce(factor)
    return np.asarray(
        reduced.transform((size, size), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    )
