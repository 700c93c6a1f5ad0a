"""A second search, on a sample in which rare and poorly explained rows are overrepresented."""

from dataclasses import replace
from functools import partial

import numpy as np

from mmcore._types import Array, Floats
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.subsets import iterate_batches, take_rows
from mmcore.mixture.e_step.accumulate import compute_log_likelihood
from mmcore.mixture.initialization.subsample import GOLDEN_RATIO, draw_subsample
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.problem import FitProblem
from mmcore.mixture.search import moves, outliers
from mmcore.mixture.search.local_search import LocalSearch
from mmcore.mixture.settings import SETTINGS

MAX_SCANS = 4
MAX_FAR_ROWS = 4096


def may_have_rare_clusters(
    problem: FitProblem,
    search: LocalSearch,
    parameters: MixtureParameters,
    tail: outliers.Tail | None,
) -> bool:
    """Return whether the sample barely covers a component, or far rows could be a cluster."""
    min_weight = min(SETTINGS.min_sampled_rows / search.n_rows, 0.25 / search.n_components)
    if parameters.weights.min() < min_weight:
        return True
    if tail is None:
        return False
    far_distance = outliers.get_far_distance(problem.dataset.n_features)
    counts = tail.weights / problem.row_weight * (tail.distances > 1.5 * far_distance)
    return bool(counts.sum() > outliers.get_min_cluster_rows(problem.dataset.summary.n_rows))


def has_compact_far_rows(
    problem: FitProblem, parameters: MixtureParameters, tail: outliers.Tail | None
) -> bool:
    """Return whether the far rows of an exact dataset include a compact cluster."""
    dataset = problem.dataset
    if tail is None:
        return False
    far_distance = outliers.get_far_distance(dataset.n_features)
    if not (n_far := int(np.count_nonzero(tail.distances > 1.5 * far_distance))):
        return False
    order = tail.row_indices[: min(n_far, MAX_FAR_ROWS)].argsort()
    points = take_rows(dataset, tail.row_indices[order], None).values[order.argsort()]
    counts = tail.weights[: len(order)] / problem.row_weight
    min_rows = outliers.get_min_cluster_rows(dataset.summary.effective_row_count)
    return moves.seed_components(parameters, points, counts, min_rows) is not None


def search_rare_clusters(
    problem: FitProblem, search: LocalSearch, parameters: MixtureParameters
) -> MixtureParameters:
    """Return `parameters` after the moves that samples stratified by component call for.

    The moves treat the sampled rows as equally frequent, since large weights would turn sampling
    noise into gains. Their result is then reweighted, and judged on all the rows.
    """
    dataset = problem.dataset
    n_rows = dataset.summary.effective_row_count
    for _ in range(MAX_SCANS):
        quota = search.n_rows / search.n_components
        rates = np.maximum(
            quota / np.maximum(parameters.weights * n_rows, quota), search.n_rows / n_rows
        )
        batches = dataset.map_reduce(partial(_sample_chunk, parameters, rates, problem.row_weight))
        row_indices, counts, weights, is_far = map(np.concatenate, zip(*batches, strict=True))
        if (stride := -(-np.count_nonzero(is_far) // MAX_FAR_ROWS)) > 1:
            weights[is_far] *= stride
            is_kept = ~is_far | (is_far.cumsum() % stride == 0)
            row_indices, counts, weights = row_indices[is_kept], counts[is_kept], weights[is_kept]
        sample = take_rows(dataset, row_indices, counts)
        points = draw_subsample(sample, int(counts.sum()) + 1).points
        balanced = replace(search, sample=sample, points=points)
        initial = balanced.run_updates(parameters, SETTINGS.screening_iterations)
        if (improved := balanced.improve(initial, SETTINGS.max_failed_trials)) is initial:
            break
        weighted_sample = replace(sample, weights=weights, cached_summary=None).validate_values()
        weighted = replace(balanced, sample=weighted_sample)
        old, new = (
            weighted.run_updates(p, 2).parameters for p in (parameters, improved.parameters)
        )
        if compute_log_likelihood(dataset, new) <= compute_log_likelihood(dataset, old):
            break
        parameters = new
    return parameters


def _sample_chunk(
    parameters: MixtureParameters, rates: Floats, row_weight: float, chunk: Dataset
) -> list[tuple[Array, Array, Array, Array]]:
    """Sample each row at the rate of its component, and every far row.

    Return, for each batch, the rows' indices, how often each was drawn, how many rows it
    represents, and whether it is far.
    """
    results = []
    for batch in iterate_batches(chunk, outliers.BATCH_ROWS):
        distances, labels = outliers.compute_distances(batch, parameters)
        is_far = distances > outliers.get_far_distance(chunk.n_features)
        row_rates = np.where(is_far, 1, rates[labels])
        expected = row_rates if batch.weights is None else row_rates * batch.weights / row_weight
        row_indices = batch.row_offset + np.arange(len(batch))
        counts = np.floor(expected + (row_indices * GOLDEN_RATIO) % 1)
        drawn = np.flatnonzero(counts)
        counts = counts[drawn]
        results.append((row_indices[drawn], counts, counts / row_rates[drawn], is_far[drawn]))
    return results
