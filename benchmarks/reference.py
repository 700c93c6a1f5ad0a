"""NumPy reference implementations of the mixture kernels, for tests and as a speed baseline.

Rows are processed in cache-sized blocks with BLAS and batched LAPACK. Parameters are a tuple
(weights, means, covariances), with diagonal (k, d) or full (k, d, d) covariances. In the steps
with errors, `a` is the residual times the inverse of the component's covariance plus the row's
error covariance, and `u` is its responsibility-weighted mean.
"""

import numpy as np
from scipy.linalg import solve_triangular

LOG_TWO_PI = np.log(2 * np.pi)


def iterate_blocks(n_rows, values_per_row):
    step = max(64, 2**17 // values_per_row)
    return (slice(start, start + step) for start in range(0, n_rows, step))


def normalize_log_joint(log_joint):
    """Return the log-sum-exp and the softmax of each row."""
    row_max = log_joint.max(axis=1, keepdims=True)
    exponentials = np.exp(log_joint - row_max)
    row_sums = exponentials.sum(axis=1, keepdims=True)
    return (row_max + np.log(row_sums))[:, 0], exponentials / row_sums


def logpdf(X, mean, covariance):
    cholesky = np.linalg.cholesky(covariance)
    inverse_cholesky = solve_triangular(cholesky, np.eye(len(mean)), lower=True)
    constant = -0.5 * len(mean) * LOG_TWO_PI - np.log(cholesky.diagonal()).sum()
    log_densities = np.empty(len(X))
    for block in iterate_blocks(*X.shape):
        whitened = (X[block] - mean) @ inverse_cholesky.T
        log_densities[block] = constant - 0.5 * np.einsum("nd,nd->n", whitened, whitened)
    return log_densities


def run_exact_em_step(X, weights, means, covariances):
    """Return the total log-likelihood and the updated parameters."""
    k, d = means.shape
    is_full = covariances.ndim == 3
    if is_full:
        inverse_choleskys = np.linalg.inv(np.linalg.cholesky(covariances)).mT
        log_determinants = np.linalg.slogdet(covariances)[1]
    else:
        log_determinants = np.log(covariances).sum(axis=1)
    constants = np.log(weights) - 0.5 * (d * LOG_TWO_PI + log_determinants)
    log_likelihood = 0
    counts, first_order, second_order = np.zeros(k), np.zeros((k, d)), np.zeros(covariances.shape)
    for block in iterate_blocks(len(X), k * d if is_full else k + d):
        rows = X[block]
        if is_full:
            residuals = rows - means[:, None]
            whitened = residuals @ inverse_choleskys
            squared_distances = np.einsum("knd,knd->nk", whitened, whitened)
        else:
            squared_distances = rows**2 @ (1 / covariances).T - rows @ (2 * means / covariances).T
            squared_distances += (means**2 / covariances).sum(axis=1)
        log_densities, responsibilities = normalize_log_joint(constants - 0.5 * squared_distances)
        log_likelihood += log_densities.sum()
        counts += responsibilities.sum(axis=0)
        first_order += responsibilities.T @ rows
        if is_full:
            second_order += (residuals * responsibilities.T[:, :, None]).mT @ residuals
        else:
            second_order += responsibilities.T @ rows**2
    new_means = first_order / counts[:, None]
    if is_full:
        shifts = new_means - means
        new_covariances = (
            second_order / counts[:, None, None] - shifts[:, :, None] * shifts[:, None, :]
        )
    else:
        new_covariances = second_order / counts[:, None] - new_means**2
    return log_likelihood, (counts / counts.sum(), new_means, new_covariances)


def run_uncertain_em_step(X, errors, weights, means, covariances):
    """Return the total log-likelihood and the updated parameters; all covariances are full."""
    k, d = means.shape
    log_likelihood = 0
    counts, first_order, second_order = np.zeros(k), np.zeros((k, d)), np.zeros((k, d, d))
    for block in iterate_blocks(len(X), k * d * d):
        total_covariances = covariances[:, None] + errors[block]
        inverses = np.linalg.inv(total_covariances)
        log_determinants = 2 * np.log(np.linalg.cholesky(total_covariances).diagonal(0, 2, 3)).sum(
            axis=2
        )
        residuals = X[block] - means[:, None]
        a = np.einsum("knij,knj->kni", inverses, residuals)
        squared_distances = np.einsum("kni,kni->kn", a, residuals)
        log_densities, responsibilities = normalize_log_joint(
            np.log(weights) - 0.5 * (squared_distances + log_determinants).T
        )
        log_likelihood += log_densities.sum() - 0.5 * d * LOG_TWO_PI * len(log_densities)
        counts += responsibilities.sum(axis=0)
        weighted = responsibilities.T[:, :, None] * a
        first_order += weighted.sum(axis=1)
        summed_inverses = responsibilities.T[:, None] @ inverses.reshape(k, -1, d * d)
        second_order += weighted.mT @ a - summed_inverses.reshape(k, d, d)
    u = first_order / counts[:, None]
    correction = second_order / counts[:, None, None] - u[:, :, None] * u[:, None, :]
    new_covariances = covariances + covariances @ correction @ covariances
    new_means = means + np.einsum("kij,kj->ki", covariances, u)
    return log_likelihood, (
        counts / counts.sum(),
        new_means,
        0.5 * (new_covariances + new_covariances.mT),
    )


def run_elementwise_em_step(X, errors, weights, means, variances):
    """Return the total log-likelihood and the new parameters; all covariances are diagonal."""
    k, d = means.shape
    log_likelihood = 0
    counts, first_order, second_order = np.zeros(k), np.zeros((k, d)), np.zeros((k, d))
    for block in iterate_blocks(len(X), 4 * k * d):
        inverses = 1 / (variances[:, None] + errors[block])
        residuals = X[block] - means[:, None]
        a = residuals * inverses
        energies = np.einsum("knd,knd->kn", a, residuals) - np.log(inverses).sum(axis=2)
        log_densities, responsibilities = normalize_log_joint(np.log(weights) - 0.5 * energies.T)
        log_likelihood += log_densities.sum() - 0.5 * d * LOG_TWO_PI * len(log_densities)
        counts += responsibilities.sum(axis=0)
        first_order += (responsibilities.T[:, None] @ a)[:, 0]
        second_order += (responsibilities.T[:, None] @ (a * a - inverses))[:, 0]
    u = first_order / counts[:, None]
    new_covariances = variances + variances**2 * (second_order / counts[:, None] - u * u)
    return log_likelihood, (counts / counts.sum(), means + variances * u, new_covariances)
