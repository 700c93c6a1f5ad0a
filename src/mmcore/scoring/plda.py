"""Probabilistic linear discriminant analysis of rows with known errors."""

from __future__ import annotations

import warnings
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._estimator import (
    ConvergenceWarning,
    Estimator,
    as_labels,
    get_sklearn_compatible_class,
)
from mmcore._types import Array, Floats
from mmcore._validation import as_2d_array, check_count, check_finite, check_non_negative
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.e_step.accumulate import score_rows
from mmcore.mixture.em.squarem import CYCLE_LENGTH, EMIteration, iterate_squarem
from mmcore.mixture.m_step.update import MStep
from mmcore.mixture.parameters import (
    MixtureParameters,
    as_matrices,
    get_diagonals,
    symmetrize_covariances,
)
from mmcore.scoring.plda_statistics import (
    GroupedRows,
    accumulate_plda_statistics,
    diagonalize_jointly,
    infer_class_means,
)

_RELATIVE_VARIANCE_FLOOR = 1e-8  # of each feature's total variance


class PLDA(Estimator):
    """Two-covariance PLDA: the likelihood ratio that rows belong to one class, seen or not.

    A row is its class's mean, plus variation within the class, plus an error of known covariance.
    All three are Gaussian. A short, noisy or blurred sample is a row with a larger error: it counts
    for less in training and enrollment, and its log-likelihood ratios are closer to zero.

    Parameters
    ----------
    n_components : int, optional
        The rank of the between-class covariance. The variance of the directions that are dropped,
        which separate the classes least, moves to the within-class covariance.
    shrinkage : bool
        Shrink the correlations of both covariances by their sampling variance (Schäfer and
        Strimmer, 2005). The effect vanishes with many classes; without it, a fit on few classes or
        rows is overconfident. False gives the maximum-likelihood estimate.
    tol : float
        EM stops when the mean log-likelihood per value gains less than this in three iterations.
    max_iter : int

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
    between_covariance_, within_covariance_ : ndarray of shape (n_features, n_features)
        Of the class means, and of error-free rows about their class's mean.
    log_likelihood_history_ : ndarray of shape (n_iter_,)
        The total log-likelihood before each M step.
    n_iter_ : int
    converged_ : bool

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = np.repeat(3 * rng.normal(size=(50, 2)), 4, axis=0) + rng.normal(size=(200, 2))
    >>> plda = PLDA().fit(X, np.repeat(np.arange(50), 4))
    >>> plda.score_pairs([[3, 3]], [[3, 2], [-3, 0]]) > 0
    array([[ True, False]])
    """

    _kind = "density_estimator"
    _metadata: ClassVar[dict[str, tuple[str, ...]]] = {"fit": ("error_covariance",)}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        shrinkage: bool = True,
        tol: float = 1e-6,
        max_iter: int = 500,
    ) -> None:
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.tol = tol
        self.max_iter = max_iter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.target_tags.required = None, True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, *, error_covariance: ArrayLike | None = None) -> Self:
        """Estimate the mean and both covariances by EM.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
        y : array_like of shape (n_samples,)
            Class labels. There must be two classes or more, and one with two rows or more.
        error_covariance : array_like or float, optional
            As for `GaussianMixture.fit`, but finite. Errors that differ between rows take time
            proportional to ``n_samples * n_features**3`` in each iteration.
        """
        rows = _group_rows(_create_finite_dataset(X, error_covariance, "X"), y, "y")
        (n_samples, n_features), n_classes = rows.values.shape, len(rows.counts)
        rank = n_features
        if self.n_components is not None:
            rank = check_count(self.n_components, "n_components")
        if rank > n_features:
            raise ValueError(f"n_components={rank} must be at most n_features={n_features}")
        if not 2 <= n_classes < n_samples:
            raise ValueError(
                "PLDA needs at least 2 classes, one of them with 2 rows or more, but y has "
                f"{n_classes} class(es) in n_samples={n_samples} rows"
            )
        floor = _compute_variance_floor(rows)
        parameters = self._run_em(rows, floor)
        between, within = parameters.covariances
        if self.shrinkage:
            between = _shrink_between_covariance(between, rows, floor)
            weight = _estimate_noise_fraction(within, n_samples - n_classes)
            within = _blend_diagonal(within, within.diagonal(), weight)
        between = between - np.diag(floor)  # Otherwise a constant feature would count as a match.
        if rank < n_features:
            between, within = _reduce_rank(between, within, rank)
        self.mean_ = parameters.means[0]
        self.between_covariance_, self.within_covariance_ = between, within
        self._record_features(X, n_features)
        return self

    def _run_em(self, rows: GroupedRows, floor: Floats) -> MixtureParameters:
        tolerance = check_non_negative(self.tol, "tol") * rows.values.size
        max_iter = check_count(self.max_iter, "max_iter")
        m_step = MStep("full", get_variance_floor=lambda: floor)
        iterations = iterate_squarem(
            partial(_run_iteration, rows, m_step), m_step, _initialize_parameters(rows, floor)
        )
        history: list[float] = []
        for log_likelihood, result in islice(iterations, max_iter):
            history.append(log_likelihood)
            parameters = result.parameters
            previous = history[-1 - CYCLE_LENGTH] if len(history) > CYCLE_LENGTH else -np.inf
            self.converged_ = bool(abs(log_likelihood - previous) < tolerance)
            if self.converged_:
                break
        else:
            message = f"PLDA did not converge in max_iter={max_iter} iterations"
            warnings.warn(message, get_sklearn_compatible_class(ConvergenceWarning), stacklevel=3)
        self.log_likelihood_history_, self.n_iter_ = np.array(history), len(history)
        return parameters

    def score_pairs(
        self,
        enrollment: ArrayLike,
        test: ArrayLike,
        *,
        enrollment_error_covariance: ArrayLike | None = None,
        test_error_covariance: ArrayLike | None = None,
        enrollment_labels: ArrayLike | None = None,
    ) -> Floats:
        """Return the log-likelihood ratio of one class against two, for every pair.

        Parameters
        ----------
        enrollment : array_like of shape (n_enrollment, n_features)
        test : array_like of shape (n_test, n_features)
        enrollment_error_covariance, test_error_covariance : array_like or float, optional
            The errors of each side, as in `fit`. By default the rows are exact.
        enrollment_labels : array_like of shape (n_enrollment,), optional
            Rows with equal labels are scored together, as one class.

        Returns
        -------
        ndarray of shape (n_enrollment, n_test)
            Natural logarithms. With `enrollment_labels`, one row for each label, in sorted order.
        """
        self._check_fitted()
        enrolled = _create_finite_dataset(enrollment, enrollment_error_covariance, "enrollment")
        probes = _create_finite_dataset(test, test_error_covariance, "test")
        self._check_features(enrollment, enrolled.n_features)
        self._check_features(test, probes.n_features)
        labels = np.arange(len(enrolled)) if enrollment_labels is None else enrollment_labels
        rows = _group_rows(enrolled, labels, "enrollment_labels")
        has_one_error = len(rows.errors) == 1 and np.array_equal(rows.errors, _get_errors(probes))
        return (self._score_diagonal if has_one_error else self._score_dense)(rows, probes)

    def _score_diagonal(self, rows: GroupedRows, probes: Dataset) -> Floats:
        """Score by matrix products, in the basis that makes every covariance diagonal."""
        total = self.within_covariance_ + as_matrices(rows.errors)[0]
        prior_variances, basis = diagonalize_jointly(self.between_covariance_, total)
        counts, values = rows.counts[:, None], (probes.values - self.mean_) @ basis
        variances = prior_variances / (1 + counts * prior_variances)
        means = counts * variances * ((rows.class_means - self.mean_) @ basis)
        precisions, prior_precisions = 1 / (1 + variances), 1 / (1 + prior_variances)
        offsets = (np.log(precisions / prior_precisions) - precisions * means**2).sum(axis=1) / 2
        scores: Floats = np.hstack(
            [precisions * means, (prior_precisions - precisions) / 2]
        ) @ np.vstack([values.T, values.T**2])
        scores += offsets[:, None]
        return scores

    def _score_dense(self, rows: GroupedRows, probes: Dataset) -> Floats:
        """Score the probes, with their errors, under each class's predictive Gaussian."""
        mean, between, within = self.mean_, self.between_covariance_, self.within_covariance_
        log_densities = [
            _score_gaussian(probes, mean + offset, within + covariance)
            for batch in rows.iterate_batches()
            for offset, covariance in zip(
                *infer_class_means(batch, mean, between, within)[:2], strict=True
            )
        ]
        scores: Floats = np.array(log_densities) - _score_gaussian(probes, mean, within + between)
        return scores


