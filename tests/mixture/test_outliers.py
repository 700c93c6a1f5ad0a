"""Gross outliers are left out of a default fit. Heavy tails and small clusters are not."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

from mmcore import ConvergenceWarning, GaussianMixture

CENTERS = np.array([[0.0, 0, 0], [10, 0, 0], [0, 10, 5]])


def generate_clusters(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=n_rows)
    return CENTERS[labels] + rng.normal(size=(n_rows, 3)), labels, rng


def fit_with_outliers(model, X, expected_indices, **arguments):
    with pytest.warns(ConvergenceWarning, match=rf"rows \[{expected_indices[0]}\b.* outliers"):
        model.fit(X, **arguments)
    assert_array_equal(model.outlier_indices_, expected_indices)
    return model


@pytest.mark.parametrize("k", [3, 4])
@pytest.mark.parametrize("scale", [50, 1e3, 1e12])
@pytest.mark.parametrize(("n_rows", "n_outliers"), [(5000, 5), (200, 2), (40_000, 200)])
def test_outliers_do_not_change_the_clusters(n_rows, n_outliers, scale, k):
    X, labels, rng = generate_clusters(n_rows, k)
    indices = np.sort(rng.choice(n_rows, n_outliers, replace=False))
    directions = rng.normal(size=(n_outliers, 3))
    lengths = scale * rng.uniform(1, 3, n_outliers) / np.linalg.norm(directions, axis=1)
    X[indices] = directions * lengths[:, None]
    model = fit_with_outliers(GaussianMixture(k), X, indices)
    assert set(model.score_samples(X).argsort()[:n_outliers]) == set(indices)
    clean = np.delete(X, indices, axis=0)
    assert model.score(clean) == pytest.approx(GaussianMixture(k).fit(clean).score(clean), abs=0.02)
    assert k > 3 or adjusted_rand_score(np.delete(labels, indices), model.predict(clean)) > 0.99


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize("n_cells", [1, 30])
@pytest.mark.parametrize("value", [9.97e36, -999])
def test_fill_values_are_outliers(value, n_cells, covariance_type, dtype):
    X, labels, _ = generate_clusters(5000)
    indices = 7 + 100 * np.arange(n_cells)
    X[indices, 1] = value
    X = X.astype(dtype)
    model = fit_with_outliers(GaussianMixture(3, covariance_type=covariance_type), X, indices)
    assert adjusted_rand_score(labels, model.predict(X)) > 0.98


def test_outlier_between_distant_clusters_is_found():
    X, labels, _ = generate_clusters(3000)
    X += 1000 * CENTERS[labels]
    X[17] = [5000, 5000, 0]
    model = fit_with_outliers(GaussianMixture(3), X, [17])
    assert_allclose(model.covariances_, [np.eye(3)] * 3, atol=0.15)


@pytest.mark.parametrize("case", ["errors", "missing", "weights", "dask", "start", "random"])
def test_outliers_are_found_for_every_kind_of_fit(case):
    X, _, rng = generate_clusters(4000)
    X[[5, 3000]] = [[1e5, 0, 0], [0, 0, -1e4]]
    settings, arguments = {
        "errors": ({}, {"error_covariance": rng.uniform(0, 0.3, X.shape)}),
        "weights": ({}, {"sample_weight": rng.uniform(0.5, 2, len(X))}),
        "start": ({"means_init": CENTERS}, {}),
        "random": ({"init_params": "kmeans", "random_state": 0}, {}),
    }.get(case, ({}, {}))
    if case == "missing":
        X[::7, 1] = np.nan
    X = da.from_array(X, chunks=(1500, 3)) if case == "dask" else X
    means = fit_with_outliers(GaussianMixture(3, **settings), X, [5, 3000], **arguments).means_
    assert_allclose(means[np.argsort(means.sum(axis=1))], CENTERS, atol=0.15)


@pytest.mark.filterwarnings("error")
def test_row_whose_error_explains_its_distance_is_not_an_outlier():
    X, _, _ = generate_clusters(2000)
    errors = np.full(X.shape, 0.1)
    X[9], errors[9] = 1e4, 1e8
    assert not len(GaussianMixture(3).fit(X, error_covariance=errors).outlier_indices_)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("shape", [(100, 1), (3000, 1), (3000, 3)])
@pytest.mark.parametrize(
    "generate",
    [
        lambda rng, shape: rng.standard_cauchy(shape),
        lambda rng, shape: rng.standard_t(3, shape),
        lambda rng, shape: rng.lognormal(0, 1.5, shape),
        lambda rng, shape: np.c_[rng.normal(size=shape), np.arange(shape[0]) % 997 == 3],
    ],
    ids=["cauchy", "student", "lognormal", "rare flag"],
)
def test_heavy_tails_and_rare_flags_are_not_outliers(generate, shape, k):
    for seed in range(3):
        X = generate(np.random.default_rng(seed), shape)
        assert not len(GaussianMixture(k).fit(X).outlier_indices_)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("distance", [30, 1e4])
@pytest.mark.parametrize(("n_rows", "cluster_size"), [(5000, 10), (30_000, 25), (150, 4)])
def test_small_cluster_is_not_an_outlier(n_rows, cluster_size, distance):
    X, _, rng = generate_clusters(n_rows)
    X[:cluster_size] = distance + rng.normal(size=(cluster_size, 3))
    model = GaussianMixture(4).fit(X)
    assert model.weights_.min() * n_rows == pytest.approx(cluster_size, rel=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{"covariance_prior": None}, {"reg_covar": 1e-6}])
def test_maximum_likelihood_includes_outliers(settings):
    X, _, _ = generate_clusters(500)
    X[0] = 1e4
    assert_allclose(GaussianMixture(**settings).fit(X).means_[0], X.mean(axis=0))


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize(("n_rows", "offset"), [(3, 50), (5, 1000)])
def test_compact_group_gets_a_redundant_component(n_rows, offset, covariance_type):
    labels = np.repeat(range(3), [500, 500, n_rows])
    X = np.random.default_rng(0).normal(np.array([[0, 0], [8, 0], [offset, offset]])[labels])
    X[0] = -1e6
    model = GaussianMixture(3, covariance_type=covariance_type)
    with pytest.warns(UserWarning, match="gross outliers"):
        model.fit(X)
    assert model.outlier_indices_.tolist() == [0]
    assert adjusted_rand_score(labels[1:], model.predict(X[1:])) > 0.99
    with pytest.warns(UserWarning, match="gross outliers"):
        model.set_params(n_components=2).fit(X)
    assert model.outlier_indices_.tolist() == [0, *range(1000, len(X))]


@pytest.mark.parametrize("n_rows", [300, 5000])
def test_many_remote_rows_are_outliers_unless_a_component_is_redundant(n_rows):
    rng, n_remote = np.random.default_rng(0), n_rows * 7 // 100
    labels = rng.integers(3, size=n_rows)
    X = rng.normal(8 * np.eye(3)[labels])
    X[:n_remote], labels[:n_remote] = rng.normal(0, 1e5, (n_remote, 3)), 3
    with pytest.warns(UserWarning, match="gross outliers"):
        model = GaussianMixture(3).fit(X)
    assert model.outlier_indices_.tolist() == list(range(n_remote))
    assert adjusted_rand_score(labels[n_remote:], model.predict(X[n_remote:])) > 0.99
    assert adjusted_rand_score(labels, GaussianMixture(4).fit_predict(X)) > 0.99
