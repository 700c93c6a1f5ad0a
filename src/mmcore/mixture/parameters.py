"""Mixture parameters, their validation and their inverse Cholesky factors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmcore import _native
from mmcore._caching import cached_property
from mmcore._types import Array, Floats
from mmcore._validation import as_finite_array, as_numeric_array, check_choice

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


class NotPositiveDefiniteError(ValueError):
    """A covariance is not symmetric and positive definite."""


@dataclass(frozen=True)
class MixtureParameters:
    """Weights (k,), means (k, d), and covariances (k, d, d) or variances (k, d).

    Tied and spherical covariances are expanded to these shapes; only the M step constrains them.
    The arrays are C-contiguous float64, and are never modified.
    """

    weights: Floats
    means: Floats
    covariances: Floats
    n_threads: int | None = 1  # for the Cholesky factorization and the M step

    @property
    def is_full(self) -> bool:
        """Whether the covariances are matrices."""
        return self.covariances.ndim == 3

    @property
    def variances(self) -> Floats:
        """The covariances' diagonals, (k, d)."""
        return get_diagonals(self.covariances)

    @cached_property
    def inverse_cholesky(self) -> tuple[Floats, Floats]:
        """The whitening matrices and log determinants from `compute_inverse_cholesky`.

        Raises `NotPositiveDefiniteError` if a covariance cannot be factorized.
        """
        inverse_factors, log_determinants = compute_inverse_cholesky(
            self.covariances, self.n_threads
        )
        if not math.isfinite(sum(log_determinants.tolist())):
            component = np.flatnonzero(~np.isfinite(log_determinants))[0]
            raise NotPositiveDefiniteError(
                f"the covariance of component {component} is not symmetric and positive definite"
            )
        return inverse_factors, log_determinants

    def compute_precisions(self) -> Floats:
        """Return the inverse covariances, shaped like the covariances."""
        inverse_factors = self.inverse_cholesky[0]
        if not self.is_full:
            return inverse_factors**2
        with _native.limit_blas_threads(inverse_factors.shape[1]):
            return inverse_factors.mT @ inverse_factors

    def compute_marginal(self, features: Array) -> "MixtureParameters":
        """Return the marginal distribution of the features with the given indices."""
        covariances = self.covariances.take(features, axis=1)
        if self.is_full:
            covariances = covariances.take(features, axis=2)
        return MixtureParameters(self.weights, self.means.take(features, axis=1), covariances)


def select_thread_count(covariances: Floats, n_threads: int | None) -> int:
    """Return the thread count for a kernel over `covariances`: 1 if they are small."""
    return _native.get_thread_count(n_threads) if covariances.size > 8000 else 1


def compute_inverse_cholesky(covariances: Floats, n_threads: int | None) -> tuple[Floats, Floats]:
    """Return lower-triangular (or diagonal) W with W S W' = I, and log det S for each S.

    The log determinant isn't finite where S isn't symmetric and positive definite.
    """
    if covariances.ndim == 2:
        return _compute_inverse_stds(covariances)
    shape = covariances.shape
    # The kernel's typed memoryview raises ValueError for a wrong dtype or layout.
    if len(shape) != 3 or shape[1] != shape[2] or 0 in shape:
        raise ValueError(
            f"covariances must have shape (n_components, n_features, n_features), not {shape}"
        )
    inverse_factors, log_determinants = np.empty(shape), np.empty(shape[0])
    n_threads = select_thread_count(covariances, n_threads)
    _native.cholesky.compute_inverse_cholesky(
        covariances, inverse_factors, log_determinants, n_threads
    )
    return inverse_factors, log_determinants


@np.errstate(all="ignore")
def _compute_inverse_stds(variances: Floats) -> tuple[Floats, Floats]:
    return np.reciprocal(np.sqrt(variances)), np.add.reduce(np.log(variances), 1)


def get_diagonals(covariances: Floats) -> Floats:
    """Return the variances (k, d) of either matrices or variances."""
    return covariances.diagonal(0, 1, 2) if covariances.ndim == 3 else covariances


def as_matrices(covariances: Floats) -> Floats:
    """Return the matrices (k, d, d) of either matrices or variances."""
    if covariances.ndim == 3:
        return covariances
    return covariances[:, :, None] * np.eye(covariances.shape[1])


def symmetrize_covariances(covariances: Floats) -> Floats:
    """Return matrices averaged with their transposes, or variances unchanged."""
    return 0.5 * (covariances + covariances.mT) if covariances.ndim == 3 else covariances


def compact_covariances(covariances: Floats, covariance_type: str) -> Floats:
    """Return a copy of expanded covariances in scikit-learn's shape for `covariance_type`."""
    index: Any = {"tied": np.s_[0], "spherical": np.s_[:, 0]}.get(covariance_type, np.s_[:])
    return np.array(covariances[index])


def validate_covariances(
    values: ArrayLike, name: str, covariance_type: str, shape: tuple[int, ...]
) -> Floats:
    """Check covariances in scikit-learn's shape for `covariance_type`, and expand them."""
    k, d = shape
    shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
    covariances = as_finite_array(values, name, shapes[covariance_type])
    if covariance_type == "tied":
        return np.repeat(covariances[None], k, axis=0)
    if covariance_type == "spherical":
        return np.repeat(covariances[:, None], d, axis=1)
    return covariances


def invert_covariances(covariances: Floats, name: str) -> Floats:
    """Return the inverses of expanded covariances or precisions."""
    try:
        return MixtureParameters(np.empty(0), np.empty(0), covariances).compute_precisions()
    except NotPositiveDefiniteError:
        raise ValueError(f"{name} must be symmetric and positive definite") from None


def validate_weights(values: ArrayLike, name: str, n_components: int) -> Floats:
    """Return a float64 copy of mixture weights, which must be non-negative and sum to 1."""
    weights = as_finite_array(values, name, (n_components,))
    if weights.min() < 0 or abs(weights.sum() - 1) > 1e-6:
        raise ValueError(
            f"{name} must be at least 0 and sum to 1, but their sum is {weights.sum()}"
        )
    return weights


def validate_parameters(
    weights: ArrayLike, means: ArrayLike, covariances: ArrayLike, covariance_type: str
) -> MixtureParameters:
    """Validate and copy user-supplied parameters, with covariances in scikit-learn's shape."""
    check_choice(covariance_type, "covariance_type", COVARIANCE_TYPES)
    shape = as_numeric_array(means, "means").shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"means must have shape (n_components, n_features), not {shape}")
    parameters = MixtureParameters(
        validate_weights(weights, "weights", shape[0]),
        as_finite_array(means, "means", shape),
        validate_covariances(covariances, "covariances", covariance_type, shape),
    )
    _ = parameters.inverse_cholesky
    return parameters
