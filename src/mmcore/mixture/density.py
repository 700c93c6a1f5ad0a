"""The log density of one Gaussian."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Floats
from mmcore._validation import as_numeric_array, check_finite
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.data.units import convert_to_unit, extract_unit
from mmcore.mixture.e_step.accumulate import NonFiniteDensityError, score_rows
from mmcore.mixture.parameters import MixtureParameters, NotPositiveDefiniteError

_UNIT_WEIGHT = np.ones(1)


def logpdf(
    X: ArrayLike,
    mean: ArrayLike,
    covariance: ArrayLike,
    *,
    error_covariance: ArrayLike | None = None,
) -> Floats:
    """Return the log density of each row under one Gaussian.

    Parameters
    ----------
    X : array_like of shape (n_samples, n_features)
        NaN is a missing value. A 1-D array is one sample or, if n_features is 1, many samples.
    mean : array_like of shape (n_features,)
    covariance : array_like of shape (n_features, n_features) or (n_features,), or float
        A positive-definite matrix, or variances, in the squared units of `X`.
    error_covariance : array_like or float, optional
        As for `GaussianMixture.fit`. It is added to `covariance` for each row.

    Returns
    -------
    ndarray of shape (n_samples,)
        Natural logarithms.

    Examples
    --------
    >>> logpdf([[0.0, 0.0]], [0.0, 0.0], [[1.0, 0.0], [0.0, 1.0]]).round(4)
    array([-1.8379])
    """
    X, unit = extract_unit(X, "X")
    mean_vector = np.ascontiguousarray(convert_to_unit(mean, unit, "mean"), np.float64)
    squared_unit = None if unit is None else unit**2
    covariance_array = convert_to_unit(covariance, squared_unit, "covariance")
    covariance_array = np.ascontiguousarray(covariance_array, np.float64)
    n_features = len(mean_vector)
    if mean_vector.ndim != 1 or n_features == 0:
        raise ValueError(f"mean must have shape (n_features,), not {mean_vector.shape}")
    if covariance_array.size == 1 and np.ndim(covariance) == 0:
        covariance_array = np.repeat(covariance_array, n_features)
    if covariance_array.shape not in ((n_features, n_features), (n_features,)):
        raise ValueError(
            f"covariance must have shape ({n_features}, {n_features}) or ({n_features},), "
            f"not {covariance_array.shape}"
        )
    if getattr(X, "ndim", 0) < 2:  # a scalar, a 1-D array or a nested list
        X = as_numeric_array(X, "X")
        if X.ndim < 2:
            X = X.reshape((-1, 1) if n_features == 1 else (1, -1))
    if unit is not None and error_covariance is not None:
        error_covariance = convert_to_unit(error_covariance, squared_unit, "error_covariance")
    dataset = create_dataset(X, error_covariance)
    if dataset.n_features != n_features:
        raise ValueError(f"X has {dataset.n_features} features, but mean has {n_features}")
    gaussian = MixtureParameters(_UNIT_WEIGHT, mean_vector[None], covariance_array[None])
    try:
        _ = gaussian.inverse_cholesky
        return score_rows(dataset, gaussian, "log_densities")[0]
    except NotPositiveDefiniteError:
        check_finite(covariance_array, "covariance")
        raise ValueError("covariance must be symmetric and positive definite") from None
    except NonFiniteDensityError:
        check_finite(mean_vector, "mean")
        raise
