"""Noise spectrum estimation and energy-based voice activity detection (VAD)."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmcore._types import Array
from mmcore.features.mel import POWER_FLOOR, MelAnalysis, create_mel_analysis
from mmcore.features.signals import check_signal

# Ten seconds at the default hop: long enough to contain pauses, short enough to track the noise.
_SEGMENT_FRAMES = 1000
_NOISE_FRAME_FRACTION = 0.25

_VAD_N_BANDS = 24
_VAD_MAX_FREQUENCY = 4000.0
# Power ratios: to the noise, and to the 95th percentile of the segment's frame powers.
_VAD_MIN_SNR = 2.0
_VAD_MIN_RELATIVE_POWER = 10**-3.5
_VAD_SMOOTHING_DURATION = 0.11


def iterate_segments(
    analysis: MelAnalysis, samples: Array, max_frames: int = _SEGMENT_FRAMES
) -> Iterator[tuple[slice, Array]]:
    """Split a signal into equal segments, within which the noise is assumed stationary.

    Yields each segment's frame slice and power spectra, (n_segment_frames, n_bins), where
    ``n_segment_frames <= max_frames``.
    """
    n_frames = analysis.count_frames(samples)
    n_segments = -(-n_frames // max_frames)
    for index in range(n_segments):
        frame_slice = slice(n_frames * index // n_segments, n_frames * (index + 1) // n_segments)
        blocks = analysis.iterate_power_spectra(analysis.slice_samples(samples, frame_slice))
        yield frame_slice, np.vstack([power for _, power in blocks])


def estimate_noise(power: Array) -> Array:
    """Average the quarter of the frames with the lowest power, excluding digital silence.

    Takes power spectra, (n_frames, n_bins), and returns a positive noise spectrum, (n_bins,).
    """
    frame_power = power.sum(axis=1)
    non_silent = np.flatnonzero(frame_power > 2 * POWER_FLOOR * power.shape[1])
    n_noise_frames = 1 + int(_NOISE_FRAME_FRACTION * len(non_silent))
    noise_indices = non_silent[np.argsort(frame_power[non_silent])[:n_noise_frames]]
    mean_power = power[noise_indices].sum(axis=0) / max(len(noise_indices), 1)
    noise_power: Array = np.maximum(mean_power, POWER_FLOOR)
    return noise_power


def detect_speech(
    signal: ArrayLike, rate: float, *, frame_duration: float = 0.032, hop_duration: float = 0.01
) -> NDArray[np.bool_]:
    """Return the voice activity mask of a signal.

    A frame is active if the mean SNR of its mel bands below 4 kHz exceeds 3 dB and its power is
    within 35 dB of the 95th percentile of its 1,000-frame segment. A majority filter of 0.11 s then
    removes clicks and fills gaps. Silence, stationary noise and steady tones are inactive;
    non-stationary sounds other than speech can be active.

    Parameters
    ----------
    signal : array-like of shape (n_samples,)
    rate : float
        The sample rate, in Hz.
    frame_duration, hop_duration : float
        In seconds, as for `mfcc`.

    Returns
    -------
    bool ndarray of shape (n_frames,)
        One value for each row of `mfcc` or `uncertain_mfcc` with the same durations.
    """
    samples = check_signal(signal)
    max_frequency = min(_VAD_MAX_FREQUENCY, rate / 2)
    analysis = create_mel_analysis(
        rate, 1, _VAD_N_BANDS, frame_duration, hop_duration, max_frequency / 40, max_frequency
    )
    is_active = np.empty(analysis.count_frames(samples), bool)
    for frame_slice, power in iterate_segments(analysis, samples):
        band_power = analysis.apply_filterbank(power).astype(np.float64)
        frame_power = band_power.sum(axis=1)
        min_power = _VAD_MIN_RELATIVE_POWER * np.sort(frame_power)[int(0.95 * len(frame_power))]
        # A tone's spectral leakage into distant bands fluctuates, so floor the noise estimate.
        noise_power = np.maximum(estimate_noise(band_power), min_power / _VAD_N_BANDS)
        mean_snr = (band_power / noise_power).mean(axis=1)
        is_active[frame_slice] = (mean_snr > _VAD_MIN_SNR) & (frame_power > min_power)
    half_width = int(_VAD_SMOOTHING_DURATION / hop_duration / 2)
    active_counts = np.convolve(is_active, np.ones(2 * half_width + 1, np.int32))
    return active_counts[half_width : half_width + len(is_active)] > half_width
