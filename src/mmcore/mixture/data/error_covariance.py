"""Error covariances from the error bars and correlations that catalogues list."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats
from mmcore._validation import as_numeric_array, check_2d_shape
from mmcore.mixture.data.units import compute_unit_scale, extract_unit


def covariance_from_errors(sigmas: ArrayLike, correlations: ArrayLike | None = None) -> Floats:
    """Turn standard deviations and correlations into an ``error_covariance``.

    Parameters
    ----------
    sigmas : array_like of shape (n_samples, n_features)
        Standard deviations, in the units of the data. Infinity marks a missing value, and NaN
        is allowed where the value is missing.
    correlations : array_like, optional
        Matrices of shape (n_samples, n_features, n_features), or their upper triangles row by
        row, of shape (n_samples, n_features * (n_features - 1) / 2): for three features, the
        pairs (0, 1), (0, 2) and (1, 2). A leading 1 shares them among the rows.

    Returns
    -------
    ndarray of shape (n_samples, n_features, n_features) or (n_samples, n_features)
        Covariance matrices or, without correlations, variances. If `sigmas` has an astropy unit,
        this is a ``Quantity`` in its square, which `fit` converts to the unit of ``X``.

    Examples
    --------
    >>> covariance_from_errors([[1.0, 2.0]], [[0.5]])
    array([[[1., 1.],
            [1., 4.]]])
    """
    sigmas, unit = extract_unit(sigmas, "sigmas")
    deviations = as_numeric_array(sigmas, "sigmas").astype(np.float64)
    check_2d_shape(deviations.shape, "sigmas")
    _reject_rows(deviations < 0, "sigmas holds a negative value")
    if correlations is None:
        covariances: Floats = deviations**2
    else:
        diagonal = range(deviations.shape[1])
        finite_deviations = np.where(np.isinf(deviations), 0, deviations)
        outer_products = finite_deviations[:, :, None] * finite_deviations[:, None, :]
        covariances = _parse_correlations(correlations, *deviations.shape) * outer_products
        covariances[:, diagonal, diagonal] = deviations**2
    if unit is not None:
        covariances = covariances * unit**2
    return covariances


def _parse_correlations(correlations: ArrayLike, n_samples: int, n_features: int) -> Array:
    """Return validated correlation matrices, of shape (n_samples or 1, n_features, n_features)."""
    correlations, unit = extract_unit(correlations, "correlations")
    values = as_numeric_array(correlations, "correlations")
    if unit is not None:
        values = values * compute_unit_scale(unit, "", "correlations")
    rows, columns = np.triu_indices(n_features, 1)
    shapes = [(n_features, n_features), (len(rows),)]
    if values.ndim == 1 and n_features == 2:
        values = values[:, None]
    if values.shape[1:] not in shapes or len(values) not in (1, n_samples):
        expected = " or ".join(str((n_samples, *shape)) for shape in shapes)
        raise ValueError(f"correlations must have shape {expected}, not {values.shape}")
    _reject_rows(abs(values) > 1 + 1e-6, "correlations holds a value outside -1 to 1")
    if values.ndim == 3:
        diagonals = values.diagonal(0, 1, 2)
        _reject_rows(abs(diagonals - 1) > 1e-6, "correlations has a diagonal other than 1")
        return values
    matrices = np.ones((len(values), n_features, n_features))
    matrices[:, rows, columns] = matrices[:, columns, rows] = values
    return matrices


def _reject_rows(is_invalid: Array, message: str) -> None:
    if is_invalid.any():
        raise ValueError(f"{message} in row {np.argwhere(is_invalid)[0, 0]}")
