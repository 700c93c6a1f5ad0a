"""The robust face encoder: Gabor and gradient histograms of a warped face, after WCCN."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats, Indices
from mmcore.features.face.alignment import ImagePyramid
from mmcore.features.face.augmentation import FaceAugmenter
from mmcore.features.face.detection import Face
from mmcore.features.face.hog import is_blank
from mmcore.features.face.texture import (
    PIXEL_SIDE,
    GaborFilter,
    GradientFilter,
    PoolingGrid,
    blur_patch,
)
from mmcore.features.face.warping import FacePatch, FaceWarper
from mmcore.scoring.cosine import compute_class_means
from mmcore.scoring.wccn import apply_wccn, train_truncated_wccn

FaceMedia: TypeAlias = tuple[Array, Face]  # A uint8 RGB image, and one of its faces.

_EPSILON = 1e-6
_MAX_TRAINING_SAMPLES = 10_000


class TextureFeatures(NamedTuple):
    """The pooled maps of one face.

    Attributes
    ----------
    cells : float32 ndarray of shape (n_channels, n_cells)
        The average of the face's two halves.
    visibility : float32 ndarray of shape (n_cells,)
        From 0 to 1. A cell is 1 if either half shows all of it.
    quality : ndarray of shape (n_measures,)
    """

    cells: Array
    visibility: Array
    quality: Floats


@dataclass(frozen=True, eq=False)
class TextureProjection:
    """What a `TextureEncoder` learns from a population.

    Attributes
    ----------
    mean : float32 ndarray of shape (n_channels, n_cells)
    channel_scales : float32 ndarray of shape (n_channels,)
    wccn_basis : float16 ndarray of shape (rank, n_channels * n_cells)
    """

    mean: Array
    channel_scales: Array
    wccn_basis: Array

    def project_features(self, features: TextureFeatures) -> Array:
        """Center, scale and whiten. A cell that is not visible takes the population's mean."""
        centered = (features.cells - self.mean) * features.visibility
        return apply_wccn((self.channel_scales[:, None] * centered).ravel(), self._float_basis)

    @cached_property
    def _float_basis(self) -> Array:
        return self.wccn_basis.astype(np.float32)


@dataclass(frozen=True)
class TextureEncoder:
    """An `Encoder` of `FaceMedia`. It ignores color, and a mirror image has the same vector.

    Attributes
    ----------
    warper : FaceWarper
    filters : tuple of GaborFilter or GradientFilter
    filter_weights : tuple of float
        The root of the total variance to which each filter's cells are scaled.
    grid : PoolingGrid
    wccn_rank : int
        The number of directions of within-subject variation that are attenuated.
    wccn_shrinkage : float
        Added to every within-subject variance, as a fraction of their mean.
    augmenter : FaceAugmenter
    typical_cosine : float
        Between two enrolled images of a subject. Calibration follows any shortfall from it, since
        a subject whose images vary widely also has lower scores.
    """

    warper: FaceWarper = field(default_factory=FaceWarper)
    filters: tuple[GaborFilter | GradientFilter, ...] = (
        GaborFilter(4.5),
        GaborFilter(9.0),
        GaborFilter(6.0, n_orientations=6, is_signed=True),
        GradientFilter(),
    )
    filter_weights: tuple[float, ...] = (1.4, 1.0, 1.0, 0.55)
    grid: PoolingGrid = field(default_factory=PoolingGrid)
    wccn_rank: int = 352
    wccn_shrinkage: float = 0.2
    augmenter: FaceAugmenter = field(default_factory=FaceAugmenter)
    typical_cosine: float = 0.5

    def extract_features(self, media: FaceMedia) -> TextureFeatures | None:
        """Return the cells of the aligned face, or None if it is blank or outside the image."""
        image, face = media
        pose = face.pose
        patch, correlation = self.warper.warp_face(ImagePyramid(image), pose)
        if is_blank(patch.levels) or not patch.is_visible.any():
            return None
        maps = [item.compute_maps(patch.levels) for item in self.filters]
        halves = np.hstack([self.grid.pool_maps(item, patch.is_visible) for item in maps])
        weights = self.grid.pool_visibility(patch.is_visible)
        cells = (weights * halves).sum(axis=0) / (weights.sum(axis=0) + _EPSILON)
        quality = [
            np.log(np.clip(abs(pose[1]), 1, 1 / PIXEL_SIDE)),
            self._measure_sharpness(patch),
            correlation,
            weights.mean(),
        ]
        visibility = weights.sum(axis=0).clip(max=1).ravel()
        return TextureFeatures(cells.reshape(len(cells), -1), visibility, np.array(quality, float))

    def measure_quality(self, features: TextureFeatures) -> Floats:
        """Return the log size, sharpness, correlation with the mean face, and visible fraction."""
        return features.quality

    def augment_media(self, media: FaceMedia, rng: np.random.Generator) -> FaceMedia:
        """Return the face in another pose and light, as another camera might take it."""
        return self.augmenter.augment_face(*media, rng)

    def train_parameters(
        self, features: Sequence[TextureFeatures], labels: Indices
    ) -> TextureProjection:
        """Learn the mean, and how the cells vary within a subject."""
        stride = -(-len(features) // _MAX_TRAINING_SAMPLES)
        cells = np.array([item.cells for item in features[::stride]])
        visibility = np.array([item.visibility for item in features[::stride]])[:, None]
        labels = np.unique(labels[::stride], return_inverse=True)[1]
        mean = (visibility * cells).sum(axis=0) / (visibility.sum(axis=0) + _EPSILON)
        centered = (cells - mean) * visibility
        counts = [item.n_channels for item in self.filters]
        channel_variances = centered.var(axis=0).sum(axis=1)
        variances = np.add.reduceat(channel_variances, np.cumsum([0, *counts[:-1]]))
        scales = np.repeat(self.filter_weights / np.sqrt(variances + _EPSILON), counts)
        vectors = (scales[:, None] * centered).reshape(len(cells), -1)
        residuals = vectors - compute_class_means(vectors, labels)[labels]
        basis = train_truncated_wccn(residuals, self.wccn_rank, self.wccn_shrinkage)
        return TextureProjection(mean, scales.astype(np.float32), basis.astype(np.float16))

    def compute_vectors(self, parameters: TextureProjection, features: TextureFeatures) -> Array:
        """Return the whitened cells, (n_features,)."""
        return parameters.project_features(features)

    def _measure_sharpness(self, patch: FacePatch) -> float:
        """Return the log ratio of fine to coarse detail in the grid."""
        fine, medium, coarse = (blur_patch(patch.levels, sigma) for sigma in (0.6, 1.2, 3.0))
        details = np.abs([fine - medium, medium - coarse]) * patch.is_visible
        fine_detail, coarse_detail = self.grid.pool_cells(details).mean(axis=(1, 2)) + _EPSILON
        return float(np.log(fine_detail / coarse_detail))
