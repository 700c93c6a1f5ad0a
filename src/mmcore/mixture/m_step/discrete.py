"""Discrete features: their resolution, and whether they are unrelated to the other features."""

import math
from typing import NamedTuple

import numpy as np

from mmcore import _native
from mmcore._types import Array, Floats, Indices
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import score_rows
from mmcore.mixture.initialization.kmeans import run_bisecting_kmeans
from mmcore.mixture.initialization.subsample import Subsample, sort_unique_values
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.settings import SETTINGS


class DiscreteFeatures(NamedTuple):
    """For each feature, its step (0 unless it is discrete) and whether it is categorical.

    A categorical feature has few levels, or a point mass at its minimum.
    """

    resolutions: Floats
    is_categorical: Array


def find_discrete_features(subsample: Subsample, weights: Floats) -> DiscreteFeatures | None:
    """Return the error-free features with many repeated values, or None if there are none.

    `weights` counts the rows of `subsample`.
    """
    dataset = subsample.dataset
    if dataset.projection is not None:
        return None
    if dataset.errors is None:
        values, level_counts = subsample.unique_values
        row_counts: Floats | float = float(weights.sum())
    else:
        values, level_counts = sort_unique_values(dataset.values)
        row_counts = np.einsum("n,nd->d", weights, dataset.errors[:, :, 0] == 0)
    has_ties = (level_counts > 1) & (level_counts <= (1 - SETTINGS.min_point_mass) * row_counts)
    if not np.count_nonzero(has_ties):
        return None
    minimum_counts = np.einsum("n,nd->d", weights, dataset.values == values[:, 0])
    has_point_mass = has_ties & (
        minimum_counts > np.maximum(SETTINGS.min_point_mass * row_counts, 8)
    )
    is_discrete = has_ties & (2 * level_counts <= row_counts)
    if not np.count_nonzero(is_discrete):
        return DiscreteFeatures(np.zeros(len(values)), has_point_mass)
    gaps = np.diff(values[is_discrete, : level_counts[is_discrete].max()])
    gaps.sort()
    rows, last_indices = np.arange(len(gaps)), level_counts[is_discrete] - 2
    resolutions, max_gaps = np.zeros((2, len(values)))
    # A low quantile, because an imputed or mistyped value makes smaller gaps.
    resolutions[is_discrete] = gaps[rows, last_indices // 8]
    max_gaps[is_discrete] = gaps[rows, last_indices]
    has_few_levels = level_counts <= SETTINGS.max_categorical_levels
    is_compact = max_gaps < SETTINGS.max_level_gap_ratio * resolutions
    return DiscreteFeatures(resolutions, np.where(has_few_levels, is_compact, has_point_mass))


def find_sparse_features(points: Floats, weights: Floats, discrete: DiscreteFeatures) -> Array:
    """Return a mask of the discrete features in which most rows have the minimum value."""
    fractions = np.einsum("n,nd->d", weights / weights.sum(), points == points.min(axis=0))
    is_sparse: Array = (discrete.resolutions > 0) & (fractions > SETTINGS.min_sparsity)
    return is_sparse


def find_unrelated_features(
    points: Floats, weights: Floats, is_categorical: Array, n_components: int
) -> Array:
    """Return a mask of the categorical features that the other features don't predict.

    Splitting along such a feature raises the likelihood more than finding real clusters does. A
    feature is related if it correlates with another, or differs between the k-means cells of the
    non-categorical features. The mutually exclusive columns of a one-hot code are not related.
    """
    candidates, n_rows = np.flatnonzero(is_categorical), float(weights.sum())
    is_unrelated = np.zeros(len(is_categorical), bool)
    if not len(candidates):
        return is_unrelated
    probabilities = weights / n_rows
    residuals = points - points[0]
    residuals -= np.einsum("n,nd->d", probabilities, residuals)
    stds = np.sqrt(np.einsum("n,nd,nd->d", probabilities, residuals, residuals))
    is_continuous = ~is_categorical & (stds > 0)
    if not is_continuous.any():
        return is_unrelated
    residuals /= np.where(stds > 0, stds, 1)
    weighted = residuals[:, candidates] * probabilities[:, None]
    is_raised = (points[:, candidates] == points[:, candidates].max(axis=0)).astype(float)
    with _native.limit_product_threads(points.size * len(candidates)):
        squared_correlations = (weighted.T @ residuals) ** 2
        is_exclusive = is_raised.T @ is_raised == 0
    is_exclusive |= np.eye(len(candidates), dtype=bool)
    squared_correlations[:, candidates] *= ~is_exclusive
    critical_value = (9 + 2 * math.log(len(stds))) / n_rows
    is_related = squared_correlations.max(axis=1) > max(SETTINGS.min_dependence, critical_value)

    n_cells = max(2, int(min(max(16, 2 * n_components), n_rows / 16)))
    labels = _assign_cells(np.ascontiguousarray(residuals[:, is_continuous]), weights, n_cells)
    cell_weights = np.maximum(np.bincount(labels, probabilities), 1e-300)
    explained = np.array([(np.bincount(labels, w) ** 2 / cell_weights).sum() for w in weighted.T])
    excess = explained - (n_cells - 1) / n_rows  # over its expectation under independence
    is_related |= excess > max(SETTINGS.min_dependence, 4 * math.sqrt(2 * n_cells) / n_rows)
    is_unrelated[candidates] = ~is_related
    return is_unrelated


def _assign_cells(points: Floats, weights: Floats, n_cells: int) -> Indices:
    centroids, cell_weights = run_bisecting_kmeans(points, weights, n_cells)
    cells = MixtureParameters(np.ones(len(cell_weights)), centroids, np.ones(centroids.shape))
    labels: Indices = score_rows(Dataset(points, n_threads=1), cells, "labels")[0]
    return labels
