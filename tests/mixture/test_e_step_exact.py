"""The kernels for exact rows, on every CPU target, against scikit-learn and SciPy."""

from unittest.mock import patch

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_parameters_close,
    create_initialized_mixture,
    generate_covariances,
    generate_problem,
    get_parameters,
)
from scipy.stats import multivariate_normal
from sklearn import mixture

from mmcore import GaussianMixture, logpdf, vq
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step import kernels
from mmcore.mixture.parameters import MixtureParameters, get_diagonals

pytestmark = pytest.mark.usefixtures("target")
COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(
    ("n", "d", "k"),
    [(203, 1, 3), (1001, 2, 5), (517, 5, 2), (733, 7, 3), (2999, 21, 4), (911, 50, 1)],
)
def test_ten_iterations_match_scikit_learn(n, d, k, covariance_type):
    X, initial_parameters = generate_problem(n, d, k, covariance_type)
    actual = create_initialized_mixture(
        initial_parameters, covariance_type, 10, reg_covar=1e-6
    ).fit(X)
    expected = mixture.GaussianMixture(
        k,
        covariance_type=covariance_type,
        tol=0,
        max_iter=10,
        init_params="random",
        weights_init=initial_parameters[0],
        means_init=initial_parameters[1],
        precisions_init=np.linalg.inv(initial_parameters[2])
        if covariance_type in COVARIANCE_TYPES[:2]
        else 1 / initial_parameters[2],
    ).fit(X)
    assert_parameters_close(actual, expected, 1e-8)
    for name in ("precisions_", "precisions_cholesky_", "lower_bound_", "n_iter_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8, atol=1e-8)
    for name in ("score_samples", "predict_proba", "predict", "score", "bic", "aic"):
        assert_allclose(getattr(actual, name)(X), getattr(expected, name)(X), rtol=1e-8, atol=1e-8)


@given(
    st.integers(1, 700),
    st.integers(1, 70),
    st.integers(1, 9),
    st.sampled_from(COVARIANCE_TYPES[::2]),
)
def test_any_shape_matches_the_reference(n, d, k, covariance_type):
    X, initial_parameters = generate_problem(n + 3 * d * k, d, k, covariance_type)
    log_likelihood, expected = reference.run_exact_em_step(X, *initial_parameters)
    model = create_initialized_mixture(initial_parameters, covariance_type).fit(X)
    assert_parameters_close(model, expected, 1e-10)
    assert_allclose(model.log_likelihood_history_, [log_likelihood], rtol=1e-12)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("offset", [0, 20_000])
@pytest.mark.parametrize("d", [1, 3, 6, 13, 41])
def test_float32_matches_float64_within_tolerance(monkeypatch, d, offset, covariance_type):
    monkeypatch.setattr("mmcore.mixture.e_step.kernels.MIN_FLOAT32_PRODUCTS", 0)
    X, (weights, means, covariances) = generate_problem(3001, d, 3, covariance_type)
    X, initial_parameters = (X + offset).astype(np.float32), (weights, means + offset, covariances)
    float32_model, float64_model = (
        create_initialized_mixture(initial_parameters, covariance_type, 5).fit(X.astype(t))
        for t in (np.float32, np.float64)
    )
    assert float32_model.means_.dtype == float32_model.score_samples(X).dtype == np.float64
    assert_parameters_close(float32_model, float64_model, 1e-4)
    assert_allclose(float32_model.means_, float64_model.means_, rtol=0, atol=1e-4)
    assert_allclose(
        float64_model.score_samples(X), float64_model.score_samples(X.astype(float)), atol=1e-4
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_falls_back_on_extreme_scale_or_cancellation(monkeypatch, scale):
    monkeypatch.setattr("mmcore.mixture.e_step.kernels.MIN_FLOAT32_PRODUCTS", 0)
    X = (scale * (1000 + np.random.default_rng(0).normal(size=(999, 2)))).astype(np.float32)
    for unit in (scale, 1.0):
        scaled_rows = X if unit == scale else (X / scale).astype(np.float32)
        model = create_initialized_mixture(([1.0], [[0.0, 0.0]], [[unit**2] * 2]), "diag").fit(
            scaled_rows
        )
        assert_allclose(model.covariances_[0], scaled_rows.astype(float).var(axis=0), rtol=1e-4)


@pytest.mark.parametrize("case", ["soft", "hard", "outlier"])
@pytest.mark.parametrize("covariance_type", ["diag", "full"])
def test_float32_recomputes_only_components_with_cancellation(monkeypatch, covariance_type, case):
    monkeypatch.setattr(kernels, "MIN_FLOAT32_PRODUCTS", 0)
    X, (weights, means, covariances) = generate_problem(2001, 9, 8, covariance_type)
    means[5] = 30
    X[7] = 3e4 if case == "outlier" else 31.3  # the only row of component 5
    covariances[5] *= 9
    X, parameters = X.astype(np.float32), MixtureParameters(weights, means, covariances)
    options = kernels.EStepOptions(
        compute_moments=True, full_moments=parameters.is_full, hard_assignment=case == "hard"
    )
    expected = kernels.run_exact_e_step(Dataset(X.astype(float)), parameters, options)
    with patch.object(kernels, "_call_exact_kernel", wraps=kernels._call_exact_kernel) as spy:
        actual = kernels.run_exact_e_step(Dataset(X), parameters, options)
    assert len(spy.call_args.args[1].weights) == (8 if case == "outlier" else 1)
    for actual_sums, expected_sums in zip(actual, expected, strict=True):
        assert_allclose(actual_sums, expected_sums, rtol=1e-4, atol=1e-2)
    assert_allclose(actual.first_order[5] / actual.counts[5], X[7] - means[5], rtol=1e-12)
    squares = get_diagonals(actual.second_order)[5] / actual.counts[5]
    assert_allclose(squares, (X[7] - means[5]) ** 2, rtol=1e-12)


@given(st.integers(1, 300), st.integers(1, 67))
def test_logpdf_matches_scipy(n, d):
    rng = np.random.default_rng(n)
    X, mean, (covariance,) = (
        rng.normal(size=(n, d)),
        rng.normal(size=d),
        generate_covariances(rng, 1, d),
    )
    for covariance_argument in (covariance, covariance.diagonal(), 2.0):
        expected = multivariate_normal.logpdf(X, mean, covariance_argument)
        assert_allclose(logpdf(X, mean, covariance_argument), expected, rtol=0, atol=1e-10)
    assert_allclose(reference.logpdf(X, mean, covariance), logpdf(X, mean, covariance))


def test_tail_densities_keep_relative_precision():
    model = GaussianMixture.from_parameters(
        [0.5, 0.5], [[0], [1]], [1, 1], covariance_type="spherical"
    )
    x = np.linspace(-600, 600, 4801)
    expected = np.logaddexp(-0.5 * x**2, -0.5 * (x - 1) ** 2) - np.log(2 * np.sqrt(2 * np.pi))
    assert_allclose(model.score_samples(x[:, None]), expected, rtol=1e-14)
    assert_allclose(model.predict_proba(x[:, None])[:, 0], 1 / (1 + np.exp(x - 0.5)), rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES[::2])
@pytest.mark.parametrize("d", [3, 17])
def test_result_is_bit_identical_across_thread_counts(d, covariance_type, dtype):
    X = generate_problem(30_011, d, 5)[0].astype(dtype)
    fits = [
        GaussianMixture(5, covariance_type=covariance_type, n_threads=n).fit(X) for n in (1, 2, 7)
    ]
    for other in fits[1:]:
        assert_parameters_close(other, fits[0], 0)
        assert_array_equal(other.log_likelihood_history_, fits[0].log_likelihood_history_)


@given(st.integers(40, 300), st.integers(1, 19), st.sampled_from([-3, -1, 2]), st.booleans())
def test_result_is_bit_identical_across_strides(n, d, step, is_fortran):
    X, initial_parameters = generate_problem(n + 4 * d, d, 2)
    buffer = np.full((len(X) * abs(step), d * abs(step)), np.nan, order="F" if is_fortran else "C")
    view = buffer[::step, ::step]
    view[...] = X
    assert_parameters_close(
        create_initialized_mixture(initial_parameters).fit(view),
        get_parameters(create_initialized_mixture(initial_parameters).fit(X)),
        0,
    )


@given(
    st.integers(1, 400),
    st.integers(1, 9),
    st.integers(0, 5),
    st.sampled_from(COVARIANCE_TYPES[::2]),
)
def test_vq_returns_the_moments_of_each_cell(n, d, levels, covariance_type):
    X = generate_problem(n, d, 3)[0]
    means, covariances, labels = vq(X, levels, covariance_type=covariance_type)
    assert set(labels) == set(range(len(means)))
    assert len(means) <= 2**levels
    for label, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
        expected = (
            np.cov(X[labels == label], rowvar=False, bias=True).reshape(d, d)
            if (labels == label).sum() > 1
            else np.zeros((d, d))
        )
        assert_allclose(mean, X[labels == label].mean(axis=0), atol=1e-12)
        assert_allclose(
            covariance, expected if covariance_type == "full" else expected.diagonal(), atol=1e-12
        )


def test_vq_separates_clusters_and_does_not_split_duplicates():
    corners = np.array([[-9.0, -3], [-9, 3], [9, -3], [9, 3]])
    X = np.repeat(corners, 50, axis=0)
    assert sorted(vq(X + 0.1, 6)[0].round(9).tolist()) == (corners + 0.1).round(9).tolist()
    labels = vq(X + np.random.default_rng(0).normal(0, 0.3, X.shape), 2)[2].reshape(4, 50)
    assert (labels == labels[:, :1]).all()
    assert len(set(labels[:, 0])) == 4
