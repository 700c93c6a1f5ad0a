"""Large models on continuous data start by EM on minibatches."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quality_sets import count_missed_clusters, generate_rare_clusters
from sklearn import mixture

from mmcore import GaussianMixture
from mmcore.mixture.search import default_start, minibatch
from mmcore.mixture.settings import FitSettings


@pytest.fixture(scope="module")
def rows():
    """Return rows from a curved, continuous distribution in 32 dimensions."""
    rng = np.random.default_rng(0)
    return rng.normal(np.tanh(rng.normal(size=(7000, 6)) @ rng.normal(0, 0.4, (6, 32))), 0.5)


@pytest.fixture(autouse=True)
def lower_large_model_threshold(monkeypatch):
    monkeypatch.setattr(minibatch, "SETTINGS", FitSettings(min_large_products=0))


@pytest.fixture
def minibatch_runs(monkeypatch):
    """Return a list to which each run of EM on minibatches appends its arguments."""
    calls, run_minibatch_em = [], default_start.run_minibatch_em
    monkeypatch.setattr(
        default_start,
        "run_minibatch_em",
        lambda *arguments: calls.append(arguments) or run_minibatch_em(*arguments),
    )
    return calls


def fit_model(X, n_threads=1, **arguments):
    return GaussianMixture(32, covariance_type="diag", n_threads=n_threads).fit(X, **arguments)


def test_held_out_likelihood_matches_sklearn(rows, minibatch_runs):
    X, held_out = rows[:5000], rows[5000:]
    expected = mixture.GaussianMixture(32, covariance_type="diag", random_state=0).fit(X)
    assert fit_model(X).score(held_out) > expected.score(held_out) - 0.05
    assert len(minibatch_runs) == 1


def test_result_is_independent_of_threads_chunks_and_units(rows):
    expected, scales = fit_model(rows).means_, np.geomspace(1e-3, 1e3, 32)
    assert_array_equal(fit_model(rows, n_threads=2).means_, expected)
    assert_allclose(fit_model(da.from_array(rows, (3000, -1))).means_, expected, atol=1e-6)
    assert_allclose(fit_model(rows * scales).means_ / scales, expected, atol=1e-6)


def test_integer_weights_equal_repeated_rows(rows, minibatch_runs):
    counts = np.random.default_rng(0).integers(3, size=len(rows))
    actual, expected = fit_model(rows, sample_weight=counts), fit_model(rows.repeat(counts, axis=0))
    assert_allclose(actual.means_, expected.means_, atol=1e-6)
    assert len(minibatch_runs) == 2


def test_rare_cluster_beside_continuous_data_is_found(rows, minibatch_runs):
    X = rows.copy()
    X[3000:3012] = np.random.default_rng(0).normal(6, 0.5, (12, 32))
    labels = fit_model(X).predict(X)
    assert np.flatnonzero(labels == labels[3000]).tolist() == list(range(3000, 3012))
    assert minibatch_runs


def test_clustered_rows_get_the_full_search(minibatch_runs):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 2, (32, 32))
    X = rng.normal(centers[rng.integers(32, size=5000)])
    assert count_missed_clusters(fit_model(X).means_, centers) == 0
    assert not minibatch_runs


def test_rare_clusters_beside_a_dominant_one_get_the_full_search(minibatch_runs):
    X, centers = generate_rare_clusters(60_000, 50, 0)
    assert count_missed_clusters(GaussianMixture(50).fit(X).means_, centers) == 0
    assert not minibatch_runs
