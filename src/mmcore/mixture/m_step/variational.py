"""The variational M step, for Dirichlet and Gaussian-Wishart priors (Bishop, 2006, section 10.2).

The variational E step is the ordinary one under modified weights, so it runs on the same kernels.
With errors that still holds, for a posterior that is joint in each row's component and true value.
Tied, diagonal and spherical covariances follow scikit-learn's conventions.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, digamma, gammaln

from mmcore._types import Floats, Indices
from mmcore.mixture.m_step.regularized import share_features
from mmcore.mixture.m_step.update import MStep, MStepResult
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.statistics import SufficientStatistics

WEIGHT_PRIOR_TYPES = ("dirichlet_process", "dirichlet_distribution")


class VariationalPrior(NamedTuple):
    """The hyperparameters that all components share."""

    is_process: bool  # a stick-breaking prior on the weights, and not a Dirichlet distribution
    weight_concentration: float
    mean_precision: float
    mean: Floats  # (d,)
    degrees_of_freedom: float
    covariance: Floats  # (d, d) or (d,): the inverse of the Wishart scale


class VariationalPosterior(NamedTuple):
    """The posterior, apart from the means and the inverse expected precisions."""

    weight_concentration: Floats  # (2, k) of Beta distributions for a process, otherwise (k,)
    mean_precision: Floats  # (k,)
    degrees_of_freedom: Floats  # (k,)

    def compute_expected_weights(self) -> Floats:
        """Return the posterior mean of the weights."""
        weights = self.weight_concentration
        if weights.ndim == 2:
            fractions, remainders = weights / weights.sum(axis=0)
            weights = fractions * np.cumprod(np.append(1, remainders[:-1]))
        return weights / float(weights.sum())

    def compute_e_step_weights(self, n_features: int) -> tuple[Floats, float]:
        """Return the normalized weights of the variational E step, and the log of their sum."""
        concentration, degrees = self.weight_concentration, self.degrees_of_freedom
        log_weights = digamma(concentration) - digamma(concentration.sum(axis=0))
        if concentration.ndim == 2:
            log_weights, log_remainders = log_weights
            log_weights[1:] += log_remainders[:-1].cumsum()
        log_weights += 0.5 * (
            digamma(0.5 * (degrees[:, None] - np.arange(n_features))).sum(axis=1)
            - n_features * (np.log(0.5 * degrees) + 1 / self.mean_precision)
        )
        weights = np.exp(log_weights - (maximum := log_weights.max()))
        return weights / (total := weights.sum()), float(maximum) + math.log(total)


@dataclass
class VariationalMStep:
    """Returns parameters with the E step's weights, and keeps the rest of the last posterior."""

    prior: VariationalPrior
    base: MStep  # for the covariance type, `reg_covar` and the floor
    shared_features: Indices | None = None  # with one distribution in all components
    rounding_variances: Floats | float = 0  # (d,): of a value within the step of a discrete feature
    posterior: VariationalPosterior | None = None
    lower_bound: float = -math.inf  # of `posterior`, without the terms that are constant

    def update(self, current: MixtureParameters, statistics: SufficientStatistics) -> MStepResult:
        """Update the posterior. The result's `log_prior` completes the lower bound."""
        prior, pooled = self.prior, statistics
        added_variances = np.full(
            current.means.shape[1], self.base.reg_covar + self.rounding_variances, float
        )
        if self.shared_features is not None:
            added_variances[self.shared_features] = self.base.reg_covar
            pooled = _pool_features(current, statistics, self.shared_features)
        log_likelihood, counts, first_order, second_order = pooled
        k, d = current.means.shape
        mean_precision = prior.mean_precision + counts
        offsets = prior.mean - current.means
        shifts = (prior.mean_precision * offsets + first_order) / mean_precision[:, None]
        scatters = second_order + prior.mean_precision * _square(offsets, current)
        scatters -= _square(shifts * np.sqrt(mean_precision)[:, None], current)
        if added_variances.any():
            identity = np.eye(d) if current.is_full else np.ones(d)
            scatters += np.multiply.outer(counts, added_variances * identity)
        degrees = prior.degrees_of_freedom + counts
        if self.base.covariance_type == "tied":
            scatters[:], degrees[:] = scatters.mean(axis=0), degrees.mean()
        elif self.base.covariance_type == "spherical":
            scatters[:] = scatters.mean(axis=1, keepdims=True)
        scatters += prior.covariance
        scatters /= degrees[:, None, None] if current.is_full else degrees[:, None]

        concentration = prior.weight_concentration + counts
        if prior.is_process:
            concentration = np.full((2, k), prior.weight_concentration)
            concentration[0] = 1 + counts
            concentration[1, :-1] += counts[:0:-1].cumsum()[::-1]
        posterior = VariationalPosterior(concentration, mean_precision, degrees)
        weights, _ = posterior.compute_e_step_weights(d)
        proposed = MixtureParameters(weights, current.means + shifts, scatters, current.n_threads)
        result = self.constrain(proposed, current)
        entropy = log_likelihood - _compute_expected_log_density(current, statistics)
        self.lower_bound = entropy + _compute_log_normalizer(posterior, result.parameters)
        self.posterior = posterior
        return result._replace(log_prior=self.lower_bound - log_likelihood)

    def constrain(self, proposed: MixtureParameters, current: MixtureParameters) -> MStepResult:
        """Apply the numerical floor."""
        return self.base.constrain(proposed, current)


