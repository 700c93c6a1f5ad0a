"""Diagnostics of a fit: the error scale test and the convergence warnings."""

import math
import warnings

import numpy as np

from mmcore._estimator import ConvergenceWarning, get_sklearn_compatible_class
from mmcore._types import Floats, Indices
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.em.loop import EMResult
from mmcore.mixture.m_step.regularized import RegularizedMStep
from mmcore.mixture.m_step.update import MStep
from mmcore.mixture.parameters import get_diagonals

SIGNIFICANCE_LEVEL = 1e-6  # bounds the probability that correct errors fail `check_error_scale`
MAX_REDUCED_CHI_SQUARE = 0.75  # slightly overestimated errors pass at any sample size
MAX_ERROR_RATIO = 10  # of the median error variance to the variance; noisy MFCCs reach about 4
STANDARDIZED_TOLERANCE = 0.2  # on a subsample's mean of 0 and variance of 1
SENTINEL_VARIANCE_RATIO = 100  # to the lower quartile; a larger error may mark a missing value
MAX_LISTED_ROWS = 20


def check_error_scale(subsample: Dataset, *, warn_only: bool) -> None:
    """Raise ValueError, or warn, if a feature varies significantly less than its errors alone.

    That is the result of scaling `X` but not `error_covariance`. A feature is tested if most of its
    error variances exceed its total variance. Approximate errors, such as those of enhanced speech,
    do so moderately in some features. So the excess must also be in every feature, in a
    standardized feature, or above `MAX_ERROR_RATIO`.

    `subsample` has error variances of shape (n_rows, n_features, 1), and NaN for missing values.
    """
    assert subsample.errors is not None
    values, error_variances = subsample.values, subsample.errors[:, :, 0]
    is_observed = ~np.isnan(values)
    with np.errstate(all="ignore"):
        counts = is_observed.sum(axis=0)
        means = np.where(is_observed, values, 0).sum(axis=0) / counts
        residuals = values - means
        variances = np.where(is_observed, residuals**2, 0).sum(axis=0) / counts
    exceeds_variance = is_observed & (error_variances > variances)
    log_level = math.log(SIGNIFICANCE_LEVEL / values.size)  # Bonferroni: features and thresholds
    is_candidate = 2 * exceeds_variance.sum(axis=0) > counts
    for feature in np.flatnonzero(is_candidate):
        errors, variance = error_variances[:, feature], variances[feature]
        lower_quartile, median = np.quantile(errors[is_observed[:, feature]], [0.25, 0.5])
        is_standardized = max(abs(means[feature]), abs(variance - 1)) < STANDARDIZED_TOLERANCE
        if not (is_candidate.all() or is_standardized or median / MAX_ERROR_RATIO > variance):
            continue
        max_error = SENTINEL_VARIANCE_RATIO * lower_quartile
        is_tested = exceeds_variance[:, feature] & (errors <= max_error)
        if _compute_log_p_value(residuals[is_tested, feature], errors[is_tested]) > log_level:
            continue
        message = (
            f"error_covariance is too large for X: feature {feature} has a total variance of "
            f"{variance:.3g}, but a median error variance of "
            f"{median:.3g}. The errors must be variances in "
            "the squared units of X, and a scaler in a Pipeline does not scale them"
        )
        if not warn_only:
            raise ValueError(f"{message}. To fit anyway, set reg_covar to a number")
        warnings.warn(message, get_sklearn_compatible_class(ConvergenceWarning), stacklevel=3)
        return


def _compute_log_p_value(residuals: Floats, error_variances: Floats) -> float:
    """Return the Chernoff bound on the log probability of a chi-square statistic this small.

    With correct errors, the statistic is stochastically at least chi-square with n - 1 degrees of
    freedom, whatever the noise-free values. Repeated values are not independent, and count once.
    """
    residuals, indices = np.unique(residuals, return_index=True)
    degrees_of_freedom = len(residuals) - 1
    if degrees_of_freedom < 1:
        return 0.0
    reduced_chi_square = float((residuals**2 / error_variances[indices]).sum()) / degrees_of_freedom
    if not 0 < reduced_chi_square < MAX_REDUCED_CHI_SQUARE:
        return 0.0
    return degrees_of_freedom / 2 * (math.log(reduced_chi_square) + 1 - reduced_chi_square)


def warn_about_fit(result: EMResult, m_step: MStep, *, max_iter: int) -> None:
    """Warn about non-convergence (unless `max_iter` is 0), floored variances and zero weights."""
    messages = []
    if max_iter and not result.converged:
        messages.append(f"the fit did not converge in max_iter={max_iter} updates")
    if (floored := result.floored_components) and m_step.get_variance_floor is not None:
        min_variances = result.parameters.variances[floored].min(axis=0)
        cause = "they have too few rows, or some features are collinear"
        if features := np.flatnonzero(
            min_variances <= 1.001 * m_step.get_variance_floor()
        ).tolist():
            cause = f"their rows have almost no variance, beyond any errors, in features {features}"
        messages.append(f"the covariances of components {floored} were floored: {cause}")
    elif isinstance(m_step, RegularizedMStep) and m_step.covariance_floor is not None:
        floor = get_diagonals(m_step.covariance_floor[None])
        is_point = (result.parameters.variances <= 1.01 * floor).all(axis=1)
        if points := np.flatnonzero(is_point).tolist():
            messages.append(
                f"the covariances of components {points} were floored in every feature: their "
                "rows vary by less than the data can resolve, or than variance_floor"
            )
    if empty := np.flatnonzero(result.parameters.weights < 1e-200).tolist():
        messages.append(f"components {empty} have zero weight: reduce n_components")
    for message in messages:
        warnings.warn(message, get_sklearn_compatible_class(ConvergenceWarning), stacklevel=3)


def warn_about_outliers(row_indices: Indices, remedy: str | None = "covariance_prior=None") -> None:
    """Warn that the rows were left out of the fit, unless there are none."""
    if not len(row_indices):
        return
    listed = ", ".join(map(str, row_indices[:MAX_LISTED_ROWS].tolist()))
    if len(row_indices) > MAX_LISTED_ROWS:
        listed += f", and {len(row_indices) - MAX_LISTED_ROWS} more"
    message = (
        f"rows [{listed}] are gross outliers and were left out of the fit: see outlier_indices_"
    )
    if remedy:
        message += f", or set {remedy} to include them"
    warnings.warn(message, get_sklearn_compatible_class(ConvergenceWarning), stacklevel=3)
