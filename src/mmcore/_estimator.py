"""The scikit-learn estimator protocol. scikit-learn is imported only when it is the caller."""

import inspect
import sys
import warnings
from functools import cache
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._tables import OUTPUT_CONTAINERS, wrap_output
from mmcore._types import Array
from mmcore._validation import as_numeric_array, check_choice, check_finite, get_mask

# Label types by dtype kind. Booleans, integers and floats compare equal, so all are "numbers".
_LABEL_TYPES = {"U": "strings", "T": "strings", "S": "bytes", "M": "datetimes", "m": "timedeltas"}


class NotFittedError(ValueError, AttributeError):
    """A model was used before it was fitted."""


class ConvergenceWarning(UserWarning):
    """A fit reached ``max_iter``, or has floored variances or empty components."""


class DataConversionWarning(UserWarning):
    """A column vector of labels was flattened."""


def get_sklearn_compatible_class(base: Any) -> type[Any]:
    """Return `base`, combined with scikit-learn's class of the same name if that is imported."""
    sklearn_base = getattr(sys.modules.get("sklearn.exceptions"), base.__name__, None)
    return base if sklearn_base is None else _create_common_subclass(base, sklearn_base)


@cache
def _create_common_subclass(base: type[Any], sklearn_base: type[Any]) -> type[Any]:
    members = {"__module__": __name__, "__reduce__": lambda error: (base, error.args)}
    return type(base.__name__, (base, sklearn_base), members)


class UnroutedScore:
    """The score of a search candidate that was fitted with `argument`, but is scored without it.

    A scikit-learn search replaces any exception from ``score`` with NaN, and then selects its first
    candidate. A score that is not a number aborts the search, with this text in the ValueError.
    """

    def __init__(self, argument: str) -> None:
        self.argument = argument

    def __repr__(self) -> str:
        return (
            f"<no score: the search would score without {self.argument}; first call "
            "sklearn.set_config(enable_metadata_routing=True)>"
        )

    def _propagate(self, *_operands: object) -> Self:
        return self  # scorers negate and scale bic and aic

    def _raise_error(self, *_operands: object) -> NoReturn:
        raise ValueError(repr(self))

    __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _propagate
    __mul__ = __rmul__ = __truediv__ = _propagate
    __float__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_error


def as_labels(y: ArrayLike | None, n_samples: int, name: str = "y") -> Array:
    """Return class labels of shape (n_samples,). ``check_estimator`` matches the messages."""
    if y is None:
        raise ValueError("The classifier requires y to be passed, but the target y is None")
    if (mask := get_mask(y, name)) is not None and mask.any():
        raise ValueError(f"{name} has a missing (masked) label in row {np.argmax(mask)}")
    labels = np.asarray(y)
    if labels.dtype.kind == "T" or (labels.dtype.kind == "U" and not isinstance(y, np.ndarray)):
        labels = np.asarray(y, dtype=object)  # np.asarray converts a NaN among strings to "nan"
    if labels.shape == (n_samples, 1):
        message = "A column-vector y was passed when a 1d array was expected"
        warnings.warn(message, get_sklearn_compatible_class(DataConversionWarning), stacklevel=3)
        labels = labels[:, 0]
    if labels.shape != (n_samples,):
        raise ValueError(f"{name} must have shape ({n_samples},), not {labels.shape}")
    if labels.dtype == object:
        labels = _convert_object_labels(labels, name)
    if labels.dtype.kind in "fc":
        check_finite(as_numeric_array(labels, name), name)
        if (labels % 1).any():
            raise ValueError(f"Unknown label type: {name} holds continuous values, not classes")
    elif labels.dtype.kind in "mM" and (is_missing := np.isnat(labels)).any():
        raise ValueError(f"{name} has a missing label (NaT) in row {np.argmax(is_missing)}")
    return labels


def _convert_object_labels(labels: Array, name: str) -> Array:
    """Convert object labels to a string or numeric dtype, which can be saved without pickle."""
    is_string = [isinstance(label, str) for label in labels]
    if not any(is_string):
        return as_numeric_array(labels.tolist(), name)
    if not all(is_string):
        index = is_string.index(False)
        raise ValueError(
            f"{name} mixes text with other values, such as {labels[index]!r} in row {index}: "
            "is a label missing?"
        )
    return labels.astype(str)


