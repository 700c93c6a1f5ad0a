"""Model compensation for channel and additive noise in the log mel domain, and their estimation.

With speech s, channel offset h and noise n, all in log power, a band's value is log(exp(s + h) +
exp(n)). Linearized around a component, as in vector Taylor series (VTS) compensation, that is a
projection of s plus a Gaussian error. A noisy segment is therefore scored by uncertainty decoding,
with an error covariance for each component.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmcore._caching import cached_property
from mmcore._lazy_import import import_on_call
from mmcore._types import Array, Floats
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.e_step.accumulate import score_rows
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.statistics import SufficientStatistics, compute_mean_derivatives

ndtr = import_on_call("scipy.special", "ndtr")

# Overlapping frames are strongly correlated: ten count as one observation.
_ACOUSTIC_SCALE = 0.1

# The channel's prior is a random walk over the bands. Its steps, in nats, follow Student's t, so
# that it is smooth except for a rare edge, such as a telephone's band limit.
_CHANNEL_STEP_SCALE = 0.15
_CHANNEL_DEGREES_OF_FREEDOM = 4
_CHANNEL_LEVEL_STD = 2.0
# No speaker is this many nats below the UBM's mean in a band. Any excess initializes the channel.
_MAX_SPEAKER_DEVIATION = 2.0

# Quantiles of frame energy. The noise is initialized from the frames below the first, and is never
# estimated from those above the second.
_INITIAL_NOISE_QUANTILE = 0.15
_MAX_NOISE_QUANTILE = 0.5
_MIN_NOISE_FRAMES = 3
_MIN_NOISE_VARIANCE = 0.02
# The noise is not observed during speech, where its level may drift with this variance (nats**2).
_NOISE_LEVEL_VARIANCE = 0.2
_NOISE_PRIOR_FRAMES = 100

# The logistic function is within 0.01 of the normal distribution function of this variance.
_LOGISTIC_VARIANCE = 2.9
# Speech and noise add in random phase. With Jacobian J, that adds a variance of 2 / n * J * (1 - J)
# to a band of n bins.
_PHASE_VARIANCE = 0.2


@dataclass(frozen=True)
class DistortedSegment:
    """A segment's frames (n_frames, n_bands), with the estimates of their channel and noise."""

    frames: Array
    channel: Floats
    noise_mean: Floats
    noise_covariance: Floats


class CompensatedAlignment:
    """The soft alignment of a segment's frames to a mixture that is compensated for its distortion.

    Attributes
    ----------
    jacobian_diagonals, noisy_mixture
        As returned by `compensate_mixture`.
    speech_posteriors : ndarray of shape (n_frames, n_components)
    noise_posteriors : ndarray of shape (n_frames,)
        The posterior probability that a frame is noise alone.
    """

    def __init__(self, clean_mixture: MixtureParameters, segment: DistortedSegment) -> None:
        self.segment = segment
        self.jacobian_diagonals, self.noisy_mixture = compensate_mixture(clean_mixture, segment)
        dataset = create_dataset(segment.frames)
        (posteriors,) = score_rows(dataset, self.noisy_mixture, "responsibilities")
        self.speech_posteriors, self.noise_posteriors = posteriors[:, :-1], posteriors[:, -1]

    @cached_property
    def precisions(self) -> Floats:
        """The inverse covariances of the noisy speech, (n_components, n_bands, n_bands)."""
        return self.noisy_mixture.compute_precisions()[:-1]

    def compute_derivatives(self) -> SufficientStatistics:
        """Return the log-likelihood's gradient and Fisher information in each clean mean."""
        counts = self.speech_posteriors.sum(axis=0)
        residual_sums = self.speech_posteriors.T @ self.segment.frames
        residual_sums -= counts[:, None] * self.noisy_mixture.means[:-1]
        return compute_mean_derivatives(
            counts, residual_sums, self.precisions, self.jacobian_diagonals
        )


