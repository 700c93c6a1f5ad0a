"""EM updates on data without errors, compared with the fastest peers.

The time of one update is that of a whole `fit` from given parameters, divided by `max_iter`.
"""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import (
    assert_parameters_close,
    create_mixture,
    generate_exact_problem,
    get_parameters,
    run_reference_em,
)
from reference import run_exact_em_step, run_uncertain_em_step
from sklearn import mixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

# (n_samples, n_features, n_components, covariance_type): (n_updates, float64 targets)
PROBLEMS = {
    (3_000, 12, 2, "full"): (20, {"daal4py": 2}),
    (100_000, 20, 32, "full"): (5, {"daal4py": 3, "scikit-learn": 25}),
    (1_000_000, 2, 8, "full"): (5, {"daal4py": 3}),
    (20_000, 128, 8, "full"): (5, {"daal4py": 3}),
    (100_000, 20, 32, "diag"): (5, {"daal4py": 3, "scikit-learn": 8}),
    (200_000, 39, 256, "diag"): (3, {"daal4py": 3}),
}
# Feature counts that are not multiples of a vector or of a register block.
UNALIGNED_PROBLEMS = [(60_000, 13, 24, "full"), (20_000, 75, 6, "full"), (40_000, 57, 100, "diag")]
# name: (arguments of `generate_exact_problem`, transform of X)
EDGE_CASES = {
    "tiny": ((20, 2, 2, "full"), np.asarray),
    "one feature": ((200_000, 1, 1, "full"), np.asarray),
    "many components": ((5_000, 4, 2_048, "full"), np.asarray),
    "many features": ((3_000, 300, 2, "full"), np.asarray),
    "few rows": ((600, 300, 1, "diag"), np.asarray),
    "well separated": ((50_000, 20, 32, "diag", 30), np.asarray),
    "strided": ((50_000, 20, 8, "diag"), lambda X: np.repeat(X, 3, axis=1)[:, ::3]),
    "Fortran order": ((50_000, 20, 8, "full"), np.asfortranarray),
    "integers": ((50_000, 20, 8, "diag"), lambda X: X.round().astype(int)),
}


def count_flops(n, d, k, covariance_type):
    return n * k * (2 * d * (d + 2) if covariance_type == "full" else 8 * d)


def create_daal4py_runner(X, initial, n_updates):
    """Return a function that runs daal4py's EM. It can stop before `n_updates`."""
    daal4py = pytest.importorskip("daal4py")
    weights, means, covariances = (array.astype(X.dtype) for array in initial)
    options = {
        "fptype": "float" if X.dtype == np.float32 else "double",
        "maxIterations": n_updates,
        "accuracyThreshold": 0.0,
        "covarianceStorage": "full" if covariances.ndim == 3 else "diagonal",
    }

    def run():
        algorithm = daal4py.em_gmm(len(weights), **options)
        return algorithm.compute(X, weights[None], means, list(map(np.atleast_2d, covariances)))

    return run


