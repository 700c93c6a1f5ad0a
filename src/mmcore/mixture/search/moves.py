"""Moves that merge two components and reuse the freed one, ranked by their predicted gain.

Split-and-merge EM is from Ueda, Nakano, Ghahramani and Hinton (2000). Here each prediction is the
exact change in the sample's log-likelihood if only the moved components changed.
"""

import math
from typing import NamedTuple

import numpy as np

from mmcore import _native
from mmcore._types import Array, Floats, Indices
from mmcore.mixture.buffers import check_buffer
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import score_rows
from mmcore.mixture.initialization.kmeans import run_bisecting_kmeans
from mmcore.mixture.m_step.prior import compute_reference_covariance
from mmcore.mixture.parameters import MixtureParameters, get_diagonals

MAX_BIRTHS = 32


class Move(NamedTuple):
    """Replace the components at `indices` by as many candidates."""

    gain: float  # predicted, in total log-likelihood
    indices: tuple[int, ...]
    candidate_indices: tuple[int, ...]


class Posterior(NamedTuple):
    """A mixture's scores on a sample."""

    responsibilities: Floats  # (m, k)
    log_densities: Floats  # (m,)
    labels: Indices  # (m,)


def compute_posterior(sample: Dataset, parameters: MixtureParameters) -> Posterior:
    """Score the rows of an in-memory sample."""
    return Posterior(*score_rows(sample, parameters, *Posterior._fields))


def concatenate_components(*mixtures: MixtureParameters) -> MixtureParameters:
    """Return the components of all mixtures, with their weights unchanged."""
    return MixtureParameters(
        np.concatenate([mixture.weights for mixture in mixtures]),
        np.concatenate([mixture.means for mixture in mixtures]),
        np.concatenate([mixture.covariances for mixture in mixtures]),
        mixtures[0].n_threads,
    )


def take_components(parameters: MixtureParameters, indices: Array) -> MixtureParameters:
    """Return the components at `indices`, with weights that sum to 1."""
    weights = parameters.weights[indices]
    means, covariances = parameters.means[indices], parameters.covariances[indices]
    return MixtureParameters(weights / weights.sum(), means, covariances, parameters.n_threads)


def _compute_outer_products(
    vectors: Floats, parameters: MixtureParameters, scales: Floats
) -> Floats:
    """Return `scales` times each vector's outer product, shaped like the covariances."""
    roots = vectors * np.sqrt(scales)[:, None]
    return roots[:, :, None] * roots[:, None, :] if parameters.is_full else roots**2


def select_merge_pairs(parameters: MixtureParameters, responsibilities: Floats) -> Indices:
    """Return pairs (n, 2) of each component with its nearest and its most overlapping one."""
    weights, k = np.maximum(parameters.weights, 1e-300), len(parameters.weights)
    variances = get_diagonals(compute_reference_covariance(parameters)[None])[0]
    means = (parameters.means - parameters.means[weights.argmax()]) / np.sqrt(variances)
    with _native.limit_product_threads(k * max(responsibilities.size, means.size)):
        gram, overlaps = means @ means.T, responsibilities.T @ responsibilities
    ward_costs = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    ward_costs *= weights / (weights[:, None] + weights)
    overlaps /= np.sqrt(np.maximum(overlaps.diagonal(), 1e-300))
    ward_costs.flat[:: k + 1], overlaps.flat[:: k + 1] = np.inf, -1
    partners = np.concatenate([ward_costs.argmin(axis=1), overlaps.argmax(axis=1)]).tolist()
    pairs = {(min(i % k, j), max(i % k, j)) for i, j in enumerate(partners)}
    return np.array(sorted(pairs))


def compute_separations(parameters: MixtureParameters) -> Floats:
    """Return each mean's Mahalanobis distance (k,) to the nearest other mean.

    The metric is the covariance with the weighted median determinant. The reference covariance
    would be stretched by a light component that spans two distant clusters.
    """
    inverse_factors, log_determinants = parameters.inverse_cholesky
    order = log_determinants.argsort(kind="stable")
    inverse_factor = inverse_factors[order[parameters.weights[order].cumsum().searchsorted(0.5)]]
    means = parameters.means - parameters.means[parameters.weights.argmax()]
    with _native.limit_product_threads(max(means.shape) * means.size):
        means = means @ inverse_factor.T if parameters.is_full else means * inverse_factor
        gram = means @ means.T
    squared_distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    np.fill_diagonal(squared_distances, np.inf)
    separations: Floats = np.sqrt(np.maximum(squared_distances.min(axis=1), 0))
    return separations


