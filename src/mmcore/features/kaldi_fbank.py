"""Log mel filterbank features as Kaldi computes them, the input of most speaker networks."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmcore._types import Array

# Kaldi's defaults, which the networks were trained with.
FRAME_DURATION = 0.025  # seconds
HOP_DURATION = 0.010  # seconds
_PREEMPHASIS = 0.97
_WINDOW_EXPONENT = 0.85
_MIN_FREQUENCY = 20.0  # Hz


def compute_kaldi_fbank(samples: Array, sample_rate: int, n_bands: int = 80) -> Array:
    """Return what Kaldi's ``compute-fbank-feats`` gives with ``--dither=0``.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        At least one frame of 25 ms. Samples after the last whole frame are dropped.
    sample_rate : int
        In Hz.
    n_bands : int

    Returns
    -------
    float32 ndarray of shape (n_frames, n_bands)
        The natural log of each band's power, every 10 ms.
    """
    window, filterbank = _create_analysis(sample_rate, n_bands)
    hop_length, n_fft = int(HOP_DURATION * sample_rate), 2 * (len(filterbank) - 1)
    frames = sliding_window_view(samples.astype(np.float32), len(window))[::hop_length]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames[:, 1:] -= _PREEMPHASIS * frames[:, :-1]  # The window is zero at the first sample.
    power = np.abs(np.fft.rfft(frames * window, n_fft)) ** 2
    features: Array = np.log(np.maximum(power @ filterbank, np.finfo(np.float32).eps))
    return features


@lru_cache(maxsize=8)
def _create_analysis(sample_rate: int, n_bands: int) -> tuple[Array, Array]:
    """Return the Povey window, and filters (n_bins, n_bands) that are triangular in mel."""
    frame_length = int(FRAME_DURATION * sample_rate)
    n_fft = 1 << (frame_length - 1).bit_length()
    mels = np.log1p(np.fft.rfftfreq(n_fft, 1 / sample_rate) / 700)
    edges, spacing = np.linspace(
        np.log1p(_MIN_FREQUENCY / 700), mels[-1], n_bands + 2, retstep=True
    )
    filterbank = np.maximum(1 - np.abs(mels[:, None] - edges[1:-1]) / spacing, 0)
    window = np.hanning(frame_length) ** _WINDOW_EXPONENT
    return window.astype(np.float32), filterbank.astype(np.float32)
