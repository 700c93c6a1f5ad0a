"""`partial_fit`, compared with the batch fit."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_problem

from mmcore import ConvergenceWarning, GaussianMixture, load, save

X = np.random.default_rng(0).permutation(generate_problem(12_000, 3, 4, spread=2.5)[0])


def fit_batches(model, rows, batch_size, **metadata):
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        model.partial_fit(rows[batch], **{name: array[batch] for name, array in metadata.items()})
    return model


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize("batch_size", [50, 6000])
def test_one_pass_matches_the_batch_fit(covariance_type, batch_size):
    model = fit_batches(GaussianMixture(4, covariance_type=covariance_type), X, batch_size)
    assert (
        model.score(X) > GaussianMixture(4, covariance_type=covariance_type).fit(X).score(X) - 0.005
    )
    assert model.n_samples_seen_ == len(X)
    assert len(pickle.dumps(model)) < 10_000  # no rows are kept


def test_errors_missing_values_and_weights_match_the_batch_fit():
    rng = np.random.default_rng(1)
    metadata = {"error_covariance": rng.uniform(0, 2, X.shape), "sample_weight": rng.random(len(X))}
    rows = rng.normal(X, metadata["error_covariance"] ** 0.5)
    rows[rng.random(X.shape) < 0.1] = np.nan
    model = fit_batches(GaussianMixture(4), rows, 500, **metadata)
    expected = GaussianMixture(4).fit(rows, **metadata)
    assert model.score(rows, **metadata) > expected.score(rows, **metadata) - 0.01


def test_later_batches_move_the_model():
    model = GaussianMixture().fit(X[:100] + 1)
    fit_batches(model, X[:200], 1)
    fit_batches(model, X[200:], 200)
    assert_allclose(model.means_[0], X.mean(axis=0), atol=0.05)
    assert_allclose(model.covariances_[0], np.cov(X.T), atol=0.25)


def test_reg_covar_does_not_accumulate():
    model = fit_batches(GaussianMixture(reg_covar=5.0), X, 100)
    assert_allclose(model.covariances_[0], np.cov(X.T) + 5 * np.eye(3), atol=0.2)


def test_batches_may_reuse_a_buffer_and_mix_error_forms():
    model, buffer = GaussianMixture(), np.empty((100, 3))
    for index, errors in enumerate([None, 0.1, np.full((100, 3), 0.1), 0.1 * np.eye(3)[None]]):
        buffer[:] = X[100 * index : 100 * index + 100]
        model.partial_fit(
            da.from_array(buffer, 50) if index == 2 else buffer, error_covariance=errors
        )
    variances = np.where(np.arange(400)[:, None] < 100, 0, np.full(3, 0.1))
    expected = GaussianMixture().fit(X[:400], error_covariance=variances)
    assert_allclose(model.covariances_, expected.covariances_, atol=1e-6)


def test_gross_outlier_in_a_later_batch_is_left_out():
    model = GaussianMixture(4).fit(X)
    expected, batch = model.score(X), X[:100].copy()
    batch[7, 1] = 1e9
    with pytest.warns(ConvergenceWarning, match=r"rows \[7\]"):
        model.partial_fit(batch)
    assert model.score(X) > expected - 1e-3


def test_fixed_parameters_stay_fixed():
    model = GaussianMixture(means_init=[[1.0, 2, 3]], fixed_means=True)
    assert_array_equal(fit_batches(model, X, 1000).means_, [[1, 2, 3]])


def test_loaded_model_continues_and_checks_its_input(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = fit_batches(GaussianMixture(4), frame[:6000], 500)
    save(model, tmp_path / "model")
    loaded = fit_batches(load(tmp_path / "model"), frame[6000:], 500)
    assert_allclose(loaded.means_, fit_batches(model, frame[6000:], 500).means_, atol=1e-9)
    means = model.means_.copy()
    with pytest.raises(ValueError, match="feature names"):
        model.partial_fit(frame[["b", "a", "c"]])
    with pytest.raises(ValueError, match="infinite"):
        model.partial_fit(np.full((2, 3), np.inf))
    with pytest.raises(ValueError, match="previous n_components"):
        model.set_params(n_components=2).partial_fit(frame)
    assert_array_equal(model.means_, means)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("error_variance", [0, 0.2])
def test_rows_sorted_by_cluster_give_the_batch_fit(covariance_type, error_variance):
    means = np.repeat([[0.0, 0], [9, 3], [-4, 12]], [6000, 4000, 2000], axis=0)
    rows = pd.DataFrame(np.random.default_rng(0).normal(means), columns=["a", "b"])
    errors = {"error_covariance": np.full(rows.shape, error_variance)}
    model = fit_batches(GaussianMixture(3, covariance_type=covariance_type), rows, 500, **errors)
    expected = GaussianMixture(3, covariance_type=covariance_type).fit(rows, **errors)
    assert model.score(rows, **errors) > expected.score(rows, **errors) - 0.02
    assert_allclose(np.sort(model.weights_), [1 / 6, 1 / 3, 1 / 2], atol=0.01)
    assert model.n_samples_seen_ == pytest.approx(len(rows))
    assert model.feature_names_in_.tolist() == ["a", "b"]


@pytest.mark.filterwarnings("ignore:the covariances")
@pytest.mark.parametrize("constant", [0.0, 1.0])
def test_constant_feature_has_one_variance_after_a_late_cluster(constant):
    rows = np.random.default_rng(0).normal(np.repeat([[0.0], [20]], [5000, 2000], axis=0))
    model = fit_batches(GaussianMixture(2), np.column_stack([rows, np.full(7000, constant)]), 500)
    assert_allclose(*model.covariances_[:, 1, 1], rtol=0.01)