def merge_components(
    parameters: MixtureParameters, pairs: Indices, *, is_tied: bool
) -> MixtureParameters:
    """Return one component for each pair, with the pair's weight, mean and covariance.

    A tied covariance absorbs only the pair's fraction of the variance between its two means.
    """
    first, second = pairs.T
    weights = np.maximum(parameters.weights, 1e-300)
    merged_weights = weights[first] + weights[second]
    fractions = weights[second] / merged_weights
    offsets = parameters.means[second] - parameters.means[first]
    factors = fractions.reshape(-1, *[1] * (parameters.covariances.ndim - 1))
    between_weights = fractions * (1 - fractions) * (merged_weights if is_tied else 1)
    covariances = (
        (1 - factors) * parameters.covariances[first]
        + factors * parameters.covariances[second]
        + _compute_outer_products(offsets, parameters, between_weights)
    )
    means = parameters.means[first] + fractions[:, None] * offsets
    return MixtureParameters(merged_weights, means, covariances, parameters.n_threads)


def bisect_components(
    parameters: MixtureParameters, points: Floats, weights: Floats, labels: Indices
) -> MixtureParameters:
    """Return 2 k components, of which i and k + i have the weight and the mean of component i.

    Each component's points are bisected by 2-means, in units of the reference covariance.
    """
    k, d = parameters.means.shape
    scales = np.sqrt(get_diagonals(compute_reference_covariance(parameters)[None])[0])
    order = labels.argsort(kind="stable")
    points, weights = points[order] / scales, weights[order]
    offsets, fractions, start = np.zeros((k, d)), np.full(k, 0.5), 0
    for component, stop in enumerate(np.bincount(labels, minlength=k).cumsum().tolist()):
        if stop - start > 1:
            centroids, totals = run_bisecting_kmeans(points[start:stop], weights[start:stop], 2)
            if len(totals) == 2:
                offsets[component] = centroids[1] - centroids[0]
                fractions[component] = totals[1] / (totals[0] + totals[1])
        start = stop
    return split_components(parameters, offsets * scales, fractions)


def split_components(
    parameters: MixtureParameters, offsets: Floats, fractions: Floats
) -> MixtureParameters:
    """Return two children of each component, up to `offsets` apart, that keep its moments."""
    inverse_factors, between_weights = parameters.inverse_cholesky[0], fractions * (1 - fractions)
    if parameters.is_full:
        whitened = np.vecdot(inverse_factors, offsets[:, None])
        explained = between_weights * np.vecdot(whitened, whitened)
    else:
        explained = between_weights * ((inverse_factors * offsets) ** 2).max(axis=1)
    offsets = offsets * np.sqrt(0.95 / np.maximum(explained, 0.95))[:, None]
    within = parameters.covariances - _compute_outer_products(offsets, parameters, between_weights)
    left_means = parameters.means - fractions[:, None] * offsets
    return MixtureParameters(
        np.concatenate([parameters.weights * (1 - fractions), parameters.weights * fractions]),
        np.concatenate([left_means, left_means + offsets]),
        np.concatenate([within, within]),
        parameters.n_threads,
    )


def seed_components(
    parameters: MixtureParameters, points: Floats, weights: Floats, min_weight: float
) -> MixtureParameters | None:
    """Return a component of the reference covariance for each compact group of `points`.

    The points are those that `parameters` explains worst, and `weights` are their fractions of the
    sample. A group must weigh at least `min_weight`.
    """
    reference = compute_reference_covariance(parameters)
    scales = np.sqrt(get_diagonals(reference[None])[0])
    max_squared_distance = 2 * (math.sqrt(len(scales)) + 2) ** 2
    means: list[Floats] = []
    group_weights = []
    for _ in range(4 * MAX_BIRTHS):
        if len(means) == MAX_BIRTHS or weights.sum() < min_weight:
            break
        offsets = (points - points[0]) / scales
        is_near = np.vecdot(offsets, offsets) < max_squared_distance
        if (group_weight := weights[is_near].sum()) > min_weight:
            means.append(np.einsum("n,nd->d", weights[is_near], points[is_near]) / group_weight)
            group_weights.append(group_weight)
        points, weights = points[~is_near], weights[~is_near]
    if not means:
        return None
    covariances = np.repeat(reference[None], len(means), axis=0)
    return MixtureParameters(np.array(group_weights), np.array(means), covariances)


def predict_gains(
    sample: Dataset,
    posterior: Posterior,
    candidates: MixtureParameters,
    removed: Indices,
    added: Indices,
) -> Floats:
    """Return the change in log-likelihood from each replacement of components by candidates.

    Each row of `removed` and of `added`, both (n, 2), has the indices of up to two components and
    candidates, padded with -1. The weights are not renormalized.
    """
    n_components = posterior.responsibilities.shape[1]
    responsibilities, log_densities, _ = compute_posterior(sample, candidates)
    ratios = np.exp(np.minimum(log_densities - posterior.log_densities, 600))
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    check_buffer(posterior.responsibilities, "responsibilities", (len(sample), n_components))
    for indices, count in (removed, n_components), (added, len(candidates.weights)):
        if indices.shape != (len(removed), 2) or indices.max() >= count:
            raise ValueError(f"a replacement must have 2 indices below {count}")
    gains = np.zeros(len(removed))
    _native.m_step.sum_replacement_gains(
        posterior.responsibilities, responsibilities, ratios, weights, removed, added, gains
    )
    return gains