def _score_gaussian(probes: Dataset, mean: Floats, covariance: Floats) -> Array:
    gaussian = MixtureParameters(np.ones(1), mean[None], covariance[None])
    return score_rows(probes, gaussian, "log_densities")[0]


def _create_finite_dataset(X: ArrayLike, error_covariance: ArrayLike | None, name: str) -> Dataset:
    """Return validated float64 rows, and their errors, with no missing value."""
    check_finite(as_2d_array(X, name), name)
    dataset = create_dataset(X, error_covariance)
    errors = None if dataset.errors is None else np.asarray(dataset.errors, np.float64)
    if errors is not None:
        check_finite(errors, f"the error covariance of {name}")
    return Dataset(np.asarray(dataset.values, np.float64), errors).validate_values()


def _get_errors(dataset: Dataset) -> Floats:
    """Return matrices (n or 1, d, d) or variances (n or 1, d)."""
    if dataset.errors is None:
        return np.zeros((1, dataset.n_features))
    return dataset.errors[:, :, 0] if dataset.errors.shape[2] == 1 else dataset.errors


def _group_rows(dataset: Dataset, labels: ArrayLike, name: str) -> GroupedRows:
    _, class_indices = np.unique(as_labels(labels, len(dataset), name), return_inverse=True)
    order, errors = np.argsort(class_indices, kind="stable"), _get_errors(dataset)
    return GroupedRows(
        dataset.values[order],
        errors if len(errors) == 1 else errors[order],
        np.bincount(class_indices),
    )


