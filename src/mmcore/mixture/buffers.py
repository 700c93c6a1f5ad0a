"""Checks on the buffers that kernels index without bounds checking."""

import numpy as np

from mmcore._types import Array

FLOAT64 = np.dtype(np.float64)


def create_shape_error(array: Array, name: str, shape: tuple[int, ...]) -> ValueError:
    """Return the error for an `array` that does not have the expected `shape`."""
    return ValueError(f"{name} must have shape {shape}, not {array.shape}")


def check_buffer(
    array: Array, name: str, shape: tuple[int, ...], dtype: np.dtype[np.generic] = FLOAT64
) -> None:
    """Raise ValueError unless `array` is C-contiguous, with the given `shape` and `dtype`."""
    if array.shape != shape:
        raise create_shape_error(array, name, shape)
    if array.dtype is not dtype and array.dtype != dtype:
        raise ValueError(f"{name} must have dtype {dtype}, not {array.dtype}")
    if not array.flags.c_contiguous:
        raise ValueError(f"{name} must be C-contiguous, but has strides {array.strides}")
