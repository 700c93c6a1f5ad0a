"""Assignment to the fitted attributes of a mixture gives the right result or a ValueError."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import create_initialized_mixture, generate_problem

from mmcore import GaussianMixture, load, save

X, INITIAL = generate_problem(300, 3, 3, spread=3)
FRAME = pd.DataFrame(X, columns=list("abc"))


def drop_component(model, index):
    weights = np.delete(model.weights_, index)
    model.weights_ = weights / weights.sum()
    model.means_ = np.delete(model.means_, index, axis=0)
    model.covariances_ = np.delete(model.covariances_, index, axis=0)


def test_scores_follow_in_place_changes():
    model = GaussianMixture(3).fit(X)
    expected = model.score_samples(X)
    model.means_[:] += 1
    assert_allclose(model.score_samples(X + 1), expected)
    model.means_[:] = 2 * (model.means_ - 1)
    model.covariances_[:] *= 4
    assert_allclose(model.score_samples(2 * X), expected - 3 * np.log(2))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"covariances_": np.ones((3, 2))}, "covariances must have shape"),
        ({"means_": np.ones((3, 2)), "covariances_": [np.eye(2)] * 3}, "n_features_in_ is 3"),
        ({"weights_": [0.5, 0.5]}, "weights must have shape"),
        ({"n_features_in_": 60}, "n_features_in_ is 60, but means_ has 3"),
        ({"n_features_in_": None}, "n_features_in_ is None"),
        ({"covariance_type_": "spherical"}, "covariances must have shape"),
        ({"covariance_type_": "round"}, "covariance_type must be one of"),
        ({"feature_names_in_": ["a"]}, "feature_names_in_ has shape"),
        ({"precisions_": [np.eye(2)] * 3}, "covariances must have shape"),
    ],
)
def test_inconsistent_attributes_raise_in_every_method(attributes, message, tmp_path):
    model = GaussianMixture(3).fit(X)
    for name, value in attributes.items():
        setattr(model, name, value)
    for call in (
        lambda: model.score_samples(X),
        lambda: model.denoise(np.ones((5, 60))),
        lambda: model.bic(X),
        lambda: model.adapt(X),
        lambda: model.marginal([0]),
        lambda: model.condition([0], [0]),
        lambda: model.n_parameters_,
        model.sample,
        lambda: save(model, tmp_path / "model"),
        lambda: model.set_params(warm_start=True).fit(X),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ["precisions_", "precisions_cholesky_"])
def test_derived_arrays_are_read_only(name):
    with pytest.raises(ValueError, match="read-only"):
        getattr(GaussianMixture(3).fit(X), name)[0] *= 2


@pytest.mark.parametrize("use_pickle", [False, True])
def test_criteria_count_the_current_components(use_pickle):
    model = GaussianMixture(3).fit(X)
    drop_component(model, 0)
    model = pickle.loads(pickle.dumps(model)) if use_pickle else model
    assert model.n_parameters_ == 1 + 2 * 3 + 2 * 6
    assert model.aic(X) == pytest.approx(2 * 19 - 2 * model.score_samples(X).sum())
    assert model.bic(X) == pytest.approx(19 * np.log(len(X)) - 2 * model.score_samples(X).sum())


def test_parameter_count_follows_the_covariance_type():
    model = GaussianMixture(3).fit(X)
    model.covariance_type_, model.covariances_ = "spherical", np.ones(3)
    assert model.n_parameters_ == 2 + 9 + 3


@pytest.mark.parametrize(("dropped_index", "expected"), [(0, 1 + 6), (2, 1 + 3)])
def test_parameter_count_excludes_the_remaining_fixed_parameters(dropped_index, expected, tmp_path):
    model = create_initialized_mixture(INITIAL, fixed_means=[0], fixed_covariances=True).fit(X)
    save(model, tmp_path / "model")
    for mixture in model, load(tmp_path / "model"):
        assert mixture.n_parameters_ == 2 + 6
        drop_component(mixture, dropped_index)
        assert mixture.n_parameters_ == expected


def test_save_after_assignment_stores_a_consistent_model(tmp_path):
    model = GaussianMixture(3).fit(FRAME)
    drop_component(model, 1)
    model.means_, model.feature_names_in_ = model.means_.tolist(), ["x", "y", "z"]
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.n_parameters_ == 19
    assert loaded.bic(X) == model.bic(X)
    assert_array_equal(loaded.marginal([2, 0]).feature_names_in_, ["z", "x"])


def test_model_loads_after_its_hyperparameters_change(tmp_path):
    model = GaussianMixture(2, means_init=X[:2], fixed_means=[0]).fit(X)
    save(model.set_params(n_components=3), tmp_path / "model")
    assert load(tmp_path / "model").bic(X) == model.bic(X)


def test_singular_precisions_are_rejected():
    model = GaussianMixture(2).fit(X)
    with pytest.raises(ValueError, match="precisions_ must be symmetric and positive definite"):
        model.precisions_ = np.zeros_like(model.precisions_)
