"""`BayesianGaussianMixture`, compared with scikit-learn and with known parameters."""

import inspect

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_problem
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

from mmcore import BayesianGaussianMixture, load, save

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
POSTERIOR = "weights_ means_ covariances_ weight_concentration_ mean_precision_ degrees_of_freedom_"
MEANS = np.array([[-6.0, 0], [0, 6], [6, 0]])


def generate_clusters(n_samples=1500):
    return np.random.default_rng(0).normal(MEANS[np.arange(n_samples) % 3])


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    results = check_estimator(BayesianGaussianMixture())
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("prior_type", ["dirichlet_process", "dirichlet_distribution"])
def test_matches_sklearn_from_the_same_start(covariance_type, prior_type):
    X = generate_problem(300, 3, 3, spread=2)[0]
    options = {
        "n_components": 4,
        "covariance_type": covariance_type,
        "weight_concentration_prior_type": prior_type,
        "tol": 0.01,
        "reg_covar": 0.02,
        "warm_start": True,
    }
    expected = mixture.BayesianGaussianMixture(max_iter=1, random_state=0, **options).fit(X)
    actual = BayesianGaussianMixture(max_iter=60, **options)
    for name in (*POSTERIOR.split(), "lower_bound_"):
        setattr(actual, name, getattr(expected, name))
    actual.fit(X)
    expected.set_params(max_iter=60).fit(X)
    assert actual.n_iter_ == expected.n_iter_ > 3
    assert_allclose(actual.lower_bound_, expected.lower_bound_, 1e-8)
    assert_allclose(actual.lower_bounds_, np.ravel(expected.lower_bounds_), 1e-8)
    for name, values in vars(expected).items():
        if name.endswith("_") and not name.startswith("lower_bound"):
            assert np.shape(getattr(actual, name)) == np.shape(values), name
            assert_allclose(getattr(actual, name), values, 1e-8, 1e-8, err_msg=name)
    for method in "score", "score_samples", "predict", "predict_proba":
        assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-8)
    assert set(inspect.signature(type(expected)).parameters) <= set(actual.get_params())


def test_given_priors_match_sklearn():
    X = generate_problem(30, 2, 1)[0]
    options = {
        "reg_covar": 0,
        "weight_concentration_prior": 3.0,
        "mean_precision_prior": 5.0,
        "mean_prior": [1.0, 2.0],
        "degrees_of_freedom_prior": 7.0,
        "covariance_prior": [[2.0, 1.0], [1.0, 3.0]],
    }
    actual = BayesianGaussianMixture(**options).fit(X)
    expected = mixture.BayesianGaussianMixture(**options).fit(X)
    for name in (*POSTERIOR.split(), "lower_bound_"):
        assert_allclose(getattr(actual, name), getattr(expected, name))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("prior_type", ["dirichlet_process", "dirichlet_distribution"])
def test_default_fit_empties_redundant_components_in_any_units(covariance_type, prior_type):
    X = generate_clusters()
    options = {"covariance_type": covariance_type, "weight_concentration_prior_type": prior_type}
    model, scaled = (BayesianGaussianMixture(12, **options).fit(s * X) for s in (1, 1e-8))
    assert (model.weights_ > 0.01).sum() == 3
    assert_allclose(np.sort(scaled.weights_), np.sort(model.weights_), atol=1e-4)


def test_errors_and_missing_values_are_deconvolved():
    X, rng = generate_clusters(6000), np.random.default_rng(1)
    errors = rng.uniform(0.5, 2, X.shape)
    X += rng.normal(0, errors**0.5)
    X[rng.random(X.shape) < 0.1] = np.nan
    model = BayesianGaussianMixture(6).fit(X, error_covariance=errors)
    assert (model.weights_ > 0.01).sum() == 3
    assert_allclose(model.covariances_[model.weights_ > 0.01], [np.eye(2)] * 3, atol=0.2)
    plain = BayesianGaussianMixture(6, tol=0, max_iter=20).fit(X, error_covariance=errors)
    assert (np.diff(plain.lower_bounds_) > 0).all()


def test_gross_outlier_is_left_out():
    X = generate_clusters()
    X[9, 1] = 1e30
    with pytest.warns(UserWarning, match=r"rows \[9\]"):
        model = BayesianGaussianMixture(6).fit(X)
    assert (model.weights_ > 0.01).sum() == 3


def test_weights_and_dask_match_repeated_rows():
    X, weights = generate_clusters(300), np.arange(300) // 100 + 1
    expected = BayesianGaussianMixture(3, tol=1e-9).fit(X.repeat(weights, axis=0))
    actual = BayesianGaussianMixture(3, tol=1e-9).fit(da.from_array(X, 150), sample_weight=weights)
    assert_allclose(actual.lower_bound_, expected.lower_bound_)
    assert_allclose(actual.score_samples(X), expected.score_samples(X), atol=1e-5)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_saved_model_scores_identically(covariance_type, tmp_path):
    X = generate_clusters(90)
    model = BayesianGaussianMixture(4, covariance_type=covariance_type).fit(X)
    for each, rows in (model, X), (model.marginal([0]), X[:, :1]):
        save(each, tmp_path / "model")
        assert_array_equal(load(tmp_path / "model").score_samples(rows), each.score_samples(rows))
    model.mean_precision_ = np.ones(2)
    with pytest.raises(ValueError, match="mean_precision_ must have shape"):
        model.predict(X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight_concentration_prior_type", "beta"),
        ("weight_concentration_prior", 0),
        ("mean_precision_prior", np.inf),
        ("mean_prior", [0]),
        ("degrees_of_freedom_prior", 1),
        ("covariance_prior", [[1, 2], [2, 1]]),
        ("n_components", 31),
    ],
)
def test_invalid_hyperparameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        BayesianGaussianMixture(**{name: value}).fit(generate_clusters(30))


@pytest.mark.filterwarnings("ignore:the covariances")
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("kind", ["binary", "one_hot", "rounded"])
def test_discrete_features_add_no_components(kind, covariance_type):
    X, codes = generate_clusters(600), np.random.default_rng(1).integers(3, size=600)
    X = {
        "binary": np.column_stack([X, codes == 0]),
        "one_hot": np.column_stack([X, np.eye(3)[codes]]),
        "rounded": np.round(X / 2),
    }[kind]
    model = BayesianGaussianMixture(8, covariance_type=covariance_type).fit(X)
    assert (model.weights_ > 0.01).sum() == 3
    assert adjusted_rand_score(np.arange(600) % 3, model.predict(X)) > 0.98


def test_normalized_weights_count_as_rows():
    X = generate_clusters(300)
    expected = BayesianGaussianMixture(3).fit(X)
    actual = BayesianGaussianMixture(3).fit(
        da.from_array(X, 150), sample_weight=np.full(300, 1 / 300)
    )
    assert_allclose(actual.score_samples(X), expected.score_samples(X), rtol=1e-4)
