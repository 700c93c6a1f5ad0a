"""The default fit finds the best optimum, including rare clusters, and starves no component."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quality_sets import count_missed_clusters, generate_rare_clusters
from sklearn.metrics import adjusted_rand_score

from mmcore import GaussianMixture
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.search import moves


def generate_parallel_clusters(cluster_size, degrees, seed):
    labels, angle = np.repeat(range(3), cluster_size), np.radians(degrees)
    X = np.random.default_rng(seed).normal(size=(len(labels), 2)) * [10, 0.3]
    X[:, 1] += 3 * labels
    return X @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]], labels


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("cluster_size", "degrees"), [(200, 45), (80, 30), (3000, 70)])
def test_parallel_clusters_are_separated(cluster_size, degrees, seed, covariance_type):
    X, labels = generate_parallel_clusters(cluster_size, degrees, seed)
    actual = GaussianMixture(3, covariance_type=covariance_type).fit_predict(X)
    assert adjusted_rand_score(labels, actual) > 0.99


def test_bic_counts_parallel_clusters():
    X, _ = generate_parallel_clusters(200, 45, 0)
    assert min(range(1, 6), key=lambda k: GaussianMixture(k).fit(X).bic(X)) == 3


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_birch2_has_no_missed_cluster(data, covariance_type):
    X, labels = (np.loadtxt(data / f"clusters/birch2.{name}.gz") for name in ("data", "labels0"))
    centers = np.array([X[labels == label].mean(axis=0) for label in range(1, 101)])
    model = GaussianMixture(100, covariance_type=covariance_type).fit(X)
    assert count_missed_clusters(model.means_, centers) == 0


@pytest.mark.parametrize(
    ("n_rows", "n_clusters", "seed", "covariance_type"),
    [
        (60_000, 50, 0, "full"),
        (60_000, 50, 1, "diag"),
        (20_000, 25, 2, "tied"),
        (20_000, 25, 3, "spherical"),
    ],
)
def test_rare_clusters_are_found(n_rows, n_clusters, seed, covariance_type):
    X, centers = generate_rare_clusters(n_rows, n_clusters, seed)
    model = GaussianMixture(n_clusters, covariance_type=covariance_type).fit(X)
    assert count_missed_clusters(model.means_, centers) == 0
    assert not len(model.outlier_indices_)


@pytest.fixture(scope="module")
def rare_cluster():
    """Two clusters, and one of 15 rows that a subsample is likely to miss."""
    rng = np.random.default_rng(0)
    centers = np.array([[0.0, 0, 0], [8, 0, 0], [0, 25, 25]])
    labels = rng.permutation(np.repeat(range(3), [30_000, 20_000, 15]))
    return centers[labels] + rng.normal(size=(len(labels), 3)), centers


@pytest.mark.parametrize("case", ["errors", "missing", "weights", "projection", "dask", "float32"])
def test_rare_cluster_is_found_for_every_kind_of_input(rare_cluster, case):
    (X, centers), rng = rare_cluster, np.random.default_rng(1)
    arguments = {
        "errors": lambda: {"X": X, "error_covariance": rng.uniform(0, 0.3, X.shape)},
        "missing": lambda: {"X": np.where(rng.random(X.shape) < 0.05, np.nan, X)},
        "weights": lambda: {"X": X, "sample_weight": rng.uniform(0.5, 1.5, len(X)) / len(X)},
        "projection": lambda: {"X": 2 * X[:, ::-1], "projection": 2 * np.eye(3)[None, ::-1]},
        "dask": lambda: {"X": da.from_array(X, chunks=(17_000, 3))},
        "float32": lambda: {"X": X.astype(np.float32)},
    }[case]()
    means = GaussianMixture(3).fit(**arguments).means_
    assert_allclose(means[np.argsort(means.sum(axis=1))], centers, atol=0.8)


def test_search_is_independent_of_threads_units_and_the_global_seed():
    X, _ = generate_rare_clusters(20_000, 12, 0)
    units = 10.0 ** np.arange(-5, 5)
    serial, parallel = (GaussianMixture(14, n_threads=n).fit(X) for n in (1, 3))
    assert_array_equal(serial.covariances_, parallel.covariances_)
    assert_allclose(GaussianMixture(14).fit(X * units).means_ / units, serial.means_, atol=1e-6)


def test_many_components_are_not_starved():
    X = np.random.default_rng(0).standard_t(4, (15_000, 8))
    assert GaussianMixture(300, covariance_type="diag").fit(X).weights_.min() * len(X) >= 10


def test_predicted_gain_of_a_merge_is_its_change_in_log_likelihood():
    X = np.random.default_rng(0).normal(size=(500, 2)) * 2
    sample = create_dataset(X).validate_values()
    parameters = MixtureParameters(np.array([0.2, 0.3, 0.5]), X[:3].copy(), np.full((3, 2), 2.0))
    pairs = np.array([[0, 2]])
    merged = moves.merge_components(parameters, pairs, is_tied=False)
    posterior = moves.compute_posterior(sample, parameters)
    (gain,) = moves.predict_gains(sample, posterior, merged, pairs, np.array([[0, -1]]))
    after = GaussianMixture.from_parameters(
        [0.7, 0.3], [merged.means[0], X[1]], [merged.covariances[0], [2, 2]], covariance_type="diag"
    )
    assert gain == pytest.approx(500 * after.score(X) - posterior.log_densities.sum(), abs=1e-3)
