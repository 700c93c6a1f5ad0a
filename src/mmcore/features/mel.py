"""The short-time analysis behind MFCCs: window, mel filterbank and DCT."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats
from mmcore._validation import check_count
from mmcore.features.signals import count_frames, iterate_windowed_frames

# The minimum band power, 160 dB below full scale. It keeps the log of digital silence finite.
POWER_FLOOR = 1e-16
_MAX_FRAME_LENGTH = 2**16
_MAX_BANDS = 512
# BLAS rounding depends on the shape of a product. Fixed-size tiles make a frame's result
# independent of the number of frames, and are too small for BLAS to start threads.
_TILE_SIZE = 16


@dataclass(frozen=True)
class MelAnalysis:
    """The precomputed arrays of an MFCC analysis at one sample rate.

    Attributes
    ----------
    window : float32 ndarray of shape (frame_length,)
        Scaled so that a frame's power spectrum sums to its mean power at any sample rate.
    hop_length : int
        The frame shift, in samples.
    filterbank : float32 ndarray of shape (n_bins, n_bands)
        The weight of each FFT bin in each mel band.
    dct_basis : ndarray of shape (n_bands, n_coefficients)
        The orthonormal DCT-II.
    """

    window: Array
    hop_length: int
    filterbank: Array
    dct_basis: Floats

    def count_frames(self, samples: Array) -> int:
        """Return the number of frames in `samples`."""
        return count_frames(len(samples), len(self.window), self.hop_length)

    def slice_samples(self, samples: Array, frame_slice: slice) -> Array:
        """Return the samples that the frames in `frame_slice` cover."""
        stop = (frame_slice.stop - 1) * self.hop_length + len(self.window)
        return samples[frame_slice.start * self.hop_length : stop]

    def iterate_power_spectra(self, samples: Array) -> Iterator[tuple[slice, Array]]:
        """Yield each block's frame slice and float32 power spectra, (n_block_frames, n_bins)."""
        n_fft = 2 * (len(self.filterbank) - 1)
        blocks = iterate_windowed_frames(samples, self.window, self.hop_length, n_fft)
        for frame_slice, frames in blocks:
            # NumPy computes in float32, at twice the speed, only if the transform is normalized.
            magnitudes = np.abs(np.fft.rfft(frames, norm="forward"))
            yield frame_slice, np.square(magnitudes, out=magnitudes)

    def apply_filterbank(self, power: Array) -> Array:
        """Map power spectra, (n_frames, n_bins), to floored band powers, (n_frames, n_bands)."""
        n_frames, (n_bins, n_bands) = len(power), self.filterbank.shape
        if n_padding := -n_frames % _TILE_SIZE:
            power = np.concatenate([power, np.zeros((n_padding, n_bins), power.dtype)])
        tiles = power.reshape(-1, _TILE_SIZE, n_bins)
        band_power = np.empty((len(tiles), _TILE_SIZE, n_bands), power.dtype)
        for bin_slice, band_slice, weights in self._nonzero_blocks:
            np.matmul(tiles[..., bin_slice], weights, out=band_power[..., band_slice])
        floored: Array = np.maximum(band_power.reshape(-1, n_bands)[:n_frames], POWER_FLOOR)
        return floored

    def compute_coefficients(self, band_power: Array) -> Floats:
        """Map band powers, (n_frames, n_bands), to MFCCs, (n_frames, n_coefficients)."""
        coefficients: Floats = np.log(band_power) @ self.dct_basis
        return coefficients

    @cached_property
    def _nonzero_blocks(self) -> list[tuple[slice, slice, Array]]:
        """The bin slice, band slice and weights of each nonzero block of `filterbank`."""
        blocks = []
        for start in range(0, self.filterbank.shape[1], _TILE_SIZE):
            band_slice = slice(start, start + _TILE_SIZE)
            is_nonzero = self.filterbank[:, band_slice].sum(axis=1) > 0
            bin_slice = slice(is_nonzero.argmax(), len(is_nonzero) - is_nonzero[::-1].argmax())
            blocks.append((bin_slice, band_slice, self.filterbank[bin_slice, band_slice].copy()))
        return blocks


