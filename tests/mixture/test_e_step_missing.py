"""Missing values from the precision matrices, on every CPU target, against an oracle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import compute_posteriors, generate_problem

from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.e_step.accumulate import accumulate_statistics, score_rows
from mmcore.mixture.e_step.dispatch import NonFiniteDensityError, select_kernel
from mmcore.mixture.e_step.kernels import EStepOptions, run_incomplete_e_step
from mmcore.mixture.parameters import MixtureParameters

pytestmark = pytest.mark.usefixtures("target")


def remove_values(X, fraction):
    return np.where(np.random.default_rng(0).random(X.shape) < fraction, np.nan, X)


def compute_expected_results(X, weights, parameters):
    """Return the oracle's log densities, responsibilities and statistics."""
    errors = np.zeros((len(X), X.shape[1], X.shape[1]))
    log_densities, responsibilities, means, covariances = compute_posteriors(
        X, errors, None, *parameters
    )
    weighted, residuals = responsibilities * weights[:, None], means - parameters[1]
    scatter = covariances + residuals[..., None] * residuals[..., None, :]
    statistics = (
        weights @ log_densities,
        weighted.sum(axis=0),
        np.einsum("nk,nkd->kd", weighted, residuals),
        np.einsum("nk,nkij->kij", weighted, scatter),
    )
    return log_densities, responsibilities, statistics


def uses_precisions(dataset, parameters):
    return select_kernel(dataset, parameters, EStepOptions()).run is run_incomplete_e_step


@pytest.mark.parametrize(
    ("n", "d", "k", "fraction", "spread"),
    [
        (3, 2, 1, 0.3, 1),
        (50, 5, 9, 0.3, 1),
        (211, 17, 3, 0.12, 0.1),
        (101, 13, 5, 0.12, 9),
        (40, 22, 2, 0.6, 1),
    ],
)
def test_kernel_matches_the_oracle(n, d, k, fraction, spread):
    X, parameters = generate_problem(n, d, k, spread=spread)
    X = remove_values(X, fraction)
    X[0], X[2, 0] = np.nan, 300
    weights = np.random.default_rng(1).uniform(0, 2, n)
    weights[1] = 0
    log_densities, responsibilities, expected = compute_expected_results(X, weights, parameters)
    dataset, parameters = create_dataset(X, None).validate_values(), MixtureParameters(*parameters)
    scores = EStepOptions(log_densities=np.empty(n), responsibilities=np.empty((n, k)))
    run_incomplete_e_step(dataset, parameters, scores)
    assert_allclose(scores.log_densities, log_densities, rtol=1e-12, atol=1e-12)
    assert_allclose(scores.responsibilities, responsibilities, atol=1e-11)
    dataset = create_dataset(X, None, sample_weight=weights).validate_values()
    moments = EStepOptions(compute_moments=True, full_moments=True)
    for actual, sums in zip(
        run_incomplete_e_step(dataset, parameters, moments), expected, strict=True
    ):
        assert_allclose(actual, sums, rtol=1e-10, atol=1e-8)


@pytest.mark.parametrize(("noise_variance", "is_used"), [(1e-4, True), (1e-8, False)])
def test_nearly_collinear_features_keep_their_accuracy(noise_variance, is_used):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(12, 7))
    covariance = loadings @ loadings.T + noise_variance * np.eye(12)
    X = remove_values(rng.multivariate_normal(np.full(12, 100.0), covariance, 40), 0.1)
    X[:5, :6] = np.nan  # the remaining features are well-conditioned
    parameters = np.full(4, 0.25), np.full((4, 12), 100.0), np.tile(covariance, (4, 1, 1))
    expected = compute_expected_results(X[:5], np.ones(5), parameters)[0]
    dataset, parameters = create_dataset(X, None).validate_values(), MixtureParameters(*parameters)
    assert uses_precisions(dataset, parameters) == is_used
    assert_allclose(score_rows(dataset, parameters, "log_densities")[0][:5], expected, atol=1e-9)


def test_result_is_bit_identical_across_threads_strides_and_storage_dtypes():
    X, parameters = generate_problem(5003, 11, 6)
    X, parameters = remove_values(X, 0.1).astype(np.float32), MixtureParameters(*parameters)
    dataset = create_dataset(X.astype(float), None, n_threads=1).validate_values()
    assert uses_precisions(dataset, parameters)
    expected = accumulate_statistics(dataset, parameters)
    for n_threads, values in (2, X), (7, np.asfortranarray(X)), (3, X.repeat(2, axis=1)[:, ::2]):
        dataset = create_dataset(values, None, n_threads=n_threads).validate_values()
        for actual, sums in zip(accumulate_statistics(dataset, parameters), expected, strict=True):
            assert_array_equal(actual, sums)


def test_overflow_reports_its_row():
    X, parameters = generate_problem(100, 11, 4)
    X = remove_values(X, 0.1)
    X[57, :2] = np.nan, 1e200
    with pytest.raises(NonFiniteDensityError, match="row 57 "):
        accumulate_statistics(
            create_dataset(X, None).validate_values(), MixtureParameters(*parameters)
        )
