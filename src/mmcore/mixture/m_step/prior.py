"""A covariance prior that is centered on the components' own typical covariance.

With the reference covariance R, the pseudo-count v and the ratio c, the log prior of a covariance
S is ``v / 2 * (c log|S| + log|R| - (c + 1) log|(c S + R) / (c + 1)|)``. This is a matrix F
distribution, which is largest, at 0, where S equals R. Near R it acts like an inverse-Wishart prior
of v pseudo-rows. Unlike that prior, it raises the variance of a narrow component of n rows by a
factor of at most n / (n - v c), however much wider the others are.
"""

from typing import NamedTuple

import numpy as np

from mmcore import _native
from mmcore._types import Floats
from mmcore.mixture.buffers import check_buffer
from mmcore.mixture.parameters import (
    MixtureParameters,
    select_thread_count,
)


class CovariancePrior(NamedTuple):
    """The hyperparameters v and c of the prior."""

    pseudo_count: float  # in units of sample weight
    max_ratio: float

    def shrink_covariances(
        self, current: MixtureParameters, counts: Floats, covariances: Floats
    ) -> float:
        """Turn maximum-likelihood `covariances` into a MAP update, in place.

        The update maximizes a tangent lower bound of the prior at `current`. Return the log prior
        of `current`.
        """
        k, d, old_covariances = _flatten_covariances(current)
        check_buffer(covariances, "covariances", current.covariances.shape)
        check_buffer(counts, "counts", (k,))
        return _native.m_step.shrink_covariances(
            current.weights,
            old_covariances,
            current.inverse_cholesky[1],
            counts,
            d,
            self.pseudo_count,
            self.max_ratio,
            covariances.reshape(k, -1),
            np.empty(2 * old_covariances.shape[1] + k),
            select_thread_count(covariances, current.n_threads),
        )


def compute_reference_covariance(parameters: MixtureParameters) -> Floats:
    """Return the covariance (d, d) or (d,) with the components' mean shape and typical scale."""
    _, d, covariances = _flatten_covariances(parameters)
    reference = np.empty(parameters.covariances.shape[1:])
    _native.m_step.compute_reference(
        parameters.weights, covariances, parameters.inverse_cholesky[1], d, reference.reshape(-1)
    )
    return reference


def _flatten_covariances(parameters: MixtureParameters) -> tuple[int, int, Floats]:
    """Return k, d and one row for each covariance, after checking the shapes for the kernels."""
    k, d = parameters.means.shape
    covariances = parameters.covariances
    if parameters.weights.shape != (k,) or covariances.shape not in ((k, d, d), (k, d)):
        raise ValueError(
            f"weights {parameters.weights.shape} and covariances {covariances.shape} must match "
            f"means {(k, d)}"
        )
    return k, d, covariances.reshape(k, -1)
