"""Baum-Welch statistics and MAP adaptation, compared with NumPy."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import compute_posteriors, expand_covariances, generate_covariances, generate_problem

from mmcore import GaussianMixture

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
ALL_PARAMETERS = ("weights", "means", "covariances")


def create_problem(covariance_type):
    X, initial = generate_problem(300, 3, 4, covariance_type)
    model = GaussianMixture.from_parameters(*initial, covariance_type=covariance_type)
    return X, model, (*initial[:2], expand_covariances(initial[2], covariance_type, 4, 3))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("is_uncertain", [False, True])
def test_statistics_match_numpy(covariance_type, is_uncertain):
    X, model, parameters = create_problem(covariance_type)
    rng = np.random.default_rng(0)
    errors, weights = is_uncertain * generate_covariances(rng, len(X), 3), rng.random(len(X))
    if is_uncertain:
        X[::7, 1] = np.nan
    log_densities, responsibilities, means, covariances = compute_posteriors(
        X, errors, None, *parameters
    )
    responsibilities = responsibilities * weights[:, None]
    products = covariances + means[..., None] * means[..., None, :]
    second_order = np.einsum("nk,nkij->kij", responsibilities, products)
    if covariance_type in ("diag", "spherical"):
        second_order = second_order.diagonal(0, 1, 2)
    actual = model.compute_statistics(X, error_covariance=errors, sample_weight=weights)
    assert_allclose(actual.counts, responsibilities.sum(axis=0))
    assert_allclose(actual.first_order, np.einsum("nk,nki->ki", responsibilities, means))
    assert_allclose(actual.second_order, second_order)
    assert_allclose(actual.log_likelihood, weights @ log_densities)


def test_statistics_add_over_batches_and_dask_chunks():
    X, model, _ = create_problem("full")
    expected = model.compute_statistics(X)
    batch_sum = sum(map(model.compute_statistics, np.array_split(X, 3)))
    for actual in batch_sum, model.compute_statistics(da.from_array(X, (70, 3))):
        for name, values in vars(expected).items():
            assert_allclose(getattr(actual, name), values)
    with pytest.raises(ValueError, match="different mixtures"):
        expected + create_problem("diag")[1].compute_statistics(X)


def test_statistics_allocate_no_responsibility_matrix():
    X, initial = generate_problem(20_000, 2, 100, "diag")
    model = GaussianMixture.from_parameters(*initial, covariance_type="diag")
    tracemalloc.start()
    model.compute_statistics(X)
    model.adapt(X, parameters=ALL_PARAMETERS)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20_000 * 100


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_adaptation_matches_reynolds_equations(covariance_type):
    X, model, (weights, means, covariances) = create_problem(covariance_type)
    X = 1.5 * X + 1
    responsibilities = model.predict_proba(X)
    counts = responsibilities.sum(axis=0)
    alphas = counts / (counts + 30)
    new_weights = alphas * counts / len(X) + (1 - alphas) * weights
    new_means = (responsibilities.T @ X + 30 * means) / (counts + 30)[:, None]
    row_moments = np.einsum("nk,ni,nj->kij", responsibilities / counts, X, X)
    old_moments = covariances + np.einsum("ki,kj->kij", means, means)
    matrices = old_moments + alphas[:, None, None] * (row_moments - old_moments)
    matrices -= np.einsum("ki,kj->kij", new_means, new_means)
    expected_covariances = {
        "full": matrices,
        "tied": np.average(matrices, axis=0, weights=counts + 30),
        "diag": matrices.diagonal(0, 1, 2),
        "spherical": matrices.diagonal(0, 1, 2).mean(axis=1),
    }
    adapted = model.adapt(X, relevance=30, parameters=ALL_PARAMETERS)
    assert_allclose(adapted.weights_, new_weights / new_weights.sum())
    assert_allclose(adapted.means_, new_means)
    assert_allclose(adapted.covariances_, expected_covariances[covariance_type])


@pytest.mark.parametrize("name", ALL_PARAMETERS)
def test_only_the_named_parameter_is_adapted(name):
    X, model, _ = create_problem("full")
    adapted = model.adapt(X + 1, error_covariance=0.2, parameters=name)
    for other in ALL_PARAMETERS:
        is_equal = np.array_equal(getattr(adapted, f"{other}_"), getattr(model, f"{other}_"))
        assert is_equal == (other != name)


def test_adapted_variance_excludes_the_errors_and_the_mean_shift():
    X = np.random.default_rng(0).normal(3, 2**0.5, (20_000, 1))
    model = GaussianMixture.from_parameters([1], [[0]], [[[1]]])
    adapted = model.adapt(X, error_covariance=1, parameters=ALL_PARAMETERS)
    assert_allclose([adapted.means_.item(), adapted.covariances_.item()], [3, 1], atol=0.03)


def test_adaptation_weights_count_as_repeated_rows():
    X, model, _ = create_problem("diag")
    weighted = model.adapt(X, sample_weight=np.full(len(X), 2), parameters=ALL_PARAMETERS)
    repeated = model.adapt(np.repeat(X, 2, axis=0), parameters=ALL_PARAMETERS)
    assert_allclose(weighted.covariances_, repeated.covariances_)


def test_component_without_rows_is_unchanged():
    model = GaussianMixture.from_parameters([0.5, 0.5], [[0], [1e3]], [[[1]], [[2]]])
    adapted = model.adapt([[0.0], [1.0]], relevance=0, parameters=("means", "covariances"))
    assert_array_equal(adapted.means_[1], [1e3])
    assert_allclose(adapted.covariances_.ravel(), [0.25, 2])


@pytest.mark.parametrize("parameters", [(), "variances", ["means", 1], None])
def test_invalid_parameter_names_are_refused(parameters):
    X, model, _ = create_problem("full")
    with pytest.raises(ValueError, match="parameters must"):
        model.adapt(X, parameters=parameters)
