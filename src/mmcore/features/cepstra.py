"""Real cepstra and mel-frequency cepstral coefficients."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from mmcore._native import get_thread_count
from mmcore._types import Floats
from mmcore._validation import check_count
from mmcore.features.mel import create_mel_analysis
from mmcore.features.signals import (
    check_mono_shape,
    check_signal,
    count_frames,
    iterate_windowed_frames,
)

# Far below the quantization noise of 24-bit audio, so it affects only exact zeros.
_MAGNITUDE_FLOOR = 1e-10
# Frames per thread-pool task. It is fixed, so that results do not depend on the thread count.
_TASK_FRAMES = 2048


def cepstra(
    signal: ArrayLike, *, n_coefficients: int = 12, frame_length: int = 500, hop_length: int = 450
) -> Floats:
    """Compute the real cepstrum of each frame. The defaults are the classic recipe's.

    A frame's cepstrum is the inverse FFT of log10 of its FFT's magnitude, under a symmetric
    Hamming window.

    Parameters
    ----------
    signal : array-like of shape (n_samples,)
    n_coefficients : int
        The number of cepstral coefficients, including the zeroth.
    frame_length, hop_length : int
        The frame length and frame shift, in samples.

    Returns
    -------
    ndarray of shape (n_frames, n_coefficients)
        ``n_frames = 1 + ceil(max(n_samples - frame_length, 0) / hop_length)``. The first frame
        starts at the first sample, and the last is zero-padded.
    """
    samples = check_signal(signal)
    for name, size in ("n_coefficients", n_coefficients), ("hop_length", hop_length):
        if check_count(size, name) > check_count(frame_length, "frame_length"):
            raise ValueError(f"{name} must be at most frame_length ({frame_length}), not {size}")
    features = np.empty((count_frames(len(samples), frame_length, hop_length), n_coefficients))
    window = np.hamming(frame_length)
    for frame_slice, frames in iterate_windowed_frames(samples, window, hop_length, frame_length):
        magnitude = np.maximum(np.abs(np.fft.rfft(frames)), _MAGNITUDE_FLOOR)
        features[frame_slice] = np.fft.irfft(np.log10(magnitude), frame_length)[:, :n_coefficients]
    return features


def mfcc(
    signal: ArrayLike,
    rate: float,
    *,
    n_coefficients: int = 20,
    n_bands: int = 40,
    frame_duration: float = 0.032,
    hop_duration: float = 0.01,
    min_frequency: float = 0.0,
    max_frequency: float | None = None,
    deltas: bool = False,
) -> Floats:
    """Compute mel-frequency cepstral coefficients.

    They are the orthonormal DCT-II of the natural log of the power in triangular bands on the
    HTK mel scale, under a symmetric Hamming window. A frame depends on its own samples alone, and
    the signal's gain changes only the zeroth coefficient. Spectra are single precision.

    Parameters
    ----------
    signal : array-like of shape (n_samples,)
    rate : float
        The sample rate, in Hz.
    n_coefficients : int
        The number of coefficients, including the zeroth.
    n_bands : int
        The number of mel bands.
    frame_duration, hop_duration : float
        The frame length and frame shift, in seconds. Each is rounded to whole samples.
    min_frequency, max_frequency : float
        The outer edges of the bands in Hz; by default 0 and the Nyquist frequency. Use the same
        `max_frequency` to compare recordings of different sample rates.
    deltas : bool
        Append delta coefficients: regression slopes per frame, over a five-frame window.

    Returns
    -------
    ndarray of shape (n_frames, n_coefficients), or twice as wide with `deltas`
        In samples, ``n_frames = 1 + ceil(max(n_samples - frame, 0) / hop)``. The first frame
        starts at the first sample, and the last is zero-padded.
    """
    samples = check_mono_shape(signal)
    analysis = create_mel_analysis(
        rate, n_coefficients, n_bands, frame_duration, hop_duration, min_frequency, max_frequency
    )
    features = np.empty((analysis.count_frames(samples), n_coefficients))

    def process_task(start: int) -> None:
        task_slice = slice(start, start + _TASK_FRAMES)
        task_samples = check_signal(analysis.slice_samples(samples, task_slice))
        for frame_slice, power in analysis.iterate_power_spectra(task_samples):
            band_power = analysis.apply_filterbank(power)
            features[task_slice][frame_slice] = analysis.compute_coefficients(band_power)

    if len(features) <= _TASK_FRAMES:
        process_task(0)
    else:
        with ThreadPoolExecutor(get_thread_count()) as pool:
            list(pool.map(process_task, range(0, len(features), _TASK_FRAMES)))
    return np.hstack([features, compute_deltas(features)]) if deltas else features


def compute_deltas(features: Floats) -> Floats:
    """Return each column's regression slope over five frames, with edge padding."""
    padded = np.pad(features, ((2, 2), (0, 0)), mode="edge")
    return (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10
