"""Column names, astropy tables and Dask DataFrames."""

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.table import QTable, Table
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_problem

from mmcore import PCA, GaussianMixture, covariance_from_errors, plot_mixture
from mmcore.mixture.data.dask_dataset import DaskDataset
from mmcore.mixture.data.inputs import create_dataset

X = generate_problem(300, 3, 2, spread=4)[0]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.fixture(scope="module")
def model():
    return GaussianMixture(2).fit(FRAME)


def test_features_may_be_column_names(model):
    assert_array_equal(model.marginal(["c", 0]).means_, model.marginal([2, 0]).means_)
    assert_array_equal(model.marginal(FRAME.columns[1:]).feature_names_in_, ["b", "c"])
    assert_array_equal(model.condition("b", 1).means_, model.condition([1], [1]).means_)
    axes = plot_mixture(model, FRAME, features=("c", "a"), ax=Figure().subplots())
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("c", "a")
    assert_array_equal(axes.collections[0].get_offsets(), X[:, [2, 0]])


def test_unknown_column_names_are_refused(model):
    with pytest.raises(ValueError, match=r"'d' is not .* \['a', 'b', 'c'\]"):
        model.marginal(["d"])
    with pytest.raises(ValueError, match="without column names"):
        GaussianMixture().fit(X).marginal("a")
    with pytest.raises(ValueError, match="values has the labels"):
        model.condition(["a"], FRAME[["b"]])


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_condition_on_many_rows_matches_imputation(covariance_type):
    model = GaussianMixture(2, covariance_type=covariance_type).fit(FRAME)
    conditionals = model.condition(["c", "a"], FRAME[:5])
    expected = model.denoise(FRAME[:5].assign(b=np.nan))[0][:, 1]
    assert_allclose([each.weights_ @ each.means_[:, 0] for each in conditionals], expected)
    assert_allclose(model.condition(["c", "a"], FRAME.iloc[3]).means_, conditionals[3].means_)


@pytest.mark.parametrize("table_class", [Table, QTable])
def test_astropy_table_keeps_its_names_masks_and_units(table_class):
    masked = np.ma.masked_greater(X, 3)
    table = table_class(list(masked.T), names=["a", "b", "c"], units=["mas", "km", None])
    variances = np.full((3, len(X)), [[1e-7], [1e5], [0.1]])
    errors = table_class(list(variances), units=["arcsec2", "m2", None])
    actual = GaussianMixture(2).fit(table, error_covariance=errors)
    expected = GaussianMixture(2).fit(masked, error_covariance=np.full(X.shape, 0.1))
    assert masked.mask.any()
    assert_allclose(actual.covariances_, expected.covariances_)
    assert list(actual.feature_names_in_) == ["a", "b", "c"]
    with pytest.raises(ValueError, match="unit 'km'"):
        actual.score(table, error_covariance=0.1 * units.mas**2)


def test_astropy_table_errors_name_the_cause():
    with pytest.raises(ValueError, match="column 'name' of X"):
        GaussianMixture().fit(Table({"name": ["a", "b"], "x": [1, 2]}))
    with pytest.raises(ValueError, match=r"np\.ma\.column_stack"):
        covariance_from_errors(Table(X))
    assert_array_equal(PCA().fit_transform(Table(X)), PCA().fit_transform(X))


def test_dask_data_frame_is_read_by_partition():
    dask_dataframe = pytest.importorskip("dask.dataframe", exc_type=ImportError)
    frame = FRAME.astype("Float64").mask(FRAME > 3)
    lazy = dask_dataframe.from_pandas(frame, npartitions=3)
    dataset = create_dataset(lazy)
    assert isinstance(dataset, DaskDataset)
    assert dataset.values.numblocks == (3, 1)
    actual = GaussianMixture(2).fit(lazy, sample_weight=lazy["a"].notnull() + 1)
    expected = GaussianMixture(2).fit(frame, sample_weight=frame["a"].notna() + 1)
    assert_allclose(actual.means_, expected.means_)
    assert list(actual.feature_names_in_) == ["a", "b", "c"]
    with pytest.raises(ValueError, match="column 'name' of X"):
        GaussianMixture().fit(lazy.assign(name="text"))
