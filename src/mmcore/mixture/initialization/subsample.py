"""A bounded subsample of a dataset, and the feature scales that are estimated from it."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats, Indices
from mmcore.mixture.data.dataset import Dataset, broadcast_rows, iterate_weight_batches

RELATIVE_VARIANCE_FLOOR = 1e-7  # a fraction of the squared within-cluster scale
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Subsample:
    """Sampled rows as complete points in the model's feature space, with positive weights."""

    points: Floats  # (m, d)
    weights: Floats  # (m,)
    row_indices: Indices  # (m,): ascending, in the full dataset
    has_all_rows: bool
    dataset: Dataset  # the same rows as observed, with only the diagonal of their errors
    effective_missing_counts: Floats | None = None  # (m,): uninformative values in each row
    unobserved_features: tuple[int, ...] = ()  # missing from every sampled row

    @cached_property
    def unique_values(self) -> tuple[Floats, Array]:
        """The result of `sort_unique_values` for the points."""
        return sort_unique_values(self.points)

    @cached_property
    def variance_floor(self) -> Floats:
        """The minimum variance (d,) of a component along each feature.

        It is derived from the spacings of the order statistics. They scale with the feature's
        unit, and measure the within-cluster scale however far apart the clusters are.
        """
        values, counts = self.unique_values
        features = np.arange(len(values))
        spacings = np.full(values.shape, np.nan)
        np.subtract(values[:, 1:], values[:, :-1], out=spacings[:, :-1])
        spacings.sort()
        last_indices = np.maximum(counts - 2, 0)
        low_quantile, median = (spacings[features, last_indices // divisor] for divisor in (32, 2))
        # Within one cluster the median spacing is about 25 times the 1/32 quantile. A larger ratio
        # indicates a narrower cluster.
        scales = np.minimum(np.maximum(25 * low_quantile, 1e-4 * median), median)
        scales *= np.minimum(counts - 1, 256)
        magnitudes = abs(values[features, counts // 2])
        if np.count_nonzero(is_constant := counts == 1):
            if is_constant.all():
                scales[:] = magnitudes.max() or 1
            else:
                scales[is_constant] = np.exp(np.log(scales[~is_constant]).mean())
        scales = np.maximum(scales, 1e-12 * magnitudes)  # above the values' rounding error
        if np.count_nonzero(is_out_of_range := (scales < 1e-140) | (scales > 1e140)):
            feature = is_out_of_range.argmax()
            raise ValueError(f"feature {feature} is too large or too small to square: rescale it")
        floor: Floats = RELATIVE_VARIANCE_FLOOR * scales**2
        return floor

    def estimate_robust_scales(self) -> Floats:
        """Return the geometric mean (d,) of the spacings of 16 quantiles of each feature.

        Unlike a standard deviation, it is nearly independent of the distance between clusters.
        """
        values, counts = self.unique_values
        positions = (counts[:, None] - 1) * (np.arange(0.5, 16) / 16)
        features, lower_indices = np.arange(len(values))[:, None], positions.astype(np.intp)
        lower = values[features, lower_indices]
        upper = values[features, np.minimum(lower_indices + 1, counts[:, None] - 1)]
        quantiles = (lower - values[:, :1]) + (positions - lower_indices) * (upper - lower)
        spacings = quantiles[:, 1:] - quantiles[:, :-1]
        log_spacings = np.log(np.where(spacings > 0, spacings, 1))
        scales: Floats = np.exp(log_spacings.sum(axis=1) / spacings.shape[1])
        return scales

    def compute_error_quantiles(self, quantile: float) -> Floats:
        """Return a quantile (d,) of each feature's error variance, or zeros with a projection."""
        if self.dataset.errors is None or self.dataset.projection is not None:
            return np.zeros(self.points.shape[1])
        variances = np.where(np.isnan(self.dataset.values), 0, self.dataset.errors[:, :, 0])
        return compute_weighted_quantile(variances, self.weights, quantile)


def sort_unique_values(points: Floats) -> tuple[Floats, Array]:
    """Return each feature's sorted unique values, padded with NaN to (d, m), and their counts."""
    values = points.T.copy()
    values.sort()
    is_duplicate = values[:, 1:] == values[:, :-1]
    if np.count_nonzero(is_duplicate):
        values[:, 1:][is_duplicate] = np.nan
        values.sort()
    return values, values.shape[1] - np.isnan(values).sum(axis=1)


def compute_weighted_quantile(columns: Floats, weights: Floats, quantile: float) -> Floats:
    """Return the weighted `quantile` of each column, without interpolation."""
    order = columns.argsort(axis=0)
    ranks = (weights[order].cumsum(axis=0) < quantile * weights.sum()).sum(axis=0)
    return np.take_along_axis(columns, order, axis=0)[ranks, range(len(ranks))]


class LazySubsample:
    """A small subsample of a validated dataset, drawn on first use."""

    def __init__(self, dataset: Dataset, n_components: int) -> None:
        self._dataset, self.sample_size = dataset, max(1024, 16 * n_components)

    @cached_property
    def scale_subsample(self) -> Subsample:
        """The subsample from which the feature scales and the variance floor are estimated."""
        return draw_subsample(self._dataset, self.sample_size)

    def compute_variance_floor(self) -> Floats:
        """Return the subsample's variance floor (d,)."""
        return self.scale_subsample.variance_floor

    def compute_variance_floor_upper_bound(self) -> Floats | None:
        """Return an upper bound (d,) on the variance floor, without drawing the subsample.

        A feature's scale is at most twice its range, and so four times its largest magnitude.
        """
        fourth_power_bound = self._dataset.summary.fourth_power_bound
        if self._dataset.projection is not None or fourth_power_bound < 1e-300:
            return None
        bound = RELATIVE_VARIANCE_FLOOR * 16 * math.sqrt(fourth_power_bound)
        return np.full(self._dataset.n_features, bound)


def draw_subsample(dataset: Dataset, sample_size: int, phase: float = 0) -> Subsample:
    """Return a stratified subsample of a validated dataset that is independent of its chunking.

    `phase` shifts the position in each stratum cyclically, by that fraction of the stratum.
    """
    summary = dataset.summary
    has_all_rows = summary.effective_row_count <= sample_size
    positions, weight_offsets = None, None
    if not has_all_rows:
        # One position in each stratum of the cumulative weight, with aperiodic jitter.
        strata = np.arange(sample_size)
        jitter = (strata * strata * GOLDEN_RATIO + phase) % 1
        positions = (strata + jitter) * (summary.total_weight / sample_size)
        if dataset.weights is not None:
            row_offsets, chunk_weights = zip(*dataset.map_reduce(_sum_chunk_weights), strict=True)
            cumulative_weights = np.cumsum((0, *chunk_weights)).tolist()
            weight_offsets = dict(zip(row_offsets, cumulative_weights, strict=False))
    chunks = dataset.map_reduce(partial(_sample_chunk, positions, weight_offsets))
    indices, values, weights, variances, *projection_arrays = (
        np.concatenate(arrays, dtype=np.float64) for arrays in zip(*chunks, strict=True)
    )
    row_indices = indices.astype(np.intp)
    sampled = Dataset(values, weights=weights, n_threads=dataset.n_threads, cached_summary=summary)
    if dataset.is_exact:
        return Subsample(values, weights, row_indices, has_all_rows, sampled)

    is_observed = ~np.isnan(values) & (variances != np.inf)
    variances = np.where(is_observed, variances, np.inf)
    sampled = replace(
        sampled, values=np.where(is_observed, values, np.nan), errors=variances[..., None]
    )
    points, missing_counts = _shrink_noisy_values(
        np.where(is_observed, values, 0), variances, weights
    )
    if projection_arrays:
        (projection,) = projection_arrays
        observed_projection = np.where(is_observed[:, :, None], projection, 0)
        points = _back_project_rows(points * is_observed, weights, observed_projection, row_indices)
        sampled = replace(sampled, projection=projection)
        return Subsample(points, weights, row_indices, has_all_rows, sampled, missing_counts)
    unobserved_features = tuple(np.flatnonzero(~is_observed.any(axis=0)).tolist())
    return Subsample(
        points, weights, row_indices, has_all_rows, sampled, missing_counts, unobserved_features
    )


@np.errstate(all="ignore")
def _shrink_noisy_values(
    values: Floats, variances: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """Shrink values towards their feature's mean where the error exceeds twice its deviation.

    A missing value has infinite variance, and becomes the mean. Return the values and each row's
    effective missing count, which is the sum of its shrinkage fractions.
    """
    lower_quartiles = compute_weighted_quantile(variances, weights, 0.25)
    value_weights = np.where(
        variances > lower_quartiles, lower_quartiles / variances, variances < np.inf
    )
    value_weights *= weights[:, None]
    value_weights /= np.maximum(value_weights.sum(axis=0), 1e-300)
    means = (value_weights * values).sum(axis=0)
    max_variances = 4 * (value_weights * (values - means) ** 2).sum(axis=0)
    reliabilities = np.where(variances > max_variances, max_variances / variances, 1)
    shrunk_values = means + np.sqrt(reliabilities) * (values - means)
    return np.where(reliabilities < 1, shrunk_values, values), (1 - reliabilities).sum(axis=1)


def _sum_chunk_weights(chunk: Dataset) -> list[tuple[int, float]]:
    assert chunk.weights is not None
    return [(chunk.row_offset, float(chunk.weights.sum(dtype=np.float64)))]


def _sample_chunk(
    positions: Floats | None, weight_offsets: dict[int, float] | None, chunk: Dataset
) -> list[tuple[Array, ...]]:
    """Return the indices, values, weights and error variances of a chunk's rows at `positions`.

    `positions` are in cumulative weight, and None selects all rows. `weight_offsets` maps each
    chunk's `row_offset` to the weight before it. With a projection, the rows' projection matrices
    follow.
    """
    index: Any
    if positions is None:
        index = slice(None) if chunk.weights is None else np.flatnonzero(chunk.weights)
        weights = np.ones(len(chunk)) if chunk.weights is None else chunk.weights[index]
    elif chunk.weights is None:
        first, stop = positions.searchsorted([chunk.row_offset, chunk.row_offset + len(chunk)])
        index = positions[first:stop].astype(np.intp) - chunk.row_offset
        weights = np.ones(len(index))
    else:
        assert weight_offsets is not None
        batch_indices, weight_offset = [], weight_offsets[chunk.row_offset]
        for start, batch_weights in iterate_weight_batches(chunk.weights):
            cumulative = weight_offset + batch_weights.cumsum()
            first, stop = positions.searchsorted([weight_offset, cumulative[-1]])
            batch_indices.append(start + cumulative.searchsorted(positions[first:stop], "right"))
            weight_offset = cumulative[-1]
        index, weights = np.unique(np.concatenate(batch_indices), return_counts=True)

    values = chunk.values[index]
    variances: Array = np.zeros((len(values), 1))
    if (errors := broadcast_rows(chunk.errors, len(chunk))) is not None:
        variances = (errors.diagonal(0, 1, 2) if errors.shape[2] > 1 else errors[:, :, 0])[index]
    row_indices = chunk.row_offset + (np.arange(len(chunk)) if isinstance(index, slice) else index)
    if (projection := broadcast_rows(chunk.projection, len(chunk))) is None:
        return [(row_indices, values, weights, variances)]
    return [(row_indices, values, weights, variances, projection[index])]


@np.errstate(all="ignore")
def _back_project_rows(
    values: Floats, weights: Floats, projection: Floats, row_indices: Indices
) -> Floats:
    """Return each row's least-squares preimage that is nearest to the overall mean."""
    gram = np.einsum("n,npi,npj->ij", weights, projection, projection)
    scales = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))  # for unit invariance
    scaled_projection, gram = projection / scales, gram / np.outer(scales, scales)
    right_hand_side = np.einsum("n,npi,np->i", weights, scaled_projection, values)
    # LAPACK's SVD doesn't terminate on non-finite input, and can't be interrupted.
    if not (np.isfinite(gram).all() and np.isfinite(right_hand_side).all()):
        raise _create_range_error(values, weights, projection, row_indices)
    mean = np.linalg.lstsq(gram, right_hand_side)[0]
    row_grams = scaled_projection @ scaled_projection.mT
    diagonals = row_grams.diagonal(0, 1, 2)
    ridges = np.where(diagonals > 0, 1e-10 * diagonals, 1)[:, :, None] * np.eye(diagonals.shape[1])
    residuals = values - scaled_projection @ mean
    coefficients = np.linalg.solve(row_grams + ridges, residuals[:, :, None])
    points: Floats = (mean + (scaled_projection.mT @ coefficients)[:, :, 0]) / scales
    if not np.isfinite(points).all():
        raise _create_range_error(values, weights, projection, row_indices)
    return points


def _create_range_error(
    values: Floats, weights: Floats, projection: Floats, row_indices: Indices
) -> ValueError:
    """Return an error that names the input and the row whose magnitude is farthest from 1."""
    magnitudes = np.stack([abs(projection).max(axis=(1, 2)), abs(values).max(axis=1), weights])
    exponents = np.log(np.where(magnitudes > 0, magnitudes, 1))
    array_index, row = np.unravel_index(abs(exponents).argmax(), exponents.shape)
    name = ("projection", "X", "sample_weight")[array_index]
    size = "large" if exponents[array_index, row] > 0 else "small"
    return ValueError(f"{name} is too {size} to square in row {row_indices[row]}: rescale it")
