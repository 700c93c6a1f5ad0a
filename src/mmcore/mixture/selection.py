"""Selection of the component count and the covariance type."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array
from mmcore._validation import check_choice, check_count
from mmcore.mixture.attributes import count_parameters
from mmcore.mixture.base import RandomStateLike, create_generator
from mmcore.mixture.candidates import CandidateGrid, Structure
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.data.subsets import exclude_rows
from mmcore.mixture.diagnostics import check_error_scale, warn_about_fit, warn_about_outliers
from mmcore.mixture.gaussian import GaussianMixture
from mmcore.mixture.options import scale_fractional_weights
from mmcore.mixture.parameters import COVARIANCE_TYPES
from mmcore.mixture.problem import FitProblem
from mmcore.mixture.search.default_start import ScreenedProblem, screen_outliers

CRITERIA = ("bic", "icl", "aic", "held_out")


def select_mixture(
    X: ArrayLike,
    n_components: int | Iterable[int] = range(1, 10),
    covariance_types: str | Iterable[str] = COVARIANCE_TYPES,
    criterion: str = "bic",
    *,
    error_covariance: Any = None,
    projection: Any = None,
    sample_weight: Any = None,
    n_folds: int = 5,
    variance_floor: ArrayLike | None = None,
    random_state: RandomStateLike = 0,
    n_threads: int | None = None,
) -> GaussianMixture:
    """Fit every combination of a component count and a covariance type, and return the best.

    Each fit starts from a neighbor in the grid. Fits that cannot win stop early, so their scores
    are somewhat pessimistic. All are compared on the same rows, without gross outliers.

    Parameters
    ----------
    X, error_covariance, projection, sample_weight
        As for `GaussianMixture.fit`. Weights that sum to less than their effective sample size,
        as normalized ones do, are scaled up to it.
    n_components : int or iterable of int, default 1 to 9
        The counts to try. Those above the number of rows are skipped.
    covariance_types : str or iterable of {"full", "tied", "diag", "spherical"}, default all
    criterion : {"bic", "icl", "aic", "held_out"}, default "bic"
        "icl" adds a penalty for overlap to the BIC, and so counts clusters. "held_out" is the mean
        cross-validated log-likelihood of a row, and the only one for which higher is better.
    n_folds : int, default 5
        For "held_out".
    random_state : int, Generator or RandomState, default 0
        For the folds of "held_out", and for the returned mixture's `sample`.
    variance_floor, n_threads
        As for `GaussianMixture`.

    Returns
    -------
    GaussianMixture
        Fitted. Its ``selection_results_`` is a structured array with a row for each combination,
        and the fields ``covariance_type``, ``n_components``, ``n_parameters``, ``log_likelihood``,
        ``bic``, ``aic``, the criterion (last of these) and ``selected``. The criteria are NaN where
        a component has too few rows to determine its covariance. The log-likelihood excludes the
        gain from components that are narrower than the step of a discrete feature.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal([[-5.0, 0.0], [5.0, 0.0]] * 200)
    >>> select_mixture(X).n_components
    2
    """
    check_choice(criterion, "criterion", CRITERIA)
    check_count(n_folds, "n_folds", 2)
    counts = sorted(
        {check_count(k, "n_components") for k in _as_list(n_components, "n_components")}
    )
    types = _as_list(covariance_types, "covariance_types")
    for covariance_type in types:
        check_choice(covariance_type, "each of covariance_types", COVARIANCE_TYPES)
    types = list(dict.fromkeys(types))
    dataset = create_dataset(X, error_covariance, projection, sample_weight, n_threads)
    if counts[0] > len(dataset):
        raise ValueError(
            f"n_components is at least {counts[0]}, but X has only n_samples = {len(dataset)}"
        )
    counts = [k for k in counts if k <= len(dataset)]
    model = GaussianMixture(
        counts[-1], variance_floor=variance_floor, random_state=random_state, n_threads=n_threads
    )
    objective = model._create_objective(
        dataset.n_features, None, has_initial_values=False, is_warm_start=False
    )
    dataset = scale_fractional_weights(dataset.validate_values())
    screened = screen_outliers(FitProblem.create(dataset, objective))
    if screened.problem.dataset.summary.has_errors:
        check_error_scale(screened.problem.lazy_subsample.scale_subsample.dataset, warn_only=False)

    # The AIC estimates the held-out likelihood, so it directs the effort for that criterion.
    grid = CandidateGrid(screened, counts, types, "aic" if criterion == "held_out" else criterion)
    grid.fit_all()
    if grid.outlier_problem is not None:
        problem = FitProblem.create(grid.outlier_problem.problem.dataset, objective)
        grid = CandidateGrid(
            grid.outlier_problem._replace(problem=problem), counts, types, grid.criterion
        )
        grid.fit_all()
    best, scores = grid.get_best(), None
    if criterion == "held_out":
        scores = _cross_validate(grid, n_folds, create_generator(random_state))
        best = max(scores, key=lambda structure: round(scores[structure], 9))
        grid.search_structure(best)

    model.set_params(**best._asdict())
    screened = grid.screened._replace(problem=grid.create_problem(best))
    result = model._run_em(screened, grid.candidates[best].parameters, None)
    grid.replace_candidate(best, result.parameters)
    warn_about_outliers(screened.outlier_indices, None)
    warn_about_fit(result, screened.problem.m_step, max_iter=model.max_iter)
    model._set_result(screened, result, X if projection is None else None)
    vars(model)["selection_results_"] = _create_table(grid, best, scores)
    return model


def _as_list(values: Any, name: str) -> list[Any]:
    items = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
    if not items:
        raise ValueError(f"{name} must not be empty")
    return items


def _cross_validate(
    grid: CandidateGrid, n_folds: int, rng: np.random.Generator
) -> dict[Structure, float]:
    """Return each structure's mean held-out log-likelihood. Each fold fits the grid anew."""
    dataset, objective = grid.dataset, grid.screened.problem.objective
    if len(dataset) < 2 * n_folds:
        raise ValueError(f"n_folds is {n_folds}, but X has only n_samples = {len(dataset)}")
    totals = {s: 0.0 if math.isfinite(c.value) else -math.inf for s, c in grid.candidates.items()}
    folds = rng.permutation(len(dataset)) % n_folds
    for fold in range(n_folds):
        training = exclude_rows(dataset, np.flatnonzero(folds == fold))
        screened = ScreenedProblem(FitProblem.create(training, objective), np.empty(0, np.intp))
        fold_grid = CandidateGrid(screened, grid.counts, grid.covariance_types, grid.criterion)
        fold_grid.fit_all()
        is_held_out = (folds == fold).astype(np.float32)
        weights = is_held_out if dataset.weights is None else dataset.weights * is_held_out
        if not weights.any():
            continue
        held_out = replace(dataset, weights=weights, cached_summary=None).validate_values()
        for structure, candidate in fold_grid.candidates.items():
            totals[structure] += grid.compute_log_likelihood(held_out, candidate.parameters)
    return {s: total / dataset.summary.total_weight for s, total in totals.items()}


