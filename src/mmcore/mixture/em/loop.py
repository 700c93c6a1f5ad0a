"""The EM loop, for any M step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import accumulate_statistics, compute_log_likelihood
from mmcore.mixture.em.convergence import EXACT_CRITERION, UNCERTAIN_CRITERION, StoppingCriterion
from mmcore.mixture.em.squarem import CYCLE_LENGTH, EMIteration, iterate_squarem
from mmcore.mixture.m_step.update import MStepProtocol, MStepResult
from mmcore.mixture.parameters import MixtureParameters

MIN_RESTART_GAIN = EXACT_CRITERION.max_remaining_gain  # in mean log-likelihood per row


class EMResult(NamedTuple):
    """The result of `run_em`."""

    parameters: MixtureParameters
    history: list[float]  # the total log-likelihood before each M step
    converged: bool
    floored_components: list[int]  # in the last M step
    objective: float = -math.inf  # the log-likelihood plus the log prior before the last M step


def run_em(
    dataset: Dataset,
    parameters: MixtureParameters,
    m_step: MStepProtocol,
    *,
    tol: float | None,
    max_iter: int,
    previous_lower_bound: float | None = None,
    propose_restart: Callable[[MixtureParameters], MixtureParameters | None] | None = None,
    callback: Callable[[int, float], None] | None = None,
    criterion: StoppingCriterion | None = None,
    accelerate: bool | None = None,
    n_plain_iterations: int = 0,
) -> EMResult:
    """Run EM from `parameters`, to maximize the log-likelihood plus the M step's log prior.

    Parameters
    ----------
    dataset : Dataset
        Validated.
    parameters : MixtureParameters
    m_step : MStepProtocol
    tol : float or None
        Stop when the mean log-likelihood per row changes by less than this in one iteration, or
        in one SQUAREM cycle. With None, stop by a `ConvergenceCriterion`.
    max_iter : int
    previous_lower_bound : float, optional
        For a warm start, the mean log-likelihood at which the previous fit stopped.
    propose_restart : callable, optional
        Called with the converged parameters if `tol` is None, to escape a saddle point. EM
        continues from its proposal, if any, where that gains more than `MIN_RESTART_GAIN`.
    callback : callable, optional
        Called after each iteration with its number, from 1, and its mean log-likelihood.
    criterion : StoppingCriterion, optional
        Replaces the default criterion if `tol` is None.
    accelerate : bool, optional
        Whether to use SQUAREM. By default it is used unless the dataset is exact or `tol` is 0.
    n_plain_iterations : int, default 0
        The number of iterations before SQUAREM starts.
    """
    is_accelerated = not dataset.is_exact and tol != 0 if accelerate is None else accelerate
    n_plain_iterations = n_plain_iterations if is_accelerated else max_iter
    criterion = criterion or (UNCERTAIN_CRITERION if is_accelerated else EXACT_CRITERION)
    lag = CYCLE_LENGTH if is_accelerated else 1
    total_weight = dataset.summary.total_weight
    if parameters.n_threads != dataset.n_threads:
        parameters = replace(parameters, n_threads=dataset.n_threads)
    result = MStepResult(parameters, [])
    iterations = _iterate_updates(dataset, m_step, parameters, n_plain_iterations)
    lower_bounds = [] if previous_lower_bound is None else [previous_lower_bound]
    history: list[float] = []
    converged, objective = False, -math.inf
    while len(history) < max_iter and not converged:
        log_likelihood, result = next(iterations)
        history.append(log_likelihood)
        objective, lower_bound = log_likelihood + result.log_prior, log_likelihood / total_weight
        lower_bounds.append(objective / total_weight)
        if callback:
            callback(len(history), lower_bound)
        if tol is not None:
            converged = (
                len(lower_bounds) > lag and abs(lower_bounds[-1] - lower_bounds[-1 - lag]) < tol
            )
            continue
        converged = criterion.has_converged(lower_bounds)
        if converged and propose_restart and (proposal := propose_restart(result.parameters)):
            proposal = m_step.constrain(proposal, result.parameters).parameters
            proposed_bound = compute_log_likelihood(dataset, proposal) / total_weight
            if proposed_bound > lower_bound + MIN_RESTART_GAIN:
                iterations = _iterate_updates(dataset, m_step, proposal, n_plain_iterations)
                converged = False
    return EMResult(result.parameters, history, converged, result.floored_components, objective)


def _run_iteration(
    dataset: Dataset, m_step: MStepProtocol, parameters: MixtureParameters
) -> EMIteration:
    statistics = accumulate_statistics(dataset, parameters)
    result = m_step.update(parameters, statistics)
    _ = result.parameters.inverse_cholesky  # raises NotPositiveDefiniteError if singular
    return statistics.log_likelihood, result


def _iterate_updates(
    dataset: Dataset, m_step: MStepProtocol, parameters: MixtureParameters, n_plain_iterations: int
) -> Iterator[EMIteration]:
    """Yield EM iterations from `parameters`, indefinitely."""
    for _ in range(n_plain_iterations):
        log_likelihood, result = _run_iteration(dataset, m_step, parameters)
        yield log_likelihood, result
        parameters = result.parameters
    yield from iterate_squarem(partial(_run_iteration, dataset, m_step), m_step, parameters)
