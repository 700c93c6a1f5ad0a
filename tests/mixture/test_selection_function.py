"""Fits with a selection function, compared with exact likelihoods of truncated Gaussians."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.stats import norm

from mmcore import GaussianMixture, load, save


def is_below_limit(rows):
    return rows[:, 0] < 0.5


def generate_truncated_rows(error_variances):
    X = np.random.default_rng(0).normal(0, np.sqrt(1 + error_variances))[:, None]
    return X[is_below_limit(X)], error_variances[is_below_limit(X)]


@pytest.mark.parametrize(
    "error_variances",
    [np.zeros(5000), np.full(5000, 0.5), np.random.default_rng(1).lognormal(-1, 1, 5000)],
    ids=["exact", "shared", "heteroscedastic"],
)
def test_truncated_normal_matches_the_exact_maximum_likelihood(error_variances):
    X, errors = generate_truncated_rows(error_variances)

    def compute_loss(parameters):
        mean, stds = parameters[0], np.sqrt(parameters[1] + errors)
        return -(norm.logpdf(X[:, 0], mean, stds) - norm.logcdf(0.5, mean, stds)).sum()

    expected = minimize(compute_loss, [0, 1], method="Nelder-Mead")
    metadata = {"error_covariance": errors, "selection": is_below_limit}
    model = GaussianMixture().fit(X, **metadata)
    assert_allclose([model.means_.item(), model.covariances_.item()], expected.x, atol=0.02)
    fractions = norm.cdf(0.5, expected.x[0], np.sqrt(expected.x[1] + errors))
    assert_allclose(model.observed_fraction_, 1 / np.mean(1 / fractions), atol=0.01)
    assert_allclose(model.score(X, **metadata), -expected.fun / len(X), atol=2e-3)
    assert_allclose(model.lower_bound_, -expected.fun / len(X), atol=2e-3)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_probabilistic_selection_recovers_the_weights(covariance_type):
    rng, means = np.random.default_rng(0), np.array([[-2.0, 0], [2, 1]])
    X = rng.normal(means[np.arange(20_000) % 2])

    def compute_probabilities(rows):
        return 0.5 / (1 + np.exp(rows[:, 0] - 1))

    X = X[rng.random(len(X)) < compute_probabilities(X)]
    model = GaussianMixture(2, covariance_type=covariance_type).fit(
        X, selection=compute_probabilities
    )
    assert_allclose(model.weights_, 0.5, atol=0.03)
    assert_allclose(model.means_[model.means_[:, 0].argsort()], means, atol=0.15)
    assert_allclose(model.observed_fraction_, len(X) / 20_000, atol=0.02)


@pytest.mark.parametrize("error_variance", [0, 0.3])
@pytest.mark.parametrize("missing_feature", [0, 1])
def test_missing_values_are_integrated_over_the_selected_region(missing_feature, error_variance):
    rng, covariance = np.random.default_rng(0), np.array([[1, 0.6], [0.6, 1]])
    X = rng.multivariate_normal([0, 0], covariance + error_variance * np.eye(2), 12_000)
    X = X[is_below_limit(X)]
    X[::3, missing_feature] = np.nan
    model = GaussianMixture().fit(X, error_covariance=error_variance, selection=is_below_limit)
    assert_allclose(model.means_, 0, atol=0.08)
    assert_allclose(model.covariances_[0], covariance, atol=0.08)


def test_weights_and_dask_match_repeated_rows():
    X, _ = generate_truncated_rows(np.zeros(1000))
    weights = np.arange(len(X)) % 3
    expected = GaussianMixture().fit(X.repeat(weights, axis=0), selection=is_below_limit)
    actual = GaussianMixture().fit(
        da.from_array(X, 400), sample_weight=weights, selection=is_below_limit
    )
    assert_allclose(actual.covariances_, expected.covariances_, atol=1e-6)


def test_selecting_everything_changes_nothing():
    X = np.random.default_rng(0).normal([[-4.0, 0], [4, 0]] * 500)
    actual = GaussianMixture(2).fit(X, selection=lambda rows: np.full(len(rows), 0.1))
    assert_allclose(actual.covariances_, GaussianMixture(2).fit(X).covariances_, atol=0.02)


def test_extrapolation_from_a_far_tail_warns():
    X = norm.isf(np.linspace(0, norm.sf(3), 5002)[1:-1])[:, None]
    model = GaussianMixture(means_init=[[0.0]], covariances_init=[[[1.0]]], weights_init=[1.0])
    with pytest.warns(UserWarning, match="extrapolated"):
        model.fit(X, selection=lambda rows: rows[:, 0] > 3)


def test_saved_model_keeps_the_observed_fraction(tmp_path):
    X, _ = generate_truncated_rows(np.zeros(500))
    model = GaussianMixture().fit(X, selection=is_below_limit)
    save(model, tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").observed_fraction_, model.observed_fraction_)
    assert not hasattr(model.fit(X), "observed_fraction_")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"selection": np.ones(3)}, "must be a function"),
        ({"selection": lambda rows: rows[:, 0] < 1.5}, "is 0 for row 2"),
        ({"selection": lambda rows: 1.0}, "one probability for each"),
        ({"selection": lambda rows: 1 + rows[:, 0]}, "from 0 to 1"),
        ({"selection": lambda rows: rows[:, 0] % 1 == 0}, "almost everywhere"),
        ({"selection": is_below_limit, "projection": [[[1.0]]]}, "projection"),
    ],
)
def test_invalid_selection_is_refused(metadata, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture().fit([[0.0], [1.0], [2.0]], **metadata)
