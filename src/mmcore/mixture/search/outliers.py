"""Rows that are far from a mixture, and the test that separates gross outliers among them."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.subsets import iterate_batches, take_rows
from mmcore.mixture.e_step.accumulate import score_rows
from mmcore.mixture.initialization.subsample import Subsample, draw_subsample
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.search.moves import take_components
from mmcore.mixture.settings import SETTINGS

MIN_ROWS = 12  # fewer rows have no tail to compare an outlier with
TAIL_WINDOW = 32  # the number of rows below a gap from which the tail index is estimated
UNKNOWN_SCALE = 1e100  # for a feature that is constant in the sample, so that no value is far
MAX_PROBES = 256
BATCH_ROWS = 2**15


class Tail(NamedTuple):
    """The rows that are farthest from a mixture, by descending distance."""

    row_indices: Indices
    weights: Floats
    distances: Floats


def get_far_distance(n_features: int) -> float:
    """Return a Mahalanobis distance that a Gaussian row exceeds with negligible probability."""
    return math.sqrt(n_features) + SETTINGS.far_distance_margin


def get_min_cluster_rows(n_rows: float) -> float:
    """Return the fewest rows that count as a cluster."""
    return min(SETTINGS.min_cluster_rows, max(3, SETTINGS.max_outlier_fraction * n_rows)) - 0.5


def get_max_fraction(n_rows: float) -> float:
    """Return the largest fraction of the rows that can be outliers, unless they are remote."""
    return max(SETTINGS.max_outlier_fraction, min(10 / n_rows, 0.05), 1 / n_rows)


def compute_distances(chunk: Dataset, parameters: MixtureParameters) -> tuple[Floats, Indices]:
    """Return each row's Mahalanobis distance, including its errors, and its component.

    The distance follows from the row's log density, relative to that of its component's mean.
    """
    log_densities, labels = score_rows(chunk, parameters, "log_densities", "labels")
    if chunk.is_exact:
        log_normalizers = parameters.inverse_cholesky[1] + chunk.n_features * math.log(2 * math.pi)
        peaks = (np.log(np.maximum(parameters.weights, 1e-300)) - 0.5 * log_normalizers)[labels]
    else:
        centers = parameters.means[labels]
        if chunk.projection is not None:
            centers = np.vecdot(np.nan_to_num(chunk.projection), centers[:, None])
        centers[np.isnan(chunk.values)] = np.nan
        (peaks,) = score_rows(replace(chunk, values=centers), parameters, "log_densities")
    return np.sqrt(2 * np.maximum(peaks - log_densities, 0)), labels


def compute_isolation(parameters: MixtureParameters, is_selected: Array) -> Floats:
    """Return the distance of each selected component's mean from the unselected components."""
    means = Dataset(parameters.means[is_selected], n_threads=parameters.n_threads)
    return compute_distances(means.validate_values(), take_components(parameters, ~is_selected))[0]


def find_tail(dataset: Dataset, subsample: Subsample, parameters: MixtureParameters) -> Tail | None:
    """Return the far rows of `dataset` and some nearer ones, or None if no row is far."""
    far_distance = get_far_distance(dataset.n_features)
    if subsample.has_all_rows and type(dataset) is Dataset and dataset.values.dtype == np.float64:
        cutoff = -1.0
    else:
        # Low enough to keep about 2 windows of rows below the far ones.
        distances, _ = compute_distances(subsample.dataset, parameters)
        order = (-distances).argsort()
        counts = subsample.weights[order].cumsum()
        remote_count = subsample.weights[distances > SETTINGS.min_remote_ratio].sum()
        far_count = subsample.weights[distances > far_distance].sum()
        far_count = min(far_count, 0.05 * counts[-1] + min(remote_count, 0.1 * counts[-1]))
        margin = 2 * TAIL_WINDOW * counts[-1] / dataset.summary.effective_row_count
        rank = min(counts.searchsorted(far_count + margin + 2), len(order) - 1)
        cutoff = -1.0 if subsample.has_all_rows else (1 - 1e-3) * distances[order[rank]]
    batches = dataset.map_reduce(partial(_scan_chunk, parameters, cutoff))
    row_indices, weights, distances = map(np.concatenate, zip(*batches, strict=True))
    if not len(distances) or distances.max() <= far_distance:
        return None
    order = (-distances).argsort(kind="stable")
    return Tail(row_indices[order], weights[order].astype(np.float64), distances[order])


def _scan_chunk(
    parameters: MixtureParameters, cutoff: float, chunk: Dataset
) -> list[tuple[Array, Array, Array]]:
    """Return the indices, weights and distances of the rows beyond `cutoff`, for each batch."""
    results = []
    for batch in iterate_batches(chunk, BATCH_ROWS):
        distances, _ = compute_distances(batch, parameters)
        is_kept = distances > cutoff
        indices = np.flatnonzero(is_kept if batch.weights is None else is_kept * batch.weights)
        weights = np.ones(len(indices)) if batch.weights is None else batch.weights[indices]
        results.append((batch.row_offset + indices, weights, distances[indices]))
    return results