def create_sklearn_runner(X, initial, n_updates):
    # The given parameters replace scikit-learn's initialization, so select its cheapest method.
    options = {"init_params": "random_from_data"}
    return partial(create_mixture(initial, n_updates, mixture.GaussianMixture, **options).fit, X)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_update(compare_speed, problem, dtype):
    n, d, k, covariance_type = problem
    n_updates, targets = PROBLEMS[problem]
    X, initial = generate_exact_problem(*problem)
    X = X.astype(dtype)
    peers = {"daal4py": create_daal4py_runner(X, initial, n_updates)}
    time_scales = {"mmcore": 1 / n_updates, "daal4py": 1 / peers["daal4py"]().nIterations.item()}
    if dtype == "float64":
        peers["scikit-learn"] = create_sklearn_runner(X, initial, n_updates)
        peers["NumPy"] = partial(run_exact_em_step, X, *initial)
        time_scales["scikit-learn"] = 1 / (n_updates + 1)  # Its fit ends with one more E step.
    outputs = compare_speed(
        f"EM update, {n:,} x {d}, {k} {covariance_type}, {dtype}",
        partial(create_mixture(initial, n_updates).fit, X),
        peers,
        time_scales=time_scales,
        targets=targets if dtype == "float64" else None,
        group=f"EM update, {dtype}",
        group_target=6 if dtype == "float64" else 3,
        flops=count_flops(*problem) / (8 // X.itemsize),
    )
    if dtype == "float64":
        expected = get_parameters(outputs["scikit-learn"])
        assert_allclose(outputs["mmcore"].log_likelihood_history_[0], outputs["NumPy"][0])
    else:
        expected = run_reference_em(run_exact_em_step, n_updates, initial, X.astype(np.float64))
    assert_parameters_close(outputs["mmcore"], expected)


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_update_with_less_overlap(compare_speed, problem):
    """Means from N(0, I) separate as `n_features` grows, so negligible moments can be skipped."""
    n, d, k, covariance_type = problem
    n_updates, _ = PROBLEMS[problem]
    X, initial = generate_exact_problem(*problem, separation=np.sqrt(2 * d))
    run_daal4py = create_daal4py_runner(X, initial, n_updates)
    outputs = compare_speed(
        f"EM update, {n:,} x {d}, {k} {covariance_type}, unit-normal means",
        partial(create_mixture(initial, n_updates).fit, X),
        {"daal4py": run_daal4py},
        time_scales={"mmcore": 1 / n_updates, "daal4py": 1 / run_daal4py().nIterations.item()},
        group="EM update, unit-normal means",
    )
    expected = run_reference_em(run_exact_em_step, n_updates, initial, X)
    assert_parameters_close(outputs["mmcore"], expected)


@pytest.mark.parametrize("problem", UNALIGNED_PROBLEMS, ids=str)
def test_update_on_unaligned_sizes(compare_speed, problem):
    n, d, k, covariance_type = problem
    X, initial = generate_exact_problem(*problem)
    run_daal4py = create_daal4py_runner(X, initial, 5)
    outputs = compare_speed(
        f"EM update, {n:,} x {d}, {k} {covariance_type}",
        partial(create_mixture(initial, 5).fit, X),
        {"daal4py": run_daal4py},
        time_scales={"mmcore": 1 / 5, "daal4py": 1 / run_daal4py().nIterations.item()},
        targets={"daal4py": 4},
        flops=count_flops(*problem),
    )
    assert_parameters_close(outputs["mmcore"], run_reference_em(run_exact_em_step, 5, initial, X))


@pytest.mark.parametrize("name", EDGE_CASES)
def test_update_speed_on_special_inputs(compare_speed, name):
    problem, transform = EDGE_CASES[name]
    X, initial = generate_exact_problem(*problem)
    X = transform(X)
    outputs = compare_speed(
        "5 updates, {:,} x {}, {:,} {}".format(*problem) + f" ({name})",
        partial(create_mixture(initial, 5).fit, X),
        {
            "scikit-learn": create_sklearn_runner(X, initial, 5),
            "NumPy": partial(run_reference_em, run_exact_em_step, 5, initial, X),
        },
        n_rounds=1,
    )
    assert_parameters_close(outputs["mmcore"], outputs["NumPy"])


@pytest.mark.parametrize(("d", "missing_fraction"), [(20, 0.001), (20, 0.1), (17, 0.12)])
def test_missing_values(time_functions, record_measurement, d, missing_fraction):
    X, initial = generate_exact_problem(20_000, d, 8, "full")
    is_missing = np.random.default_rng(0).random(X.shape) < missing_fraction
    inputs = {"incomplete": np.where(is_missing, np.nan, X), "complete": X}
    fits = {name: partial(create_mixture(initial, 5).fit, rows) for name, rows in inputs.items()}
    seconds, models = time_functions(fits, n_rounds=1)
    label = f"time with {missing_fraction:.1%} of 20,000 x {d} missing, relative to none"
    record_measurement(label, seconds["incomplete"] / seconds["complete"], "x", at_most=4)

    # A missing value is the limit of an infinite error variance.
    errors = 1e10 * is_missing[:, None] * np.eye(X.shape[1])
    expected = run_reference_em(run_uncertain_em_step, 5, initial, X, errors)
    assert_parameters_close(models["incomplete"], expected)
