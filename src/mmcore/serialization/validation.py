"""Validation of loaded estimators.

A checksum can be recomputed, so loading checks every value that scoring uses, and bounds those
that set the size of an allocation. Each validator raises ValueError.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mmcore._types import Array
from mmcore._validation import check_count, check_finite
from mmcore.mixture import GaussianMixture, MixtureClassifier
from mmcore.mixture.base import BaseMixture
from mmcore.mixture.parameters import invert_covariances

if TYPE_CHECKING:
    from mmcore.fusion import Calibration
    from mmcore.neighbors import KNeighborsClassifier
    from mmcore.pca import PCA
    from mmcore.scoring.plda import PLDA

POSITIVE_RANGE = math.ulp(0), math.inf
_MAX_MAGNITUDE = 1e300
_MAX_UNFITTED_COMPONENTS = 2**20


def check_condition(condition: object, message: str) -> None:
    """Raise ValueError with `message` if `condition` is false."""
    if not condition:
        raise ValueError(message)


def check_array(
    owner: object, name: str, *shape: int | None, kinds: str = "f", max_abs: float = math.inf
) -> Array:
    """Return the array attribute `name`, after checking its dtype, shape and values.

    None in `shape` matches any length, and an empty `kinds` matches any dtype. Floats must be
    finite, with magnitudes of at most `max_abs`.
    """
    array = getattr(owner, name)
    if not isinstance(array, np.ndarray) or (kinds and array.dtype.kind not in kinds):
        raise ValueError(f"{name} is not an array of the expected dtype")
    if len(shape) != array.ndim or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {array.shape}, but {shape} is expected")
    if kinds == "f":
        check_finite(array, name)
        check_condition(array.dtype in (np.float32, np.float64), f"{name} has dtype {array.dtype}")
        magnitude = float(max(array.max(initial=0), -array.min(initial=0)))
        check_condition(magnitude <= max_abs, f"{name} has a magnitude above {max_abs:g}")
    return array


def check_indices(owner: object, name: str, length: int | None, start: int, stop: int) -> Array:
    """Return the integer vector attribute `name`, after checking that it is in [start, stop)."""
    indices = check_array(owner, name, length, kinds="i")
    check_condition(((start <= indices) & (indices < stop)).all(), f"{name} is out of range")
    return indices


def check_ranges(owner: object, **ranges: tuple[float, float]) -> None:
    """Check that each named attribute is a finite number in its closed range."""
    for name, (low, high) in ranges.items():
        value = getattr(owner, name)
        if not (
            isinstance(value, int | float) and low <= value <= high and abs(value) < _MAX_MAGNITUDE
        ):
            raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value!r}")


def check_types(owner: object, **types: Any) -> None:
    """Check that each named attribute is an instance of its type."""
    for name, expected_type in types.items():
        value = getattr(owner, name)
        check_condition(isinstance(value, expected_type), f"{name} is a {type(value).__name__}")


def _check_feature_count(model: Any) -> int:
    n_features = check_count(model.n_features_in_, "n_features_in_")
    if hasattr(model, "feature_names_in_"):
        check_array(model, "feature_names_in_", n_features, kinds="")
    return n_features


def validate_mixture(model: BaseMixture) -> None:
    """Check the shapes, the weights, and that the covariances are positive definite."""
    means = check_array(model, "means_", None, _check_feature_count(model))
    # This argument need not equal the fitted count, but it sizes the masks of fixed components.
    check_ranges(model, n_components=(1, max(len(means), _MAX_UNFITTED_COMPONENTS)))
    check_types(model, weights_=np.ndarray, covariances_=np.ndarray, fitted_with_errors_=bool)
    check_count(model.n_parameters_, "n_parameters_", 0)
    if hasattr(model, "n_samples_seen_"):
        check_ranges(model, n_samples_seen_=POSITIVE_RANGE)
    model._get_scoring_parameters()


def validate_mixture_classifier(model: MixtureClassifier) -> None:
    """Check that each class has a mixture over the same features."""
    check_types(model, mixtures_=list)
    classes = check_array(model, "classes_", len(model.mixtures_), kinds="")
    check_condition(len(classes), "classes_ is empty")
    for mixture in model.mixtures_:
        check_condition(isinstance(mixture, GaussianMixture), "mixtures_ must hold mixtures")
        check_array(mixture, "means_", None, _check_feature_count(model))


def validate_neighbors_classifier(model: "KNeighborsClassifier") -> None:
    """Check that each row has a class."""
    rows = check_array(model, "rows_", None, _check_feature_count(model))
    classes = check_array(model, "classes_", None, kinds="")
    check_indices(model, "row_classes_", len(rows), 0, len(classes))


def validate_pca(model: "PCA") -> None:
    """Check the shapes of the mean and the components."""
    n_features = _check_feature_count(model)
    check_array(model, "mean_", n_features)
    n_components = check_count(model.n_components_, "n_components_")
    check_array(model, "components_", n_components, n_features)


def validate_plda(model: "PLDA") -> None:
    """Check the shapes, and that both covariances and their sum are valid."""
    n_features = _check_feature_count(model)
    check_array(model, "mean_", n_features)
    within = check_array(model, "within_covariance_", n_features, n_features)
    between = check_array(model, "between_covariance_", n_features, n_features)
    invert_covariances(np.array([within], np.float64), "within_covariance_")
    # It may be singular, so a little of the total variance is added.
    margin = 1e-9 * np.diag(np.abs(between.diagonal()) + within.diagonal())
    invert_covariances(np.array([between + margin], np.float64), "between_covariance_")


def validate_calibration(model: "Calibration") -> None:
    """Check that there is a coefficient for each quality measure."""
    check_ranges(model, centre=(-math.inf, math.inf), spread=POSITIVE_RANGE)
    n_coefficients = 1 + check_array(model, "quality_range", 2, None).shape[1]
    check_array(model, "log_slope", n_coefficients)
    check_array(model, "threshold", n_coefficients)
