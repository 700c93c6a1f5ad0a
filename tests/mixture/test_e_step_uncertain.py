"""The kernels for uncertain rows, on every CPU target, against golden results and an oracle."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_parameters_close,
    compute_posteriors,
    create_initialized_mixture,
    estimate_parameters,
    expand_covariances,
    generate_covariances,
    generate_problem,
)

from mmcore import GaussianMixture, logpdf

pytestmark = pytest.mark.usefixtures("target")
COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]


def get_golden_parameters(golden, n_iterations, prefix=""):
    return tuple(golden[f"{prefix}{name}_{n_iterations}"] for name in ("weights", "means", "covs"))


@pytest.mark.parametrize("n_iterations", [1, 10])
@pytest.mark.parametrize("errors", ["none", "diag", "full"])
@pytest.mark.parametrize("covariance_type", ["diag", "full"])
def test_fit_matches_golden_results(data, covariance_type, errors, n_iterations):
    golden = np.load(data / "golden" / f"xd_model-{covariance_type}_unc-{errors}.npz")
    y, U = golden["y"], None if errors == "none" else golden["uncertainty"]
    model = create_initialized_mixture(
        get_golden_parameters(golden, 0), covariance_type, n_iterations
    ).fit(y, error_covariance=U)
    assert_parameters_close(model, get_golden_parameters(golden, n_iterations), 1e-9)
    history = golden["total_loglik_before_each_step"][:n_iterations]
    assert_allclose(model.log_likelihood_history_, history, rtol=0, atol=1e-9)
    log_densities = golden[f"frame_loglik_after_{n_iterations}"]
    assert_allclose(model.score_samples(y, error_covariance=U), log_densities, rtol=0, atol=1e-9)


@pytest.mark.parametrize("n_iterations", [1, 10])
@pytest.mark.parametrize("case", ["weighted", "projected", "fixweight", "fixmean", "fixcov"])
def test_weights_projections_and_fixed_parameters_match_golden_results(data, case, n_iterations):
    golden = np.load(data / "golden" / "xd_extras.npz")
    fixed_arguments = {
        "fixweight": "fixed_weights",
        "fixmean": "fixed_means",
        "fixcov": "fixed_covariances",
    }
    model = create_initialized_mixture(
        get_golden_parameters(golden, 0),
        "full",
        n_iterations,
        **{fixed_arguments[case]: [0]} if case in fixed_arguments else {},
    )
    suffix = "_projected" if case == "projected" else ""
    model.fit(
        golden["y" + suffix],
        error_covariance=golden["uncertainty" + suffix],
        projection=golden["projection"] if suffix else None,
        sample_weight=golden["sample_weight"] if case == "weighted" else None,
    )
    assert_parameters_close(model, get_golden_parameters(golden, n_iterations, case + "_"), 1e-8)


def check_against_oracle(n, d, k, covariance_type, error_format, has_missing, n_observed):
    rng = np.random.default_rng(n)
    X, initial_parameters = generate_problem(n, d, k, covariance_type)
    R = rng.normal(size=(n, n_observed, d)) if n_observed else None
    X = np.einsum("npd,nd->np", R, X) if n_observed else X
    p = X.shape[1]
    U = generate_covariances(rng, 1 if "shared" in error_format else n, p) * (
        error_format != "none"
    )
    U = U * np.eye(p) if "variances" in error_format else U
    error_argument = U.diagonal(0, 1, 2) if "variances" in error_format else U
    if has_missing:
        X[rng.random(X.shape) < 0.25] = np.nan
        X[0] = np.nan
    arguments = {
        "error_covariance": None if error_format == "none" else error_argument,
        "projection": R,
    }
    full_parameters = (
        *initial_parameters[:2],
        expand_covariances(initial_parameters[2], covariance_type, k, d),
    )
    log_densities, responsibilities, posterior_means, posterior_covariances = compute_posteriors(
        X, np.broadcast_to(U, (n, p, p)), R, *full_parameters
    )

    model = GaussianMixture.from_parameters(*initial_parameters, covariance_type=covariance_type)
    assert_allclose(model.score_samples(X, **arguments), log_densities, atol=1e-9)
    assert_allclose(model.predict_proba(X, **arguments), responsibilities, atol=1e-9)
    assert_array_equal(model.predict(X, **arguments), responsibilities.argmax(axis=1))
    means, covariances = model.denoise(X, **arguments)
    assert_allclose(means, np.einsum("nk,nkd->nd", responsibilities, posterior_means), atol=1e-9)
    residuals = posterior_means - means[:, None]
    scatter = posterior_covariances + residuals[..., None] * residuals[..., None, :]
    assert_allclose(covariances, np.einsum("nk,nkij->nij", responsibilities, scatter), atol=1e-9)
    weights = rng.uniform(0.5, 2, n)
    fitted = create_initialized_mixture(initial_parameters, covariance_type).fit(
        X, sample_weight=weights, **arguments
    )
    assert_parameters_close(
        fitted,
        estimate_parameters(
            responsibilities * weights[:, None],
            posterior_means,
            posterior_covariances,
            covariance_type,
        ),
        1e-9,
    )


@pytest.mark.parametrize("d", [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 20])
@pytest.mark.parametrize(
    ("covariance_type", "error_format"),
    [("full", "matrices"), ("diag", "matrices"), ("diag", "variances")],
)
def test_every_kernel_size_matches_the_oracle(d, covariance_type, error_format):
    check_against_oracle(19, d, 2, covariance_type, error_format, d % 2, None)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize(
    "error_format", ["none", "variances", "matrices", "shared", "shared variances"]
)
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_every_covariance_type_and_error_format_matches_the_oracle(
    covariance_type, error_format, has_missing
):
    check_against_oracle(37, 3, 3, covariance_type, error_format, has_missing, None)


@given(
    st.integers(9, 30),
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from(COVARIANCE_TYPES),
    st.booleans(),
)
def test_projections_match_the_oracle(n, d, n_observed, covariance_type, has_missing):
    check_against_oracle(n, d, 2, covariance_type, "matrices", has_missing, n_observed)


def test_multiple_blocks_match_the_reference():
    X, initial_parameters = generate_problem(5003, 7, 5)
    U = generate_covariances(np.random.default_rng(1), len(X), 7)
    assert_parameters_close(
        create_initialized_mixture(initial_parameters).fit(X, error_covariance=U),
        reference.run_uncertain_em_step(X, U, *initial_parameters)[1],
        1e-10,
    )
    initial_parameters, U = (
        (*initial_parameters[:2], initial_parameters[2].diagonal(0, 1, 2)),
        U.diagonal(0, 1, 2),
    )
    expected = reference.run_elementwise_em_step(X, U, *initial_parameters)[1]
    assert_parameters_close(
        create_initialized_mixture(initial_parameters, "diag").fit(X, error_covariance=U),
        expected,
        1e-10,
    )


@given(
    st.integers(30, 200),
    st.integers(1, 6),
    st.integers(1, 4),
    st.sampled_from(COVARIANCE_TYPES),
    st.sampled_from([0, "auto"]),
)
@pytest.mark.filterwarnings("ignore::mmcore.ConvergenceWarning")
def test_log_likelihood_is_monotonic(n, d, k, covariance_type, tol):
    X, _ = generate_problem(n, d, k, seed=n)
    U = generate_covariances(np.random.default_rng(n), n, d)
    # Under a prior, EM raises the posterior density and not the likelihood.
    model = GaussianMixture(
        k, covariance_type=covariance_type, covariance_prior=None, tol=tol, max_iter=60
    ).fit(X, error_covariance=U)
    history = [*model.log_likelihood_history_, n * model.score(X, error_covariance=U)]
    assert np.diff(history).min() > -1e-9


@given(st.integers(1, 11), st.integers(1, 4), st.sampled_from(COVARIANCE_TYPES))
def test_zero_and_negligible_errors_match_exact_em(d, k, covariance_type):
    X, initial_parameters = generate_problem(400, d, k, covariance_type)
    exact_model = create_initialized_mixture(initial_parameters, covariance_type, 4).fit(X)
    for zeros in (0, np.zeros(X.shape), np.zeros((400, d, d))):
        assert_parameters_close(
            create_initialized_mixture(initial_parameters, covariance_type, 4).fit(
                X, error_covariance=zeros
            ),
            exact_model,
            0,
        )
        assert_array_equal(
            exact_model.score_samples(X, error_covariance=zeros), exact_model.score_samples(X)
        )
    assert_parameters_close(
        create_initialized_mixture(initial_parameters, covariance_type, 4).fit(
            X, error_covariance=np.full(X.shape, 1e-30)
        ),
        exact_model,
        1e-10,
    )


@given(st.integers(1, 11), st.integers(1, 4), st.sampled_from(COVARIANCE_TYPES))
def test_variances_equal_diagonal_matrices(d, k, covariance_type):
    X, initial_parameters = generate_problem(101, d, k, covariance_type)
    variances = np.random.default_rng(d).uniform(0, 2, X.shape)
    expected = create_initialized_mixture(initial_parameters, covariance_type, 4).fit(
        X, error_covariance=variances[:, :, None] * np.eye(d)
    )
    assert_parameters_close(
        create_initialized_mixture(initial_parameters, covariance_type, 4).fit(
            X, error_covariance=variances
        ),
        expected,
        1e-11,
    )


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("as_matrices", [False, True])
def test_infinite_variance_is_missing_and_a_missing_error_is_ignored(covariance_type, as_matrices):
    X, initial_parameters = generate_problem(50, 4, 2, covariance_type)
    variances = np.full(X.shape, 0.3)
    U = variances[:, :, None] * np.eye(4) if as_matrices else variances
    incomplete_X, nan_errors, infinite_errors = X.copy(), U.copy(), U.copy()
    incomplete_X[7, 2] = nan_errors[7, 2] = nan_errors[7, ..., 2] = np.nan
    infinite_errors[(7, 2, 2) if as_matrices else (7, 2)] = np.inf
    expected = create_initialized_mixture(initial_parameters, covariance_type).fit(
        incomplete_X, error_covariance=U
    )
    assert_parameters_close(
        create_initialized_mixture(initial_parameters, covariance_type).fit(
            incomplete_X, error_covariance=nan_errors
        ),
        expected,
        0,
    )
    assert_parameters_close(
        create_initialized_mixture(initial_parameters, covariance_type).fit(
            X, error_covariance=infinite_errors
        ),
        expected,
        0,
    )


@pytest.mark.parametrize("variance", [1e-8, 1e8, 1e-100, 1e100])
@pytest.mark.parametrize("error_format", ["variances", "matrices"])
def test_log_determinant_of_extreme_variances_does_not_overflow(variance, error_format):
    X = np.sqrt(variance) * np.random.default_rng(0).normal(size=(11, 100))
    U = (
        np.full(X.shape, variance)
        if error_format == "variances"
        else np.tile(variance * np.eye(100), (11, 1, 1))
    )
    expected = -0.5 * (np.log(4 * np.pi * variance) + X**2 / (2 * variance)).sum(axis=1)
    assert_allclose(logpdf(X, np.zeros(100), variance, error_covariance=U), expected, rtol=1e-12)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_result_is_bit_identical_across_threads_strides_and_storage_dtypes(covariance_type):
    X, initial_parameters = generate_problem(9001, 7, 3, covariance_type)
    U = generate_covariances(np.random.default_rng(0), len(X), 7)
    X, U = (
        X.astype(np.float32),
        (U if covariance_type == "full" else U.diagonal(0, 1, 2)).astype(np.float32),
    )
    expected = create_initialized_mixture(initial_parameters, covariance_type, 3, n_threads=1).fit(
        X.astype(float), error_covariance=U.astype(float)
    )
    for n_threads, errors in [(2, U), (7, np.asfortranarray(U))]:
        assert_parameters_close(
            create_initialized_mixture(
                initial_parameters, covariance_type, 3, n_threads=n_threads
            ).fit(X, error_covariance=errors),
            expected,
            0,
        )


@pytest.mark.parametrize("d", [2, 3, 4, 11])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({(1, 1): -1}, "negative variance"),
        ({(0, 1): 0.5}, "not symmetric"),
        ({(0, 1): 1.01, (1, 0): 1.01}, "not positive semi-definite"),
        ({(0, 0): 0, (0, 1): 0.1, (1, 0): 0.1}, "not positive semi-definite"),
        ({(0, 1): np.nan}, "NaN"),
        ({(1, 1): np.nan}, "NaN"),
    ],
)
def test_invalid_error_covariance_reports_its_row(d, changes, message):
    X, initial_parameters = generate_problem(20_000, d, 2)
    U = np.tile(np.eye(d), (len(X), 1, 1))
    U[5], U[6] = 0, 1  # singular, and valid
    for index, value in changes.items():
        U[12_345][index] = U[19_000][index] = value
    for method in (
        create_initialized_mixture(initial_parameters).fit,
        GaussianMixture.from_parameters(*initial_parameters).predict,
    ):
        with pytest.raises(ValueError, match=f"{message}.* in row 12345$"):
            method(X, error_covariance=U)


@pytest.mark.parametrize("weighted", [False, True])
def test_splitting_complete_rows_matches_infinite_error_variances(monkeypatch, weighted):
    monkeypatch.setattr("mmcore.mixture.data.dataset.SPLIT_BATCH_VALUES", 2000)
    rng = np.random.default_rng(0)
    monkeypatch.setattr("mmcore.mixture.e_step.dispatch.MAX_VARIANCE_INFLATION", 0)
    X = generate_problem(1001, 7, 3)[0]
    is_missing = rng.random(X.shape) < 0.02
    is_missing[:400] = False
    weights = rng.uniform(0, 2, len(X)) if weighted else None
    split_model, unsplit_model = (GaussianMixture(3, tol=0, max_iter=5) for _ in range(2))
    split_model.fit(np.where(is_missing, np.nan, X), sample_weight=weights)
    unsplit_model.fit(X, error_covariance=np.where(is_missing, np.inf, 0), sample_weight=weights)
    assert_parameters_close(split_model, unsplit_model, 1e-10)
