"""The voice encoder: supervectors of MAP mean offsets, compensated for channel and noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.backends.gmm_ubm.compensation import CompensatedAlignment, estimate_distortion
from mmcore.backends.gmm_ubm.ubm import UbmTrainer, UniversalBackgroundModel
from mmcore.backends.protocol import Waveform
from mmcore.features.augmentation import augment_audio
from mmcore.features.fbank import FbankFrontEnd, Segment, UtteranceFeatures
from mmcore.scoring.projection import normalize_vectors

# Above this many dB, a higher SNR makes a score no more reliable.
_MAX_QUALITY_SNR = 30.0
_DISTORTION_ITERATIONS = 3
# The decay of speech is measured on this many groups of bands, over this many frames.
_DECAY_GROUP_COUNT = 5
_DECAY_LAG = 3
_DECAY_QUANTILE = 0.95
_MIN_DECAY = 0.5  # nats


class VoiceFeatures(NamedTuple):
    """The features of each stream, and the (low, high) limits in Hz of the usable band."""

    streams: tuple[UtteranceFeatures, ...]
    band_limits: tuple[float, float]


@dataclass(frozen=True)
class SupervectorStream:
    """One filterbank with its own UBM. It yields ``2**levels * n_orders`` features.

    Attributes
    ----------
    front_end : FbankFrontEnd
    levels : int
        The UBM has up to ``2**levels`` components.
    n_orders : int
        The whitened cepstral orders that are kept of each component's offset.
    weight : float
        The stream's relative weight in a cosine.
    """

    front_end: FbankFrontEnd
    levels: int
    n_orders: int
    weight: float


@dataclass(frozen=True)
class SupervectorEncoder:
    """An `Encoder` of a `Waveform`. Its parameters are one UBM for each stream.

    Attributes
    ----------
    streams : tuple of SupervectorStream
        The first must have the widest band, and all must share the rate and the frame timing. By
        default, one resolves pitch harmonics and one covers only the telephone band.
    relevance_factor : float
        The prior of a mean offset has the weight of this many clean frames.
    lifter_floor, lifter_fraction : float
        The weight of a cepstral order rises linearly from `lifter_floor` to 1 over this fraction of
        the orders. The lowest orders hold most of what speakers in one room or language share.
    ranking_taper : tuple of float
        For ranking, the weight of an order falls between these two fractions of the orders. The
        higher ones hold the pitch harmonics, which need little speech but vary between sessions.
    ranking_durations, ranking_floors : tuple of float
        Between these two durations of speech in seconds, the weight of the highest orders goes from
        the first floor to the second.
    compression_exponent : float
        Applied to the magnitude of each feature, so that no single phone dominates.
    part_duration : float
        Longer speech is encoded in parts of about this many seconds, where calibration has data.
    telephone_band : tuple of float
        In Hz. In a telephone recording, the bands outside it are missing values.
    max_telephone_frequency : float
        A recording with no band above this many Hz is narrowband.
    max_telephone_bass_level : float
        In dB. A narrowband recording whose lowest bands are weaker than this is from a telephone.
    """

    streams: tuple[SupervectorStream, ...] = (
        SupervectorStream(FbankFrontEnd(n_bands=48, frame_duration=0.032), 6, 48, 1.0),
        SupervectorStream(
            FbankFrontEnd(
                n_bands=30, frame_duration=0.032, min_frequency=250.0, max_frequency=3500.0
            ),
            7,
            30,
            0.8,
        ),
    )
    relevance_factor: float = 3.0
    lifter_floor: float = 0.2
    lifter_fraction: float = 0.25
    ranking_taper: tuple[float, float] = (1 / 3, 0.55)
    ranking_durations: tuple[float, float] = (2.5, 5.0)
    ranking_floors: tuple[float, float] = (1.0, 0.1)
    compression_exponent: float = 0.75
    part_duration: float = 12.0
    telephone_band: tuple[float, float] = (300.0, 3400.0)
    max_telephone_frequency: float = 4300.0
    max_telephone_bass_level: float = -5.0

    def extract_features(self, waveform: Waveform) -> VoiceFeatures | None:
        """Return the log mel spectra of each stream, or None if `waveform` holds no speech."""
        samples, rate = waveform
        resampled, vad_mask = self.streams[0].front_end.prepare_signal(samples, rate)
        streams = []
        for stream in self.streams:
            if (features := stream.front_end.analyze_signal(resampled, vad_mask, rate)) is None:
                return None
            streams.append(features)
        return VoiceFeatures(tuple(streams), self._find_band_limits(streams[0]))

    def measure_quality(self, features: VoiceFeatures) -> Floats:
        """Return the SNR in dB, and the logs of a part's duration, the bandwidth and the decay.

        Reverberation and noise slow the decay of speech.
        """
        utterance, (low, high) = features.streams[-1], features.band_limits
        duration = utterance.speech_duration / self._count_parts(features)
        mel_bandwidth = float(np.log((700 + high) / (700 + low)))
        decay = float(np.mean([_measure_decay(segment) for segment in utterance.segments]))
        return np.append(
            min(utterance.snr, _MAX_QUALITY_SNR), np.log([duration, mel_bandwidth, decay])
        )

    def augment_media(self, waveform: Waveform, rng: np.random.Generator) -> Waveform:
        """Return a copy through a random room, microphone, noise, codec and band limit."""
        samples, rate = waveform
        return augment_audio(samples, rate, rng), rate

    def train_parameters(
        self, features: Sequence[VoiceFeatures], labels: Indices
    ) -> tuple[UniversalBackgroundModel, ...]:
        """Train the UBM of each stream. They use no labels."""
        return tuple(
            UbmTrainer(stream.levels).train_ubm([item.streams[index] for item in features])
            for index, stream in enumerate(self.streams)
        )

    def compute_vectors(
        self, ubms: Sequence[UniversalBackgroundModel], features: VoiceFeatures
    ) -> Array:
        """Return the concatenated supervectors of each part, (n_parts, 1, n_features)."""
        n_parts = self._count_parts(features)
        supervectors = []
        for stream, ubm, utterance in zip(self.streams, ubms, features.streams, strict=True):
            first_band, stop_band = np.searchsorted(
                stream.front_end.center_frequencies, features.band_limits, "left"
            ).tolist()
            offsets = np.array(
                [
                    self._estimate_offsets(ubm, segments, slice(first_band, stop_band))
                    for segments in _split_segments(utterance.segments, n_parts)
                ]
            )
            lifter = self._compute_lifter(offsets.shape[2])
            offsets = (offsets * lifter)[:, :, : stream.n_orders].reshape(n_parts, -1)
            compressed = np.sign(offsets) * np.abs(offsets) ** self.compression_exponent
            supervectors.append(np.sqrt(stream.weight) * normalize_vectors(compressed))
        return np.hstack(supervectors)[:, None]

    def compute_ranking_weights(
        self, ubms: Sequence[UniversalBackgroundModel], quality: Floats
    ) -> Array:
        """Return each feature's weight in a probe's ranking cosine, as float32 (n_features,).

        What all enrolled subjects share does not affect their order, so the lifter is inverted.
        """
        floor = np.interp(quality[1], np.log(self.ranking_durations), self.ranking_floors)
        weights = []
        for stream, ubm in zip(self.streams, ubms, strict=True):
            n_components, n_bands = ubm.mixture.means.shape
            taper = np.interp(np.arange(n_bands) / n_bands, self.ranking_taper, (1, floor))
            gains = (taper / self._compute_lifter(n_bands))[: stream.n_orders]
            weights.append(np.tile(gains ** (2 * self.compression_exponent), n_components))
        return np.concatenate(weights, dtype=np.float32)

    def _compute_lifter(self, n_bands: int) -> Floats:
        fractions = np.arange(n_bands) / n_bands
        return np.asarray(np.interp(fractions, (0, self.lifter_fraction), (self.lifter_floor, 1)))

    def _estimate_offsets(
        self, ubm: UniversalBackgroundModel, segments: Sequence[Segment], bands: slice
    ) -> Array:
        """Return the MAP mean offsets in whitened cepstra, (n_components, n_bands)."""
        n_components, n_bands = ubm.mixture.means.shape
        marginal = ubm.drop_low_bands(bands.start)
        schedule = [marginal.coarse_mixture] * _DISTORTION_ITERATIONS
        gradient = np.zeros((n_components, n_bands, 1), np.float32)
        precision = self.relevance_factor * np.eye(n_bands, dtype=np.float32)
        for segment in segments:
            frames = np.ascontiguousarray(segment.frames[:, :n_bands][:, bands])
            alignment = CompensatedAlignment(
                marginal.mixture, estimate_distortion(schedule, frames)
            )
            _, _, gradients, information_matrices = alignment.compute_derivatives()
            loadings = ubm.cepstral_loadings[:, bands.start : bands.start + frames.shape[1]]
            gradient += loadings.mT @ gradients.astype(np.float32)[..., None]
            precision = precision + loadings.mT @ information_matrices.astype(np.float32) @ loadings
        return np.linalg.solve(precision, gradient)[..., 0]

    def _count_parts(self, features: VoiceFeatures) -> int:
        n_parts = max(round(features.streams[0].speech_duration / self.part_duration), 1)
        return min(n_parts, *(len(utterance.segments) for utterance in features.streams))

    def _find_band_limits(self, utterance: UtteranceFeatures) -> tuple[float, float]:
        """Return the usable band of the widest stream's features."""
        front_end = self.streams[0].front_end
        centers = front_end.center_frequencies
        n_bands = max(segment.frames.shape[1] for segment in utterance.segments)
        high = float(np.append(centers, front_end.max_frequency)[n_bands])
        if high <= self.max_telephone_frequency:
            low = self.telephone_band[0]
            n_low_bands = int((centers < 3.3 * low).sum())
            frames = np.vstack([s.frames[s.vad_mask, :n_low_bands] for s in utterance.segments])
            power, centers = np.exp(frames).mean(axis=0), centers[:n_low_bands]
            bass_ratio = power[centers < 0.7 * low].max(initial=0) / power[centers > low].mean()
            if bass_ratio < 10 ** (self.max_telephone_bass_level / 10):
                return low, min(high, self.telephone_band[1])
        return 0.0, high


def _split_segments(segments: Sequence[Segment], n_parts: int) -> list[Sequence[Segment]]:
    """Split into `n_parts` consecutive, non-empty groups with about equal amounts of speech."""
    counts = np.array([segment.vad_mask.sum() for segment in segments])
    midpoints = (np.cumsum(counts) - counts / 2) / counts.sum()
    starts = [0]
    for part in range(1, n_parts):
        start = int(np.searchsorted(midpoints, part / n_parts))
        starts.append(min(max(start, starts[-1] + 1), len(segments) - n_parts + part))
    return [segments[a:b] for a, b in zip(starts, [*starts[1:], len(segments)], strict=True)]


def _measure_decay(segment: Segment) -> float:
    """Return the fall in log power, in nats, that the fastest endings of sounds reach."""
    groups = np.array_split(np.exp(segment.frames), _DECAY_GROUP_COUNT, axis=1)
    levels = np.log([group.mean(axis=1) for group in groups]).T
    falls = (levels[:-_DECAY_LAG] - levels[_DECAY_LAG:])[segment.vad_mask[:-_DECAY_LAG]]
    return max(float(np.quantile(falls, _DECAY_QUANTILE)), _MIN_DECAY)
