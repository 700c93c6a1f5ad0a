"""Random mixture problems, and a naive row-by-row EM update to test against."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from mmcore import GaussianMixture


def generate_covariances(rng, count, d, scale=1.0):
    """Return `count` well-conditioned covariance matrices."""
    roots = rng.normal(size=(count, d, d + 2))
    return scale * (roots @ roots.mT / (d + 2) + 0.2 * np.eye(d))


def generate_problem(n, d, k, covariance_type="full", seed=0, spread=1.0):
    """Return X, and initial weights, means and covariances in scikit-learn's shapes.

    `spread` is the standard deviation of the true means.
    """
    rng = np.random.default_rng(seed)
    means = spread * rng.normal(size=(k, d))
    X = means[np.arange(n) % k] + rng.normal(size=(n, d))
    matrices = generate_covariances(rng, k, d) + 0.5 * np.eye(d)
    variances = matrices.diagonal(0, 1, 2).copy()
    covariances = {
        "full": matrices,
        "tied": matrices[0],
        "diag": variances,
        "spherical": variances[:, 0],
    }
    weights = rng.dirichlet(np.full(k, 9.0))
    return X, (weights, means + 0.2 * rng.normal(size=(k, d)), covariances[covariance_type])


def create_initialized_mixture(initial_parameters, covariance_type="full", updates=1, **settings):
    """Return an estimator that runs exactly `updates` unaccelerated EM iterations."""
    weights, means, covariances = initial_parameters
    settings = {"tol": 0, "reg_covar": 0, "max_iter": updates} | settings
    return GaussianMixture(
        len(weights),
        covariance_type=covariance_type,
        weights_init=weights,
        means_init=means,
        covariances_init=covariances,
        **settings,
    )


def expand_covariances(covariances, covariance_type, k, d):
    """Return covariances of any type as matrices (k, d, d)."""
    if covariance_type in ("full", "tied"):
        return np.broadcast_to(covariances, (k, d, d))
    return np.reshape(covariances, (k, -1, 1)) * np.eye(d)


def compute_posteriors(X, errors, projections, weights, means, covariances):
    """Return log densities, responsibilities, and posterior means and covariances by component."""
    (n, _), (k, d) = X.shape, means.shape
    log_joint = np.empty((n, k))
    posterior_means, posterior_covariances = np.empty((n, k, d)), np.empty((n, k, d, d))
    for row in range(n):
        is_observed = ~np.isnan(X[row]) & (errors[row].diagonal() != np.inf)
        y, U = X[row, is_observed], errors[row][np.ix_(is_observed, is_observed)]
        R = (np.eye(d) if projections is None else projections[row])[is_observed]
        for component, (m, S) in enumerate(zip(means, covariances, strict=True)):
            T = R @ S @ R.T + U
            log_density = multivariate_normal.logpdf(y, R @ m, T) if is_observed.any() else 0
            gain = S @ R.T @ np.linalg.inv(T)
            log_joint[row, component] = np.log(weights[component]) + log_density
            posterior_means[row, component] = m + gain @ (y - R @ m)
            posterior_covariances[row, component] = S - gain @ R @ S
    log_densities = logsumexp(log_joint, axis=1)
    responsibilities = np.exp(log_joint - log_densities[:, None])
    return log_densities, responsibilities, posterior_means, posterior_covariances


def estimate_parameters(responsibilities, posterior_means, posterior_covariances, covariance_type):
    """Return the M step's weights, means and covariances in scikit-learn's shapes."""
    counts = responsibilities.sum(axis=0)
    means = np.einsum("nk,nkd->kd", responsibilities, posterior_means) / counts[:, None]
    residuals = posterior_means - means
    scatter = posterior_covariances + residuals[..., None] * residuals[..., None, :]
    matrices = np.einsum("nk,nkij->kij", responsibilities, scatter) / counts[:, None, None]
    weights, variances = counts / counts.sum(), matrices.diagonal(0, 1, 2)
    covariances = {
        "full": matrices,
        "tied": np.einsum("k,kij->ij", weights, matrices),
        "diag": variances,
        "spherical": variances.mean(axis=1),
    }
    return weights, means, covariances[covariance_type]


def get_parameters(model):
    return model.weights_, model.means_, model.covariances_


def assert_parameters_close(model, expected, tolerance):
    """Compare a model's parameters with another model's, or with a tuple of arrays."""
    expected = expected if isinstance(expected, tuple) else get_parameters(expected)
    for actual_array, expected_array in zip(get_parameters(model), expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=tolerance, atol=tolerance)
