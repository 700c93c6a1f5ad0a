"""Log mel filterbank features, with voice activity, bandwidth and SNR estimates."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mmcore._caching import cached_property
from mmcore._types import Array, Floats
from mmcore.features.mel import MelAnalysis, compute_mel_edges, create_mel_analysis
from mmcore.features.noise import detect_speech, estimate_noise, iterate_segments
from mmcore.features.signals import check_signal, resample

MIN_SAMPLE_RATE = 6000
# Relative to a segment's mean power: below the first, a band holds only rounding error, and below
# the second, a frame is digital silence or its dither.
_POWER_FLOOR = 1e-9
_SILENCE_THRESHOLD = 1e-6
# Every recording has the bands below this frequency, so its level is measured on them.
_REFERENCE_MAX_FREQUENCY = 3000.0
# A power ratio over two bands. The low-pass filter of a codec or resampler is steeper than this,
# and the spectrum of a voice is not.
_CUTOFF_RATIO = 10**-2.5
_MIN_SPEECH_FRAMES = 5
_MAX_SNR = 60.0
_SEGMENT_FRAMES = 1600  # 20 seconds at the default hop.


@dataclass(frozen=True)
class Segment:
    """A part of a recording within which the noise and the channel are taken as stationary.

    Attributes
    ----------
    frames : float32 ndarray of shape (n_frames, n_bands)
        The natural log of each mel band's power relative to the speech level. Frames of digital
        silence and bands above the recording's bandwidth are omitted.
    vad_mask : bool ndarray of shape (n_frames,)
        The frames in which speech was detected.
    """

    frames: Array
    vad_mask: Array


@dataclass(frozen=True)
class UtteranceFeatures:
    """The segments that hold speech, the duration of that speech in seconds, and its SNR in dB."""

    segments: tuple[Segment, ...]
    speech_duration: float
    snr: float


@dataclass(frozen=True)
class FbankFrontEnd:
    """The feature configuration. Rates and frequencies are in Hz, and durations in seconds."""

    rate: float = 16000.0
    n_bands: int = 32
    frame_duration: float = 0.025
    hop_duration: float = 0.0125
    min_frequency: float = 60.0
    max_frequency: float = 7600.0

    def extract_features(self, signal: ArrayLike, rate: float) -> UtteranceFeatures | None:
        """Return the features of a mono signal at `rate` Hz, or None if it holds no speech."""
        return self.analyze_signal(*self.prepare_signal(signal, rate), rate)

    def prepare_signal(self, signal: ArrayLike, rate: float) -> tuple[Floats, Array]:
        """Return the signal at this front end's rate, and its frames' voice activity mask."""
        if not MIN_SAMPLE_RATE <= rate < np.inf:
            raise ValueError(f"rate must be at least {MIN_SAMPLE_RATE} Hz, not {rate}")
        samples = resample(check_signal(signal).astype(np.float64, copy=False), rate, self.rate)
        return samples, detect_speech(
            samples, self.rate, frame_duration=self.frame_duration, hop_duration=self.hop_duration
        )

    def analyze_signal(
        self, samples: Floats, utterance_vad_mask: Array, rate: float
    ) -> UtteranceFeatures | None:
        """Return the features of what `prepare_signal` gave. `rate` is the original one, in Hz."""
        analysis = self.analysis
        reference_bands = slice(
            self.n_bands // 6, self._count_bands_below(_REFERENCE_MAX_FREQUENCY)
        )
        segments, speech_energy, noise_energy = [], 0.0, 0.0
        for frame_slice, spectra in iterate_segments(analysis, samples, _SEGMENT_FRAMES):
            power = analysis.apply_filterbank(spectra) / analysis.filterbank.sum(axis=0)
            floor = _POWER_FLOOR * power.mean()
            # A frame that overlaps digital silence is quieter than the noise, so it is dropped too.
            silent = power.mean(axis=1) <= _SILENCE_THRESHOLD * power.mean()
            non_silent = np.convolve(silent, np.ones(5))[2:-2] == 0
            power, vad_mask = power[non_silent] + floor, utterance_vad_mask[frame_slice][non_silent]
            if vad_mask.sum() < _MIN_SPEECH_FRAMES:
                continue
            noisy_power, noise_power = power[vad_mask].mean(axis=0), estimate_noise(power)
            speech_power = np.maximum(noisy_power - noise_power, 0.1 * noise_power)
            level = np.sqrt(speech_power[reference_bands]).mean() ** 2
            n_bands = self._count_usable_bands(noisy_power, rate)
            segments.append(Segment(np.log(power[:, :n_bands] / level), vad_mask))
            speech_energy += float(vad_mask.sum() * speech_power[reference_bands].sum() / level)
            noise_energy += float(vad_mask.sum() * noise_power[reference_bands].sum() / level)
        if not segments:
            return None
        duration = self.hop_duration * sum(int(segment.vad_mask.sum()) for segment in segments)
        snr = min(10 * float(np.log10(speech_energy / noise_energy)), _MAX_SNR)
        return UtteranceFeatures(tuple(segments), duration, snr)

    @cached_property
    def analysis(self) -> MelAnalysis:
        """The window and the mel filterbank."""
        durations = self.frame_duration, self.hop_duration
        analysis = create_mel_analysis(
            self.rate, 1, self.n_bands, *durations, self.min_frequency, self.max_frequency
        )
        # A Hamming window leaks enough of the low harmonics to mask weak or absent high bands.
        window = analysis.window.max() * np.hanning(len(analysis.window))
        return replace(analysis, window=window.astype(np.float32))

    @property
    def center_frequencies(self) -> Floats:
        """The peak of each mel band in Hz, (n_bands,)."""
        return compute_mel_edges(self.n_bands, self.min_frequency, self.max_frequency)[1:-1]

    def _count_bands_below(self, frequency: float) -> int:
        """Count the bands that lie entirely below `frequency`."""
        filterbank = self.analysis.filterbank
        first_bin = round(2 * frequency / self.rate * (len(filterbank) - 1))
        return int((~filterbank[first_bin:].any(axis=0)).sum())

    def _count_usable_bands(self, mean_power: Array, rate: float) -> int:
        """Count the bands below the Nyquist frequency of `rate` and any cutoff in `mean_power`."""
        max_power_above = np.maximum.accumulate(mean_power[::-1])[::-1]
        cutoffs = np.flatnonzero(max_power_above[2:] < _CUTOFF_RATIO * mean_power[:-2])
        cutoffs = cutoffs[cutoffs >= self._count_bands_below(_REFERENCE_MAX_FREQUENCY)]
        return int(cutoffs.min(initial=self._count_bands_below(0.48 * rate)))
