"""Synthetic mixture problems, and helpers that run a fixed number of EM updates on them.

`parameters` is a tuple (weights, means, covariances), as in `reference`.
"""

import numpy as np
from numpy.testing import assert_allclose

from mmcore import GaussianMixture


def generate_covariances(rng, n_matrices, n_features):
    """Return random positive definite matrices with diagonals near 1."""
    factors = rng.normal(size=(n_matrices, n_features, n_features)) / np.sqrt(n_features)
    return 0.5 * (factors @ factors.mT + np.eye(n_features))


def generate_exact_problem(n_samples, n_features, n_components, covariance_type, separation=4.0):
    """Return `X` and initial parameters. Means are about `separation` standard deviations apart."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(n_components, n_features)) * separation / np.sqrt(2 * n_features)
    X = means[rng.integers(n_components, size=n_samples)] + rng.normal(size=(n_samples, n_features))
    initial_means = means + 0.3 / np.sqrt(n_features) * rng.normal(size=means.shape)
    if covariance_type == "full":
        covariances = np.tile(np.eye(n_features), (n_components, 1, 1))
    else:
        covariances = np.ones(means.shape)
    return X, (np.full(n_components, 1 / n_components), initial_means, covariances)


def generate_uncertain_problem(n_samples, n_features, n_components, covariance_type):
    """Return `X`, its error covariances (of type `covariance_type`) and initial parameters."""
    X, parameters = generate_exact_problem(n_samples, n_features, n_components, covariance_type)
    rng = np.random.default_rng(1)
    if covariance_type == "diag":
        errors = rng.uniform(0.1, 1, X.shape)
        return X + rng.normal(0, np.sqrt(errors)), errors, parameters
    scales = rng.uniform(0.1, 1, (n_samples, 1, 1))
    errors = scales * generate_covariances(rng, n_samples, n_features)
    noise = np.vecdot(np.linalg.cholesky(errors), rng.normal(size=(n_samples, 1, n_features)))
    return X + noise, errors, parameters


def create_mixture(parameters, n_updates, estimator_class=GaussianMixture, **options):
    """Return an estimator that runs `n_updates` from `parameters`, whose covariances are I."""
    weights, means, identities = parameters
    return estimator_class(
        n_components=len(weights),
        covariance_type="full" if identities.ndim == 3 else "diag",
        tol=0,
        max_iter=n_updates,
        weights_init=weights,
        means_init=means,
        precisions_init=identities,
        **options,
    )


def run_reference_em(run_em_step, n_updates, parameters, *arrays):
    """Return the parameters after `n_updates` calls of one of the EM steps in `reference`."""
    for _ in range(n_updates):
        _, parameters = run_em_step(*arrays, *parameters)
    return parameters


def get_parameters(model):
    return model.weights_, model.means_, model.covariances_


def assert_parameters_close(model, expected_parameters, atol=2e-5):
    """The default `atol` allows for covariance regularization, which the references omit."""
    for actual, expected in zip(get_parameters(model), expected_parameters, strict=True):
        assert_allclose(actual, expected, rtol=0, atol=atol)