def compensate_mixture(
    clean_mixture: MixtureParameters, segment: DistortedSegment
) -> tuple[Floats, MixtureParameters]:
    """Apply the channel and the noise of `segment` to a mixture of clean speech.

    The linearization is over the distributions of speech and noise, not at their means.

    Returns
    -------
    jacobian_diagonals : ndarray of shape (n_components, n_bands)
        The derivative of a noisy band in the clean one: 1 without noise, and 0 where it is masked.
    noisy_mixture : MixtureParameters
        The distribution of the frames. Its last component is the noise alone.
    """
    noise_mean, noise_covariance = segment.noise_mean, segment.noise_covariance
    bands = slice(len(noise_mean))
    log_snrs = clean_mixture.means[:, bands] + segment.channel - noise_mean
    variances = clean_mixture.variances[:, bands] + noise_covariance.diagonal()
    scales = np.sqrt(variances + _LOGISTIC_VARIANCE)
    jacobians = ndtr(log_snrs / scales)
    curvatures = np.exp(-0.5 * (log_snrs / scales) ** 2) / (np.sqrt(2 * np.pi) * scales)
    means = np.vstack([noise_mean + log_snrs * jacobians + scales**2 * curvatures, noise_mean])

    covariances = _compute_outer_products(np.vstack([1 - jacobians, np.ones_like(noise_mean)]))
    covariances *= noise_covariance
    speech_covariances = _compute_outer_products(jacobians)
    speech_covariances *= clean_mixture.covariances[:, bands, bands]
    # The linearization omits the second-order term and the phase between speech and noise.
    residual_variances = 0.5 * (curvatures * variances) ** 2
    residual_variances += _PHASE_VARIANCE * jacobians * (1 - jacobians)
    np.einsum("kii->ki", speech_covariances)[:] += residual_variances
    covariances[:-1] += speech_covariances
    weights = np.append(clean_mixture.weights, 1) / 2
    return jacobians, MixtureParameters(weights, means, covariances)


def estimate_distortion(mixtures: Sequence[MixtureParameters], frames: Array) -> DistortedSegment:
    """Estimate the channel and the noise of `frames`, (n_frames, n_bands), by EM.

    One iteration is run with each of `mixtures`, which model clean speech, in order.
    """
    n_frames, n_bands = frames.shape
    energy_ranks = frames.mean(axis=1).argsort().argsort()
    n_initial_frames = max(_MIN_NOISE_FRAMES, _INITIAL_NOISE_QUANTILE * n_frames)
    initial_weights = (energy_ranks < n_initial_frames).astype(np.float64)
    is_high_energy = energy_ranks >= _MAX_NOISE_QUANTILE * n_frames
    clean_mean = mixtures[0].weights @ mixtures[0].means[:, :n_bands]
    deviation = frames[is_high_energy].mean(axis=0) - clean_mean
    channel = np.minimum(deviation + _MAX_SPEAKER_DEVIATION, 0)
    segment = DistortedSegment(frames, channel, *_estimate_noise_moments(frames, initial_weights))
    for mixture in mixtures:
        alignment = CompensatedAlignment(mixture, segment)
        _, _, gradients, information_matrices = alignment.compute_derivatives()
        prior_precision = _compute_channel_precision(channel) / _ACOUSTIC_SCALE
        gradient = gradients.sum(axis=0) - prior_precision @ channel
        precision = information_matrices.sum(axis=0) + prior_precision
        channel = channel + np.linalg.solve(precision, gradient)
        noise_weights = alignment.noise_posteriors * ~is_high_energy
        noise_weights += initial_weights * (_MIN_NOISE_FRAMES / initial_weights.sum())
        segment = DistortedSegment(frames, channel, *_estimate_noise_moments(frames, noise_weights))
    return segment


def _compute_channel_precision(channel: Floats) -> Floats:
    """Return the precision of the Gaussian that approximates the channel's prior at `channel`."""
    differences = np.diff(np.eye(len(channel)), axis=0)
    variances = _CHANNEL_STEP_SCALE**2 + (differences @ channel) ** 2 / _CHANNEL_DEGREES_OF_FREEDOM
    level_precision = 1 / (_CHANNEL_LEVEL_STD * len(channel)) ** 2
    precision: Floats = differences.T / variances @ differences + level_precision
    return precision


def _estimate_noise_moments(frames: Array, weights: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the covariance of weighted noise frames.

    There are few such frames, so the correlation matrix is shrunk toward a Toeplitz one.
    """
    count, n_bands = weights.sum(), frames.shape[1]
    mean = weights @ frames / count
    residuals = frames - mean
    covariance = (residuals.T * weights) @ residuals / count
    stds = np.sqrt(covariance.diagonal() + _MIN_NOISE_VARIANCE)
    correlations = covariance / np.outer(stds, stds)
    lags = np.abs(np.arange(n_bands) - np.arange(n_bands)[:, None])
    lag_correlations = np.bincount(lags.ravel(), correlations.ravel()) / (2 * n_bands)
    data_weight = count / (count + _NOISE_PRIOR_FRAMES)
    correlations = data_weight * correlations + (1 - data_weight) * lag_correlations[lags]
    np.fill_diagonal(correlations, 1)
    return mean, correlations * np.outer(stds, stds) + _NOISE_LEVEL_VARIANCE


def _compute_outer_products(rows: Floats) -> Floats:
    """Return each row's outer product, (n, d, d), at twice the speed of broadcasting."""
    products: Floats = np.einsum("ki,kj->kij", rows, rows)
    return products
