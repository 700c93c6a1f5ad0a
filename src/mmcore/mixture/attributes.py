"""The fitted attributes of a mixture, kept consistent when a user assigns or mutates them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmcore._estimator import Estimator
from mmcore._types import Array, Floats
from mmcore._validation import as_finite_array, as_numeric_array, check_count
from mmcore.mixture.parameters import MixtureParameters, compact_covariances, validate_parameters

_ARRAY_ATTRIBUTES = ("weights_", "means_", "covariances_")
_OPTIONAL_ATTRIBUTES = ("observed_fraction_", "selection_results_")  # a later fit outdates them


class MixtureAttributes(Estimator):
    """Converts between the public, mutable attributes and immutable `MixtureParameters`.

    Every use of the model goes through `_get_parameters`, which compares the attributes with a
    cached copy and validates them again if they differ.
    """

    n_components: int
    covariance_type: str
    covariance_type_: str
    weights_: Floats
    means_: Floats
    covariances_: Floats
    fitted_with_errors_: bool

    @property
    def precisions_(self) -> Floats:
        """The inverse covariances, shaped like ``covariances_``. Assignable, but not in place."""
        return self._create_read_only_copy(self._get_parameters().compute_precisions())

    @precisions_.setter
    def precisions_(self, values: ArrayLike) -> None:
        precisions = _as_finite_copy(values, "precisions_")
        if self._has_covariance_matrices():
            try:
                self.covariances_ = np.linalg.inv(precisions)
            except np.linalg.LinAlgError:
                raise ValueError("precisions_ must be symmetric and positive definite") from None
        elif (precisions > 0).all():
            self.covariances_ = 1 / precisions
        else:
            raise ValueError(f"precisions_ must be positive, but its minimum is {precisions.min()}")

    @property
    def precisions_cholesky_(self) -> Floats:
        """Upper-triangular P with P P' the precision. Assignable, but not in place."""
        factors = self._get_parameters().inverse_cholesky[0]
        return self._create_read_only_copy(factors.mT if factors.ndim == 3 else factors)

    @precisions_cholesky_.setter
    def precisions_cholesky_(self, values: ArrayLike) -> None:
        factors = _as_finite_copy(values, "precisions_cholesky_")
        self.precisions_ = factors @ factors.mT if self._has_covariance_matrices() else factors**2

    @property
    def n_parameters_(self) -> int:
        """The number of free parameters of the current model."""
        self._get_parameters()
        return self._get_parameter_count()

    @n_parameters_.setter
    def n_parameters_(self, count: int) -> None:
        vars(self)["n_parameters_"] = check_count(count, "n_parameters_", 0)

    def __sklearn_is_fitted__(self) -> bool:
        attributes = vars(self)
        return "weights_" in attributes and "means_" in attributes and "covariances_" in attributes

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parameter_cache"}

    def _check_fitted(self) -> None:
        self._get_parameters()
        self.fitted_with_errors_ = bool(self.fitted_with_errors_)

    def _get_parameters(self) -> MixtureParameters:
        """Return the current attributes as validated parameters, or raise ValueError."""
        parameters = self._get_cached_parameters() or self._validate_attributes()
        self._validate_feature_attributes(parameters.means.shape[1], "means_")
        return parameters

    def _set_parameters(
        self,
        parameters: MixtureParameters,
        covariance_type: str,
        X: object,
        *,
        with_errors: bool,
        fixed_counts: Sequence[int] = (),
    ) -> None:
        """Set the fitted attributes, with the feature names of `X`.

        `fixed_counts` is as for `count_parameters`.
        """
        for name in _OPTIONAL_ATTRIBUTES:
            vars(self).pop(name, None)
        self.covariance_type_ = covariance_type
        self.weights_, self.means_ = parameters.weights.copy(), parameters.means.copy()
        self.covariances_ = compact_covariances(parameters.covariances, covariance_type)
        self.fitted_with_errors_ = with_errors
        self._update_parameter_count(parameters, fixed_counts)
        self._cache_parameters(parameters)
        self._record_features(X, parameters.means.shape[1])

    def _get_cached_parameters(self) -> MixtureParameters | None:
        """Return the cached parameters, or None if an attribute has changed since."""
        attributes = vars(self)
        if "_parameter_cache" not in attributes:
            return None
        covariance_type, arrays, parameters = self._parameter_cache
        if attributes.get("covariance_type_") is not covariance_type:
            return None
        for name, cached in zip(_ARRAY_ATTRIBUTES, arrays, strict=True):
            array: Any = attributes.get(name)
            if not _is_float64_array(array) or array.shape != cached.shape:
                return None
            if np.count_nonzero(array != cached):
                return None
        return parameters

    def _cache_parameters(self, parameters: MixtureParameters) -> None:
        covariances = compact_covariances(parameters.covariances, self.covariance_type_)
        arrays = parameters.weights, parameters.means, covariances
        self._parameter_cache: tuple[str, tuple[Floats, ...], MixtureParameters]
        self._parameter_cache = self.covariance_type_, arrays, parameters

    def _validate_attributes(self) -> MixtureParameters:
        """Validate assigned or loaded attributes, and update those that are derived from them."""
        super()._check_fitted()
        attributes = vars(self)
        covariance_type = attributes.get("covariance_type_", self.covariance_type)
        parameters = validate_parameters(
            self.weights_, self.means_, self.covariances_, covariance_type
        )
        n_components, n_features = parameters.means.shape
        self._validate_feature_attributes(n_features, "means_")
        self.covariance_type_ = covariance_type
        attributes.setdefault("fitted_with_errors_", False)
        for name in _ARRAY_ATTRIBUTES:
            if not _is_float64_array(attributes[name]):
                attributes[name] = _as_finite_copy(attributes[name], name)
        structure = n_components, n_features, covariance_type
        count_key = attributes.setdefault("_parameter_count_key", structure)
        # A format 1 file may hold the count of a larger model from before an assignment.
        is_count_too_large = attributes.get("n_parameters_", 0) > count_parameters(*structure)
        if "n_parameters_" not in attributes:  # never fitted, so nothing was fixed
            self._update_parameter_count(parameters, ())
        elif count_key != structure or is_count_too_large:
            self._update_parameter_count(parameters, self._count_fixed_components(parameters))
        self._cache_parameters(parameters)
        return parameters

    def _count_fixed_components(self, parameters: MixtureParameters) -> Sequence[int]:
        """Return the `fixed_counts` of assigned parameters. By default, nothing is fixed."""
        return ()

    def _get_parameter_count(self) -> int:
        """Return ``n_parameters_`` as of the last call to `_get_parameters`."""
        count: int = vars(self)["n_parameters_"]
        return count

    def _update_parameter_count(
        self, parameters: MixtureParameters, fixed_counts: Sequence[int]
    ) -> None:
        n_components, n_features = parameters.means.shape
        self._parameter_count_key = n_components, n_features, self.covariance_type_
        # The instance dictionary is what a model file stores.
        vars(self)["n_parameters_"] = count_parameters(*self._parameter_count_key, fixed_counts)

    def _has_covariance_matrices(self) -> bool:
        return vars(self).get("covariance_type_", self.covariance_type) in ("full", "tied")

    def _create_read_only_copy(self, values: Floats) -> Floats:
        """Return a copy shaped like ``covariances_``, read-only since a write would be lost."""
        compact = compact_covariances(values, self.covariance_type_)
        compact.flags.writeable = False
        return compact


def count_parameters(
    n_components: int, n_features: int, covariance_type: str, fixed_counts: Sequence[int] = ()
) -> int:
    """Return the degrees of freedom of a mixture.

    `fixed_counts` is the number of fixed weights, means and covariances, or empty if none is fixed.
    """
    n_weights, n_means, n_covariances = (n_components - n for n in fixed_counts or (0, 0, 0))
    if covariance_type == "tied":
        n_covariances = min(n_covariances, 1)
    triangle_size = n_features * (n_features + 1) // 2
    covariance_size = {"diag": n_features, "spherical": 1}.get(covariance_type, triangle_size)
    return max(n_weights - 1, 0) + n_means * n_features + n_covariances * covariance_size


def _is_float64_array(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.type is np.float64


def _as_finite_copy(values: ArrayLike, name: str) -> Array:
    array = as_numeric_array(values, name)
    return as_finite_array(array, name, array.shape)
