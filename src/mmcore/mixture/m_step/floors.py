"""Covariance floors from what the data can resolve: its rounding, and its errors."""

import numpy as np

from mmcore import _native
from mmcore._types import Floats
from mmcore.mixture.data.dataset import Dataset, broadcast_rows
from mmcore.mixture.settings import SETTINGS


def compute_resolution_floor(
    points: Floats, weights: Floats, resolutions: Floats, *, is_full: bool
) -> Floats:
    """Return the rounding covariance of discrete features, (d, d) if `is_full` and otherwise (d,).

    A feature recorded in steps of h has a rounding variance of h**2 / 12. The floor is reduced to
    at most `max_resolution_floor` times the covariance of all `points`, so that it never binds on
    one component.
    """
    residuals, variances = _center_points(points, weights)
    rounding_variances = resolutions**2 / 12
    if not is_full:
        return np.minimum(rounding_variances, SETTINGS.max_resolution_floor * variances)
    stds = np.sqrt(np.where(variances > 0, variances, 1))
    residuals /= stds
    features = np.flatnonzero(resolutions)
    roots = np.sqrt(rounding_variances[features])
    floor = np.zeros((len(stds), len(stds)))
    with _native.limit_product_threads(max(points.shape) * len(stds) ** 2):
        correlations = residuals.T @ residuals + 1e-10 * np.eye(len(stds))
        precision = np.linalg.inv(correlations)[features[:, None], features]
        scales = roots / stds[features]
        ratios, axes = np.linalg.eigh(
            precision * np.outer(scales, scales) / SETTINGS.max_resolution_floor
        )
        factors = roots[:, None] * axes / np.sqrt(np.maximum(ratios, 1))
        floor[features[:, None], features] = factors @ factors.T
    return floor


@np.errstate(all="ignore")
def compute_error_floor(
    sample: Dataset, points: Floats, n_rows: float, n_components: int
) -> Floats:
    """Return the smallest covariance that the errors let a fit distinguish from zero.

    From rows with error variances u, a variance s has the standard error
    ``sqrt(2 / sum((s + u) ** -2))``. The floor is the s that equals a multiple of its standard
    error. It is a matrix (d, d) if the errors are correlated, and otherwise (d,).

    Parameters
    ----------
    sample : Dataset
        Sampled rows with errors and weights, in memory.
    points : ndarray of shape (m, d)
        The same rows, complete and in the model's space.
    n_rows : float
        The number of rows in the full dataset.
    n_components : int
    """
    errors, weights = broadcast_rows(sample.errors, len(sample)), sample.weights
    assert errors is not None
    weights = np.ones(len(sample)) if weights is None else weights
    has_matrices = errors.shape[2] > 1
    error_variances = errors.diagonal(0, 1, 2) if has_matrices else errors[:, :, 0]
    error_variances = np.where(np.isnan(sample.values), np.inf, error_variances)
    if sample.projection is not None:
        squares = sample.projection**2
        precisions = np.where(squares > 0, squares / error_variances[:, :, None], 0)
        error_variances = 1 / precisions.sum(axis=1)
    variances = _center_points(points, weights)[1]
    ratios = error_variances / variances
    row_counts = weights * (max(n_rows, 16) / weights.sum())
    # The smallest of several estimated variances is biased low, and more so the more there are.
    factor = SETTINGS.error_floor_factor * min(len(variances), 5) ** 1.3
    floor = np.ones(len(variances))
    for _ in range(12):
        information = np.einsum("n,nd->d", row_counts, (floor + ratios) ** -2)
        floor = np.minimum(factor * np.sqrt(2 / information), floor)
    is_noisy = (ratios > 0) & (ratios < np.inf)
    floor = np.where(is_noisy.any(axis=0) & (floor > 0), floor, 0)
    # Rows along one line determine its slope, which a floor across the line would tilt.
    if n_components == 1 and _is_line(points, weights / (1 + ratios.clip(max=1e9).sum(axis=1))):
        floor = np.minimum(floor, SETTINGS.max_line_floor)
    floor *= variances
    if not has_matrices or sample.projection is not None:
        return floor
    sigmas = np.sqrt(np.where(is_noisy, error_variances, np.inf))
    row_correlations = np.nan_to_num(errors / sigmas[:, :, None] / sigmas[:, None, :])
    sums = np.einsum("n,nij->ij", weights, row_correlations)
    scales = np.sqrt(floor / np.where(sums.diagonal() > 0, sums.diagonal(), np.inf))
    matrix: Floats = 0.5 * (sums + sums.T) * np.outer(scales, scales)
    return matrix


def _center_points(points: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return residuals whose Gram matrix is the weighted covariance, and its diagonal."""
    probabilities = weights / weights.sum()
    residuals = points - points[0]
    residuals -= np.einsum("n,nd->d", probabilities, residuals)
    residuals *= np.sqrt(probabilities)[:, None]
    return residuals, np.einsum("nd,nd->d", residuals, residuals)


def _is_line(points: Floats, weights: Floats) -> bool:
    """Return whether every feature is strongly correlated with the first."""
    residuals, variances = _center_points(points, weights)
    covariances = np.einsum("n,nd->d", residuals[:, 0], residuals)
    return len(variances) > 1 and bool((covariances**2 > 0.5 * variances[0] * variances).all())
