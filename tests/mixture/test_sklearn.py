"""Compatibility of the mixture estimators with scikit-learn."""

import inspect
import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_parameters_close, generate_problem
from sklearn import mixture
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from mmcore import GaussianMixture, load, save


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    results = check_estimator(GaussianMixture())
    assert sum(result["status"] == "passed" for result in results) > 40


def test_has_every_parameter_attribute_and_method():
    X = generate_problem(99, 2, 2)[0]
    actual, reference = GaussianMixture(2).fit(X), mixture.GaussianMixture(2).fit(X)
    assert set(inspect.signature(type(reference)).parameters) <= set(actual.get_params())
    assert {name for name in dir(reference) if not name.startswith("_")} <= set(dir(actual))


def test_numeric_tol_and_reg_covar_reproduce_sklearn():
    X, (weights, means, covariances) = generate_problem(900, 3, 3)
    initial = {
        "weights_init": weights,
        "means_init": means,
        "precisions_init": np.linalg.inv(covariances),
    }
    actual, reference = (
        estimator_class(3, tol=1e-4, reg_covar=0.05, **initial).fit(X)
        for estimator_class in (GaussianMixture, mixture.GaussianMixture)
    )
    assert actual.n_iter_ == reference.n_iter_ > 5
    assert_parameters_close(actual, reference, 1e-8)


def test_convergence_warning_subclasses_the_sklearn_warning():
    with pytest.warns(sklearn.exceptions.ConvergenceWarning):
        GaussianMixture(2, max_iter=1).fit(generate_problem(99, 2, 2)[0])


def test_pickle_clone_and_pipeline():
    X = generate_problem(300, 3, 2, spread=3)[0]
    model = GaussianMixture(2, random_state=np.random.RandomState(0), n_init=2).fit(X)
    assert_array_equal(pickle.loads(pickle.dumps(model)).score_samples(X), model.score_samples(X))
    assert not hasattr(clone(model), "means_")
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(2))
    assert_array_equal(pipeline.fit_predict(X), GaussianMixture(2).fit_predict(X))


def generate_noisy_data():
    rng = np.random.default_rng(0)
    errors = rng.lognormal(0, 1.5, (600, 1))
    return rng.choice([-4.0, 4.0], (600, 1)) + rng.normal(0, np.sqrt(1 + errors)), errors


def test_search_routes_errors_to_fit_and_score():
    X, errors = generate_noisy_data()
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(GaussianMixture(), {"n_components": [1, 2]}, cv=KFold(2))
        search.fit(X, error_covariance=errors)
        aliased = (
            GaussianMixture(2)
            .set_fit_request(error_covariance="U")
            .set_score_request(error_covariance="U")
        )
        aliased_search = GridSearchCV(make_pipeline(aliased), {}, cv=KFold(2)).fit(X, U=errors)
    fold = GaussianMixture(2).fit(X[300:], error_covariance=errors[300:])
    assert search.best_params_ == {"n_components": 2}
    expected = fold.score(X[:300], error_covariance=errors[:300])
    assert_allclose(search.cv_results_["split0_test_score"][1], expected)
    assert_allclose(aliased_search.best_score_, search.best_score_)


@pytest.mark.parametrize(
    "options",
    [{}, {"refit": False}, {"scoring": lambda model, X: -model.bic(X)}],
    ids=["default", "no_refit", "bic"],
)
def test_search_without_routing_raises(options):
    X, errors = generate_noisy_data()
    search = GridSearchCV(GaussianMixture(), {"n_components": [1, 2]}, **options)
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        search.fit(X, error_covariance=errors)


def test_search_candidate_is_recognized_after_pickling_to_a_worker():
    X, errors = generate_noisy_data()
    candidate = pickle.loads(pickle.dumps(clone(clone(GaussianMixture()))))
    assert "enable_metadata_routing" in repr(candidate.fit(X, error_covariance=errors).score(X))


