"""Known numerical failure modes of mixtures, under default settings."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_parameters_close, generate_covariances, generate_problem
from scipy.optimize import minimize_scalar

from mmcore import ConvergenceWarning, GaussianMixture
from mmcore.mixture.em import loop

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
INIT_METHODS = ["vq", "kmeans", "k-means++", "random", "random_from_data"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_clusters(rng, centers, d=1, cluster_size=500):
    X = rng.normal(size=(cluster_size * len(centers), d))
    X[:, 0] += np.repeat(centers, cluster_size)
    return X


def assert_finite(model):
    for array in (model.weights_, model.means_, model.covariances_, model.precisions_):
        assert np.isfinite(array).all()


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 20_000), (np.float64, 1e9)])
@pytest.mark.parametrize("k", [1, 2])
def test_fit_is_translation_equivariant(rng, k, dtype, offset, covariance_type):
    X = (generate_clusters(rng, [0, 10][:k], 3) + offset).astype(dtype)
    shifted = GaussianMixture(k, covariance_type=covariance_type).fit(X)
    centered = GaussianMixture(k, covariance_type=covariance_type).fit(X.astype(float) - offset)
    assert_allclose(shifted.covariances_, centered.covariances_, atol=1e-5)
    assert_allclose(shifted.means_ - offset, centered.means_, atol=1e-5)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("scale", [1e-5, 1e5])
@pytest.mark.parametrize("error_variance", [0, 0.3])
def test_fit_is_scale_equivariant(rng, error_variance, scale, covariance_type):
    X = generate_clusters(rng, [-5, 5], 2)
    unscaled = GaussianMixture(2, covariance_type=covariance_type).fit(
        X, error_covariance=error_variance
    )
    scaled = GaussianMixture(2, covariance_type=covariance_type)
    scaled.fit(scale * X, error_covariance=error_variance * scale**2)
    assert_parameters_close(
        unscaled, (scaled.weights_, scaled.means_ / scale, scaled.covariances_ / scale**2), 1e-8
    )


def test_fit_is_equivariant_to_per_feature_scaling():
    X, units = generate_problem(2000, 3, 5, spread=2)[0], np.array([1e-6, 1, 1e6])
    unscaled, scaled = (GaussianMixture(5).fit(rows) for rows in (X, X * units))
    assert_allclose(scaled.means_ / units, unscaled.means_, atol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("k", [2, 7, 100])
def test_distant_clusters_keep_their_variance(rng, k, covariance_type):
    model = GaussianMixture(k, covariance_type=covariance_type).fit(
        generate_clusters(rng, 1e4 * np.arange(k))
    )
    assert_allclose(model.covariances_, 1, atol=0.25)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("init_params", INIT_METHODS)
def test_duplicate_rows_warn_and_give_finite_parameters(init_params, covariance_type):
    X = np.repeat([[0.0, 0.1], [1.0, 2.0], [5.0, 1.0]], 50, axis=0)
    with pytest.warns(ConvergenceWarning) as records:
        model = GaussianMixture(
            5, covariance_type=covariance_type, init_params=init_params, random_state=0
        ).fit(X)
    assert_finite(model)
    assert "floored" in str(records[0].message)
    assert "zero weight" in str(records[1].message)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES[:3])
@pytest.mark.parametrize("value", [0, 0.1, 1e9])
def test_warning_identifies_a_constant_feature(rng, value, covariance_type):
    X = generate_clusters(rng, [-5, 5], 3)
    X[:, 1] = value
    with pytest.warns(ConvergenceWarning, match=r"components \[0, 1\].* floored.* features \[1\]"):
        model = GaussianMixture(2, covariance_type=covariance_type).fit(X)
    assert_finite(model)
    assert_allclose(np.sort(model.means_[:, 0]), [-5, 5], atol=0.2)


@pytest.mark.filterwarnings("ignore::mmcore.ConvergenceWarning")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("k", [1, 2, 3])
def test_fit_with_a_gross_outlier_converges(rng, k, covariance_type):
    X = np.vstack([rng.normal(size=(2500, 2)), [[1e4, 1e4]]])
    model = GaussianMixture(k, covariance_type=covariance_type).fit(
        X, error_covariance=np.full(X.shape, 0.1)
    )
    assert_finite(model)
    assert model.converged_
    assert np.isfinite(model.score_samples(X, error_covariance=0.1)).all()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_noise_dominated_variance_reaches_maximum_likelihood(monkeypatch, covariance_type, seed):
    rng = np.random.default_rng(seed)
    errors = rng.uniform(4, 16, 20_000)
    y = rng.normal(0, np.sqrt(1 + errors))

    def compute_deviance(variance):
        total_variance = variance + errors
        return (
            np.log(total_variance)
            + (y - np.average(y, weights=1 / total_variance)) ** 2 / total_variance
        ).sum()

    calls, accumulate_statistics = [], loop.accumulate_statistics
    monkeypatch.setattr(
        loop,
        "accumulate_statistics",
        lambda *arguments: calls.append(1) or accumulate_statistics(*arguments),
    )
    model = GaussianMixture(covariance_type=covariance_type).fit(
        y[:, None], error_covariance=errors
    )
    assert_allclose(
        model.covariances_, minimize_scalar(compute_deviance, bounds=(0.1, 5)).x, rtol=0.02
    )
    assert model.n_iter_ <= len(calls) <= 736 / 5


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("init_params", INIT_METHODS)
@pytest.mark.parametrize("d", [1, 2, 10])
def test_every_init_method_separates_two_clusters(rng, d, init_params, covariance_type):
    X = generate_clusters(rng, [-5, 5], d)
    for seed in range(20):
        model = GaussianMixture(
            2, covariance_type=covariance_type, init_params=init_params, random_state=seed
        ).fit(X)
        assert_allclose(np.sort(model.means_[:, 0]), [-5, 5], atol=0.2)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("offset", [0, 1e-3, 0.2])
@pytest.mark.parametrize("is_fully_specified", [False, True])
def test_initialization_at_a_saddle_point_escapes(rng, is_fully_specified, offset, covariance_type):
    variances = {"full": [[[26]]] * 2, "tied": [[26]], "diag": [[26]] * 2, "spherical": [26] * 2}
    settings = (
        {"weights_init": [0.5, 0.5], "covariances_init": variances[covariance_type]}
        if is_fully_specified
        else {}
    )
    model = GaussianMixture(
        2, covariance_type=covariance_type, means_init=[[-offset], [offset]], **settings
    )
    assert_allclose(
        np.sort(model.fit(generate_clusters(rng, [-5, 5])).means_[:, 0]), [-5, 5], atol=0.2
    )


def test_sample_weight_is_applied_and_validated():
    assert GaussianMixture().fit([[0], [10]], sample_weight=[3, 1]).means_[0, 0] == pytest.approx(
        2.5
    )
    for weights in ([1, 2, 3], [[1, 2]], [1, -1], [0, 0], [1, np.nan]):
        with pytest.raises(ValueError, match="sample_weight"):
            GaussianMixture().fit([[0], [10]], sample_weight=weights)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("n", [300, 900, 20_000])
@pytest.mark.parametrize("has_errors", [False, True])
def test_integer_weights_equal_repeated_rows(rng, has_errors, n, covariance_type):
    X, counts = generate_problem(n, 2, 3, spread=4)[0], rng.integers(0, 4, n)
    errors = has_errors * rng.uniform(0, 0.3, X.shape)
    weighted, repeated = (GaussianMixture(3, covariance_type=covariance_type) for _ in range(2))
    weighted.fit(X, error_covariance=errors, sample_weight=counts)
    repeated_arguments = {
        "X": X.repeat(counts, axis=0),
        "error_covariance": errors.repeat(counts, axis=0),
    }
    assert_parameters_close(weighted, repeated.fit(**repeated_arguments), 1e-8)
    bic = weighted.bic(X, error_covariance=errors, sample_weight=counts)
    assert bic == pytest.approx(repeated.bic(**repeated_arguments))


@pytest.mark.filterwarnings("ignore::mmcore.ConvergenceWarning")
@pytest.mark.parametrize("error_variance", [0, 1e-12, 1e-6, 0.1])
@pytest.mark.parametrize("tol", [0, "auto"])
@pytest.mark.parametrize("reg_covar", [0, "auto"])
def test_nearly_collinear_features_keep_em_monotonic(rng, reg_covar, tol, error_variance):
    x = generate_clusters(rng, [-2, 2])[:, 0]
    X = np.column_stack([x, x + 2e-5 * rng.normal(size=len(x))])
    errors = error_variance * generate_covariances(rng, len(X), 2)
    X += np.linalg.cholesky(errors + 1e-300 * np.eye(2))[:, :, 0] * rng.normal(size=(len(X), 1))
    # With a prior, the likelihood alone is not what EM increases.
    model = GaussianMixture(2, tol=tol, reg_covar=reg_covar, covariance_prior=None, max_iter=200)
    model.fit(X, error_covariance=errors)
    assert np.linalg.eigvalsh(model.covariances_).min() > 0
    # Rounding a covariance moves its smallest eigenvalue by 1e-16 of its largest.
    assert np.diff(model.lower_bounds_).min() > -(1e-8 if reg_covar else 1e-5)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("errors", [None, 0.2])
def test_warm_start_equals_an_uninterrupted_fit(errors, covariance_type):
    X = generate_problem(500, 3, 3)[0]
    continuous = GaussianMixture(3, covariance_type=covariance_type, tol=0, max_iter=5).fit(
        X, error_covariance=errors
    )
    resumed = GaussianMixture(
        3, covariance_type=covariance_type, tol=0, max_iter=3, warm_start=True
    )
    resumed.fit(X, error_covariance=errors).set_params(max_iter=2).fit(X, error_covariance=errors)
    assert_parameters_close(resumed, continuous, 0)
    assert_array_equal(resumed.log_likelihood_history_, continuous.log_likelihood_history_[3:])


def test_n_init_reports_the_attributes_of_the_best_fit():
    X, shared_rng = generate_problem(600, 2, 6, spread=2)[0], np.random.default_rng(3)
    settings = {"n_components": 6, "init_params": "k-means++", "max_iter": 8}
    with warnings.catch_warnings(action="ignore"):
        single_fits = [
            GaussianMixture(**settings, random_state=shared_rng).fit(X) for _ in range(6)
        ]
        model = GaussianMixture(**settings, n_init=6, random_state=3)
        labels = model.fit_predict(X)
    best = max(single_fits, key=lambda single: single.score(X))
    assert best is not single_fits[-1]
    assert_parameters_close(model, best, 0)
    assert_array_equal(labels, best.predict(X))
    assert_array_equal(model.log_likelihood_history_, best.log_likelihood_history_)
    assert (model.converged_, model.n_iter_) == (best.converged_, best.n_iter_)


@pytest.mark.filterwarnings("error")
def test_reaching_max_iter_warns_unless_tol_is_zero():
    X = generate_problem(500, 2, 4)[0]
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        assert not GaussianMixture(4, max_iter=2).fit(X).converged_
    model = GaussianMixture(max_iter=9, tol=0).fit(X, error_covariance=0.1)
    assert (model.converged_, model.n_iter_) == (False, 9)


def test_singular_covariance_without_regularization_raises():
    with pytest.raises(ValueError, match="reg_covar"):
        GaussianMixture(2, reg_covar=0).fit(np.repeat([[0.0, 1.0], [3.0, 4.0]], 9, axis=0))


@pytest.mark.parametrize("value", [1e200, -1e-200])
def test_values_whose_squares_overflow_or_underflow_raise(rng, value):
    with pytest.raises(ValueError, match="to square"):
        GaussianMixture(2).fit(value * rng.normal(size=(99, 2)))
    with pytest.raises(ValueError, match=r"row \d+.* too large"):
        GaussianMixture(2).fit(np.vstack([rng.normal(size=(99, 2)), [[1e200, 0]]]))
