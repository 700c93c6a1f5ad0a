"""The default M step: maximum likelihood with a prior, floors and shared features."""

from dataclasses import dataclass, replace

import numpy as np

from mmcore import _native
from mmcore._caching import cached_property
from mmcore._types import Floats, Indices
from mmcore.mixture.m_step.prior import CovariancePrior
from mmcore.mixture.m_step.update import (
    MStep,
    MStepResult,
    apply_variance_floor,
    restore_fixed_parameters,
    satisfies_variance_floor,
)
from mmcore.mixture.parameters import (
    MixtureParameters,
    as_matrices,
    compute_inverse_cholesky,
    get_diagonals,
    symmetrize_covariances,
)
from mmcore.mixture.statistics import SufficientStatistics


@dataclass(frozen=True)
class RegularizedMStep(MStep):
    """An `MStep` for an objective that a collapsed component cannot maximize."""

    prior: CovariancePrior | None = None
    # Variances (d,), or a semi-definite matrix (d, d) if the covariances are matrices. Unlike the
    # numerical floor of `MStep`, it is expected to bind, and is not reported.
    covariance_floor: Floats | None = None
    # Features with one distribution in all components, which therefore don't affect assignments.
    shared_features: Indices | None = None

    def update(self, current: MixtureParameters, statistics: SufficientStatistics) -> MStepResult:
        """Return the parameters that increase the posterior, and the log prior of `current`."""
        proposed, log_prior = self.maximize_likelihood(current, statistics), 0.0
        if self.prior is not None:
            counts = np.ascontiguousarray(statistics.counts)
            log_prior = self.prior.shrink_covariances(current, counts, proposed.covariances)
        parameters, floored, _ = self.constrain(proposed, current)
        return MStepResult(parameters, floored, log_prior)

    def constrain(self, proposed: MixtureParameters, current: MixtureParameters) -> MStepResult:
        """Share the shared features, apply both floors and restore the fixed parameters."""
        if self.shared_features is not None:
            proposed = share_features(proposed, self.shared_features)
        if self.covariance_floor is None:
            return super().constrain(proposed, current)
        if self.fixed is None and satisfies_variance_floor(proposed, self._diagonal_bound):
            return MStepResult(proposed, [])
        parameters, floored, _ = super().constrain(proposed, current)
        if self.covariance_floor.ndim == 1:
            parameters = apply_variance_floor(parameters, self._diagonal_bound).parameters
        else:
            parameters = _apply_matrix_floor(parameters, self.covariance_floor)
        if self.fixed is not None:
            parameters = restore_fixed_parameters(parameters, current, self.fixed)
        return MStepResult(parameters, floored)

    @cached_property
    def _diagonal_bound(self) -> Floats:
        """Variances (d,) whose diagonal matrix is at least both floors."""
        assert self.covariance_floor is not None
        bound = self.covariance_floor
        if bound.ndim == 2:  # by Gershgorin's theorem, applied to the correlations
            stds = np.sqrt(bound.diagonal())
            bound = stds * (abs(bound) @ (1 / np.where(stds > 0, stds, np.inf)))
        if self.covariance_type == "spherical":
            bound = np.full_like(bound, bound.max())
        if self.get_variance_floor is None:
            return bound
        floor = self.get_variance_floor()
        return np.maximum(bound, floor.min() if self.covariance_type == "spherical" else floor)


def share_features(parameters: MixtureParameters, features: Indices) -> MixtureParameters:
    """Give `features` the mixture's overall moments, independently of the other features."""
    weights = parameters.weights / parameters.weights.sum()
    means, covariances = parameters.means.copy(), parameters.covariances.copy()
    mean = np.einsum("k,ki->i", weights, means[:, features])
    offsets = means[:, features] - mean
    means[:, features] = mean
    if parameters.is_full:
        block = np.s_[:, features[:, None], features]
        moments = covariances[block] + offsets[:, :, None] * offsets[:, None, :]
        covariances[:, features] = covariances[:, :, features] = 0
        covariances[block] = np.einsum("k,kij->ij", weights, moments)
    else:
        moments = covariances[:, features] + offsets**2
        covariances[:, features] = np.einsum("k,ki->i", weights, moments)
    return MixtureParameters(parameters.weights, means, covariances, parameters.n_threads)


def _apply_matrix_floor(parameters: MixtureParameters, floor: Floats) -> MixtureParameters:
    """Raise each covariance to `floor` along the generalized eigenvectors where it is smaller."""
    covariances = parameters.covariances
    _, log_determinants = compute_inverse_cholesky(covariances - floor, parameters.n_threads)
    indices = np.flatnonzero(~np.isfinite(log_determinants))
    if not len(indices):
        return parameters
    inverse_factors, covariances = parameters.inverse_cholesky[0][indices], covariances.copy()
    with _native.limit_blas_threads(len(floor)):
        ratios, axes = np.linalg.eigh(inverse_factors @ floor @ inverse_factors.mT)
        cholesky_factors = covariances[indices] @ inverse_factors.mT
        roots = cholesky_factors @ (axes * np.sqrt(np.maximum(ratios - 1, 0))[:, None, :])
        covariances[indices] = symmetrize_covariances(covariances[indices] + roots @ roots.mT)
    return replace(parameters, covariances=covariances)


def add_floors(floors: list[Floats], *, is_full: bool) -> Floats | None:
    """Return the sum of floors that are variances (d,) or matrices (d, d), or None if empty."""
    if not floors:
        return None
    convert = as_matrices if is_full and max(f.ndim for f in floors) == 2 else get_diagonals
    total: Floats = np.sum([convert(floor[None])[0] for floor in floors], axis=0)
    return total
