"""Dimensionless scalings and weightings of a subsample, on which k-means runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Floats, Indices
from mmcore.mixture.data.dataset import Dataset, DataSummary
from mmcore.mixture.initialization.subsample import Subsample, compute_weighted_quantile


@dataclass(frozen=True)
class ScaledSubsample:
    """Sampled points as `(x - origin) / scales`, which is invariant to the features' units."""

    points: Floats  # (m, d)
    weights: Floats  # (m,)
    origin: Floats  # (d,)
    scales: Floats  # (d,)
    n_threads: int | None

    @cached_property
    def dataset(self) -> Dataset:
        """The points as a validated, exact dataset."""
        summary = DataSummary(0, False, math.inf, len(self.points), math.nan, False)
        return Dataset(
            self.points, weights=self.weights, n_threads=self.n_threads, cached_summary=summary
        )

    def scale_points(self, points: Floats) -> Floats:
        """Convert `points` from the original units to the scaled coordinates."""
        return (points - self.origin) / self.scales


def generate_scalings(
    subsample: Subsample, robust_scales: Floats, n_components: int, ignored_features: Indices | None
) -> Iterator[ScaledSubsample]:
    """Yield the scalings and weightings that may give different initializations.

    None of them suits all data. `robust_scales` emphasize well-separated clusters, but also skewed
    and discrete features; standard deviations emphasize neither. Rows with many uninformative
    values may form spurious clusters, or be a true one. `ignored_features` are scaled down until
    they don't affect the clusters.
    """
    attenuations = np.ones(len(robust_scales))
    if ignored_features is not None:
        attenuations[ignored_features] = 1e4
    robust_scales = robust_scales * attenuations
    origin, n_threads = subsample.points[0], subsample.dataset.n_threads
    points = (subsample.points - origin) / robust_scales
    for weights in _generate_weightings(subsample, n_components):
        yield ScaledSubsample(points, weights, origin, robust_scales, n_threads)
        probabilities = weights / weights.sum()
        residuals = points - np.einsum("n,nd->d", probabilities, points)
        stds = np.sqrt(np.einsum("n,nd,nd->d", probabilities, residuals, residuals))
        stds *= attenuations
        nonzero_stds = stds[stds > 0]
        if n_components > 1 and len(nonzero_stds) and nonzero_stds.max() > 1.2 * nonzero_stds.min():
            stds = np.where(stds > 0, stds, 1)
            yield ScaledSubsample(points / stds, weights, origin, robust_scales * stds, n_threads)


def _generate_weightings(subsample: Subsample, n_components: int) -> Iterator[Floats]:
    """Yield the sample weights, and then weights that discount rows with uninformative values."""
    weights, missing_counts = subsample.weights, subsample.effective_missing_counts
    yield weights
    if missing_counts is not None and missing_counts.max() > 0.5:
        row_count = subsample.dataset.summary.effective_row_count
        retained_fraction = min(max(0.1, 20 * n_components / row_count), 0.9)
        threshold = compute_weighted_quantile(missing_counts[:, None], weights, retained_fraction)
        yield weights * np.exp(-5 * (missing_counts - threshold).clip(0, 4))
