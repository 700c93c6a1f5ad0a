"""Default fits find the optimum where a naive initialization or stopping criterion fails."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mmcore import GaussianMixture


@pytest.fixture(params=range(4))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def two_clusters(rng):
    return rng.choice([-5.0, 5.0], (3000, 1)) + rng.normal(size=(3000, 1))


def assert_clusters_separated(model):
    assert_allclose(np.sort(model.means_[:, 0]), [-5, 5], atol=0.3)


@pytest.mark.parametrize("settings", [{}, {"means_init": [[-5], [5]]}])
@pytest.mark.parametrize(("count", "variance"), [(30, 1e5), (30, 1e8), (1800, 1e4)])
def test_rows_with_large_errors_do_not_bias_initialization(
    rng, two_clusters, settings, count, variance
):
    errors = np.where(np.arange(len(two_clusters))[:, None] < count, variance, 0.1)
    X = rng.normal(two_clusters, np.sqrt(errors))
    assert_clusters_separated(GaussianMixture(2, **settings).fit(X, error_covariance=errors))


@pytest.mark.parametrize(
    "generate_column",
    [
        lambda rng, n: rng.normal(size=n) ** 2,
        lambda rng, n: rng.lognormal(size=n),
        lambda rng, n: rng.integers(5, size=n) + rng.normal(0, 0.01, n),
    ],
)
def test_skewed_or_discrete_feature_does_not_mask_clusters(rng, two_clusters, generate_column):
    assert_clusters_separated(
        GaussianMixture(2).fit(np.c_[two_clusters, generate_column(rng, len(two_clusters))])
    )


@pytest.fixture
def five_clusters(rng):
    means = 6 * rng.normal(size=(5, 4))
    return means, rng.choice(means, 3000) + rng.normal(size=(3000, 4))


def test_missing_values_create_no_spurious_clusters(rng, five_clusters):
    means, X = five_clusters
    X[rng.random(X.shape) < 0.3] = np.nan
    best_score = GaussianMixture(5, means_init=means).fit(X).score(X)
    assert GaussianMixture(5).fit(X).score(X) > best_score - 0.01


@pytest.mark.filterwarnings("ignore:.*were floored")
def test_cluster_of_incomplete_rows_is_recovered(rng):
    means = np.array([[0.0, 0, 0], [8, 0, 0], [0, 8, 0]])
    labels = rng.integers(3, size=3000)
    X = means[labels] + rng.normal(size=(3000, 3))
    X[labels == 2, 2] = np.nan
    actual = GaussianMixture(3).fit(X).means_[:, :2]
    assert_allclose(actual[np.argsort(actual @ [1, 2])], means[:, :2], atol=0.3)


def test_projected_fit_is_equivariant_to_feature_scaling(rng, five_clusters):
    projection = rng.normal(size=(3000, 2, 4))
    observed, units = np.vecdot(projection, five_clusters[1][:, None]), np.array([1, 0.01, 1, 1000])
    first, second = (
        GaussianMixture(5, tol=0, max_iter=5).fit(observed, projection=matrices).means_
        for matrices in (projection, projection / units)
    )
    assert_allclose(second / units, first, atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"weights_init": [0.5, 0.5], "fixed_weights": True}])
def test_large_initial_covariances_escape_the_saddle_point(two_clusters, settings):
    assert_clusters_separated(
        GaussianMixture(2, precisions_init=[[[0.001]]] * 2, **settings).fit(two_clusters)
    )


@pytest.mark.parametrize("error", [100, 1000])
def test_noise_dominated_fit_converges_to_maximum_likelihood(rng, error):
    X = rng.normal(size=(10_000, 1))
    X *= np.sqrt(1 + error) / X.std()
    model = GaussianMixture().fit(X, error_covariance=error)
    best_score = -0.5 * (np.log(2 * np.pi * (1 + error)) + 1)
    assert best_score - model.score(X, error_covariance=error) < 1e-5
    assert error > 100 or model.covariances_.item() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(("covariance_prior", "rtol"), [(None, 1e-6), ("auto", 0.015)])
def test_narrow_cluster_beside_a_wide_one_keeps_its_variance(rng, covariance_prior, rtol):
    X = np.r_[rng.normal(0, 1e5, 2000), rng.normal(1e6, 1, 500)][:, None]
    model = GaussianMixture(2, covariance_prior=covariance_prior).fit(X)
    assert_allclose(model.covariances_.min(), X[2000:].var(), rtol=rtol)


@pytest.mark.filterwarnings("ignore:the fit did not converge")
def test_repeated_warm_starts_converge(two_clusters):
    model = GaussianMixture(2, warm_start=True, max_iter=1)
    assert [model.fit(two_clusters).converged_ for _ in range(5)][::4] == [False, True]
