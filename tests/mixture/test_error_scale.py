"""Errors that exceed the variance of the data raise, and correct errors never do."""

import numpy as np
import pytest
import sklearn
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from mmcore import ConvergenceWarning, GaussianMixture

ERROR_GENERATORS = {
    "constant": lambda rng, shape: np.full(shape, 100.0),
    "lognormal": lambda rng, shape: 100 * rng.lognormal(0, 3, shape),
    "outliers": lambda rng, shape: np.where(rng.random(shape) < 0.05, 1e12, 100),
}


def fit_without_updates(X, errors, **arguments):
    return GaussianMixture(max_iter=0).fit(X, error_covariance=errors, **arguments)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler()])
@pytest.mark.parametrize("mean_error", [2, 300])
def test_scaler_before_the_mixture_raises(scaler, mean_error):
    rng = np.random.default_rng(0)
    errors = mean_error * rng.uniform(0.5, 1.5, (2000, 2))
    X = rng.normal(0, np.sqrt(100 + errors))
    X[::10, 0] = np.nan
    with (
        sklearn.config_context(enable_metadata_routing=True),
        pytest.raises(ValueError, match=r"too large for X: feature 0 .* scaler"),
    ):
        make_pipeline(scaler, GaussianMixture()).fit(X, error_covariance=errors)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler()])
def test_scaler_raises_when_only_one_feature_has_large_errors(scaler):
    X = np.random.default_rng(0).normal(0, 10, (2000, 2))
    with pytest.raises(ValueError, match="too large for X: feature 1"):
        fit_without_updates(scaler.fit_transform(X), [[1e-4, 2]])


def test_moderately_overestimated_errors_in_some_features_pass():
    """The propagated uncertainty of noisy MFCCs has this form."""
    X = np.random.default_rng(0).normal(0, [10, 4, 2], (2000, 3))
    assert fit_without_updates(X, [[30, 20, 15]]).fitted_with_errors_


def test_numeric_reg_covar_warns_instead():
    X = np.random.default_rng(0).normal(size=(500, 1))
    with pytest.warns(ConvergenceWarning, match="too large for X"):
        GaussianMixture(reg_covar=0.1, tol=0, max_iter=1).fit(X, error_covariance=9)


@pytest.mark.parametrize("name", ERROR_GENERATORS)
@pytest.mark.parametrize("n_samples", [2, 3, 10, 100, 2000])
def test_noise_dominated_data_passes(name, n_samples):
    rng = np.random.default_rng(0)
    for _ in range(10):
        errors = ERROR_GENERATORS[name](rng, (n_samples, 5))
        assert fit_without_updates(rng.normal(0, np.sqrt(1 + errors)), errors).fitted_with_errors_


def test_repeated_rows_placeholders_and_slight_overestimates_pass():
    rng = np.random.default_rng(0)
    repeated = np.repeat([[-1.0], [0.5], [2.0]], 500, axis=0)
    assert fit_without_updates(repeated, 100).fitted_with_errors_
    X = rng.normal(size=(50_000, 1))
    assert fit_without_updates(X, 1.2).fitted_with_errors_
    assert fit_without_updates(X, np.where(rng.random(X.shape) < 0.6, 1e8, 0.1)).fitted_with_errors_
