"""Candidate face poses from scikit-image's cascade of local binary patterns."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from mmcore._lazy_import import import_on_call
from mmcore.features.face.alignment import ImagePyramid, Poses

Cascade = import_on_call("skimage.feature", "Cascade")

_WINDOW_SIZE = 24
# The cascade needs a border around a face that touches the image's edge.
_PADDING = 6
_SCALE_FACTOR = 1.2
_STEP_RATIO = 1.5
_CROP_OFFSET = 0.15  # box sides


@cache
def _load_cascade() -> Any:
    # skimage.data's accessor would download the file if its checksum differed.
    path = files("skimage") / "data" / "lbpcascade_frontalface_opencv.xml"
    return Cascade(str(path))


def propose_poses(pyramid: ImagePyramid, min_face_size: float, tilt_degrees: float) -> Poses:
    """Run the cascade at one tilt, keeping every window that it accepts.

    Parameters
    ----------
    pyramid : ImagePyramid
    min_face_size : float
        The side of the smallest window, in the image's pixels.
    tilt_degrees : float
        Clockwise.

    Returns
    -------
    ndarray of shape (n_poses, 2)
    """
    step = min_face_size / _WINDOW_SIZE
    width, height = round(pyramid.width / step), round(pyramid.height / step)
    if min(width, height) + 2 * _PADDING <= _WINDOW_SIZE:
        return np.empty((0, 2), np.complex128)
    level = pyramid.levels[int(np.clip(np.log2(step), 0, len(pyramid.levels) - 1))]
    reduced = Image.fromarray(level).resize((width, height), Image.Resampling.BILINEAR)
    padded = Image.fromarray(np.pad(np.asarray(reduced), _PADDING, mode="edge"))
    rotated = padded.rotate(tilt_degrees, Image.Resampling.BILINEAR, expand=True)
    # Its integral image is float32, which is exact only while the sums stay small.
    levels = np.asarray(rotated, dtype=np.float32)
    levels -= np.rint(levels.mean())
    windows = _load_cascade().detect_multi_scale(
        levels, _SCALE_FACTOR, _STEP_RATIO, (_WINDOW_SIZE, _WINDOW_SIZE), levels.shape, 1
    )
    sides = np.array([window["width"] for window in windows])
    corners = np.array([complex(window["c"], window["r"]) for window in windows])
    offsets = corners + sides * (0.5 + 0.5j) - complex(*rotated.size) / 2
    transform = step * np.exp(1j * np.radians(tilt_degrees))
    center = complex(pyramid.width, pyramid.height) / 2
    return np.column_stack([center + transform * offsets, transform * sides])


def propose_crop_poses(pyramid: ImagePyramid, fractions: Sequence[float]) -> Poses:
    """Return upright poses at the image's centre, with sides of `fractions` of its size.

    The cascade misses a face whose outline has been cropped away. The largest is also proposed to
    each side, where the edge cuts an eye.
    """
    center = complex(pyramid.width, pyramid.height) / 2
    image_size = np.sqrt(pyramid.width * pyramid.height)
    poses = [(center, fraction * image_size) for fraction in fractions]
    if fractions:
        side = max(fractions) * image_size
        poses += [(center + offset * side, side) for offset in (-_CROP_OFFSET, _CROP_OFFSET)]
    return np.array(poses).reshape(-1, 2)