def _create_table(
    grid: CandidateGrid, best: Structure, scores: dict[Structure, float] | None
) -> Array:
    structures = [Structure(name, k) for name in grid.covariance_types for k in grid.counts]
    n_features, total_weight = grid.dataset.n_features, grid.dataset.summary.total_weight
    n_parameters = np.array([count_parameters(k, n_features, name) for name, k in structures])
    log_likelihoods = np.array([grid.candidates[s].log_likelihood for s in structures])
    values = np.array([grid.candidates[s].value for s in structures])
    criteria = {
        "bic": n_parameters * math.log(total_weight) - 2 * log_likelihoods,
        "aic": 2 * n_parameters - 2 * log_likelihoods,
    }
    if scores is not None:
        criteria["held_out"] = np.array([scores[structure] for structure in structures])
    else:
        criteria.pop(grid.criterion, None)  # so that the criterion is the last of them
        criteria[grid.criterion] = values
    columns: dict[str, Array] = {
        "covariance_type": np.array([name for name, _ in structures]),
        "n_components": np.array([k for _, k in structures]),
        "n_parameters": n_parameters,
        "log_likelihood": log_likelihoods,
        **{name: np.where(np.isfinite(values), v, np.nan) for name, v in criteria.items()},
        "selected": np.array([structure == best for structure in structures]),
    }
    table = np.empty(len(structures), [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        table[name] = column
    return table
