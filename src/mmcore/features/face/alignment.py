"""Face poses, and grey patches resampled at them.

A pose is two complex numbers, ``(center, axis)``, with ``x + 1j * y`` in pixels from the image's
top left corner. The point ``u`` of the mean face lies at ``center + axis * u``. The face's box is
the unit square about ``u = 0``, so ``abs(axis)`` is its side and ``angle(axis)`` its tilt.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmcore._lazy_import import import_on_call
from mmcore._types import Array, Floats
from mmcore.features.face.padding import fill_padding, find_padding

map_coordinates = import_on_call("scipy.ndimage", "map_coordinates")

Poses: TypeAlias = NDArray[np.complex128]

# The eyes, the tip of the nose and the corners of the mouth, each pair from the image's left.
MEAN_LANDMARKS = np.array([-0.18 - 0.125j, 0.18 - 0.125j, 0.1j, -0.15 + 0.26j, 0.15 + 0.26j])


class ImagePyramid:
    """An image's grey levels at successively halved resolutions, for sampling without aliasing.

    Uniform padding is treated like the outside of the image.

    Parameters
    ----------
    image : uint8 ndarray of shape (height, width) or (height, width, 3)
    """

    def __init__(self, image: Array) -> None:
        level = Image.fromarray(image).convert("L")
        self.width, self.height = level.size
        self._is_padding = find_padding(np.asarray(level))
        if self._is_padding is not None:
            level = Image.fromarray(fill_padding(np.asarray(level), self._is_padding))
        self.levels = [np.asarray(level)]
        while min(level.size) >= 16:
            level = level.reduce(2)
            self.levels.append(np.asarray(level))

    def find_visible_points(self, points: Poses) -> Array:
        """Return whether each of `points` is inside the image and not in its padding."""
        x, y = points.real, points.imag
        is_visible: Array = (x >= 0) & (y >= 0) & (x < self.width) & (y < self.height)
        if self._is_padding is not None:
            rows, columns = y[is_visible].astype(int), x[is_visible].astype(int)
            is_visible[is_visible] = ~self._is_padding[rows, columns]
        return is_visible

    def sample_patches(self, poses: Poses, extent: float, size: int) -> Array:
        """Resample a square about each pose. Edge pixels repeat outside the image.

        Parameters
        ----------
        poses : ndarray of shape (n_poses, 2)
        extent : float
            The side of the square, in sides of the face's box.
        size : int
            The side of a patch in pixels.

        Returns
        -------
        float32 ndarray of shape (n_poses, size, size)
            From 0 for black to 1 for white.
        """
        steps = ((np.arange(size) + 0.5) / size - 0.5) * extent
        points = poses[:, 0, None, None] + poses[:, 1, None, None] * (steps + 1j * steps[:, None])
        return self.sample_grids(points, "nearest")

    def sample_grids(self, points: Poses, mode: Literal["nearest", "reflect"]) -> Array:
        """Return the levels at (n_grids, n_rows, n_columns) points. `mode` extends the image."""
        octaves = np.log2(np.abs(points[:, 0, 1] - points[:, 0, 0]).clip(min=1))
        level_indices = np.clip(np.rint(octaves), 0, len(self.levels) - 1).astype(int)
        patches = np.empty(points.shape, np.float32)
        for index in np.unique(level_indices):
            selected = level_indices == index
            scaled = points[selected] / 2**index - (0.5 + 0.5j)
            patches[selected] = map_coordinates(
                self.levels[index], [scaled.imag, scaled.real], np.float32, order=1, mode=mode
            )
        return patches / 255


def compute_landmarks(pose: Poses) -> Floats:
    """Return the mean face's landmarks at a pose of shape (2,), as (x, y) of shape (5, 2)."""
    points = pose[0] + pose[1] * MEAN_LANDMARKS
    return np.column_stack([points.real, points.imag])


def estimate_pose(landmarks: Floats) -> Poses:
    """Return the least-squares pose, of shape (2,), of (x, y) landmarks of shape (5, 2)."""
    design = np.column_stack([np.ones(len(MEAN_LANDMARKS)), MEAN_LANDMARKS])
    return np.asarray(np.linalg.lstsq(design, landmarks @ [1, 1j])[0], dtype=np.complex128)


@dataclass(frozen=True)
class FaceAligner:
    """The geometry of an aligned crop.

    Attributes
    ----------
    size : int
        The side of the crop in pixels.
    width, height : float
        The extent that is stretched to the crop, in sides of the face's box.
    vertical_offset : float
        The distance of the crop's centre below the box's, in the same unit.
    fade_radii : tuple of float
        Between these radii, in halves of the crop's side, the background fades to the mean level.
    """

    size: int = 96
    width: float = 1.05
    height: float = 1.3
    vertical_offset: float = -0.07
    fade_radii: tuple[float, float] = (0.95, 1.15)

    def crop_face(self, pyramid: ImagePyramid, pose: Poses) -> Floats:
        """Return the upright face at `pose` as grey levels in [0, 1] of shape (size, size)."""
        steps = (np.arange(self.size) + 0.5) / self.size - 0.5
        grid = self.width * steps + 1j * (self.height * steps[:, None] + self.vertical_offset)
        # Repeating the edge of a tight crop would draw streaks, which dominate the descriptor.
        crop = pyramid.sample_grids((pose[0] + pose[1] * grid)[None], "reflect")[0]
        opacity = np.interp(2 * np.hypot(steps, steps[:, None]), self.fade_radii, (1, 0))
        mean = np.average(crop, weights=opacity)
        return np.asarray(mean + opacity * (crop - mean), dtype=np.float64)