def estimate_bulk(subsample: Subsample) -> tuple[MixtureParameters, float]:
    """Return one diagonal Gaussian over all clusters, from quantiles that outliers don't move.

    Also return an upper bound on the distance of the subsample's points from it.
    """
    points = subsample.points
    if subsample.dataset.summary.has_integer_weights and subsample.weights.max() > 1:
        points = points.repeat(subsample.weights.astype(np.intp), axis=0)
    columns = points.T.copy()
    columns.sort()
    d, n = columns.shape
    medians = columns[:, n // 2].copy()
    deviations = abs(columns - medians[:, None])
    deviations.sort()
    # Only nonzero deviations count, so that a rare flag is one step from the median.
    n_zeros = n - np.count_nonzero(deviations, axis=1)
    scales = deviations[np.arange(d), n_zeros + (n - 1 - n_zeros) * 4 // 5]
    variances = np.where(scales > 0, scales.clip(1e-140, 1e140), UNKNOWN_SCALE) ** 2
    distance_bound = math.hypot(*(deviations[:, -1] / np.sqrt(variances)).tolist())
    return MixtureParameters(np.ones(1), medians[None], variances[None]), distance_bound


def select_outliers(
    dataset: Dataset,
    tail: Tail,
    parameters: MixtureParameters,
    min_tail_index: float,
    *,
    includes_remote: bool = False,
) -> tuple[Indices, float]:
    """Return the ascending indices of the gross outliers, and the tail index of the other rows.

    Outliers are few, form no cluster, and lie beyond a gap in the distances that the tail below
    the gap does not explain. In a tail of index g, the log ratio of the j-th to the next largest
    distance is exponential with mean g / j (Hill, 1975). With `includes_remote`, there may be more
    of them beyond a gap of `min_remote_ratio`.
    """
    summary = dataset.summary
    n_rows = summary.effective_row_count
    counts = tail.weights if summary.has_integer_weights else np.ones(len(tail.weights))
    ranks = counts.cumsum()[:-1]
    if not len(ranks):
        return tail.row_indices[:0], min_tail_index
    log_ratios = -np.diff(np.log(np.maximum(tail.distances, 1.0)))
    cumulative = (ranks * log_ratios).cumsum()
    window_ends = ranks.searchsorted(ranks + min(TAIL_WINDOW, n_rows / 2), "right") - 1
    window_sizes = np.maximum(ranks[window_ends] - ranks, 1)
    tail_indices = (cumulative[window_ends] - cumulative) / window_sizes
    tail_indices = np.maximum(tail_indices, min_tail_index)
    is_remote = includes_remote & (log_ratios > math.log(SETTINGS.min_remote_ratio))
    max_fraction = np.where(is_remote, SETTINGS.max_remote_fraction, get_max_fraction(n_rows))
    (gaps,) = np.nonzero(
        (log_ratios > math.log(SETTINGS.min_outlier_ratio))
        & (ranks * log_ratios > SETTINGS.min_gap_significance * tail_indices)
        & (tail.distances[:-1] > SETTINGS.min_outlier_ratio * get_far_distance(dataset.n_features))
        & (ranks <= max_fraction * n_rows + 1e-9)
        & (tail.weights.cumsum()[:-1] <= 4 * max_fraction * summary.total_weight)
    )
    if not len(gaps):
        return tail.row_indices[:0], float(tail_indices[0])
    order = tail.row_indices[: gaps[-1] + 1].argsort()
    row_indices = tail.row_indices[order]
    if ranks[gaps[-1]] > (min_rows := get_min_cluster_rows(n_rows)):
        far_rows = take_rows(dataset, row_indices, None)
        points = draw_subsample(far_rows, len(far_rows)).points
        row_indices = row_indices[
            ~find_clustered_points(points, counts[order], parameters, min_rows)
        ]
    return row_indices, float(tail_indices[gaps[-1]])


def find_clustered_points(
    points: Floats, counts: Floats, parameters: MixtureParameters, min_rows: float
) -> Array:
    """Return a mask of the far points that lie in a compact, isolated group of enough rows.

    A group that has one value in its most deviant feature is a fill value, and not a cluster.
    """
    scales = np.exp(0.5 * np.einsum("k,kd->d", parameters.weights, np.log(parameters.variances)))
    min_radius = 2 * math.sqrt(2 * len(scales))
    is_clustered, is_visited = np.zeros((2, len(points)), bool)
    for index in range(0, len(points), -(-len(points) // MAX_PROBES)):
        if is_visited[index]:
            continue
        offsets = (points[index] - parameters.means) / scales
        offset = offsets[np.vecdot(offsets, offsets).argmin()]
        radius = max(0.2 * float(np.linalg.norm(offset)), min_radius)
        distances = np.linalg.norm((points - points[index]) / scales, axis=1)
        is_near, is_member = distances < radius, distances < 3 * radius
        if counts[is_near].sum() > max(min_rows, 0.6 * counts[is_member].sum()):
            is_visited |= is_near
            if np.ptp(points[is_near, abs(offset).argmax()]) > 0:
                is_clustered |= distances < 2 * radius
    return is_clustered