def test_pipeline_search_without_routing_raises():
    X, errors = generate_noisy_data()
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        GridSearchCV(make_pipeline(GaussianMixture()), {}).fit(
            X, gaussianmixture__error_covariance=errors
        )


def test_cross_val_score_without_routing_warns_and_returns_nan():
    X, errors = generate_noisy_data()
    with pytest.warns(UserWarning, match="enable_metadata_routing"):
        scores = cross_val_score(GaussianMixture(), X, params={"error_covariance": errors}, cv=2)
    assert np.isnan(scores).all()


class ErrorColumnWrapper(BaseEstimator):
    """Reads the error variances from the second column of X."""

    def __init__(self, mixture):
        self.mixture = mixture

    def fit(self, X, y=None):
        self.mixture_ = clone(self.mixture).fit(X[:, :1], error_covariance=X[:, 1:])
        return self

    def score(self, X, y=None):
        return self.mixture_.score(X[:, :1], error_covariance=X[:, 1:])


def test_wrapper_that_passes_errors_is_cross_validated_without_routing():
    X, errors = generate_noisy_data()
    wrapper, table = ErrorColumnWrapper(GaussianMixture(2)), np.hstack([X, errors])
    fold = GaussianMixture(2).fit(X[300:], error_covariance=errors[300:])
    expected = fold.score(X[:300], error_covariance=errors[:300])
    assert cross_val_score(wrapper, table, cv=2)[0] == pytest.approx(expected)
    search = GridSearchCV(wrapper, {"mixture__n_components": [1, 2]}, cv=2).fit(table)
    assert search.best_params_ == {"mixture__n_components": 2}


def test_random_state_none_follows_the_global_seed():
    X = generate_problem(99, 2, 2)[0]

    def fit_and_sample(seed):
        np.random.seed(seed)  # noqa: NPY002
        return GaussianMixture(2, init_params="random", max_iter=1, tol=0).fit(X).sample(5)[0]

    assert_array_equal(fit_and_sample(0), fit_and_sample(0))
    assert not np.array_equal(fit_and_sample(0), fit_and_sample(1))


def test_search_with_projection_requires_routing():
    X = np.random.default_rng(0).normal(size=(100, 1))
    search = GridSearchCV(GaussianMixture(), {"n_components": [1, 2]})
    with pytest.raises(ValueError, match="would score without projection"):
        search.fit(X, projection=np.full((100, 1, 1), 2.0))


@pytest.mark.parametrize("name", ["covariances_", "precisions_", "precisions_cholesky_"])
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_model_built_by_assignment_matches_sklearn(covariance_type, name):
    X = generate_problem(300, 3, 2)[0]
    reference = mixture.GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(X)
    actual = GaussianMixture(2, covariance_type=covariance_type)
    for attribute in "weights_", "means_", name:
        setattr(actual, attribute, getattr(reference, attribute))
    assert actual.bic(X) == pytest.approx(reference.bic(X), rel=1e-10)


def test_model_built_by_assignment_is_saved_before_first_use(tmp_path):
    model = GaussianMixture(covariance_type="diag")
    model.weights_, model.means_, model.covariances_ = np.ones(1), np.ones((1, 2)), np.ones((1, 2))
    save(model, tmp_path / "model")
    assert load(tmp_path / "model").score([[1, 1]]) == pytest.approx(-np.log(2 * np.pi))


def test_cross_validation_with_projection_requires_routing():
    X = np.random.default_rng(0).normal(size=(100, 1))
    params = {"projection": np.full((100, 1, 1), 2.0)}
    with pytest.raises(ValueError, match="fitted with projection"):
        cross_val_score(GaussianMixture(), X, params=params, error_score="raise")


def test_search_with_a_scaled_bic_scorer_requires_routing():
    X = np.random.default_rng(0).normal(size=(100, 1))
    search = GridSearchCV(
        GaussianMixture(), {"n_components": [1, 2]}, scoring=lambda model, X: -model.bic(X) / len(X)
    )
    with pytest.raises(ValueError, match="would score without error_covariance"):
        search.fit(X, error_covariance=np.full((100, 1), 0.1))
