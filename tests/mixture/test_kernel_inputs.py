"""Inconsistent buffers raise ValueError before a kernel can index out of bounds."""

from dataclasses import replace

import numpy as np
import pytest

from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import accumulate_statistics, score_rows
from mmcore.mixture.e_step.kernels import (
    EStepOptions,
    run_elementwise_e_step,
    run_exact_e_step,
    run_uncertain_e_step,
)
from mmcore.mixture.initialization import kmeans
from mmcore.mixture.initialization.scaling import ScaledSubsample
from mmcore.mixture.m_step.update import FixedMasks, MStep
from mmcore.mixture.parameters import MixtureParameters, as_matrices, compute_inverse_cholesky

DATASET = Dataset(np.random.default_rng(0).normal(size=(50, 3)))
PARAMETERS = MixtureParameters(np.full(2, 0.5), np.zeros((2, 3)), np.ones((2, 3)))
FULL_PARAMETERS = replace(PARAMETERS, covariances=as_matrices(PARAMETERS.covariances))

each_kernel = pytest.mark.parametrize(
    "run_e_step", [run_exact_e_step, run_elementwise_e_step, run_uncertain_e_step]
)


@each_kernel
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": np.full(9, 1 / 9)}, r"weights must have shape \(2,\)"),
        ({"means": np.zeros((2, 500)), "covariances": np.ones((2, 500))}, "X has 3 features"),
        ({"means": np.zeros((2, 1)), "covariances": np.ones((2, 1))}, "X has 3 features"),
        ({"means": np.zeros((0, 3))}, "means must have shape"),
        ({"means": np.zeros((2, 3), np.float32)}, "means must have dtype float64"),
        ({"means": np.zeros((3, 2)).T}, "means must be C-contiguous"),
        ({"covariances": np.ones((1, 3))}, "covariances must have shape"),
        ({"covariances": np.ones((2, 3, 2))}, "covariances must have shape"),
    ],
)
def test_e_step_rejects_inconsistent_parameters(run_e_step, changes, message):
    with pytest.raises(ValueError, match=message):
        run_e_step(DATASET, replace(PARAMETERS, **changes), EStepOptions())


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"values": np.ones((0, 3))}, "X"),
        ({"errors": np.ones((50, 2, 1))}, "error_covariance"),
        ({"errors": np.ones((50, 3, 2))}, "error_covariance"),
        ({"errors": np.ones((7, 3, 3))}, "error_covariance"),
        ({"projection": np.ones((50, 2, 3))}, "projection"),
        ({"weights": np.ones(49)}, "sample_weight"),
    ],
)
def test_kernels_reject_inconsistent_dataset(changes, name):
    dataset = replace(DATASET, **changes)
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        dataset.validate_values()
    for run_e_step in run_exact_e_step, run_elementwise_e_step, run_uncertain_e_step:
        with pytest.raises(ValueError, match=f"^{name} must have shape"):
            run_e_step(dataset, PARAMETERS, EStepOptions())


@each_kernel
@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"log_densities": np.empty(49)}, "shape"),
        ({"log_densities": np.empty(100)[::2]}, "C-contiguous"),
        ({"log_densities": np.frombuffer(bytes(400))}, "writeable"),
        ({"responsibilities": np.empty((50, 1))}, "shape"),
        ({"labels": np.empty(50, np.int8)}, "dtype"),
        ({"posterior_means": np.empty((50, 3))}, "together"),
    ],
)
def test_e_step_rejects_inconsistent_outputs(run_e_step, outputs, message):
    with pytest.raises(ValueError, match=message):
        run_e_step(DATASET, PARAMETERS, EStepOptions(**outputs))


@pytest.mark.parametrize("output", ["log_densities", "labels"])
def test_projection_must_match_the_model_dimension(output):
    with pytest.raises(ValueError, match="projection has 5 features, but the means have 3"):
        score_rows(replace(DATASET, projection=np.ones((1, 3, 5))), PARAMETERS, output)


def test_stale_cholesky_factors_are_rejected():
    parameters = replace(FULL_PARAMETERS)
    vars(parameters)["inverse_cholesky"] = PARAMETERS.inverse_cholesky
    with pytest.raises(ValueError, match="inverse_factors must have shape"):
        run_exact_e_step(DATASET, parameters, EStepOptions())


def test_m_step_rejects_inconsistent_inputs():
    statistics = accumulate_statistics(DATASET.validate_values(), FULL_PARAMETERS)
    for name, shape in ("counts", 9), ("first_order", (2, 9)), ("second_order", (2, 3)):
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            MStep("full").update(FULL_PARAMETERS, statistics._replace(**{name: np.ones(shape)}))
    with pytest.raises(ValueError, match=r"fixed\.means must have shape"):
        MStep("full", fixed=FixedMasks(*np.ones((3, 1), bool))).update(FULL_PARAMETERS, statistics)
    with pytest.raises(ValueError, match="floor must have shape"):
        MStep("full", lambda: np.ones(99)).update(FULL_PARAMETERS, statistics)


@pytest.mark.parametrize("shape", [(2, 9, 3), (2, 0, 0), (0, 3, 3), (3,)])
def test_cholesky_rejects_non_square_or_empty_covariances(shape):
    with pytest.raises(ValueError, match="covariances must have shape"):
        compute_inverse_cholesky(np.ones(shape), 1)


def test_kmeans_rejects_inconsistent_inputs():
    points = DATASET.values
    for weights, n_clusters in (np.ones(49), 2), (np.zeros(50), 2), (np.ones(50), 0):
        with pytest.raises(ValueError, match=r"cluster.weight"):
            kmeans.merge_clusters(points.copy(), weights, n_clusters)
    with pytest.raises(ValueError, match="non-empty range"):
        kmeans.run_bisecting_kmeans(points[:0], np.ones(0), 2)
    scaled = ScaledSubsample(points, np.ones(49), np.zeros(3), np.ones(3), 1)
    with pytest.raises(ValueError, match="weights must have shape"):
        kmeans.seed_kmeans_plusplus(scaled, 2, np.random.default_rng(0))
