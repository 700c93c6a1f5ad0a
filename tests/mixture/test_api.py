"""The public methods of a mixture, and the validation of their arguments."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_parameters_close,
    compute_posteriors,
    create_initialized_mixture,
    expand_covariances,
    generate_covariances,
    generate_problem,
)

from mmcore import (
    GaussianMixture,
    MixtureClassifier,
    NotFittedError,
    covariance_from_errors,
    logpdf,
    plot_mixture,
    vq,
)

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]


def create_mixture(covariance_type="full", d=4, k=3):
    X, start = generate_problem(200, d, k, covariance_type)
    return X, GaussianMixture.from_parameters(*start, covariance_type=covariance_type)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_marginal_times_conditional_is_the_joint(covariance_type):
    X, model = create_mixture(covariance_type)
    marginal, X_missing = model.marginal([3, 1]), X.copy()
    X_missing[:, [0, 2]] = np.nan
    assert_allclose(marginal.score_samples(X[:, [3, 1]]), model.score_samples(X_missing))
    for row in X[:5]:
        conditional = model.condition([3, 1], row[[3, 1]]).score_samples([row[[0, 2]]])
        assert_allclose(
            conditional + marginal.score_samples([row[[3, 1]]]), model.score_samples([row])
        )


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_sample_moments_match_the_components(covariance_type):
    model = create_mixture(covariance_type)[1].set_params(random_state=0)
    X, labels = model.sample(90_000)
    assert_allclose(np.bincount(labels) / len(X), model.weights_, atol=0.01)
    for k, covariance in enumerate(expand_covariances(model.covariances_, covariance_type, 3, 4)):
        assert_allclose(X[labels == k].mean(axis=0), model.means_[k], atol=0.05)
        assert_allclose(np.cov(X[labels == k].T), covariance, atol=0.1)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("error_format", ["none", "variances", "matrices"])
@pytest.mark.parametrize("d", [3, 8])
def test_adapt_solves_for_the_map_means(target, d, error_format, covariance_type):
    X, model = create_mixture(covariance_type, d)
    U = 3 * generate_covariances(np.random.default_rng(0), len(X), d) * (error_format != "none")
    U = U * np.eye(d) if error_format == "variances" else U
    error_covariance = {"none": None, "variances": U.diagonal(0, 1, 2), "matrices": U}[error_format]
    prior_means, covariances = (
        model.means_.copy(),
        expand_covariances(model.covariances_, covariance_type, 3, d),
    )
    adapted = model.adapt(X + 1, error_covariance=error_covariance, relevance=5)
    responsibilities = compute_posteriors(X + 1, U, None, model.weights_, prior_means, covariances)[
        1
    ]
    for k, mean in enumerate(adapted.means_):
        gradient = (
            responsibilities[:, k]
            @ np.linalg.solve(covariances[k] + U, (X + 1 - mean)[..., None])[..., 0]
        )
        assert_allclose(
            gradient, 5 * np.linalg.solve(covariances[k], mean - prior_means[k]), atol=1e-9
        )
    assert_array_equal(model.means_, prior_means)
    assert_array_equal(adapted.covariances_, model.covariances_)


@pytest.mark.parametrize("errors", [None, 0.3])
def test_default_fit_does_not_update_fixed_parameters(errors):
    X, start = generate_problem(900, 2, 3, spread=3)
    model = create_initialized_mixture(start, "full", 500, tol="auto", reg_covar="auto")
    model.set_params(fixed_weights=[0], fixed_means=[False, True, False], fixed_covariances=True)
    model.fit(X, error_covariance=errors)
    assert model.weights_[0] == start[0][0]
    assert model.weights_.sum() == pytest.approx(1)
    assert_array_equal((model.means_ == start[1]).all(axis=1), [False, True, False])
    assert_array_equal(model.covariances_, start[2])
    assert model.n_parameters_ == 1 + 4


def test_default_fit_recovers_a_mixture_from_projected_data():
    rng = np.random.default_rng(0)
    means = np.array([[-4.0, 100, 0], [4, 100, 2]])
    X_true = means[rng.integers(2, size=4000)] + rng.normal(size=(4000, 3))
    R = rng.normal(size=(4000, 2, 3))
    y = np.einsum("npd,nd->np", R, X_true) + rng.normal(0, 0.3, (4000, 2))
    model = GaussianMixture(2).fit(y, error_covariance=0.09, projection=R)
    assert_allclose(model.means_[model.means_[:, 0].argsort()], means, atol=0.12)
    assert_allclose(model.covariances_, [np.eye(3)] * 2, atol=0.15)


def test_missing_values_are_marginalized_and_imputed():
    rng = np.random.default_rng(0)
    X_true = rng.multivariate_normal([1, 2], [[1, 0.9], [0.9, 1]], 8000)
    X = X_true.copy()
    X[X[:, 0] > 1, 1] = np.nan  # filling with the mean would be badly biased
    model = GaussianMixture().fit(np.ma.masked_invalid(X))
    assert_allclose(model.means_, [[1, 2]], atol=0.05)
    imputed, covariances = model.denoise(X)
    is_observed = ~np.isnan(X)
    assert_allclose(imputed[is_observed], X[is_observed], atol=1e-12)
    assert_allclose(
        np.mean((imputed - X_true)[~is_observed] ** 2),
        covariances[~is_observed[:, 1], 1, 1],
        rtol=0.15,
    )


def test_score_requires_error_covariance_after_a_fit_with_errors():
    X = generate_problem(300, 2, 1)[0]
    model = GaussianMixture().fit(X, error_covariance=0.2)
    for method in (model.score, model.bic, model.aic):
        with pytest.raises(ValueError, match="error_covariance"):
            method(X)
    assert model.score(X, error_covariance=0) == pytest.approx(model.score_samples(X).mean())


def test_fit_is_independent_of_container_dtype_and_layout(tmp_path):
    X = (10 * generate_problem(400, 3, 2, spread=3)[0]).round()
    expected = GaussianMixture(2).fit(X)
    np.save(tmp_path / "x.npy", X)
    unaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(float).reshape(X.shape)
    unaligned[:] = X
    arrays = [
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        np.asfortranarray(X),
        X.repeat(2, axis=1)[:, ::2],
        unaligned,
        X.tolist(),
        pd.DataFrame(X, columns=list("abc")),
        pd.DataFrame(X).astype("Int64"),
        *(X.astype(dtype) for dtype in (">f8", ">f4", "i2", "f2", "g", object)),
    ]
    for array in arrays:
        assert_parameters_close(GaussianMixture(2).fit(array), expected, 0)
        assert_array_equal(expected.score_samples(array), expected.score_samples(X))
        assert_array_equal(array, X)


def test_reordered_columns_raise():
    frame = pd.DataFrame(generate_problem(99, 2, 1)[0], columns=["a", "b"])
    with pytest.raises(ValueError, match="columns"):
        GaussianMixture().fit(frame).predict(frame[["b", "a"]])


X_SMALL = np.random.default_rng(0).normal(size=(9, 2))


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({}, {"X": X_SMALL[:, 0]}, r"shape \(n_samples, n_features\)"),
        ({}, {"X": X_SMALL[:0]}, "0 sample"),
        ({}, {"X": [["a", "b"]]}, "numbers"),
        ({}, {"X": [[1, 2], [3]]}, "regular array"),
        ({}, {"X": np.vstack([X_SMALL, [[0, -np.inf]]])}, "infinite value in row 9"),
        ({}, {"X": X_SMALL * [1, np.nan]}, "features \\[1\\] are missing"),
        ({}, {"error_covariance": np.ones(2)}, r"error_covariance .* shape \(2,\)"),
        ({}, {"error_covariance": np.eye(2)}, r"error_covariance .* shape \(2, 2\)"),
        ({}, {"error_covariance": -1}, "negative variance"),
        ({}, {"projection": np.ones((9, 3, 2))}, "projection must have shape"),
        ({}, {"projection": np.full((9, 2, 3), np.inf)}, "projection contains .* row 0"),
        ({"n_components": 10}, {}, "only n_samples = 9"),
        ({"n_components": 1.5}, {}, "n_components"),
        ({"covariance_type": "round"}, {}, "covariance_type"),
        ({"tol": -1}, {}, "tol"),
        ({"tol": np.ones(2)}, {}, "^tol, unless 'auto', must be a finite number"),
        ({"reg_covar": np.ones(2)}, {}, "^reg_covar, unless 'auto', must be a finite number"),
        ({"reg_covar": "none"}, {}, "^reg_covar"),
        ({"n_threads": 0}, {}, "n_threads"),
        ({"weights_init": [0.5]}, {}, "sum to 1"),
        ({"means_init": [[0, 0, 0]]}, {}, "means_init must have shape"),
        ({"precisions_init": [[[1, 2], [2, 1]]]}, {}, "positive definite"),
        ({"precisions_init": [[[1, 0.5], [0, 1]]]}, {}, "symmetric"),
        ({"fixed_means": [0]}, {}, "requires means_init"),
        ({"fixed_means": [4], "means_init": [[0, 0]]}, {}, "must be component indices"),
    ],
)
def test_invalid_fit_input_raises_and_preserves_the_previous_fit(params, arguments, message):
    model = GaussianMixture().fit(X_SMALL)
    with pytest.raises(ValueError, match=message):
        model.set_params(**params).fit(**{"X": X_SMALL} | arguments)
    assert_parameters_close(model, GaussianMixture().fit(X_SMALL), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: logpdf(X_SMALL, [0, 0, 0], 1), "2 features"),
        (lambda: logpdf(X_SMALL, [0, np.nan], 1), "mean holds NaN"),
        (lambda: logpdf(X_SMALL, [0, 0], np.ones((2, 2))), "positive definite"),
        (lambda: logpdf(X_SMALL, [0, 0], [1, np.inf]), "covariance holds an infinite"),
        (lambda: logpdf(X_SMALL, [0, 0], np.eye(3)), "covariance must have shape"),
        (lambda: logpdf([[0, 0], [np.inf, 0]], [0, 0], np.eye(2)), "infinite value in row 1"),
        (lambda: vq([[0], [np.nan]], 1), "NaN in row 1"),
        (lambda: create_mixture()[1].predict(X_SMALL), "expecting 4 features"),
        (lambda: create_mixture()[1].marginal([4]), "indices of the 4"),
        (lambda: create_mixture()[1].marginal([1, 1]), "repeat"),
        (lambda: create_mixture()[1].condition([0, 1], [0]), "values must have shape"),
        (lambda: covariance_from_errors([[1, 1], [1, -1]]), "negative value in row 1"),
        (lambda: covariance_from_errors([[1, 1]], [[2]]), "outside -1 to 1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unfitted_estimator_raises_not_fitted_error():
    for call in (GaussianMixture().predict, MixtureClassifier().predict):
        with pytest.raises(NotFittedError):
            call(X_SMALL)


def test_covariance_from_errors_reconstructs_the_matrices():
    U = generate_covariances(np.random.default_rng(0), 5, 3)
    sigmas = np.sqrt(U.diagonal(0, 1, 2))
    correlations = U / sigmas[:, :, None] / sigmas[:, None, :]
    assert_allclose(covariance_from_errors(sigmas), U.diagonal(0, 1, 2))
    assert_allclose(covariance_from_errors(sigmas, correlations), U)
    assert_allclose(covariance_from_errors(sigmas, correlations[:, [0, 0, 1], [1, 2, 2]]), U)
    assert_array_equal(covariance_from_errors([[np.inf, 2]], [0.0]), [[[np.inf, 0], [0, 4]]])


def test_plot_draws_two_sigma_ellipses_or_a_density():
    X, model = create_mixture()
    axes = plot_mixture(model, X, features=(2, 0), ax=Figure().subplots(), label="fit")
    assert axes.get_legend_handles_labels()[1] == ["fit"]
    marginal = model.marginal([2, 0])
    for line, mean, precision in zip(
        axes.lines, marginal.means_, marginal.precisions_, strict=True
    ):
        offsets = line.get_xydata() - mean
        assert_allclose(np.vecdot(offsets @ precision, offsets), 4)
    (curve,) = plot_mixture(model.marginal([0]), X[:, :1], ax=Figure().subplots()).lines
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(1, abs=1e-3)


def test_verbose_shows_progress(capsys):
    GaussianMixture(2, verbose=2, verbose_interval=2, tol=0, max_iter=3).fit(
        generate_problem(99, 2, 2)[0]
    )
    assert "update 2: mean log-likelihood" in capsys.readouterr().out


def test_denoise_preserves_exact_values():
    X = generate_problem(500, 4, 3)[0]
    model = GaussianMixture(3).fit(X)
    is_missing = np.random.default_rng(0).random(X.shape) < 0.2
    means, covariances = model.denoise(np.where(is_missing, np.nan, X))
    assert (means == X)[~is_missing].all()
    assert ((covariances != 0) == (is_missing[:, :, None] & is_missing[:, None])).all()


def test_reordered_error_columns_raise():
    X = pd.DataFrame(generate_problem(50, 2, 1)[0], columns=["a", "b"])
    with pytest.raises(ValueError, match=r"error_covariance has the columns \['b', 'a'\]"):
        GaussianMixture().fit(X, error_covariance=X[["b", "a"]] ** 2)
