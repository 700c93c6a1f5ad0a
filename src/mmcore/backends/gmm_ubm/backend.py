"""Log-likelihood ratio scoring of the MAP-adapted speakers that a format 1 recognizer stores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from mmcore._types import Array, Floats
from mmcore.backends.gmm_ubm.compensation import (
    CompensatedAlignment,
    DistortedSegment,
    estimate_distortion,
)
from mmcore.backends.gmm_ubm.ubm import UniversalBackgroundModel
from mmcore.backends.protocol import Waveform
from mmcore.features.fbank import FbankFrontEnd, UtteranceFeatures

DistortedUtterance: TypeAlias = tuple[DistortedSegment, ...]

_MIN_DNORM_DISTANCE = 0.1
# Gaussian selection: each frame is scored on this many components.
_N_SELECTED_COMPONENTS = 8
_SPEAKER_BATCH_SIZE = 64
# A frame is not scored if its posterior of being noise alone is at least this.
_MAX_NOISE_POSTERIOR = 0.9
_MAX_LOG_RATIO = 30.0
# Above this many dB, a higher SNR makes a score no more reliable.
_MAX_QUALITY_SNR = 25.0


@dataclass(frozen=True, eq=False)
class SpeakerModels:
    """The MAP-adapted speakers.

    Attributes
    ----------
    mean_offsets : float32 ndarray of shape (n_speakers, n_components, n_bands)
        Each speaker's means, less the UBM's.
    dnorm_distances : ndarray of shape (n_speakers,)
        The root mean square Mahalanobis length of each speaker's offsets.
    """

    mean_offsets: Array
    dnorm_distances: Floats


@dataclass(frozen=True)
class GmmUbmBackend:
    """A representation is the segments with their distortions, and a template is mean offsets."""

    front_end: FbankFrontEnd = field(default_factory=FbankFrontEnd)

    def extract_features(self, waveform: Waveform) -> UtteranceFeatures | None:
        """Return the log mel spectra, or None if `waveform` holds no speech."""
        return self.front_end.extract_features(*waveform)

    def measure_quality(self, features: UtteranceFeatures) -> Floats:
        """Return the SNR in dB and the log of the speech duration in seconds."""
        return np.array([min(features.snr, _MAX_QUALITY_SNR), np.log(features.speech_duration)])

    def compute_representation(
        self, ubm: UniversalBackgroundModel, features: UtteranceFeatures
    ) -> DistortedUtterance:
        """Estimate the channel and the noise of each segment."""
        n_bands = ubm.mixture.means.shape[1]
        schedule = ubm.coarse_mixture, ubm.coarse_mixture, ubm.mixture
        return tuple(
            estimate_distortion(schedule, s.frames[:, :n_bands]) for s in features.segments
        )

    def build_gallery(
        self, ubm: UniversalBackgroundModel, templates: Sequence[Array]
    ) -> SpeakerModels:
        """Stack the mean offsets, and compute their distances from the UBM."""
        mean_offsets = np.array(templates)
        whitened = mean_offsets.swapaxes(0, 1) @ ubm.mixture.inverse_cholesky[0].mT
        squared_distances = ubm.mixture.weights @ np.vecdot(whitened, whitened)
        return SpeakerModels(mean_offsets, np.sqrt(squared_distances + _MIN_DNORM_DISTANCE**2))

    def score_probes(
        self,
        ubm: UniversalBackgroundModel,
        gallery: SpeakerModels,
        probes: Sequence[DistortedUtterance],
    ) -> Floats:
        """Return the log-likelihood ratios to the UBM per speech frame, after D-norm.

        D-norm divides by the speaker's distance from the UBM. Without it, the variance of
        non-target scores grows with that distance, and so with the amount of enrollment speech.
        """
        scores = np.zeros((len(probes), len(gallery.mean_offsets)))
        for row, utterance in zip(scores, probes, strict=True):
            n_frames = 1.0
            for segment in utterance:
                alignment = CompensatedAlignment(ubm.mixture, segment)
                n_frames += alignment.speech_posteriors.sum()
                for start in range(0, len(row), _SPEAKER_BATCH_SIZE):
                    batch = slice(start, start + _SPEAKER_BATCH_SIZE)
                    row[batch] += _compute_llrs(alignment, gallery.mean_offsets[batch])
            row /= n_frames
        return scores / gallery.dnorm_distances


def _compute_llrs(alignment: CompensatedAlignment, mean_offsets: Array) -> Floats:
    """Return each speaker's log-likelihood ratio to the UBM, summed over a segment's frames.

    Speakers share the UBM's covariances, so a component's log ratio is linear in the frame.
    """
    is_speech = alignment.noise_posteriors < _MAX_NOISE_POSTERIOR
    posteriors, frames = alignment.speech_posteriors[is_speech], alignment.segment.frames[is_speech]
    n_frames, n_bands = frames.shape
    offsets = mean_offsets.swapaxes(0, 1)[:, :, :n_bands] * alignment.jacobian_diagonals[:, None]
    linear_terms = offsets @ alignment.precisions
    biases = np.vecdot(linear_terms, alignment.noisy_mixture.means[:-1, None] + 0.5 * offsets)
    products = frames @ linear_terms.reshape(-1, n_bands).T.astype(np.float32)
    top_components = np.argsort(posteriors, axis=1)[:, -_N_SELECTED_COMPONENTS:]
    selection = np.arange(n_frames)[:, None], top_components
    log_ratios = products.reshape(n_frames, *biases.shape)[selection] - biases[top_components]
    ratios = np.exp(np.clip(log_ratios, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    llrs: Floats = np.log1p(np.einsum("fk,fks->fs", posteriors[selection], ratios - 1)).sum(axis=0)
    return llrs
