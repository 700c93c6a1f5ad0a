"""The M-step protocol, and the maximum-likelihood M step with its variance floor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from mmcore import _native
from mmcore._types import Array, Floats
from mmcore.mixture.buffers import create_shape_error
from mmcore.mixture.parameters import (
    MixtureParameters,
    NotPositiveDefiniteError,
    as_matrices,
    compute_inverse_cholesky,
    get_diagonals,
    select_thread_count,
    symmetrize_covariances,
)
from mmcore.mixture.statistics import SufficientStatistics

# The floor on a covariance's eigenvalues, relative to its diagonal. It keeps the pivots of the
# Cholesky factorization well above rounding error.
MIN_RELATIVE_VARIANCE = 1e-12


class FixedMasks(NamedTuple):
    """For each parameter, a boolean mask (k,) of the components in which it is fixed."""

    weights: Array
    means: Array
    covariances: Array


class MStepResult(NamedTuple):
    """Updated parameters, and the indices of the components whose covariance was floored."""

    parameters: MixtureParameters
    floored_components: list[int]
    log_prior: float = 0  # of the parameters before the update; EM maximizes it plus the likelihood


class MStepProtocol(Protocol):
    """The interface of an M step for `run_em`."""

    def update(self, current: MixtureParameters, statistics: SufficientStatistics) -> MStepResult:
        """Return the next parameters, from `statistics` about the means of `current`."""

    def constrain(self, proposed: MixtureParameters, current: MixtureParameters) -> MStepResult:
        """Project `proposed`, an extrapolation or a restart, onto the feasible set."""


@dataclass(frozen=True)
class MStep:
    """The maximum-likelihood M step, subject to a variance floor and fixed parameters."""

    covariance_type: str
    # Returns variances (d,). Each covariance minus their diagonal matrix stays semi-definite.
    get_variance_floor: Callable[[], Floats] | None = None
    # Variances (d,). `get_variance_floor` isn't called if the covariances exceed them.
    variance_floor_upper_bound: Floats | None = None
    reg_covar: float = 0  # added to every variance
    fixed: FixedMasks | None = None

    def update(self, current: MixtureParameters, statistics: SufficientStatistics) -> MStepResult:
        """Return the maximizing parameters. An empty component keeps its mean and covariance."""
        return self.constrain(self.maximize_likelihood(current, statistics), current)

    def maximize_likelihood(
        self, current: MixtureParameters, statistics: SufficientStatistics
    ) -> MixtureParameters:
        """Return new arrays of the parameters of `covariance_type`, before `constrain`."""
        counts = np.ascontiguousarray(statistics.counts)
        first_order = np.ascontiguousarray(statistics.first_order)
        second_order = np.ascontiguousarray(statistics.second_order)
        fixed_means = None if self.fixed is None else self.fixed.means
        k, d = _check_update_inputs(current, counts, first_order, second_order, fixed_means)
        weights, means, covariances = np.empty(k), np.empty((k, d)), np.empty(second_order.shape)
        is_full = covariances.ndim == 3
        _native.m_step.update_parameters(
            counts,
            first_order,
            second_order if is_full else second_order[:, :, None],
            current.means,
            current.covariances if is_full else current.covariances[:, :, None],
            fixed_means,
            self.reg_covar,
            weights,
            means,
            covariances if is_full else covariances[:, :, None],
            select_thread_count(covariances, current.n_threads),
        )
        if self.covariance_type == "tied":
            covariances[:] = np.einsum("k,kij->ij", weights, covariances)
        elif self.covariance_type == "spherical":
            covariances[:] = covariances.sum(axis=1, keepdims=True) / d
        return MixtureParameters(weights, means, covariances, current.n_threads)

    def constrain(self, proposed: MixtureParameters, current: MixtureParameters) -> MStepResult:
        """Apply the variance floor, and restore the fixed parameters from `current`."""
        floored: list[int] = []
        if self.get_variance_floor is not None and not satisfies_variance_floor(
            proposed, self.variance_floor_upper_bound
        ):
            floor = self.get_variance_floor()
            if self.covariance_type == "spherical":
                floor = np.full_like(floor, floor.min())
            proposed, floored, _ = apply_variance_floor(proposed, floor)
        if self.fixed is not None:
            proposed = restore_fixed_parameters(proposed, current, self.fixed)
            floored = [index for index in floored if not self.fixed.covariances[index]]
        return MStepResult(proposed, floored)


def blend_statistics(
    current: MixtureParameters, statistics: SufficientStatistics, scale: float, old_counts: Floats
) -> SufficientStatistics:
    """Return `scale` times `statistics`, plus the moments of `old_counts` rows from `current`."""
    return SufficientStatistics(
        statistics.log_likelihood,
        scale * statistics.counts + old_counts,
        scale * statistics.first_order,
        scale * statistics.second_order + (current.covariances.T * old_counts).T,
    )


def _check_update_inputs(
    current: MixtureParameters,
    counts: Floats,
    first_order: Floats,
    second_order: Floats,
    fixed_means: Array | None,
) -> tuple[int, int]:
    """Raise ValueError unless the M-step kernel's inputs match `current` in shape. Return (k, d).

    The kernel's typed memoryviews raise ValueError for a wrong dtype or layout.
    """
    k, d = shape = current.means.shape
    if not (k and d and current.covariances.shape in ((k, d, d), shape)):
        raise ValueError(
            f"means {shape} and covariances {current.covariances.shape} must have matching, "
            "non-empty shapes"
        )
    if counts.shape != (k,):
        raise create_shape_error(counts, "counts", (k,))
    if first_order.shape != shape:
        raise create_shape_error(first_order, "first_order", shape)
    if second_order.shape != current.covariances.shape:
        raise create_shape_error(second_order, "second_order", current.covariances.shape)
    if fixed_means is not None and fixed_means.shape != (k,):
        raise create_shape_error(fixed_means, "fixed.means", (k,))
    return k, d


def restore_fixed_parameters(
    proposed: MixtureParameters, current: MixtureParameters, fixed: FixedMasks
) -> MixtureParameters:
    """Copy the fixed values from `current`, and renormalize the free weights."""
    weights, means = proposed.weights.copy(), proposed.means.copy()
    covariances = proposed.covariances.copy()
    if fixed.weights.any():
        is_free = ~fixed.weights
        weights = weights if weights[is_free].any() else np.ones_like(weights)
        free_weights = weights[is_free]
        weights[is_free] = free_weights / free_weights.sum() * current.weights[is_free].sum()
        weights[fixed.weights] = current.weights[fixed.weights]
    means[fixed.means] = current.means[fixed.means]
    covariances[fixed.covariances] = current.covariances[fixed.covariances]
    return MixtureParameters(weights, means, covariances, current.n_threads)


def satisfies_variance_floor(parameters: MixtureParameters, floor: Floats | None) -> bool:
    """Return whether a cheap sufficient condition shows every covariance to be above `floor`."""
    if floor is None:
        return False
    covariances = parameters.covariances
    if covariances.ndim == 2:
        return not np.count_nonzero(covariances < floor)
    try:
        inverse_factors = parameters.inverse_cholesky[0]  # cached for the next E step
    except NotPositiveDefiniteError:
        return False
    shape = covariances.shape
    if inverse_factors.shape != shape:
        raise create_shape_error(inverse_factors, "inverse_factors", shape)
    if floor.shape * 2 != shape[1:]:
        raise create_shape_error(floor, "floor", shape[1:2])
    return _native.m_step.satisfies_variance_floor(
        covariances, inverse_factors, floor, MIN_RELATIVE_VARIANCE
    )


def apply_variance_floor(parameters: MixtureParameters, floor: Floats) -> MStepResult:
    """Clip the eigenvalues of each covariance, in units of `floor`, from below at 1.

    That is the constrained maximum-likelihood covariance, so EM remains monotonic.
    """
    if satisfies_variance_floor(parameters, floor):
        return MStepResult(parameters, [])
    covariances = parameters.covariances
    if not parameters.is_full:
        clipped = replace(parameters, covariances=np.maximum(covariances, floor))
        return MStepResult(clipped, np.flatnonzero((covariances < floor).any(axis=1)).tolist())

    floors = np.maximum(floor, MIN_RELATIVE_VARIANCE * get_diagonals(covariances))
    excess = covariances - as_matrices(floors)
    _, log_determinants = compute_inverse_cholesky(excess, parameters.n_threads)
    indices = np.flatnonzero(~np.isfinite(log_determinants))
    if not len(indices):
        return MStepResult(parameters, [])
    scales = np.sqrt(floors[indices])[:, :, None]
    normalized = covariances[indices] / (scales * scales.mT)
    # LAPACK's iterative solvers may not terminate on non-finite input.
    if not (is_finite := np.isfinite(normalized).all(axis=(1, 2))).all():
        raise NotPositiveDefiniteError(
            f"the covariance of component {indices[is_finite.argmin()]} is not finite, because "
            "X, error_covariance, projection or sample_weight is too large to square"
        )
    covariances = covariances.copy()
    with _native.limit_blas_threads(len(floor)):
        eigenvalues, eigenvectors = np.linalg.eigh(normalized)
        roots = scales * eigenvectors * np.sqrt(np.maximum(1 - eigenvalues, 0))[:, None, :]
        covariances[indices] = symmetrize_covariances(covariances[indices] + roots @ roots.mT)
    return MStepResult(replace(parameters, covariances=covariances), indices.tolist())
