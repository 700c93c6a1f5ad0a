"""Conversion of the public arguments to a `Dataset` with validated shapes."""

from typing import Any

import numpy as np

from mmcore import _native
from mmcore._tables import is_astropy_table, stack_table_columns
from mmcore._types import Array
from mmcore._validation import as_numeric_array, check_2d_shape
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.units import compute_unit_scale, extract_unit, get_column_units


def create_dataset(
    X: Any,
    error_covariance: Any = None,
    projection: Any = None,
    sample_weight: Any = None,
    n_threads: int | None = None,
) -> Dataset:
    """Validate the shapes of arrays, tables and Dask collections.

    No element is read and no large array is copied, except to convert units or a table.
    """
    if n_threads is not None:
        _native.get_thread_count(n_threads)
    X, unit = extract_unit(X, "X")
    if is_astropy_table(X):
        unit = get_column_units(X)
    values = _convert_input(X, "X")
    check_2d_shape(values.shape, "X")
    n_rows, n_observed = values.shape
    errors = weights = None
    if error_covariance is not None:
        errors = parse_error_covariance(error_covariance, n_rows, n_observed, unit)
        columns, error_columns = (list(getattr(a, "columns", ())) for a in (X, error_covariance))
        if columns != error_columns and set(columns) == set(error_columns):
            raise ValueError(
                f"error_covariance has the columns {error_columns}, but X has {columns}"
            )
    if projection is not None:
        projection = _convert_input(projection, "projection")
        shape = projection.shape
        if len(shape) != 3 or shape[0] not in (1, n_rows) or shape[1] != n_observed or 0 in shape:
            raise ValueError(
                f"projection must have shape ({n_rows} or 1, {n_observed}, n_features), not {shape}"
            )
    if sample_weight is not None:
        weights = _convert_input(sample_weight, "sample_weight")
        if weights.shape != (n_rows,):
            raise ValueError(f"sample_weight must have shape ({n_rows},), not {weights.shape}")
    if any(map(_is_dask_array, (values, errors, projection, weights))):
        with _native.import_lock:
            from mmcore.mixture.data.dask_dataset import DaskDataset

        return DaskDataset(values, errors, projection, weights, n_threads)
    return Dataset(values, errors, projection, weights, n_threads)


def parse_error_covariance(
    error_covariance: Any, n_rows: int, n_observed: int, unit: Any = None
) -> Array:
    """Return matrices (n or 1, p, p) or variances (n or 1, p, 1).

    `unit` is the astropy unit of X, or a list with that of each column. Errors that have a unit
    are converted to its square.
    """
    error_covariance, error_unit = extract_unit(error_covariance, "error_covariance")
    if is_astropy_table(error_covariance):
        error_unit = get_column_units(error_covariance)
    errors = _convert_input(error_covariance, "error_covariance")
    shape = errors.shape
    if not shape:
        errors = np.full((1, n_observed), float(errors))
    elif len(shape) == 1 and n_observed == 1:
        errors = errors[:, None]
    if errors.shape[1:] not in ((n_observed,), (n_observed,) * 2) or len(errors) not in (1, n_rows):
        raise ValueError(
            f"error_covariance must be one number, variances of shape ({n_rows}, {n_observed}) or "
            f"matrices of shape ({n_rows}, {n_observed}, {n_observed}), one for each row of X or "
            f"with a leading 1 to share; it has shape {shape}"
        )
    if isinstance(errors, np.ndarray) and errors.strides[0] == 0:
        errors = errors[:1]
    errors = errors if errors.ndim == 3 else errors[:, :, None]
    if unit is None or error_unit is None:
        return errors
    return _convert_error_units(errors, error_unit, unit)


def _convert_error_units(errors: Array, error_unit: Any, unit: Any) -> Array:
    """Convert `errors` to the squared `unit`. Either unit may be a list, with one per column."""
    n_observed = errors.shape[1]
    units, error_units = (
        u if isinstance(u, list) else [u] * n_observed for u in (unit, error_unit)
    )
    scales = np.ones(n_observed)
    for index, (target, source) in enumerate(zip(units, error_units, strict=True)):
        if target is not None:
            name = f"X has the unit '{target}', but error_covariance"
            scales[index] = compute_unit_scale(source, target**2, name)
    if (scales == 1).all():
        return errors
    factors = scales[:, None] if errors.shape[2] == 1 else np.sqrt(np.outer(scales, scales))
    converted: Array = errors * factors
    return converted


def _convert_dask_frame(frame: Any, name: str) -> Any:
    """Return a Dask DataFrame or Series as a Dask array. One pass counts each partition's rows."""
    dtypes = dict(frame.dtypes) if frame.ndim == 2 else {frame.name: frame.dtype}
    for column, dtype in dtypes.items():
        if dtype.kind not in "biuf":
            raise ValueError(f"column {column!r} of {name} must have a numeric dtype, not {dtype}")
    return frame.astype(np.float64).to_dask_array(lengths=True)


def _is_dask_array(array: object) -> bool:
    return hasattr(array, "map_blocks") and hasattr(array, "numblocks")


def _convert_input(values: Any, name: str) -> Array:
    """Return a numeric NumPy array, or a Dask array with a numeric dtype and a known shape."""
    if type(values) is not np.ndarray:
        is_dask_frame = hasattr(type(values), "to_dask_array")
        values = (_convert_dask_frame if is_dask_frame else stack_table_columns)(values, name)
    if not _is_dask_array(values):
        return as_numeric_array(values, name)
    as_numeric_array(np.empty(0, values.dtype), name)
    if np.isnan(values.shape).any():
        raise ValueError(f"{name} has chunks of unknown size: call {name}.compute_chunk_sizes()")
    dask_array: Array = values
    return dask_array
