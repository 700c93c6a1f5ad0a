"""SQUAREM acceleration of EM (Varadhan and Roland, 2008)."""

from collections.abc import Callable, Iterator

import numpy as np

from mmcore._native import limit_blas_threads
from mmcore._types import Floats
from mmcore.mixture.e_step.dispatch import NonFiniteDensityError
from mmcore.mixture.m_step.update import MStepProtocol, MStepResult
from mmcore.mixture.parameters import (
    MixtureParameters,
    NotPositiveDefiniteError,
    symmetrize_covariances,
)

EMIteration = tuple[
    float, MStepResult
]  # the E step's total log-likelihood, and the M step's result

CYCLE_LENGTH = 3  # EM iterations per SQUAREM cycle
_EXTRAPOLATION_ERRORS = (
    NotPositiveDefiniteError,
    NonFiniteDensityError,
    FloatingPointError,
    np.linalg.LinAlgError,
)


def iterate_squarem(
    run_iteration: Callable[[MixtureParameters], EMIteration],
    m_step: MStepProtocol,
    parameters: MixtureParameters,
) -> Iterator[EMIteration]:
    """Yield cycles of two EM iterations and a stabilization step from their extrapolation.

    An extrapolation that lowers the objective is rejected, and the maximum step length reduced.
    """
    step_max = 4.0
    while True:
        iterates = [parameters]
        for _ in range(2):
            log_likelihood, result = run_iteration(iterates[-1])
            yield log_likelihood, result
            iterates.append(result.parameters)
        parameters = iterates[-1]
        try:
            with limit_blas_threads(parameters.means.shape[1]):
                step_length, extrapolated = _extrapolate_parameters(iterates, step_max)
            extrapolated = m_step.constrain(extrapolated, parameters).parameters
            stabilization_step = run_iteration(extrapolated)
        except _EXTRAPOLATION_ERRORS:
            step_length, stabilization_step = step_max, None
        if stabilization_step is None or not (
            stabilization_step[0] + stabilization_step[1].log_prior
            >= log_likelihood + result.log_prior
        ):
            step_max = max(2.0, step_length / 4)
            continue
        yield stabilization_step
        parameters = stabilization_step[1].parameters
        step_max = max(step_max, 4 * step_length)


@np.errstate(over="raise", invalid="raise", divide="raise", under="ignore")
def _extrapolate_parameters(
    iterates: list[MixtureParameters], step_max: float
) -> tuple[float, MixtureParameters]:
    """Return the SQUAREM step length, in [1, `step_max`], and the extrapolated parameters."""
    origin = iterates[0]
    sigmas = np.sqrt(origin.variances)
    k, d = sigmas.shape
    first, second, third = (_encode_parameters(each, origin.means, sigmas) for each in iterates)
    first_difference, second_difference = second - first, third - 2 * second + first
    joint_length, covariance_length = (
        _compute_step_length(
            origin.weights, first_difference[:, start:], second_difference[:, start:], step_max
        )
        for start in (0, 1 + d)
    )
    # With large errors, covariances converge far slower than means, so their step may be longer.
    step_lengths = np.full(first.shape[1], joint_length)
    step_lengths[1 + d :] = step_length = max(covariance_length, joint_length)
    encoded = first + 2 * step_lengths * first_difference + step_lengths**2 * second_difference

    weights = np.exp(encoded[:, 0] - encoded[:, 0].max()) * (iterates[-1].weights > 0)
    means = origin.means + sigmas * encoded[:, 1 : 1 + d]
    cholesky_diagonals = sigmas * np.exp(encoded[:, 1 + d : 1 + 2 * d])
    if origin.is_full:
        cholesky = sigmas[:, :, None] * encoded[:, 1 + 2 * d :].reshape(k, d, d)
        cholesky[:, range(d), range(d)] = cholesky_diagonals
        covariances = symmetrize_covariances(cholesky @ cholesky.mT)
    else:
        covariances = cholesky_diagonals**2
    weights = weights / weights.sum()
    return step_length, MixtureParameters(weights, means, covariances, origin.n_threads)


def _compute_step_length(
    weights: Floats, first_difference: Floats, second_difference: Floats, step_max: float
) -> float:
    """Return the ratio of the differences' weighted norms, clipped to [1, `step_max`]."""
    first_norm = float(weights @ np.vecdot(first_difference, first_difference)) ** 0.5
    second_norm = float(weights @ np.vecdot(second_difference, second_difference)) ** 0.5
    is_clipped = first_norm >= step_max * second_norm
    step_length = step_max if is_clipped else max(1.0, first_norm / second_norm)
    # Quantized, so that rounding errors in the statistics don't make equivalent fits diverge.
    return float(2 ** (np.floor(4 * np.log2(step_length) + 1e-3) / 4))


def _encode_parameters(parameters: MixtureParameters, means: Floats, sigmas: Floats) -> Floats:
    """Return each component in unconstrained, dimensionless coordinates.

    The columns are the log weight, the standardized mean and the log-Cholesky factor.
    """
    columns = [np.log(np.maximum(parameters.weights, 1e-300))[:, None]]
    columns.append((parameters.means - means) / sigmas)
    if parameters.is_full:
        cholesky = np.linalg.cholesky(parameters.covariances) / sigmas[:, :, None]
        columns.append(np.log(cholesky.diagonal(0, 1, 2)))
        columns.append(np.tril(cholesky, -1).reshape(len(cholesky), -1))
    else:
        columns.append(np.log(np.sqrt(parameters.covariances) / sigmas))
    return np.concatenate(columns, axis=1)
