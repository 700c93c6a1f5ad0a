"""`select_mixture` on data with a known structure."""

import pydoc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from mmcore import (
    PCA,
    BayesianGaussianMixture,
    ConvergenceWarning,
    GaussianMixture,
    load,
    plot_selection,
    save,
    select_mixture,
)

MEANS = np.array([[-8.0, 0], [0, 8], [8, 0]])
FACTORS = {
    "full": [[[1, 0], [1, 0.5]], [[1, 0], [-1, 0.5]], np.eye(2)],
    "tied": [[[1, 0], [1, 0.5]]] * 3,
    "diag": [np.diag([1, 0.3]), np.diag([0.3, 1]), np.eye(2)],
    "spherical": [0.4 * np.eye(2), np.eye(2), 1.5 * np.eye(2)],
}


def generate_clusters(covariance_type="full", n_samples=600):
    labels, noise = (
        np.arange(n_samples) % 3,
        np.random.default_rng(0).normal(size=(n_samples, 1, 2)),
    )
    return MEANS[labels] + np.vecdot(np.array(FACTORS[covariance_type])[labels], noise)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("covariance_type", FACTORS)
@pytest.mark.parametrize("n_samples", [600, 20_000])
def test_bic_finds_the_count_and_the_type(covariance_type, n_samples):
    X = generate_clusters(covariance_type, n_samples)
    model = select_mixture(X)
    assert (model.n_components, model.covariance_type) == (3, covariance_type)
    results = model.selection_results_
    assert len(results) == 36
    assert results["selected"].argmax() == np.nanargmin(results["bic"])
    assert_allclose(results["bic"][results["selected"]], model.bic(X))
    assert_allclose(results["aic"][results["selected"]], model.aic(X))


def test_icl_counts_clusters_where_bic_counts_components():
    X = np.random.default_rng(0).normal([[0.0], [0.0], [30.0]] * 700, [[1], [3], [1]] * 700)
    assert select_mixture(X, range(1, 6), "full").n_components == 3
    model = select_mixture(X, range(1, 6), "full", "icl")
    expected = model.bic(X) - 2 * np.log(model.predict_proba(X).max(axis=1)).sum()
    assert model.n_components == 2
    assert_allclose(np.nanmin(model.selection_results_["icl"]), expected)


def test_held_out_likelihood_estimates_that_of_new_rows():
    training, test = np.split(generate_clusters(n_samples=6000), [600])
    model = select_mixture(training, [1, 2, 3, 9], ["full", "diag"], "held_out")
    assert (model.n_components, model.covariance_type) == (3, "full")
    score = np.nanmax(model.selection_results_["held_out"])
    assert score < model.score(training)
    assert_allclose(score, model.score(test), atol=0.1)


def test_errors_missing_values_weights_and_dask():
    X, rng = generate_clusters(), np.random.default_rng(1)
    errors = rng.lognormal(-1, 1.5, X.shape)
    X = rng.normal(X, errors**0.5)
    X[::11, 0] = np.nan
    metadata = {"error_covariance": errors, "sample_weight": rng.uniform(0.5, 1.5, len(X))}
    model = select_mixture(X, range(1, 6), "full", **metadata)
    assert model.n_components == 3
    assert_allclose(np.nanmin(model.selection_results_["bic"]), model.bic(X, **metadata))
    lazy = select_mixture(da.from_array(X, 300), [3], "full", **metadata)
    assert_allclose(lazy.bic(X, **metadata), model.bic(X, **metadata), atol=0.5)


def test_parallel_elongated_clusters_are_found():
    X = np.random.default_rng(0).normal([[0, 0], [0, 3], [0, 6]] * 200, [10, 0.3])
    assert select_mixture(X @ [[1, 1], [-1, 1]]).n_components == 3


def test_flag_column_and_outliers_add_no_component():
    X = np.column_stack([generate_clusters(), np.random.default_rng(1).integers(2, size=600)])
    X[5, 0] = 1e6
    with pytest.warns(ConvergenceWarning, match="outliers"):
        model = select_mixture(X)
    assert model.n_components == 3
    assert_array_equal(model.outlier_indices_, [5])


@pytest.mark.parametrize("shape", [(5, 1), (12, 2), (20, 6), (10, 30)])
def test_few_rows_select_no_collapsed_fit(shape):
    assert select_mixture(np.random.default_rng(0).normal(size=shape)).n_components == 1


def test_results_are_saved_plotted_and_outdated_by_a_fit(tmp_path):
    X = pd.DataFrame(generate_clusters(), columns=["x", "y"])
    model = select_mixture(X, [2, 3, 12], ["full", "diag"])
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    results = pd.DataFrame(loaded.selection_results_)
    pd.testing.assert_frame_equal(results, pd.DataFrame(model.selection_results_))
    axes = plot_selection(loaded, ax=Figure().subplots())
    assert_array_equal(axes.lines[1].get_xydata(), results[["n_components", "bic"]][3:])
    assert list(loaded.feature_names_in_) == ["x", "y"]
    with pytest.raises(ValueError, match="no selection_results_"):
        plot_selection(loaded.fit(X))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", []),
        ("n_components", [0, 1]),
        ("n_components", 601),
        ("covariance_types", ["VVV"]),
        ("criterion", "BIC"),
        ("n_folds", 1),
        ("sample_weight", np.zeros(600)),
    ],
)
def test_invalid_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        select_mixture(generate_clusters(), **{name: value})


@pytest.mark.parametrize(
    "documented", [GaussianMixture, BayesianGaussianMixture, PCA, select_mixture]
)
def test_help_has_readable_signatures(documented):
    assert max(map(len, pydoc.render_doc(documented, renderer=pydoc.plaintext).splitlines())) < 900


def generate_unit_clusters(n_samples):
    return np.random.default_rng(3).normal(MEANS[np.arange(n_samples) % 3])


@pytest.mark.parametrize(("n_samples", "step"), [(600, 2), (600, 3), (9000, 1.5)])
def test_rounding_adds_no_components(n_samples, step):
    assert select_mixture(np.round(generate_unit_clusters(n_samples) / step)).n_components == 3


@pytest.mark.parametrize("weight", [1 / 600, 1e-200, 0.3])
def test_small_equal_weights_count_as_rows(weight):
    X = generate_unit_clusters(600)
    expected, actual = select_mixture(X), select_mixture(X, sample_weight=np.full(600, weight))
    assert actual.n_components == 3
    assert_allclose(actual.selection_results_["bic"].min(), expected.bic(X), rtol=1e-5)


@pytest.mark.parametrize("criterion", ["bic", "held_out"])
def test_gross_outliers_do_not_affect_the_scores(criterion):
    X = generate_unit_clusters(600)
    X[:3] = [[1e6, 0], [-300, 500], [0, 9.97e36]]
    with pytest.warns(ConvergenceWarning, match="outliers"):
        model = select_mixture(X, range(1, 5), "tied", criterion)
    results = model.selection_results_
    assert model.outlier_indices_.tolist() == [0, 1, 2]
    assert results["n_components"][results["bic"].argmin()] == 3
    assert_allclose(results["bic"][results["selected"]], model.bic(X[3:]))
