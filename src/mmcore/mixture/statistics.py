"""The sufficient statistics of a mixture, which are additive over chunks of rows."""

import operator
from typing import NamedTuple

import numpy as np

from mmcore._types import Floats


class SufficientStatistics(NamedTuple):
    """Sums over rows, each weighted by a component's responsibility.

    Attributes
    ----------
    log_likelihood : float
    counts : ndarray of shape (k,)
    first_order : ndarray of shape (k, d)
        The sum of the residuals about each component's mean.
    second_order : ndarray of shape (k, d, d) or (k, d)
        The sum of the residuals' outer products, or of their squares.
    """

    log_likelihood: float
    counts: Floats
    first_order: Floats
    second_order: Floats

    def __add__(self, other: "SufficientStatistics") -> "SufficientStatistics":  # type: ignore[override]
        return SufficientStatistics._make(map(operator.add, self, other))


def recenter_statistics(statistics: SufficientStatistics, shifts: Floats) -> SufficientStatistics:
    """Return the moments about centers that are moved by `shifts`, of shape (k, d)."""
    log_likelihood, counts, first_order, second_order = statistics
    shifted = first_order - counts[:, None] * shifts
    if second_order.ndim == 2:
        correction = shifts * (first_order + shifted)
    else:
        cross_term = shifts[:, :, None] * (0.5 * (first_order + shifted))[:, None, :]
        correction = cross_term + cross_term.mT
    return SufficientStatistics(log_likelihood, counts, shifted, second_order - correction)


def compute_mean_derivatives(
    counts: Floats,
    residual_sums: Floats,
    precisions: Floats,
    jacobian_diagonals: Floats | None = None,
) -> SufficientStatistics:
    """Return the gradient and the Fisher information of the log-likelihood in each mean.

    Parameters
    ----------
    counts : ndarray of shape (k,)
    residual_sums : ndarray of shape (k, d)
        About the means of the observed rows.
    precisions : ndarray of shape (k, d, d) or (k, d)
        Of the observed rows.
    jacobian_diagonals : ndarray of shape (k, d), optional
        The derivative of each observed mean in its clean mean. It needs full `precisions`.

    Returns
    -------
    SufficientStatistics
        The gradients as `first_order`, and the information matrices as `second_order`.
    """
    if precisions.ndim == 2:
        gradients, information = precisions * residual_sums, precisions * counts[:, None]
        return SufficientStatistics(0.0, counts, gradients, information)
    gradients = np.vecdot(precisions, residual_sums[:, None])
    if jacobian_diagonals is None:
        return SufficientStatistics(0.0, counts, gradients, precisions * counts[:, None, None])
    scales = np.sqrt(counts)[:, None] * jacobian_diagonals
    information = np.einsum("ki,kj->kij", scales, scales)
    information *= precisions
    return SufficientStatistics(0.0, counts, jacobian_diagonals * gradients, information)