def check_label_types(labels: Array, classes: Array) -> None:
    """Raise ValueError if no value of the dtype of `labels` can equal one of the fitted `classes`.

    Such labels would otherwise give an accuracy of 0. Both arrays come from `as_labels`.
    """
    actual, expected = (_LABEL_TYPES.get(a.dtype.kind, "numbers") for a in (labels, classes))
    if actual != expected:
        raise ValueError(
            f"the labels are {actual} ({labels.dtype}), but the classes seen in fit are "
            f"{expected} ({classes.dtype}): pass labels of the same type"
        )


def get_feature_names(X: object) -> Array | None:
    """Return the column names of a data frame as an object array, if all are strings."""
    names = list(getattr(X, "columns", ()))
    if names and all(isinstance(name, str) for name in names):
        return np.array(names, dtype=object)
    return None


def check_feature_names(actual: Array | None, expected: Array | None) -> None:
    """Raise ValueError if both sets of feature names are known and differ, even in order."""
    if actual is not None and expected is not None and list(actual) != list(expected):
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"X has the columns {list(actual)}, but fit was given {list(expected)}"
        )


class Estimator:
    """Parameters are the constructor's arguments; fitted attributes end in an underscore."""

    _kind: ClassVar[str]  # "density_estimator", "classifier" or "transformer"
    _allows_nan: ClassVar[bool] = False
    _metadata: ClassVar[dict[str, tuple[str, ...]]] = {}  # per-sample keyword arguments, by method
    _clone_depth = 0  # the number of sklearn.base.clone calls since construction
    _unrouted_arguments: tuple[str, ...] = ()  # see `_record_unrouted_arguments`
    n_features_in_: int
    feature_names_in_: Array

    @classmethod
    def _get_default_params(cls) -> dict[str, Any]:
        return {name: value.default for name, value in inspect.signature(cls).parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name."""
        return {name: getattr(self, name) for name in self._get_default_params()}

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments by name, and return the estimator."""
        for name in params.keys() - self._get_default_params().keys():
            raise ValueError(f"Invalid parameter {name!r} for {type(self).__name__}")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        reprs = {name: repr(value) for name, value in self.get_params().items()}
        changed = (
            name for name, value in self._get_default_params().items() if reprs[name] != repr(value)
        )
        return f"{type(self).__name__}({', '.join(f'{name}={reprs[name]}' for name in changed)})"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags, TransformerTags

        is_classifier, is_transformer = self._kind == "classifier", self._kind == "transformer"
        return Tags(
            estimator_type=None if is_transformer else self._kind,
            target_tags=TargetTags(required=is_classifier),
            classifier_tags=ClassifierTags() if is_classifier else None,
            transformer_tags=TransformerTags() if is_transformer else None,
            input_tags=InputTags(allow_nan=self._allows_nan),
        )

    def get_metadata_routing(self) -> Any:
        """Return the metadata request of each method. By default all metadata is requested."""
        from sklearn.utils.metadata_routing import MetadataRequest

        routing = MetadataRequest(owner=type(self).__name__)
        for method, names in self._metadata.items():
            aliases = vars(self).get("_aliases", {}).get(method, {})
            for name in names:
                getattr(routing, method).add_request(param=name, alias=aliases.get(name, True))
        return routing

    def set_fit_request(self, **aliases: bool | str | None) -> Self:
        """Rename or decline the metadata that scikit-learn routes to ``fit``."""
        return self._set_request("fit", aliases)

    def set_score_request(self, **aliases: bool | str | None) -> Self:
        """Rename or decline the metadata that scikit-learn routes to ``score``."""
        return self._set_request("score", aliases)

    def _set_request(self, method: str, aliases: dict[str, bool | str | None]) -> Self:
        for name in aliases.keys() - self._metadata.get(method, ()):
            raise TypeError(f"{type(self).__name__}.{method} takes no metadata named {name!r}")
        previous = vars(self).get("_aliases", {})
        self._aliases = previous | {method: previous.get(method, {}) | aliases}
        return self

    def __sklearn_clone__(self) -> Self:
        from sklearn.base import clone

        params = {name: clone(value, safe=False) for name, value in self.get_params().items()}
        cloned = type(self)(**params)
        cloned._clone_depth = self._clone_depth + 1
        if hasattr(self, "_aliases"):
            cloned._aliases = self._aliases
        return cloned

    def _record_unrouted_arguments(self, **is_used: bool) -> None:
        """Record the metadata of a fit that a search without routing won't pass to ``score``.

        Cross-validation clones its estimator. A search clones that again for each candidate.
        """
        if self._clone_depth:
            from sklearn import get_config

            is_routed = get_config()["enable_metadata_routing"]
            self._unrouted_arguments = () if is_routed else tuple(filter(is_used.get, is_used))

    def _get_unrouted_score(self, **arguments: object) -> Any:
        """Return None if no recorded argument is missing. Otherwise raise ValueError.

        A search candidate returns an `UnroutedScore` instead of raising.
        """
        for name in self._unrouted_arguments:
            if arguments[name] is None and self._clone_depth >= 2:
                return UnroutedScore(name)
            if arguments[name] is None:
                raise ValueError(
                    f"this clone was fitted with {name}, so scoring needs it too. For "
                    "cross-validation, call sklearn.set_config(enable_metadata_routing=True)"
                )
        return None

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            message = f"This {type(self).__name__} is not fitted yet: call fit first"
            raise get_sklearn_compatible_class(NotFittedError)(message)

    def _record_features(self, X: object, n_features: int) -> None:
        """Set the feature count and names. This marks the estimator as fitted, so call it last."""
        vars(self).pop("feature_names_in_", None)
        if (names := get_feature_names(X)) is not None:
            self.feature_names_in_ = names
        self.n_features_in_ = n_features

    def _check_features(self, X: object, n_features: int) -> None:
        """Raise unless the estimator is fitted and `X` has the features of the training data."""
        self._check_fitted()
        self._compare_features(X, n_features)

    def _compare_features(self, X: object, n_features: int) -> None:
        """Raise ValueError unless `X` has the feature count and names of a fitted estimator."""
        if n_features != self.n_features_in_:
            raise ValueError(
                f"X has {n_features} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        if (expected := vars(self).get("feature_names_in_")) is not None:
            check_feature_names(get_feature_names(X), expected)

    def _validate_feature_attributes(self, n_features: int, source: str) -> None:
        """Raise ValueError unless the feature count and names match the attribute `source`."""
        attributes = vars(self)
        count = attributes.setdefault("n_features_in_", n_features)
        if not isinstance(count, int | np.integer) or count != n_features:
            raise ValueError(f"n_features_in_ is {count!r}, but {source} has {n_features} features")
        if "feature_names_in_" in attributes:
            names = self.feature_names_in_ = np.asarray(self.feature_names_in_, dtype=object)
            if names.shape != (n_features,):
                raise ValueError(
                    f"feature_names_in_ has shape {names.shape}, but {source} has "
                    f"{n_features} features"
                )


class Transformer(Estimator):
    """An estimator whose ``transform`` can return a data frame."""

    _kind = "transformer"
    _output_container: str | None = None

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Return the names of the output columns."""
        raise NotImplementedError

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose what ``transform`` returns: "default" (an array), "pandas" or "polars".

        None changes nothing. Until it is set, scikit-learn's ``transform_output`` applies.
        """
        if transform is not None:
            check_choice(transform, "transform", OUTPUT_CONTAINERS)
            self._output_container = transform
        return self

    def __sklearn_clone__(self) -> Self:
        return super().__sklearn_clone__().set_output(transform=self._output_container)

    def _wrap_output(self, values: Array, X: object) -> Any:
        container = self._output_container
        if container is None and (sklearn := sys.modules.get("sklearn")):
            container = sklearn.get_config()["transform_output"]
        if container is None or container == "default":
            return values
        return wrap_output(values, self.get_feature_names_out(), X, container)
