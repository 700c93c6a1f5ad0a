"""Masked and nullable containers give the same result as NaN."""

import numpy as np
import pandas as pd
import pytest
from astropy.table import MaskedColumn
from astropy.utils.masked import Masked
from numpy.testing import assert_array_equal

from mmcore import GaussianMixture, logpdf

RNG = np.random.default_rng(0)
MASK = RNG.random((60, 2)) < 0.3
DATA = np.where(MASK, -999, RNG.integers(5, 15, MASK.shape))
EXPECTED = np.where(MASK, np.nan, DATA)
MASKED = np.ma.array(DATA, mask=MASK)
COLUMNS = [MaskedColumn(column) for column in MASKED.T]
NULLABLE = pd.DataFrame(EXPECTED).astype("Int64")
CONTAINERS = {
    "masked_array": lambda: MASKED,
    "masked_column": lambda: MaskedColumn(MASKED),
    "ma_column_stack": lambda: np.ma.column_stack(COLUMNS),
    "zipped_columns": lambda: list(zip(*COLUMNS, strict=True)),
    "masked_rows": lambda: list(MASKED),
    "astropy_masked": lambda: Masked(DATA, MASK),
    "astropy_masked_stack": lambda: np.column_stack(list(Masked(DATA, MASK).T)),
    "astropy_masked_rows": lambda: tuple(Masked(DATA, MASK)),
    "astropy_masked_scalars": lambda: [list(row) for row in Masked(DATA, MASK)],
    "nullable_frame": lambda: NULLABLE,
    "mixed_frame": lambda: NULLABLE.astype({0: "Float64", 1: object}),
    "stacked_series": lambda: np.column_stack([NULLABLE[0], NULLABLE[1]]),
    "series_rows": lambda: [row for _, row in NULLABLE.iterrows()],
    "object_na": lambda: np.where(MASK, pd.NA, DATA),
    "object_none": lambda: np.where(MASK, None, DATA),
    "list_na": lambda: np.where(MASK, pd.NA, DATA).tolist(),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_masked_values_are_missing(name):
    X, expected = CONTAINERS[name](), GaussianMixture().fit(EXPECTED)
    assert_array_equal(GaussianMixture().fit(X).means_, expected.means_)
    assert_array_equal(logpdf(X, [9, 9], 4), logpdf(EXPECTED, [9, 9], 4))


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean", object])
def test_na_in_a_series_is_missing(dtype):
    series = pd.Series([1, pd.NA, 0], dtype=dtype)
    assert_array_equal(logpdf(series, [0], 1), logpdf([1, np.nan, 0], [0], 1))


@pytest.mark.parametrize(
    "stack",
    [np.column_stack, lambda columns: np.stack(columns, 1), lambda columns: np.c_[*columns]],
)
def test_discarded_astropy_mask_raises(stack):
    with pytest.raises(ValueError, match=r"mask was discarded.*np\.ma\.column_stack"):
        GaussianMixture().fit(stack(COLUMNS))
