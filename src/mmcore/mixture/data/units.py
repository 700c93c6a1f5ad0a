"""Physical units of astropy quantities and columns. Nothing here imports astropy."""

from typing import Any

import numpy as np

from mmcore._types import Array
from mmcore._validation import as_numeric_array


def extract_unit(values: Any, name: str) -> tuple[Any, Any]:
    """Return `values` and their astropy unit, which is None if they have none.

    The elements of a list or tuple are converted to the unit of the first, and stacked.
    """
    if type(values) is np.ndarray:
        return values, None
    if isinstance(values, list | tuple) and values and (unit := _get_unit(values[0])) is not None:
        scales = [compute_unit_scale(_get_unit(row), unit, name) for row in values]
        rows = zip(values, scales, strict=True)
        return np.stack([as_numeric_array(row, name) * scale for row, scale in rows]), unit
    return values, _get_unit(values)


def convert_to_unit(values: Any, target_unit: Any, name: str) -> Array:
    """Return `values` as an array in `target_unit`. They are unchanged if either unit is None."""
    values, unit = extract_unit(values, name)
    array, scale = as_numeric_array(values, name), compute_unit_scale(unit, target_unit, name)
    return array if scale == 1 else array * scale


def compute_unit_scale(unit: Any, target_unit: Any, name: str) -> float:
    """Return the factor from `unit` to `target_unit`, or 1 if either is None."""
    if unit is None or target_unit is None or unit == target_unit:
        return 1.0
    try:
        return float(unit.to(target_unit))
    except ValueError:
        raise ValueError(
            f"{name} has the unit '{unit}', which is not convertible to '{target_unit}'"
        ) from None


def get_column_units(table: Any) -> list[Any]:
    """Return the unit, or None, of each column of an astropy table."""
    return [_get_unit(column) for column in table.itercols()]


def _get_unit(values: Any) -> Any:
    if hasattr(values, "numblocks"):  # a Dask array's `_meta` is an empty array of the chunk type
        values = getattr(values, "_meta", values)
    unit = getattr(values, "unit", None)
    if not type(unit).__module__.startswith("astropy."):
        return None
    return getattr(unit, "function_unit", unit)  # differences of mag(AB) are in mag
