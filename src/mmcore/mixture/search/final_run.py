"""EM on all the rows: its stopping criterion, and the reseeding of starved components."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mmcore.mixture.attributes import count_parameters
from mmcore.mixture.e_step.accumulate import accumulate_statistics
from mmcore.mixture.em.convergence import EXACT_CRITERION, ConvergenceCriterion
from mmcore.mixture.em.loop import EMResult, run_em
from mmcore.mixture.m_step.update import MStepProtocol
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.problem import FitProblem
from mmcore.mixture.search.local_search import count_plain_iterations
from mmcore.mixture.search.outliers import get_min_cluster_rows
from mmcore.mixture.search.reseeding import ReseedingMStep
from mmcore.mixture.settings import SETTINGS


def run_final_em(
    problem: FitProblem,
    parameters: MixtureParameters,
    *,
    tol: float | None,
    max_iter: int,
    previous_lower_bound: float | None,
    may_resplit: bool,
    used_minibatches: bool,
    callback: Callable[[int, float], None],
) -> EMResult:
    """Run EM on the problem's dataset. The other arguments are as for `run_em`.

    `may_resplit` is whether the start may be a saddle point, at which components coincide.
    `used_minibatches` is whether it is the result of EM on minibatches, and so nearly converged.
    """
    criterion = _select_criterion(problem, used_minibatches)
    n_plain_iterations = count_plain_iterations(
        problem.dataset.summary.effective_row_count, parameters
    )
    result = run_em(
        problem.dataset,
        parameters,
        _select_m_step(problem),
        tol=tol,
        max_iter=max_iter,
        previous_lower_bound=previous_lower_bound,
        propose_restart=problem.initializer.resplit_overlapping_pair if may_resplit else None,
        callback=callback,
        criterion=criterion,
        accelerate=True if criterion and tol is None else None,
        n_plain_iterations=n_plain_iterations if criterion else 0,
    )
    if reg_covar := problem.deferred_reg_covar:
        fitted = result.parameters
        ridge = reg_covar * (np.eye(fitted.means.shape[1]) if fitted.is_full else 1)
        widened = replace(fitted, covariances=fitted.covariances + ridge)
        widened = problem.m_step.constrain(widened, fitted).parameters
        result = result._replace(parameters=widened, floored_components=[])
    return result


def compute_objective(problem: FitProblem, result: EMResult) -> float:
    """Return the log-likelihood plus the log prior of the parameters that EM returned."""
    statistics = accumulate_statistics(problem.dataset, result.parameters)
    return (
        statistics.log_likelihood + problem.m_step.update(result.parameters, statistics).log_prior
    )


def _select_m_step(problem: FitProblem) -> MStepProtocol:
    """Return the problem's M step, with reseeding if there are rows enough for all components."""
    objective, n_rows = problem.objective, problem.dataset.summary.effective_row_count
    k = objective.n_components
    is_searched = k <= SETTINGS.max_search_components
    min_rows = get_min_cluster_rows(n_rows) if is_searched else SETTINGS.min_component_rows
    if objective.covariance_prior != "auto" or objective.keeps_start or n_rows < 3 * k * min_rows:
        return problem.m_step
    if k == 1 or problem.has_few_distinct_rows:
        return problem.m_step
    return ReseedingMStep(problem.m_step, min_rows / n_rows, budget=k)


def _select_criterion(problem: FitProblem, used_minibatches: bool) -> ConvergenceCriterion | None:
    """Return the criterion for an exact dataset under a prior, or None for the default.

    A small dataset converges further, because its updates are cheap. A large model stops sooner,
    because a gain far below its parameter count only fits noise.
    """
    dataset, objective = problem.dataset, problem.objective
    if not dataset.is_exact or objective.covariance_prior is None:
        return None
    n_rows, k = dataset.summary.effective_row_count, objective.n_components
    max_gain = min(SETTINGS.small_fit_tolerance * n_rows, EXACT_CRITERION.max_remaining_gain)
    n_parameters = count_parameters(k, dataset.n_features, objective.covariance_type)
    if used_minibatches:
        max_gain = max(max_gain, SETTINGS.large_tolerance_per_parameter * n_parameters / n_rows)
    elif k > SETTINGS.max_search_components:
        max_gain = max(max_gain, SETTINGS.tolerance_per_parameter * n_parameters / n_rows)
    return EXACT_CRITERION._replace(max_remaining_gain=max_gain)
