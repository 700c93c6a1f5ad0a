"""The deterministic starts of the search: k-means in several unit-free coordinate systems."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmcore import _native
from mmcore._types import Floats
from mmcore.mixture.e_step.accumulate import accumulate_hard_statistics
from mmcore.mixture.initialization.initializer import Initializer
from mmcore.mixture.initialization.kmeans import compute_random_centroids, compute_vq_centroids
from mmcore.mixture.initialization.scaling import ScaledSubsample
from mmcore.mixture.initialization.subsample import Subsample
from mmcore.mixture.m_step.discrete import DiscreteFeatures
from mmcore.mixture.parameters import MixtureParameters, symmetrize_covariances
from mmcore.mixture.settings import SETTINGS
from mmcore.mixture.statistics import SufficientStatistics

MAX_ROTATED_FEATURES = 32  # beyond this, the sampling error of the kurtosis hides its axes


def generate_starts(
    initializer: Initializer, discrete: DiscreteFeatures | None
) -> Iterator[MixtureParameters]:
    """Yield the starts from each scaling of the features, and from oblique axes."""
    k, scalings = initializer.n_components, initializer.scalings
    if discrete is not None:
        scalings = [*scalings, *_generate_resolution_scaling(initializer, discrete.resolutions)]
    for scaled in scalings:
        yield initializer.estimate_cluster_parameters(scaled, compute_vq_centroids(scaled, k))
    m_step, d = initializer.m_step, initializer.dataset.n_features
    is_full = m_step.covariance_type in ("full", "tied")
    if is_full and 1 < d <= MAX_ROTATED_FEATURES and scalings[0].weights.sum() > 10 * d:
        yield from _generate_oblique_starts(initializer)


def generate_seeded_starts(initializer: Initializer) -> Iterator[MixtureParameters]:
    """Yield k-means++ starts from a fixed seed."""
    k, scalings, rng = initializer.n_components, initializer.scalings, np.random.default_rng(0)
    for index in range(SETTINGS.n_random_starts):
        scaled = scalings[-1 - index % len(scalings)]
        centroids = compute_random_centroids(scaled, "kmeans", k, rng)
        yield initializer.estimate_cluster_parameters(scaled, centroids)


def _generate_resolution_scaling(
    initializer: Initializer, resolutions: Floats
) -> Iterator[ScaledSubsample]:
    """Yield the points in steps of their resolution, if every varying feature is discrete.

    For pixels and counts this restores the common unit, in which rare values are not magnified.
    """
    scaled = initializer.scalings[0]
    if np.ptp(scaled.points[:, resolutions == 0], axis=0).any():
        return
    scales = np.where(resolutions > 0, resolutions, scaled.scales)
    if (ignored := initializer.ignored_features) is not None:
        scales[ignored] = scaled.scales[ignored]
    yield replace(scaled, points=scaled.points * (scaled.scales / scales), scales=scales)


def _generate_oblique_starts(initializer: Initializer) -> Iterator[MixtureParameters]:
    """Cluster along the invariant coordinates (Tyler et al., 2009), each on its robust scale.

    They are the axes of extreme kurtosis of the whitened points, which separate parallel,
    elongated clusters that overlap along every feature.
    """
    scaled, k = initializer.scalings[0], initializer.n_components
    probabilities = scaled.weights / scaled.weights.sum()
    mean = np.einsum("n,nd->d", probabilities, scaled.points)
    residuals = scaled.points - mean
    stds = np.sqrt(np.einsum("n,nd,nd->d", probabilities, residuals, residuals))
    is_used = stds > 0
    if initializer.ignored_features is not None:
        is_used[initializer.ignored_features] = False
    if np.count_nonzero(is_used) < 2:
        return
    features = np.flatnonzero(is_used)
    standardized = residuals[:, features] / stds[features]
    with _native.limit_product_threads(residuals.size * len(features)):
        variances, axes = np.linalg.eigh((standardized.T * probabilities) @ standardized)
        if variances[0] < 1e-10:
            return
        whitening = axes / np.sqrt(variances)
        whitened = standardized @ whitening
        kurtosis_weights = probabilities * np.vecdot(whitened, whitened)
        rotation = np.linalg.eigh((whitened.T * kurtosis_weights) @ whitened)[1]
        transform = whitening @ rotation
        transform *= np.copysign(1, transform[0])  # an eigenvector's sign is arbitrary
        coordinates = standardized @ transform
    subsample = initializer.kmeans_subsample
    transform /= (scales := _estimate_axis_scales(coordinates, subsample))
    rotated = ScaledSubsample(coordinates / scales, scaled.weights, mean, scales, scaled.n_threads)
    centroids = compute_vq_centroids(rotated, k)
    if len(centroids) < k:
        return
    _, counts, first, second = accumulate_hard_statistics(
        rotated.dataset, centroids, full_moments=True
    )
    inverse = np.zeros((len(features), len(stds)))
    inverse[:, features] = np.linalg.inv(transform) * (stds * scaled.scales)[features]
    unused_covariance = np.diag(~is_used * (stds * scaled.scales) ** 2)
    second = symmetrize_covariances(inverse.T @ second @ inverse)
    second += counts[:, None, None] * unused_covariance
    means = scaled.origin + mean * scaled.scales + centroids @ inverse
    current = MixtureParameters(counts, means, np.repeat(second.mean(axis=0)[None], k, axis=0))
    statistics = SufficientStatistics(0, counts, first @ inverse, second)
    yield initializer.initial_m_step.update(current, statistics).parameters


def _estimate_axis_scales(coordinates: Floats, subsample: Subsample) -> Floats:
    """Return scales that emphasize the unit-variance axes on which the points are clustered."""
    weights = subsample.weights
    order = coordinates.argsort(axis=0)
    cumulative = weights[order].cumsum(axis=0)
    levels = (np.arange(0.5, 16) / 16 + 1e-9) * weights.sum()
    quantiles = np.array(
        [
            coordinates[order[cumulative[:, axis].searchsorted(levels), axis], axis]
            for axis in range(coordinates.shape[1])
        ]
    )
    scales: Floats = np.exp(2 * np.log(np.maximum(np.diff(quantiles), 1e-3)).mean(axis=1))
    return scales
