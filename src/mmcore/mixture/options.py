"""Validation of the arguments that several mixture estimators share."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmcore._validation import check_choice, check_count, check_non_negative
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.initialization.initializer import INIT_METHODS
from mmcore.mixture.parameters import COVARIANCE_TYPES


def check_em_options(estimator: Any) -> None:
    """Raise ValueError if a count, `tol`, `reg_covar` or a choice of `estimator` is invalid."""
    for name in ("n_components", "n_init", "verbose_interval"):
        check_count(getattr(estimator, name), name)
    for name in ("max_iter", "verbose"):
        check_count(getattr(estimator, name), name, 0)
    for name, value in ("tol", estimator.tol), ("reg_covar", estimator.reg_covar):
        if not isinstance(value, str) or value != "auto":
            check_non_negative(value, f"{name}, unless 'auto',")
    check_choice(estimator.covariance_type, "covariance_type", COVARIANCE_TYPES)
    check_choice(estimator.init_params, "init_params", INIT_METHODS)


def scale_fractional_weights(dataset: Dataset) -> Dataset:
    """Return a validated dataset whose weights sum to at least Kish's effective sample size.

    A penalty or a prior counts rows, and would outweigh normalized weights. Counts are unchanged.
    """
    if dataset.weights is None or dataset.summary.has_integer_weights:
        return dataset
    total_weight = dataset.summary.total_weight
    effective_size = 1 / dataset.map_reduce(partial(_sum_squared_fractions, total_weight))
    if effective_size <= total_weight:
        return dataset
    weights = dataset.weights.astype(np.float64) / total_weight * effective_size
    return replace(dataset, weights=weights, cached_summary=None).validate_values()


def _sum_squared_fractions(total_weight: float, chunk: Dataset) -> float:
    return float(np.square(np.asarray(chunk.weights, np.float64) / total_weight).sum())
