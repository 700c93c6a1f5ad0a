"""The values, errors, correlations and weights of a table, found by their column names."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mmcore._types import Array, Floats
from mmcore.datasets.tables import TextTable
from mmcore.mixture import covariance_from_errors

ERROR_NAMES = (
    "{}_error",
    "{}_err",
    "{}_sigma",
    "{}err",
    "e_{}",
    "err_{}",
    "error_{}",
    "sigma_{}",
    "{}_unc",
    "{}_uncertainty",
)
CORRELATION_NAMES = ("{}_{}_corr", "corr_{}_{}")
_IDENTIFIER_NAME = re.compile(r"|#|index|row|unnamed:_\d+|(.*_)?(id|date)")
_ASYMMETRIC_ERROR_NAME = re.compile(r".+err(or)?_?([12]|upper|lower|high|low|hi|lo|plus|minus)")
_UNIT_SUFFIX = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]$")


class Catalog(NamedTuple):
    """The arguments of a fit, and the indices of the columns that they came from."""

    table: TextTable
    feature_columns: list[int]
    error_columns: list[int]  # of the errors and the correlations
    values: Floats  # (n, d)
    error_covariance: Floats | None
    weights: Floats | None

    @property
    def feature_names(self) -> list[str]:
        """The names of the fitted columns."""
        return [self.table.names[column] for column in self.feature_columns]


def parse_catalog(
    table: TextTable,
    feature_names: Sequence[str] | None = None,
    weight_name: str | None = None,
    decimal: str | None = None,
) -> Catalog:
    """Return the named columns, or else all numeric ones that are not identifiers or errors."""
    keys = [_get_key(name) for name in table.names]
    error_of = {
        column: error
        for column, key in enumerate(keys)
        if key
        and (error := _find_related(table, keys, [n.format(key) for n in ERROR_NAMES])) is not None
    }
    weights = [] if weight_name is None else [_find_column(table, weight_name)]
    if feature_names is None:
        features = _select_features(table, keys, error_of, weights)
    else:
        features = [_find_column(table, name) for name in feature_names]
    names = [table.names[column] for column in features]
    if len(set(names)) < len(names):
        raise ValueError(f"{table.path}: the columns to fit must have distinct names, not {names}")
    errors = {
        index: error_of[column] for index, column in enumerate(features) if column in error_of
    }
    for index, column in errors.items():
        _check_units(table, features[index], column)
    pairs, correlations = list(combinations(range(len(features)), 2)), {}
    for i, j in combinations(errors, 2):
        first, second = keys[features[i]], keys[features[j]]
        expected = [
            n.format(*p) for n in CORRELATION_NAMES for p in ((first, second), (second, first))
        ]
        if (correlation := _find_related(table, keys, expected)) is not None:
            correlations[i, j] = correlation

    columns = [*features, *errors.values(), *correlations.values(), *weights]
    numbers = dict(zip(columns, table.parse_numbers(columns, decimal).T, strict=True))
    values = np.column_stack([numbers[column] for column in features])
    is_observed = ~np.isnan(values)
    for column in features:
        _reject_cells(table, column, np.isinf(numbers[column]), "is infinite")
        if np.isnan(numbers[column]).all():
            raise ValueError(f"{table.path}: the column {table.names[column]!r} has no values")
    sigmas = np.zeros(values.shape)
    for index, column in errors.items():
        is_invalid = is_observed[:, index] & ~(numbers[column] >= 0)
        _reject_cells(table, column, is_invalid, "must be a standard error of at least 0")
        sigmas[:, index] = np.where(is_observed[:, index], numbers[column], 0)
    coefficients = np.zeros((len(values), len(pairs))) if correlations else None
    for pair, column in correlations.items():
        is_used = is_observed[:, pair].all(axis=1)
        is_invalid = is_used & ~(abs(numbers[column]) <= 1)
        _reject_cells(table, column, is_invalid, "must be a correlation from -1 to 1")
        assert coefficients is not None
        coefficients[:, pairs.index(pair)] = np.where(is_used, numbers[column], 0)
    for column in weights:
        is_valid = (numbers[column] >= 0) & (numbers[column] < np.inf)
        _reject_cells(table, column, ~is_valid, "must be a finite weight of at least 0")
    return Catalog(
        table,
        features,
        [*errors.values(), *correlations.values()],
        values,
        covariance_from_errors(sigmas, coefficients) if errors else None,
        numbers[weights[0]] if weights else None,
    )


def _get_key(name: str) -> str:
    """Return a name without its unit, in lower case, with underscores between its words."""
    return re.sub(r"[\s._-]+", "_", _UNIT_SUFFIX.sub("", name)).casefold()


def _find_column(table: TextTable, name: str) -> int:
    """Return the column with exactly this name or, if there is none, with its key."""
    matches = [index for index, other in enumerate(table.names) if other == name] or [
        index for index, other in enumerate(table.names) if _get_key(other) == _get_key(name)
    ]
    if len(matches) != 1:
        raise ValueError(f"{table.path}: {name!r} is not exactly one of the columns {table.names}")
    return matches[0]


def _find_related(table: TextTable, keys: list[str], expected_keys: list[str]) -> int | None:
    matches = [index for index, key in enumerate(keys) if key in expected_keys]
    if len(matches) > 1:
        names = [table.names[index] for index in matches]
        raise ValueError(f"{table.path}: the columns {names} have the same meaning: rename one")
    return matches[0] if matches else None


def _select_features(
    table: TextTable, keys: list[str], error_of: dict[int, int], weights: list[int]
) -> list[int]:
    """Return the numeric columns that are not identifiers, errors, correlations or weights."""
    measured = [keys[column] for column in error_of]
    correlation_keys = {
        n.format(a, b) for n in CORRELATION_NAMES for a in measured for b in measured
    }
    excluded, features = {*error_of.values(), *weights}, []
    for column, key in enumerate(keys):
        if column in excluded or key in correlation_keys:
            continue
        if column in error_of:
            features.append(column)
        elif not _is_identifier(table, column, key) and table.is_numeric(column):
            if re.fullmatch(r".+_(error|err|corr)", key):
                raise ValueError(
                    f"{table.path}: {table.names[column]!r} is named like an error or a "
                    "correlation, but matches no columns: rename it, or pass --columns"
                )
            if _ASYMMETRIC_ERROR_NAME.fullmatch(key):
                raise ValueError(
                    f"{table.path}: {table.names[column]!r} is named like half of an asymmetric "
                    "error: replace both sides by one standard error, or pass --columns"
                )
            features.append(column)
    if not features:
        raise ValueError(f"{table.path}: none of the columns {table.names} holds numbers to fit")
    return features


def _is_identifier(table: TextTable, column: int, key: str) -> bool:
    """Return whether a column is named like an identifier, or numbers the rows."""
    if _IDENTIFIER_NAME.fullmatch(key) or re.search(r"[a-z]I[Dd]$", table.names[column]):
        return True
    cells = [row[column].strip() for row in table.rows]
    if key.endswith("id") and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells):
        return True  # "objid", but not "uric_acid"
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def _check_units(table: TextTable, feature: int, error: int) -> None:
    names = table.names[feature], table.names[error]
    if len({match[1] for name in names if (match := _UNIT_SUFFIX.search(name))}) > 1:
        raise ValueError(f"{table.path}: {names[0]!r} and {names[1]!r} must have the same unit")


def _reject_cells(table: TextTable, column: int, is_invalid: Array, message: str) -> None:
    if is_invalid.any():
        raise ValueError(f"{table.describe_cell(int(is_invalid.argmax()), column)} {message}")
