"""The conditional distribution of some features of a mixture, given the others."""

from collections.abc import Iterator

from mmcore._types import Floats, Indices
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import score_rows
from mmcore.mixture.parameters import MixtureParameters, symmetrize_covariances


def compute_conditionals(
    parameters: MixtureParameters, observed: Indices, free: Indices, rows: Floats
) -> Iterator[MixtureParameters]:
    """Yield the mixture over the features `free` for each of `rows`, (n, len(observed))."""
    observed_marginal = parameters.compute_marginal(observed)
    free_marginal = parameters.compute_marginal(free)
    (all_weights,) = score_rows(Dataset(rows), observed_marginal, "responsibilities")
    means, covariances = free_marginal.means, free_marginal.covariances
    if not parameters.is_full:
        yield from (MixtureParameters(weights, means, covariances) for weights in all_weights)
        return
    inverse_cholesky = observed_marginal.inverse_cholesky[0]
    gains = parameters.covariances[:, free[:, None], observed] @ inverse_cholesky.mT
    covariances = symmetrize_covariances(covariances - gains @ gains.mT)
    slopes = gains @ inverse_cholesky
    for row, weights in zip(rows, all_weights, strict=True):
        residuals = (row - observed_marginal.means)[:, :, None]
        yield MixtureParameters(weights, means + (slopes @ residuals)[:, :, 0], covariances)
