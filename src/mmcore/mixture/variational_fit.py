"""A variational fit: its prior from the data, and its runs of the EM loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmcore._types import Floats
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import accumulate_statistics
from mmcore.mixture.em.convergence import EXACT_CRITERION
from mmcore.mixture.em.loop import EMResult, run_em
from mmcore.mixture.initialization.initializer import Initializer
from mmcore.mixture.m_step.update import MStep
from mmcore.mixture.m_step.variational import (
    VariationalMStep,
    VariationalPosterior,
    merge_components,
)
from mmcore.mixture.parameters import MixtureParameters, get_diagonals

UPDATES_BETWEEN_MERGES = 5
MERGE_TRIAL_UPDATES = 2  # too few for SQUAREM to extrapolate, which costs more than an update
MAX_FAILED_MERGES = 3


class VariationalResult(NamedTuple):
    """The result of the EM loop, with the posterior and the lower bound after each update."""

    em: EMResult
    posterior: VariationalPosterior
    lower_bounds: list[float]


def estimate_overall_moments(initializer: Initializer) -> tuple[Floats, Floats]:
    """Return the mean (d,) and the unbiased covariance, (d, d) or (d,), of the noise-free rows."""
    dataset, subsample = initializer.dataset, initializer.kmeans_subsample
    is_full = initializer.m_step.covariance_type in ("full", "tied")
    m_step = MStep("full" if is_full else "diag")
    if not dataset.is_exact or initializer.m_step.get_variance_floor is not None:
        m_step = replace(m_step, get_variance_floor=initializer.initial_m_step.get_variance_floor)
    mean = np.average(subsample.points, axis=0, weights=subsample.weights)
    variances = np.average((subsample.points - mean) ** 2, axis=0, weights=subsample.weights)
    variances += subsample.variance_floor
    covariance = np.diag(variances) if is_full else variances
    parameters = MixtureParameters(np.ones(1), mean[None], covariance[None])
    if dataset.is_exact:
        parameters = m_step.update(parameters, accumulate_statistics(dataset, parameters))[0]
    else:
        parameters = run_em(dataset, parameters, m_step, tol=1e-5, max_iter=60).parameters
    total_weight = dataset.summary.total_weight
    correction = total_weight / (total_weight - 1) if total_weight >= 2 else 1
    return parameters.means[0], correction * parameters.covariances[0]


def run_variational_em(
    dataset: Dataset,
    parameters: MixtureParameters,
    m_step: VariationalMStep,
    *,
    tol: float | None,
    max_iter: int,
    previous_lower_bound: float | None = None,
    callback: Callable[[int, float], None] | None = None,
) -> VariationalResult:
    """Run the EM loop from the `parameters` of the posterior that `m_step` holds.

    `tol` and `previous_lower_bound` refer to the total lower bound. The rest is as for `run_em`.
    """
    total_weight, lower_bounds = dataset.summary.total_weight, []

    def record_update(iteration: int, mean_log_likelihood: float) -> None:
        lower_bounds.append(m_step.lower_bound)
        if callback:
            callback(iteration, mean_log_likelihood)

    result = run_em(
        dataset,
        parameters,
        m_step,
        tol=None if tol is None else tol / total_weight,
        max_iter=max_iter,
        previous_lower_bound=previous_lower_bound and previous_lower_bound / total_weight,
        callback=record_update,
        criterion=EXACT_CRITERION._replace(max_remaining_gain=1e-5, window_size=3),
        accelerate=True if tol is None else None,
    )
    assert m_step.posterior is not None
    return VariationalResult(result, m_step.posterior, lower_bounds)


def prune_components(
    dataset: Dataset, parameters: MixtureParameters, m_step: VariationalMStep
) -> MixtureParameters:
    """Merge overlapping components while that raises the lower bound, and return a new start.

    Plain updates take hundreds of iterations to empty a redundant component, or never do.
    """

    def run_updates(start: MixtureParameters, max_iter: int) -> VariationalResult:
        if m_step.prior.is_process:  # the stick-breaking prior favors descending weights
            order = (-start.weights).argsort(kind="stable")
            arrays = start.weights[order], start.means[order], start.covariances[order]
            start = MixtureParameters(*arrays, start.n_threads)
        return run_variational_em(dataset, start, m_step, tol=None, max_iter=max_iter)

    best = run_updates(parameters, UPDATES_BETWEEN_MERGES)
    for _ in range(2 * len(parameters.weights)):
        counts = best.posterior.mean_precision - m_step.prior.mean_precision
        for merged in _generate_merges(best.em.parameters, counts):
            trial = run_updates(merged, MERGE_TRIAL_UPDATES)
            if trial.em.objective > best.em.objective:
                best = trial
                break
        else:
            if best.em.converged:
                break
            best = run_updates(best.em.parameters, 2 * UPDATES_BETWEEN_MERGES)
    return best.em.parameters


def _generate_merges(parameters: MixtureParameters, counts: Floats) -> Iterator[MixtureParameters]:
    """Yield mixtures with one pair of occupied components merged, the most similar pairs first."""
    occupied = np.flatnonzero(counts > 1e-3 * min(1, counts.mean()))
    means = parameters.means[occupied]
    variances = get_diagonals(parameters.covariances)[occupied]
    costs = np.full((len(occupied),) * 2, math.inf)
    for index, (mean, variance) in enumerate(zip(means, variances, strict=True)):
        distances = ((means[:index] - mean) ** 2 / (variances[:index] + variance)).sum(axis=1)
        costs[index, :index] = distances * np.minimum(
            counts[occupied[:index]], counts[occupied[index]]
        )
    for flat_index in costs.argsort(axis=None, kind="stable")[:MAX_FAILED_MERGES].tolist():
        if costs.flat[flat_index] < math.inf:
            second, first = occupied[list(divmod(flat_index, len(occupied)))].tolist()
            yield merge_components(parameters, counts, (first, second))
