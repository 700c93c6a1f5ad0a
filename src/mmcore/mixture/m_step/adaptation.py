"""MAP adaptation of a mixture (Reynolds, Quatieri and Dunn, 2000)."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from mmcore._types import Array, Floats
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import accumulate_mean_derivatives, accumulate_statistics
from mmcore.mixture.parameters import MixtureParameters, as_matrices
from mmcore.mixture.statistics import (
    SufficientStatistics,
    compute_mean_derivatives,
    recenter_statistics,
)

ADAPTABLE_PARAMETERS = ("means", "covariances", "weights")
MIN_RELEVANCE = 1e-9  # preserves the parameters of a component with zero count


def adapt_parameters(
    dataset: Dataset,
    background: MixtureParameters,
    covariance_type: str,
    names: Collection[str],
    relevance: float,
) -> MixtureParameters:
    """Return `background` with the parameters in `names` adapted to a validated dataset.

    Each moves toward its estimate from the rows by the fraction count / (count + `relevance`).
    """
    relevance, adapted = max(relevance, MIN_RELEVANCE), background
    if "covariances" not in names:
        statistics = accumulate_mean_derivatives(dataset, background)
    else:
        statistics = accumulate_statistics(dataset, background)
    if "means" in names:
        if "covariances" not in names:
            derivatives = statistics
        elif dataset.is_exact:
            precisions = background.compute_precisions()
            derivatives = compute_mean_derivatives(*statistics[1:3], precisions)
        else:
            derivatives = accumulate_mean_derivatives(dataset, background)
        adapted = adapt_means(background, derivatives, relevance)
    if "covariances" in names:
        shifts = adapted.means - background.means
        if not dataset.is_exact and shifts.any():
            # The expected noise-free rows depend on the means, and would lag behind them.
            statistics_about_means = accumulate_statistics(dataset, adapted)
        else:
            statistics_about_means = recenter_statistics(statistics, shifts)
        covariances = _adapt_covariances(
            background, statistics_about_means, shifts, covariance_type, relevance
        )
        adapted = replace(adapted, covariances=covariances)
    if "weights" in names:
        counts = statistics.counts
        fractions = counts / (counts + relevance)
        weights = fractions * counts / counts.sum() + (1 - fractions) * background.weights
        adapted = replace(adapted, weights=weights / weights.sum())
    return adapted


def _adapt_covariances(
    background: MixtureParameters,
    statistics: SufficientStatistics,
    shifts: Floats,
    covariance_type: str,
    relevance: float,
) -> Floats:
    """Pool the rows with `relevance` rows of each background component, about the adapted means.

    `statistics` are about those means, which are `shifts` from the background's.
    """
    shift_products = shifts[:, :, None] * shifts[:, None, :] if background.is_full else shifts**2
    scatters = statistics.second_order + relevance * (background.covariances + shift_products)
    counts = statistics.counts + relevance
    if covariance_type == "tied":
        return np.repeat(scatters.sum(axis=0, keepdims=True) / counts.sum(), len(counts), axis=0)
    if covariance_type == "spherical":
        scatters[:] = scatters.mean(axis=1, keepdims=True)
    return np.ascontiguousarray((scatters.T / counts).T)


def adapt_means(
    background: MixtureParameters, derivatives: SufficientStatistics, relevance: float
) -> MixtureParameters:
    """Return the MAP means under a prior of `relevance` rows at each mean of `background`.

    `derivatives` is in the form of `compute_mean_derivatives`. The means are solved for exactly,
    given the responsibilities under `background`; one EM update would move them too little for
    rows with large errors.
    """
    _, _, gradients, information_matrices = derivatives
    prior_precisions = max(relevance, MIN_RELEVANCE) * background.compute_precisions()
    if information_matrices.ndim == 2:
        offsets: Array = gradients / (information_matrices + prior_precisions)
    else:
        posterior_precisions = information_matrices + as_matrices(prior_precisions)
        offsets = np.linalg.solve(posterior_precisions, gradients[:, :, None])[:, :, 0]
    return replace(background, means=background.means + offsets)