def merge_components(
    parameters: MixtureParameters, counts: Floats, pair: tuple[int, int]
) -> MixtureParameters:
    """Give the first component of `pair` the moments of both, and the second zero weight."""
    indices, weights = list(pair), parameters.weights.copy()
    means, covariances = parameters.means.copy(), parameters.covariances.copy()
    fractions = counts[indices] / counts[indices].sum()
    mean = fractions @ means[indices]
    moments = covariances[indices] + _square(means[indices] - mean, parameters)
    means[pair[0]], covariances[pair[0]] = mean, np.einsum("k,k...->...", fractions, moments)
    weights[indices] = weights[indices].sum(), 0
    return replace(parameters, weights=weights, means=means, covariances=covariances)


def _pool_features(
    current: MixtureParameters, statistics: SufficientStatistics, features: Indices
) -> SufficientStatistics:
    """Return statistics in which `features` have their overall moments in every component."""
    counts = np.maximum(statistics.counts, 1e-100)
    shifts = statistics.first_order / counts[:, None]
    covariances = (statistics.second_order.T / counts).T - _square(shifts, current)
    shared = share_features(
        MixtureParameters(counts, current.means + shifts, covariances), features
    )
    shifts[:, features] = (shared.means - current.means)[:, features]
    second_order = ((shared.covariances + _square(shifts, current)).T * counts).T
    return statistics._replace(first_order=shifts * counts[:, None], second_order=second_order)


def _square(vectors: Floats, parameters: MixtureParameters) -> Floats:
    """Return outer products or squares, shaped like the covariances."""
    return vectors[:, :, None] * vectors[:, None, :] if parameters.is_full else vectors * vectors


def _compute_expected_log_density(
    parameters: MixtureParameters, statistics: SufficientStatistics
) -> float:
    """Return the expectation of log(weight * density) of the noise-free rows."""
    log_weights = np.log(np.maximum(parameters.weights, math.ulp(0)))
    log_normalizers = parameters.inverse_cholesky[1] + parameters.means.shape[1] * math.log(
        math.tau
    )
    squared_distances = (parameters.compute_precisions() * statistics.second_order).sum()
    return float(
        statistics.counts @ (log_weights - 0.5 * log_normalizers) - 0.5 * squared_distances
    )


def _compute_log_normalizer(
    posterior: VariationalPosterior, parameters: MixtureParameters
) -> float:
    """Return the log of the product of the posterior's normalizing constants."""
    concentration, mean_precision, degrees = posterior
    d = parameters.means.shape[1]
    if concentration.ndim == 2:
        weight_term = betaln(*concentration).sum()
    else:
        weight_term = gammaln(concentration).sum() - gammaln(concentration.sum())
    log_determinants = parameters.inverse_cholesky[1] + d * np.log(0.5 * degrees)
    wishart_term = gammaln(0.5 * (degrees[:, None] - np.arange(d))).sum()
    wishart_term -= 0.5 * degrees @ log_determinants
    return float(weight_term + wishart_term - 0.5 * d * np.log(mean_precision).sum())
