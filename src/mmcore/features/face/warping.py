"""Smooth non-rigid alignment to a mean face, which removes part of the yaw and the pitch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmcore._lazy_import import import_on_call
from mmcore._types import Array
from mmcore.features.face.alignment import ImagePyramid, Poses
from mmcore.features.face.texture import (
    PATCH_EXTENT,
    PATCH_SIZE,
    GradientFilter,
    compute_cell_centers,
    create_pooling_weights,
)

softmax = import_on_call("scipy.special", "softmax")

# These define the features that `FaceWarper.mean_face` holds.
_FILTER = GradientFilter(8, blur_sigma=1.0, contrast_sigma=5.0, contrast_floor=0.1)
_GRID_SIZE = 32
_CELL_SIDE = PATCH_EXTENT / _GRID_SIZE
_CELL_SIGMA = 0.035
_MAX_SHIFT = 4  # cells
_FACE_RADII = 0.42, 0.5
MEAN_FACE_SHAPE = _FILTER.n_channels, _GRID_SIZE, _GRID_SIZE


class FacePatch(NamedTuple):
    """An upright face. Both arrays are float32 of shape (PATCH_SIZE, PATCH_SIZE).

    Attributes
    ----------
    levels : ndarray
        The square roots of gray levels from 0 to 1.
    is_visible : ndarray
        1 inside the image, and 0 in padding and beyond the edge of a tight crop.
    """

    levels: Array
    is_visible: Array


def sample_patch(pyramid: ImagePyramid, pose: Poses, flow: Poses | float = 0.0) -> FacePatch:
    """Resample the face at `pose`, with each pixel displaced by `flow`, in box sides."""
    steps = compute_cell_centers(PATCH_SIZE)
    points = pose[0] + pose[1] * (steps + 1j * steps[:, None] + flow)
    levels = pyramid.sample_grids(points[None], "reflect")[0]
    return FacePatch(np.sqrt(levels), pyramid.find_visible_points(points).astype(np.float32))


def _compute_features(patch: FacePatch) -> Array:
    """Return gradient histograms less their mean over orientations, and 0 where not visible."""
    weights = create_pooling_weights(_GRID_SIZE, PATCH_EXTENT, _CELL_SIGMA)
    histograms = np.sqrt(weights @ _FILTER.compute_maps(patch.levels).values @ weights.T)
    visibility = weights @ patch.is_visible @ weights.T
    return np.asarray((histograms - histograms.mean(axis=0)) * visibility)


@dataclass(frozen=True, eq=False)
class FaceWarper:
    """Displaces each point by the posterior mean of the shift at which its region fits a mean face.

    Attributes
    ----------
    mean_face : float32 ndarray of shape (8, 32, 32), or None
        The population's mean gradient histograms. With None, nothing is displaced.
    region_sigma : float
        The radius of a region, in box sides. Small regions would remove the face's own shape.
    match_weight : float
        The log-likelihood per unit of normalized correlation.
    shift_std : float
        Of the prior, in box sides.
    """

    mean_face: Array | None = None
    region_sigma: float = 0.25
    match_weight: float = 40.0
    shift_std: float = 0.09

    def fit(self, patches: Iterable[FacePatch]) -> Self:
        """Return a copy whose mean face is that of `patches` and their mirror images."""
        mirrored = (
            FacePatch(levels[:, ::step], is_visible[:, ::step])
            for levels, is_visible in patches
            for step in (1, -1)
        )
        return replace(self, mean_face=np.mean([*map(_compute_features, mirrored)], axis=0))

    def warp_face(self, pyramid: ImagePyramid, pose: Poses) -> tuple[FacePatch, float]:
        """Return the aligned patch, and its correlation with the mean face (0 without one)."""
        patch = sample_patch(pyramid, pose)
        if self.mean_face is None:
            return patch, 0.0
        steps = compute_cell_centers(_GRID_SIZE)
        squared_radii = (steps / _FACE_RADII[0]) ** 2 + (steps[:, None] / _FACE_RADII[1]) ** 2
        window = np.exp(-np.minimum(squared_radii**2, 20)).astype(np.float32)
        template = window * self.mean_face
        features = _compute_features(patch)
        padded = np.pad(features, [(0, 0), *[(_MAX_SHIFT, _MAX_SHIFT)] * 2])
        shifted = sliding_window_view(padded, template.shape)[0]
        products = np.einsum("ijcyx,cyx->ijyx", shifted, template).reshape(-1, *window.shape)
        energies = (template * self.mean_face).sum(axis=0)
        region = create_pooling_weights(_GRID_SIZE, PATCH_EXTENT, self.region_sigma, _GRID_SIZE)
        matches = (region @ products @ region.T) / (region @ energies @ region.T + 1e-5)

        offsets = _CELL_SIDE * np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
        shifts = (offsets + 1j * offsets[:, None]).ravel()
        log_priors = -0.5 * np.abs(shifts[:, None, None] / self.shift_std) ** 2
        flow = np.tensordot(shifts, softmax(self.match_weight * matches + log_priors, axis=0), 1)
        upsampling = create_pooling_weights(PATCH_SIZE, PATCH_EXTENT, _CELL_SIGMA, _GRID_SIZE)
        norm = np.sqrt(energies.sum() * (window * features**2).sum()) + 1e-9
        correlation = float(products.sum(axis=(1, 2)).max() / norm)
        return sample_patch(pyramid, pose, upsampling @ flow @ upsampling.T), correlation
