"""Sampled signals: validation, resampling, framing and additive noise."""

from collections.abc import Iterator

import numpy as np
import soxr
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats
from mmcore._validation import as_numeric_array

# Above any 32-bit sample, and low enough that power ratios do not overflow float32.
_MAX_AMPLITUDE = 1e10
# Samples per block of frames, chosen so that a block and its spectra fit in cache.
_BLOCK_SAMPLES = 2**17


def check_mono_shape(signal: ArrayLike, name: str = "signal") -> Array:
    """Return `signal` as a real, non-empty array of shape (n_samples,), without copying."""
    samples = as_numeric_array(signal, name)
    if samples.ndim != 1 or not samples.size:
        raise ValueError(f"{name} must be one channel of shape (n_samples,), not {samples.shape}")
    return samples


def check_signal(signal: ArrayLike, name: str = "signal") -> Array:
    """Apply `check_mono_shape`, and also reject non-finite or out-of-range samples."""
    samples = check_mono_shape(signal, name)
    if not -_MAX_AMPLITUDE < float(samples.min()) <= float(samples.max()) < _MAX_AMPLITUDE:
        raise ValueError(f"{name} contains NaN, infinity or samples beyond {_MAX_AMPLITUDE:g}")
    return samples


def resample(signal: Floats, rate: float, new_rate: float) -> Floats:
    """Convert a signal from `rate` to `new_rate`, both in Hz, without aliasing or delay."""
    if rate == new_rate:
        return signal
    resampled: Floats = soxr.resample(signal, rate, new_rate)
    return resampled if len(resampled) else signal[:1]


def add_noise(signal: ArrayLike, noise: ArrayLike, snr: float, *, start: int = 0) -> Floats:
    """Add a segment of `noise` to `signal` at a given signal-to-noise ratio.

    Parameters
    ----------
    signal : array-like of shape (n_samples,)
    noise : array-like of shape (n_noise_samples,)
        At the signal's sample rate. It wraps around if it is too short.
    snr : float
        The ratio of the whole signal's power to the added noise's power, in dB.
    start : int
        The index in `noise` of the segment's first sample.

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    speech = check_signal(signal).astype(np.float64, copy=False)
    noise = check_signal(noise, "noise")
    indices = np.arange(start, start + len(speech)) % len(noise)
    noise_segment: Floats = noise[indices].astype(np.float64, copy=False)
    if not noise_segment.any():
        raise ValueError(f"noise is silent in all {len(speech)} samples from start={start}")
    gain = float(np.linalg.norm(speech) / np.linalg.norm(noise_segment)) / 10 ** (snr / 20)
    return speech + gain * noise_segment


def count_frames(n_samples: int, frame_length: int, hop_length: int) -> int:
    """Return the smallest number of frames, at least one, that covers every sample."""
    return 1 + max(0, -((frame_length - n_samples) // hop_length))


def iterate_windowed_frames(
    samples: Array, window: Array, hop_length: int, n_fft: int
) -> Iterator[tuple[slice, Array]]:
    """Split a signal into windowed frames, one cache-sized block at a time.

    Frame ``i`` starts at sample ``i * hop_length``, and the last frame is zero-padded.

    Yields
    ------
    frame_slice : slice
        The indices of the block's frames in the signal.
    frames : ndarray of shape (n_block_frames, n_fft)
        In the dtype of `window`, zero-padded to `n_fft`. The next block overwrites this buffer.
    """
    frame_length, dtype = len(window), window.dtype
    n_frames = count_frames(len(samples), frame_length, hop_length)
    block_size = min(n_frames, max(1, _BLOCK_SAMPLES // n_fft))
    buffer = np.empty((block_size - 1) * hop_length + frame_length, dtype)
    strides = hop_length * dtype.itemsize, dtype.itemsize
    frame_view = np.ndarray((block_size, frame_length), dtype, buffer, 0, strides)
    frames = np.zeros((block_size, n_fft), dtype)
    for start in range(0, n_frames, block_size):
        n_block_frames = min(block_size, n_frames - start)
        block_samples = samples[start * hop_length : start * hop_length + len(buffer)]
        buffer[: len(block_samples)] = block_samples
        buffer[len(block_samples) :] = 0
        np.multiply(frame_view[:n_block_frames], window, out=frames[:n_block_frames, :frame_length])
        yield slice(start, start + n_block_frames), frames[:n_block_frames]
