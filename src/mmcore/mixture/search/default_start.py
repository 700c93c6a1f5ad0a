"""The start of a default fit: exclude gross outliers, search a sample, then check all the rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmcore._types import Indices
from mmcore.mixture.attributes import count_parameters
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.subsets import exclude_rows
from mmcore.mixture.e_step.accumulate import accumulate_statistics, compute_log_likelihood
from mmcore.mixture.em.loop import EMResult
from mmcore.mixture.initialization.initializer import Initializer
from mmcore.mixture.initialization.subsample import compute_weighted_quantile, draw_subsample
from mmcore.mixture.m_step.discrete import find_sparse_features
from mmcore.mixture.m_step.regularized import RegularizedMStep
from mmcore.mixture.parameters import MixtureParameters, as_matrices
from mmcore.mixture.problem import FitProblem
from mmcore.mixture.search import moves, outliers
from mmcore.mixture.search.local_search import LocalSearch
from mmcore.mixture.search.minibatch import (
    MAX_SAMPLE_VALUES,
    count_model_parameters,
    is_large_model,
    run_minibatch_em,
)
from mmcore.mixture.search.rare_clusters import (
    has_compact_far_rows,
    may_have_rare_clusters,
    search_rare_clusters,
)
from mmcore.mixture.search.readmission import propose_outlier_components
from mmcore.mixture.search.starts import generate_seeded_starts, generate_starts
from mmcore.mixture.settings import SETTINGS


class ScreenedProblem(NamedTuple):
    """A problem in which the gross outliers have zero weight."""

    problem: FitProblem
    outlier_indices: Indices
    tail_index: float = 0  # of the other rows' distances; larger for heavier tails
    unscreened: Dataset | None = None  # with the outliers, if there are any
    used_minibatches: bool = False  # for the start that the search returned

    def exclude(self, row_indices: Indices) -> "ScreenedProblem":
        """Return the problem without further rows."""
        dataset = exclude_rows(self.problem.dataset, row_indices)
        problem = FitProblem.create(dataset, self.problem.objective)
        unscreened = self.problem.dataset if self.unscreened is None else self.unscreened
        outlier_indices = np.union1d(self.outlier_indices, row_indices)
        return ScreenedProblem(problem, outlier_indices, self.tail_index, unscreened)


def screen_outliers(problem: FitProblem) -> ScreenedProblem:
    """Exclude the outliers that are far from all clusters together. This needs no fit."""
    screened = ScreenedProblem(problem, np.empty(0, np.intp))
    dataset, k = problem.dataset, problem.objective.n_components
    if dataset.summary.effective_row_count < max(outliers.MIN_ROWS, 2 * k):
        return screened
    subsample = problem.lazy_subsample.scale_subsample
    bulk, distance_bound = outliers.estimate_bulk(subsample)
    is_bounded = subsample.has_all_rows and dataset.is_exact
    if is_bounded and distance_bound < outliers.get_far_distance(dataset.n_features):
        return screened
    if (tail := outliers.find_tail(dataset, subsample, bulk)) is None:
        return screened
    row_indices, tail_index = outliers.select_outliers(
        dataset, tail, bulk, 0, includes_remote=not problem.objective.keeps_start
    )
    screened = screened._replace(tail_index=tail_index)
    return screened.exclude(row_indices) if len(row_indices) else screened


def search_start(screened: ScreenedProblem) -> tuple[ScreenedProblem, MixtureParameters]:
    """Return the problem without any further outliers, and the best parameters that were found.

    The search always uses the default objective, since it would otherwise find collapsed optima.
    """
    problem = screened.problem
    if problem.objective.covariance_prior == "auto":
        return _readmit_outliers(*_search_problem(screened, may_exclude=True))
    objective = problem.objective._replace(reg_covar=None, covariance_prior="auto")
    default = screened._replace(problem=replace(problem, objective=objective))
    return screened, _search_problem(default, may_exclude=False)[1]


def _readmit_outliers(
    screened: ScreenedProblem, parameters: MixtureParameters
) -> tuple[ScreenedProblem, MixtureParameters]:
    """Give components to groups of outliers, if the BIC of the other rows is better without."""
    problem, unscreened = screened.problem, screened.unscreened
    objective, (k, d) = problem.objective, parameters.means.shape
    if unscreened is None or k == 1:
        return screened, parameters
    proposal = propose_outlier_components(unscreened, screened.outlier_indices, parameters)
    if proposal is None or (n_remaining := k - len(proposal[0].weights)) < 1:
        return screened, parameters
    components, row_indices = proposal
    reduced_problem = FitProblem.create(
        problem.dataset, objective._replace(n_components=n_remaining)
    )
    _, reduced = _search_problem(screened._replace(problem=reduced_problem), may_exclude=False)
    loss = compute_log_likelihood(problem.dataset, parameters)
    loss -= compute_log_likelihood(problem.dataset, reduced)
    n_removed = count_parameters(k, d, objective.covariance_type)
    n_removed -= count_parameters(n_remaining, d, objective.covariance_type)
    n_rows = problem.dataset.summary.effective_row_count
    if 2 * loss / problem.row_weight > n_removed * math.log(n_rows):
        return screened, parameters
    readmitted = ScreenedProblem(FitProblem.create(unscreened, objective), row_indices[:0])
    if len(remaining_indices := np.setdiff1d(screened.outlier_indices, row_indices)):
        readmitted = readmitted.exclude(remaining_indices)
    combined = moves.concatenate_components(reduced, components)
    return readmitted, moves.take_components(combined, np.arange(k))


def _search_problem(
    screened: ScreenedProblem, *, may_exclude: bool
) -> tuple[ScreenedProblem, MixtureParameters]:
    problem, k = screened.problem, screened.problem.objective.n_components
    if k == 1 or problem.has_few_distinct_rows:
        return screened, problem.initializer.initialize_by_vq()
    is_large = is_large_model(problem)
    if k > SETTINGS.max_search_components:
        if not is_large:
            return screened, problem.initializer.initialize_by_vq()
        parameters = run_minibatch_em(problem, problem.initializer.initialize_by_bisection())
        return screened._replace(used_minibatches=True), parameters
    m_step = _create_search_m_step(problem)
    dataset, is_continuous = problem.dataset, False
    if is_large:
        is_full = problem.objective.covariance_type == "full"
        sample_size = _get_sample_size(
            problem,
            SETTINGS.large_search_rows_per_component,
            SETTINGS.large_search_rows_per_parameter if is_full else 0,
        )
        initializer, search = _create_search(problem, m_step, sample_size)
        best = search.screen_starts(generate_starts(initializer, problem.discrete_features))[0]
        is_continuous = _is_continuous(best.parameters)
    if not is_continuous:
        sample_size = _get_sample_size(
            problem, SETTINGS.search_rows_per_component, SETTINGS.search_rows_per_parameter
        )
        initializer, search = _create_search(problem, m_step, sample_size)
        starts = generate_starts(initializer, problem.discrete_features)
        best = search.select_start(starts, generate_seeded_starts(initializer))
        best = search.improve(best, SETTINGS.max_failed_trials)
    subsample = initializer.kmeans_subsample
    if m_step.shared_features is not None and not _has_clusters(search, best):
        objective = problem.objective._replace(may_share_features=False)
        screened = screened._replace(problem=replace(problem, objective=objective))
        return _search_problem(screened, may_exclude=may_exclude)

    parameters = best.parameters
    if m_step is not problem.unit_m_step:
        search = replace(search, m_step=problem.unit_m_step)
        parameters = search.run_updates(parameters, 1).parameters
    if search.n_rows < max(outliers.MIN_ROWS, 2 * k):
        return screened, parameters
    if is_continuous:
        parameters = run_minibatch_em(problem, parameters)
    else:
        parameters = _refine_on_larger_samples(problem, parameters, search.n_rows)
    reference = _create_reference_mixture(problem, search, parameters)
    tail = outliers.find_tail(dataset, subsample, reference)
    if may_exclude and tail is not None:
        row_indices, _ = outliers.select_outliers(dataset, tail, reference, screened.tail_index)
        if len(row_indices):
            return _search_problem(screened.exclude(row_indices), may_exclude=False)
    if is_continuous:
        if has_compact_far_rows(problem, parameters, tail):
            improved = search_rare_clusters(problem, search, parameters)
            if improved is not parameters:
                parameters = run_minibatch_em(problem, improved)
    elif not subsample.has_all_rows and may_have_rare_clusters(problem, search, parameters, tail):
        parameters = search_rare_clusters(problem, search, parameters)
    return screened._replace(used_minibatches=is_continuous), parameters


def _create_search_m_step(problem: FitProblem) -> RegularizedMStep:
    """Return an M step that also shares the sparse features, if they are a minority.

    A component for the few rows in which such a feature differs from its mode has a high
    likelihood, but is not a cluster. The updates after the search fit these features too.
    """
    m_step, discrete = problem.unit_m_step, problem.discrete_features
    objective, subsample = problem.objective, problem.lazy_subsample.scale_subsample
    if discrete is None or not objective.may_share_features:
        return m_step
    is_shared = find_sparse_features(subsample.points, subsample.weights, discrete)
    if objective.covariance_type == "spherical" or not 0 < is_shared.mean() < 0.5:
        return m_step
    if m_step.shared_features is not None:
        is_shared[m_step.shared_features] = True
    return m_step if is_shared.all() else replace(m_step, shared_features=np.flatnonzero(is_shared))


def _get_sample_size(problem: FitProblem, per_component: int, per_parameter: float) -> int:
    """Return the row count of a sample that is just large enough to compare optima on."""
    sample_size = max(
        SETTINGS.min_search_rows,
        per_component * problem.objective.n_components,
        int(per_parameter * count_model_parameters(problem)),
    )
    # A noisy row is worth a fraction of an exact one.
    return 4 * sample_size if problem.dataset.summary.has_errors else sample_size


def _create_search(
    problem: FitProblem, m_step: RegularizedMStep, sample_size: int
) -> tuple[Initializer, LocalSearch]:
    """Return an initializer and a search that share a subsample of at most `sample_size` rows."""
    initializer = replace(
        problem.initializer, max_sample_size=sample_size, ignored_features=m_step.shared_features
    )
    subsample, k = initializer.kmeans_subsample, problem.objective.n_components
    return initializer, LocalSearch(problem.create_sample(subsample), subsample.points, m_step, k)


def _refine_on_larger_samples(
    problem: FitProblem, parameters: MixtureParameters, sample_size: float
) -> MixtureParameters:
    """Run EM on growing subsamples, so that few updates on all the rows remain."""
    dataset = problem.dataset
    max_size = min(dataset.summary.effective_row_count / 3, MAX_SAMPLE_VALUES / dataset.n_features)
    while (sample_size := SETTINGS.sample_growth * sample_size) <= max_size:
        subsample = draw_subsample(dataset, int(sample_size))
        sample, k = problem.create_sample(subsample), problem.objective.n_components
        search = LocalSearch(sample, subsample.points, problem.unit_m_step, k)
        result = search.run_updates(parameters, SETTINGS.max_trial_iterations)
        if result.parameters.weights.all():  # EM can't raise a weight of 0
            parameters = result.parameters
        if len(result.history) <= 3:
            break
    return parameters


def _is_continuous(parameters: MixtureParameters) -> bool:
    """Return whether the components adjoin, so that they tile a density without clusters."""
    separations = moves.compute_separations(parameters)
    median = compute_weighted_quantile(separations[:, None], parameters.weights, 0.5)[0]
    is_isolated = separations > outliers.get_far_distance(parameters.means.shape[1])
    return bool(
        median < SETTINGS.min_cluster_separation
        and is_isolated.mean() <= SETTINGS.max_isolated_fraction
    )


def _has_clusters(search: LocalSearch, best: EMResult) -> bool:
    """Return whether the mixture beats a single component by Akaike's criterion."""
    k, d = best.parameters.means.shape
    single = replace(search, n_components=1).run_updates(
        moves.take_components(best.parameters, best.parameters.weights.argmax(0, keepdims=True)), 5
    )
    covariance_type = search.m_step.covariance_type
    n_added = count_parameters(k, d, covariance_type) - count_parameters(1, d, covariance_type)
    return best.history[-1] - single.history[-1] > n_added


def _create_reference_mixture(
    problem: FitProblem, search: LocalSearch, parameters: MixtureParameters
) -> MixtureParameters:
    """Return a mixture that outliers have not adapted to, and from which no discrete step is far.

    It has no starved component, and is updated once without the sample's most distant rows.
    """
    if parameters.weights.min() < search.min_weight:
        parameters = moves.take_components(parameters, parameters.weights >= search.min_weight)
    distances, _ = outliers.compute_distances(search.sample, parameters)
    is_kept = distances < outliers.get_far_distance(search.sample.n_features) - 1.5
    if 0.5 < is_kept.mean() < 1:
        trimmed = replace(search.sample, weights=search.weights * is_kept)
        statistics = accumulate_statistics(trimmed, parameters)
        parameters = search.m_step.update(parameters, statistics).parameters
    steps = np.where(problem.is_rarely_varying, outliers.UNKNOWN_SCALE, 0)[None] ** 2
    if problem.discrete_features is not None:
        steps += problem.discrete_features.resolutions**2
    if not steps.any():
        return parameters
    covariances = parameters.covariances + (as_matrices(steps) if parameters.is_full else steps)
    return replace(parameters, covariances=covariances)
