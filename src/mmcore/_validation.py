"""Validation of argument shapes, dtypes and values."""

import math
import sys
from collections.abc import Collection, Sequence
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats

_KERNEL_DTYPES = np.dtype(np.float64), np.dtype(np.float32)
_SEQUENCE_TYPES = frozenset((list, tuple))


def as_numeric_array(values: ArrayLike, name: str) -> Array:
    """Return a real-valued array, without a copy if `values` already is one.

    Masked values (NumPy or astropy), ``pandas.NA`` and None become NaN, also in nested lists.
    """
    if type(values) is np.ndarray and values.dtype.kind == "f":
        return values
    if isinstance(values, list | tuple):
        if _contains_masked_arrays(values):
            values = [as_numeric_array(item, name) for item in values]
    elif hasattr(values, "tocsr"):
        raise TypeError(f"{name} is sparse, and mmcore needs dense data: pass {name}.toarray()")
    elif (mask := get_mask(values, name)) is not None and mask.any():
        return np.where(mask, np.nan, as_numeric_array(np.asarray(values), name))
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = _convert_object_array(array)
    except ValueError as error:
        raise ValueError(f"{name} must be a regular array of numbers: {error}") from None
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must be real")
    if array.dtype.names:
        raise ValueError(
            f"{name} is a table or a structured array with the columns {list(array.dtype.names)}: "
            "stack the numeric ones with np.ma.column_stack"
        )
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must have a numeric dtype (real numbers), not {array.dtype}")
    return array


def get_mask(values: object, name: str) -> Array | None:
    """Return the mask of a NumPy or astropy masked array, or None for any other input."""
    if not isinstance(values, np.ndarray) or not hasattr(type(values), "mask"):
        return None
    mask = getattr(values, "mask", None)
    if mask is None:
        # np.concatenate returns an uninitialized astropy MaskedColumn. It has no reference to the
        # input masks, and the masked entries contain arbitrary values.
        raise ValueError(
            f"{name} is a {type(values).__name__} whose mask was discarded by np.column_stack, "
            "np.stack or a similar function: stack the columns with np.ma.column_stack"
        )
    return None if values.dtype.names else np.asarray(mask)


def _contains_masked_arrays(items: Sequence[Any]) -> bool:
    """Return whether a nested list contains an array whose mask ``np.asarray`` would discard."""
    item_types = set(map(type, items))
    if any(hasattr(item_type, "mask") for item_type in item_types):
        return True
    if item_types.isdisjoint(_SEQUENCE_TYPES):
        return False
    if not item_types <= _SEQUENCE_TYPES:
        items = [item for item in items if type(item) in _SEQUENCE_TYPES]
    # NumPy converts its own masked scalar to NaN, so only astropy's requires a scan of the scalars.
    is_last_axis = bool(items[0]) and isinstance(items[0][0], float | int)
    if is_last_axis and "astropy.utils.masked" not in sys.modules:
        return False
    return _contains_masked_arrays(list(chain.from_iterable(items)))


def _convert_object_array(array: Array) -> Floats:
    """Convert an object array to float64, with NaN for None and ``pandas.NA``."""
    if pandas := sys.modules.get("pandas"):
        array = np.where(pandas.isna(array), np.nan, array)
    return array.astype(np.float64)


def is_kernel_array(array: Array) -> bool:
    """Return whether the kernels can read the array in place."""
    return array.dtype in _KERNEL_DTYPES and array.flags.aligned


def as_kernel_array(array: Array) -> Array:
    """Return the array as aligned, native float32 or float64, in any strides."""
    return array if is_kernel_array(array) else array.astype(np.float64)


def check_2d_shape(shape: tuple[int, ...], name: str) -> None:
    """Raise ValueError unless `shape` is (n_samples, n_features), with both at least 1."""
    if len(shape) != 2:
        raise ValueError(
            f"{name} must have shape (n_samples, n_features), not {shape}. Reshape your data: "
            "reshape(-1, 1) for one feature, or reshape(1, -1) for one row"
        )
    if 0 in shape:
        empty_axis = "feature(s)" if shape[0] else "sample(s)"
        raise ValueError(
            f"{name} has 0 {empty_axis} (shape={shape}) while a minimum of 1 is required."
        )


def as_2d_array(values: ArrayLike, name: str) -> Array:
    """Return a kernel array of shape (n_samples, n_features), without validating its values."""
    array = as_numeric_array(values, name)
    check_2d_shape(array.shape, name)
    return as_kernel_array(array)


def check_finite(array: Array, name: str) -> None:
    """Raise ValueError, with the first row index, if `array` contains NaN or infinity."""
    finite = np.isfinite(array)
    if not finite.all():
        index = tuple(np.argwhere(~finite)[0])
        description = "NaN" if np.isnan(array[index]) else "an infinite value"
        raise ValueError(f"{name} holds {description}" + (f" in row {index[0]}" if index else ""))


def as_finite_array(values: ArrayLike, name: str, shape: tuple[int, ...]) -> Floats:
    """Return a finite float64 copy of the given shape."""
    array = np.array(as_numeric_array(values, name), dtype=np.float64, order="C")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    check_finite(array, name)
    return array


def check_count(value: object, name: str, minimum: int = 1) -> int:
    """Return `value` as an int, or raise ValueError unless it is an integer >= `minimum`."""
    if not isinstance(value, int | Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def check_non_negative(value: object, name: str) -> float:
    """Return `value` as a float, or raise ValueError unless it is a finite scalar >= 0."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)


def check_choice(value: object, name: str, choices: Collection[str]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
