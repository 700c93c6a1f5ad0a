"""The E step of two-covariance PLDA, in which each row has its own known error covariance.

A row is ``y + w + e``. The class mean ``y`` is shared by the rows of a class, ``w`` is the
variation within a class and ``e`` is the error. The model is held as the two components of a
`MixtureParameters`, the Gaussians of ``y`` and of ``w``, so the mixtures' M step applies to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from mmcore._caching import cached_property
from mmcore._types import Floats, Indices
from mmcore.mixture.parameters import MixtureParameters, as_matrices, symmetrize_covariances
from mmcore.mixture.statistics import SufficientStatistics

MAX_BATCH_VALUES = 2**22  # The size of a batch of per-row or per-class matrices.


@dataclass(frozen=True)
class GroupedRows:
    """Rows (n, d) sorted by class, their errors, and the row count of each class.

    The errors are matrices (n or 1, d, d) or variances (n or 1, d).
    """

    values: Floats
    errors: Floats
    counts: Indices

    @property
    def start_indices(self) -> Indices:
        """The index of each class's first row."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def class_means(self) -> Floats:
        """The mean of each class's rows, (n_classes, d)."""
        means: Floats = np.add.reduceat(self.values, self.start_indices) / self.counts[:, None]
        return means

    @cached_property
    def within_scatter(self) -> Floats:
        """The sum of the outer products of the rows about their class means, (d, d)."""
        residuals = self.values - np.repeat(self.class_means, self.counts, axis=0)
        scatter: Floats = residuals.T @ residuals
        return scatter

    def iterate_batches(self) -> Iterator["GroupedRows"]:
        """Yield runs of whole classes, small enough to hold one matrix for each row."""
        starts = self.start_indices
        batch_indices = starts // max(1, MAX_BATCH_VALUES // self.values.shape[1] ** 2)
        for classes in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(batch_indices)) + 1):
            rows = slice(starts[classes[0]], starts[classes[-1]] + self.counts[classes[-1]])
            errors = self.errors if len(self.errors) == 1 else self.errors[rows]
            yield GroupedRows(self.values[rows], errors, self.counts[classes])


class ClassPosteriors(NamedTuple):
    """The Gaussian posterior of each class mean about the global mean, and its by-products."""

    means: Floats  # (n_classes, d)
    covariances: Floats  # (n_classes, d, d)
    row_precisions: Floats  # (n_rows, d, d): the inverse of the within-class plus error covariance
    log_determinant: float  # of the joint covariance of all the rows


def infer_class_means(
    rows: GroupedRows, mean: Floats, between: Floats, within: Floats
) -> ClassPosteriors:
    """Return the posteriors of a batch of classes. `between` may be singular."""
    n_rows, n_features = rows.values.shape
    totals = MixtureParameters(np.empty(0), np.empty(0), within + as_matrices(rows.errors))
    precisions = np.broadcast_to(totals.compute_precisions(), (n_rows, n_features, n_features))
    weighted_residuals = np.vecdot(precisions, (rows.values - mean)[:, None])
    gains = np.eye(n_features) + between @ np.add.reduceat(precisions, rows.start_indices)
    solutions = np.asarray(np.linalg.solve(gains, between[None]), np.float64)
    covariances = symmetrize_covariances(solutions)
    means = np.vecdot(covariances, np.add.reduceat(weighted_residuals, rows.start_indices)[:, None])
    log_determinant = n_rows * totals.inverse_cholesky[1].mean() + np.linalg.slogdet(gains)[1].sum()
    return ClassPosteriors(means, covariances, precisions, float(log_determinant))


def diagonalize_jointly(between: Floats, within: Floats) -> tuple[Floats, Floats]:
    """Return descending variances (d,), and the basis (d, d) in which `between` has them.

    In that basis `within` is the identity.
    """
    variances, basis = eigh(between, within)
    return np.maximum(variances[::-1], 0), basis[:, ::-1]


class _Sums(NamedTuple):
    """Sums over classes of the posterior moments of y, and over rows of the derivative in W."""

    log_likelihood: float
    first_order: Floats
    second_order: Floats
    within_gradient: Floats  # twice the gradient of the log-likelihood


def accumulate_plda_statistics(
    rows: GroupedRows, parameters: MixtureParameters
) -> SufficientStatistics:
    """Return the expected moments of ``y`` and ``w``, each scaled to a count of 1."""
    mean, (between, within) = parameters.means[0], parameters.covariances
    if len(rows.errors) == 1:
        sums = _sum_with_shared_error(rows, mean, between, within)
    else:
        batches = (_sum_batch(batch, mean, between, within) for batch in rows.iterate_batches())
        sums = _Sums._make(map(sum, zip(*batches, strict=True)))
    n_classes, n_rows = len(rows.counts), len(rows.values)
    within_moment = within + within @ sums.within_gradient @ within / n_rows
    return SufficientStatistics(
        sums.log_likelihood - 0.5 * rows.values.size * np.log(2 * np.pi),
        np.ones(2),
        np.stack([sums.first_order / n_classes, np.zeros_like(mean)]),
        symmetrize_covariances(np.stack([sums.second_order / n_classes, within_moment])),
    )


def _sum_batch(rows: GroupedRows, mean: Floats, between: Floats, within: Floats) -> _Sums:
    means, covariances, precisions, log_determinant = infer_class_means(rows, mean, between, within)
    centered = rows.values - mean
    residuals = centered - np.repeat(means, rows.counts, axis=0)
    gradients = np.vecdot(precisions, residuals[:, None])
    information = precisions - precisions @ np.repeat(covariances, rows.counts, axis=0) @ precisions
    return _Sums(
        -0.5 * (log_determinant + float(np.vdot(centered, gradients))),
        means.sum(axis=0),
        means.T @ means + covariances.sum(axis=0),
        gradients.T @ gradients - information.sum(axis=0),
    )


def _sum_with_shared_error(
    rows: GroupedRows, mean: Floats, between: Floats, within: Floats
) -> _Sums:
    """Compute `_sum_batch` from the class means, in a basis that makes every matrix diagonal."""
    total = within + as_matrices(rows.errors)[0]
    prior_variances, basis = diagonalize_jointly(between, total)
    inverse_basis, counts = basis.T @ total, rows.counts[:, None]
    class_means = (rows.class_means - mean) @ basis
    variances = prior_variances / (1 + counts * prior_variances)
    means = counts * variances * class_means
    residuals, scatter = class_means - means, basis.T @ rows.within_scatter @ basis
    log_determinant = len(rows.values) * np.linalg.slogdet(total)[1]
    log_determinant += np.log1p(counts * prior_variances).sum()
    distance = np.trace(scatter) + np.vdot(counts * class_means, residuals)
    gradient = scatter + (counts * residuals).T @ residuals - np.diag(rows.counts @ (1 - variances))
    return _Sums(
        -0.5 * float(log_determinant + distance),
        means.sum(axis=0) @ inverse_basis,
        inverse_basis.T @ (means.T @ means + np.diag(variances.sum(axis=0))) @ inverse_basis,
        basis @ gradient @ basis.T,
    )
