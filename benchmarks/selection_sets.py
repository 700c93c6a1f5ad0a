"""Simulated mixtures with a known component count, and mclust's choice for each."""

import tempfile
from pathlib import Path

import numpy as np
from problems import generate_covariances
from quality_sets import run_r

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


def generate_selection_problem(seed, n_samples=None):
    """Return rows and their component count. The size, shapes and overlap vary with the seed."""
    rng = np.random.default_rng(seed)
    n, d, k = rng.choice([200, 400, 800]), rng.choice([2, 3, 5, 8]), int(rng.integers(1, 8))
    covariances = np.linalg.matrix_power(generate_covariances(rng, k, d), 2)
    covariances *= rng.lognormal(0, 0.4, (k, 1, 1))
    covariances = {
        "full": covariances,
        "tied": covariances[[0] * k],
        "diag": covariances * np.eye(d),
        "spherical": covariances[:, :1, :1] * np.eye(d),
    }[COVARIANCE_TYPES[seed % 4]]
    means = rng.normal(size=(k, d)) * rng.uniform(4, 9) / np.sqrt(d)
    labels = rng.choice(k, n_samples or n, p=rng.dirichlet(np.full(k, 4.0)))
    noise = np.vecdot(np.linalg.cholesky(covariances)[labels], rng.normal(size=(len(labels), 1, d)))
    return means[labels] + noise, k


def select_with_mclust(tables, model_names=("VVV", "EEE", "VVI", "VII")):
    """Return the count that mclust selects for each table. None tries all its 14 models."""
    names = "NULL" if model_names is None else f"c{tuple(model_names)}"
    with tempfile.TemporaryDirectory() as directory:
        for index, X in enumerate(tables):
            np.savetxt(Path(directory) / f"{index:03}", X)
        output = run_r(
            f"for (path in list.files('{directory}', full.names=TRUE)) "
            f"cat(Mclust(read.table(path), 1:9, {names}, verbose=FALSE)$G, '')"
        )
    return np.array(output.split(), int)
