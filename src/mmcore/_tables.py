"""Conversion between arrays and the tables of astropy, pandas and Polars, imported on demand."""

from importlib import import_module
from typing import Any

import numpy as np

from mmcore._types import Array
from mmcore._validation import as_numeric_array

OUTPUT_CONTAINERS = ("default", "pandas", "polars")


def is_astropy_table(values: object) -> bool:
    """Return whether `values` is an astropy ``Table`` or ``QTable``."""
    return hasattr(type(values), "colnames") and hasattr(values, "itercols")


def stack_table_columns(values: Any, name: str) -> Any:
    """Return an astropy table as an array with NaN for masked values, or other input unchanged."""
    if not is_astropy_table(values):
        return values
    columns = []
    for column_name in values.colnames:
        label = f"column {column_name!r} of {name}"
        column = as_numeric_array(values[column_name], label)
        if column.ndim != 1:
            raise ValueError(f"{label} must have one value in each row, not {column.shape[1:]}")
        columns.append(column)
    return np.column_stack(columns) if columns else np.empty((0, 0))


def wrap_output(values: Array, column_names: Array, source: object, container: str) -> Any:
    """Return `values` as a "pandas" or "polars" data frame, with the pandas index of `source`."""
    if container == "polars":
        return import_module("polars").DataFrame(values, schema=list(column_names), orient="row")
    pandas = import_module("pandas")
    index = source.index if isinstance(source, pandas.DataFrame) else None
    return pandas.DataFrame(values, index=index, columns=column_names, copy=False)