@lru_cache(maxsize=16)
def create_mel_analysis(
    rate: float,
    n_coefficients: int,
    n_bands: int,
    frame_duration: float,
    hop_duration: float,
    min_frequency: float,
    max_frequency: float | None,
) -> MelAnalysis:
    """Validate the parameters of `mfcc`, and build the window, filterbank and DCT basis."""
    if not 0 < rate < np.inf:
        raise ValueError(f"rate must be a positive number of samples per second, not {rate}")
    if not 1.5 <= frame_duration * rate <= _MAX_FRAME_LENGTH:
        raise ValueError(
            f"frame_duration must span 2 to {_MAX_FRAME_LENGTH} samples, "
            f"not {frame_duration} s at {rate} Hz"
        )
    if not 0.5 < hop_duration * rate <= frame_duration * rate:
        raise ValueError(
            f"hop_duration must be from one sample to one frame, not {hop_duration} s at {rate} Hz"
        )
    if (
        not check_count(n_coefficients, "n_coefficients")
        <= check_count(n_bands, "n_bands")
        <= _MAX_BANDS
    ):
        raise ValueError(
            f"expected n_coefficients <= n_bands <= {_MAX_BANDS}, "
            f"got {n_coefficients} and {n_bands}"
        )
    upper_frequency = rate / 2 if max_frequency is None else max_frequency
    if not 0 <= min_frequency < upper_frequency <= rate / 2:
        raise ValueError(
            f"expected 0 <= min_frequency < max_frequency <= {rate / 2:g} Hz "
            f"(the Nyquist frequency), got {min_frequency} and {upper_frequency}"
        )

    frame_length = round(frame_duration * rate)
    n_fft = _find_fft_length(frame_length)
    window = np.hamming(frame_length)
    window *= np.sqrt(2 * n_fft) / np.linalg.norm(window)
    frequencies = np.fft.rfftfreq(n_fft, 1 / rate)
    filterbank = _create_filterbank(frequencies, n_bands, min_frequency, upper_frequency)
    return MelAnalysis(
        window.astype(np.float32),
        round(hop_duration * rate),
        filterbank.astype(np.float32),
        create_dct_basis(n_bands, n_coefficients),
    )


def _find_fft_length(frame_length: int) -> int:
    """Return the smallest even length, at least `frame_length`, with no prime factor above 5."""
    even_lengths = range(frame_length + frame_length % 2, 2 * frame_length + 1, 2)
    return next(length for length in even_lengths if 30**17 % length == 0)


def compute_mel_edges(n_bands: int, min_frequency: float, max_frequency: float) -> Floats:
    """Return ``n_bands + 2`` frequencies in Hz, evenly spaced on the HTK mel scale."""
    return np.asarray(np.geomspace(700 + min_frequency, 700 + max_frequency, n_bands + 2) - 700)


def _create_filterbank(
    frequencies: Array, n_bands: int, min_frequency: float, max_frequency: float
) -> Floats:
    """Evaluate triangular filters of height 1, evenly spaced on the HTK mel scale."""
    edges = compute_mel_edges(n_bands, min_frequency, max_frequency)
    rising = (frequencies[:, None] - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - frequencies[:, None]) / (edges[2:] - edges[1:-1])
    weights: Floats = np.maximum(np.minimum(rising, falling), 0)
    return weights


def create_dct_basis(n_bands: int, n_coefficients: int) -> Floats:
    """Return the first `n_coefficients` columns of the orthonormal DCT-II of size `n_bands`."""
    angles = np.outer(np.arange(n_bands) + 0.5, np.arange(n_coefficients)) * np.pi / n_bands
    basis: Floats = np.cos(angles) * np.sqrt(2 / n_bands)
    basis[:, 0] /= np.sqrt(2)
    return basis