def _compute_variance_floor(rows: GroupedRows) -> Floats:
    variances = rows.values.var(axis=0) + get_diagonals(rows.errors).mean(axis=0)
    is_constant = variances <= (np.finfo(float).eps * len(rows.values) * rows.values[0]) ** 2
    return np.where(is_constant, 1.0, _RELATIVE_VARIANCE_FLOOR * variances)


def _initialize_parameters(rows: GroupedRows, floor: Floats) -> MixtureParameters:
    """Return the scatters between and within the classes, as if the rows were exact."""
    mean, n_classes = rows.class_means.mean(axis=0), len(rows.counts)
    between = (rows.class_means - mean).T @ (rows.class_means - mean) / n_classes
    within = rows.within_scatter / (len(rows.values) - n_classes)
    covariances = symmetrize_covariances(np.stack([between, within]) + np.diag(floor))
    return MixtureParameters(np.full(2, 0.5), np.stack([mean, np.zeros_like(mean)]), covariances)


def _run_iteration(rows: GroupedRows, m_step: MStep, parameters: MixtureParameters) -> EMIteration:
    statistics = accumulate_plda_statistics(rows, parameters)
    return statistics.log_likelihood, m_step.update(parameters, statistics)


def _shrink_between_covariance(between: Floats, rows: GroupedRows, floor: Floats) -> Floats:
    """Shrink towards unbiased variances, by at least the noise fraction of the moment estimate.

    Maximum likelihood clips negative eigenvalues, which inflates it if the features are many.
    """
    n_classes, n_residuals = len(rows.counts), len(rows.values) - len(rows.counts)
    total = np.atleast_2d(np.cov(rows.class_means.T)) + np.diag(floor)
    mean_noise = rows.within_scatter / n_residuals * np.mean(1 / rows.counts)
    unbiased, variances = total - mean_noise, total.diagonal()
    squares, noise_fractions = (
        _get_squared_correlations(unbiased, variances),
        mean_noise.diagonal() / variances,
    )
    noise = len(squares) / (n_classes - 1)
    noise += (noise_fractions.sum() ** 2 - noise_fractions @ noise_fractions) / (2 * n_residuals)
    weight = max(
        _estimate_noise_fraction(between, n_classes - 1), min(noise / max(squares.sum(), 1e-300), 1)
    )
    return _blend_diagonal(between, np.clip(unbiased.diagonal(), floor, between.diagonal()), weight)


def _get_squared_correlations(covariance: Floats, variances: Floats) -> Floats:
    """Return those above the diagonal, without any of a constant feature."""
    squares = (covariance**2 / np.outer(variances, variances))[np.triu_indices(len(variances), 1)]
    nonzero: Floats = squares[squares > np.finfo(float).eps]
    return nonzero


def _estimate_noise_fraction(covariance: Floats, degrees_of_freedom: int) -> float:
    """Return the fraction of the correlations' energy that is sampling noise."""
    squares = _get_squared_correlations(covariance, covariance.diagonal())
    noise = ((1 - squares) ** 2 / degrees_of_freedom + 1 / degrees_of_freedom**2).sum()
    return float(noise / squares.sum()) if squares.sum() > noise else 1.0


def _blend_diagonal(covariance: Floats, variances: Floats, weight: float) -> Floats:
    return (1 - weight) * covariance + weight * np.diag(variances)


def _reduce_rank(between: Floats, within: Floats, rank: int) -> tuple[Floats, Floats]:
    """Move all but the `rank` most discriminative directions from `between` to `within`."""
    variances, basis = diagonalize_jointly(between, within)
    loadings = within @ basis * np.sqrt(variances)
    kept, dropped = loadings[:, :rank], loadings[:, rank:]
    return kept @ kept.T, within + dropped @ dropped.T
