"""EM on data with error covariances, compared with NumPy and extreme deconvolution packages."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from problems import (
    assert_parameters_close,
    create_mixture,
    generate_uncertain_problem,
    run_reference_em,
)
from reference import run_elementwise_em_step, run_uncertain_em_step
from scipy.optimize import minimize

from mmcore import GaussianMixture
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.em import loop

# (n_samples, n_features, n_components)
SIZES = [(100_000, 2, 4), (50_000, 5, 16), (10_000, 19, 16)]
N_UPDATES = 10


def create_astroml_runner(X, errors, initial):
    model = pytest.importorskip("astroML.density_estimation").XDGMM(len(initial[0]))

    def run():
        model.alpha, model.mu, model.V = initial
        model._EMstep(X, errors)  # `fit` would add an initialization and a likelihood pass.

    return run


def create_pygmmis_runner(X, errors, initial, n_updates):
    pygmmis = pytest.importorskip("pygmmis")

    def run():
        model = pygmmis.GMM(*initial[1].shape)
        model.amp[:], model.mean[:], model.covar[:] = initial
        pygmmis.fit(model, X, errors, init_method="none", miniter=n_updates, maxiter=n_updates)

    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_update(compare_speed, size):
    n, d, k = size
    X, errors, initial = generate_uncertain_problem(*size, "full")
    n_subset = n // 10
    outputs = compare_speed(
        f"uncertain EM update, {n:,} x {d}, {k} full",
        partial(create_mixture(initial, N_UPDATES).fit, X, error_covariance=errors),
        {
            "NumPy": partial(run_uncertain_em_step, X, errors, *initial),
            "astroML": create_astroml_runner(X[:n_subset], errors[:n_subset], initial),
            "pyGMMis": create_pygmmis_runner(X[:n_subset], errors[:n_subset], initial, 5),
        },
        time_scales={"mmcore": 1 / N_UPDATES, "astroML": n / n_subset, "pyGMMis": n / n_subset / 5},
        targets={"NumPy": 70},
        group="uncertain EM update",
        group_target=100,
        flops=n * k * (d + 1) ** 3,
    )
    expected = run_reference_em(run_uncertain_em_step, N_UPDATES, initial, X, errors)
    assert_parameters_close(outputs["mmcore"], expected)


@pytest.mark.parametrize("size", [(20_000, 8, 12), (5_000, 22, 10)], ids=str)
def test_update_on_other_sizes(compare_speed, size):
    n, d, k = size
    X, errors, initial = generate_uncertain_problem(*size, "full")
    outputs = compare_speed(
        f"uncertain EM update, {n:,} x {d}, {k} full",
        partial(create_mixture(initial, N_UPDATES).fit, X, error_covariance=errors),
        {"NumPy": partial(run_uncertain_em_step, X, errors, *initial)},
        time_scales={"mmcore": 1 / N_UPDATES},
        targets={"NumPy": 100},
        flops=n * k * (d + 1) ** 3,
    )
    expected = run_reference_em(run_uncertain_em_step, N_UPDATES, initial, X, errors)
    assert_parameters_close(outputs["mmcore"], expected)


def test_elementwise_update(compare_speed):
    n, d, k = 100_000, 19, 32
    X, errors, initial = generate_uncertain_problem(n, d, k, "diag")
    outputs = compare_speed(
        f"uncertain EM update, {n:,} x {d}, {k} diag",
        partial(create_mixture(initial, N_UPDATES).fit, X, error_covariance=errors),
        {"NumPy": partial(run_elementwise_em_step, X, errors, *initial)},
        time_scales={"mmcore": 1 / N_UPDATES},
        targets={"NumPy": 15},
        flops=14 * n * k * d,
    )
    expected = run_reference_em(run_elementwise_em_step, N_UPDATES, initial, X, errors)
    assert_parameters_close(outputs["mmcore"], expected)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_validation_cost(time_functions, record_measurement, size):
    X, errors, initial = generate_uncertain_problem(*size, "full")
    functions = {
        n_updates: partial(create_mixture(initial, n_updates).fit, X, error_covariance=errors)
        for n_updates in (1, 11)
    }
    functions["validation"] = create_dataset(X, errors).validate_values
    seconds, outputs = time_functions(functions, n_rounds=1)
    cost = seconds["validation"] / ((seconds[11] - seconds[1]) / 10)
    label = "validation of error_covariance, {:,} x {}, {} full".format(*size)
    record_measurement(label, cost, "updates", at_most=1)

    assert_parameters_close(outputs[1], run_uncertain_em_step(X, errors, *initial)[1])
    errors[-1] *= -1
    with pytest.raises(ValueError, match="error_covariance"):
        create_dataset(X, errors).validate_values()


def test_convergence_when_noise_dominates(record_measurement):
    rng = np.random.default_rng(0)
    errors = rng.uniform(4, 16, (20_000, 1))
    X = rng.normal(0, np.sqrt(1 + errors))

    def compute_deviance(parameters):
        mean, variance = parameters
        return np.mean(np.log(variance + errors) + (X - mean) ** 2 / (variance + errors))

    _, expected_variance = minimize(compute_deviance, [0, 1], method="Nelder-Mead", tol=1e-12).x
    with patch.object(loop, "accumulate_statistics", wraps=loop.accumulate_statistics) as e_step:
        variance = GaussianMixture().fit(X, error_covariance=errors).covariances_.item()
    percent_error = 100 * abs(variance / expected_variance - 1)
    record_measurement("noise-dominated fit: E steps", e_step.call_count, at_most=736 // 5)
    record_measurement("noise-dominated fit: error of the variance", percent_error, "%", at_most=2)
    assert e_step.called
    assert percent_error <= 2
