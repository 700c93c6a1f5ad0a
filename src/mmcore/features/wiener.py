"""MFCCs of Wiener-filtered speech, with error covariances by uncertainty propagation."""

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats
from mmcore.features.mel import MelAnalysis, create_mel_analysis
from mmcore.features.noise import estimate_noise, iterate_segments
from mmcore.features.signals import check_signal

# Real noise is non-stationary, so its lowest-power frames underestimate it. Without this factor,
# residual noise would be treated as speech with a low posterior variance.
_NOISE_OVERESTIMATION = 2.5


def uncertain_mfcc(
    signal: ArrayLike,
    rate: float,
    *,
    n_coefficients: int = 20,
    n_bands: int = 40,
    frame_duration: float = 0.032,
    hop_duration: float = 0.01,
    min_frequency: float = 0.0,
    max_frequency: float | None = None,
) -> tuple[Floats, Floats]:
    """Compute the MFCCs of the speech in a noisy signal, and their error covariances.

    In each segment of at most 1,000 frames, the noise spectrum is 2.5 times the mean of the
    quarter of the frames with the lowest power, so the signal need not begin with a pause. A Wiener
    filter gives the posterior mean and variance of the speech in each FFT bin, and a first-order
    vector Taylor series (VTS) propagates them to the coefficients.

    Parameters
    ----------
    signal : array-like of shape (n_samples,)
    rate : float
        The sample rate, in Hz.
    n_coefficients, n_bands, frame_duration, hop_duration, min_frequency, max_frequency
        As for `mfcc`, which uses the same framing.

    Returns
    -------
    features : ndarray of shape (n_frames, n_coefficients)
    covariances : ndarray of shape (n_frames, n_coefficients, n_coefficients)
        To pass as `error_covariance`. They are zero in digital silence.
    """
    samples = check_signal(signal)
    analysis = create_mel_analysis(
        rate, n_coefficients, n_bands, frame_duration, hop_duration, min_frequency, max_frequency
    )
    features = np.empty((analysis.count_frames(samples), n_coefficients))
    covariances = np.empty((*features.shape, n_coefficients))
    for frame_slice, power in iterate_segments(analysis, samples):
        noise_power = _NOISE_OVERESTIMATION * estimate_noise(power)
        gain = compute_wiener_gain(power, noise_power)
        features[frame_slice], covariances[frame_slice] = propagate_uncertainty(
            analysis, gain**2 * power, gain * noise_power
        )
    return features, covariances


def compute_wiener_gain(
    power: Array, noise_power: Array, *, smoothing: float = 0.7, min_snr: float = 0.06
) -> Array:
    """Compute each bin's Wiener gain from Ephraim and Malah's decision-directed a priori SNR.

    Parameters
    ----------
    power : ndarray of shape (n_frames, n_bins)
        The power spectra of the noisy signal.
    noise_power : ndarray of shape (n_bins,) or (n_frames, n_bins)
        The power spectrum of the noise, strictly positive.
    smoothing : float
        The weight of the previous frame's speech estimate in the a priori SNR.
    min_snr : float
        The floor on the a priori SNR, as a power ratio.

    Returns
    -------
    ndarray of shape (n_frames, n_bins)
        The speech variance divided by the sum of the speech and noise variances.
    """
    posterior_snr = power / noise_power
    instantaneous_snr = np.maximum(posterior_snr - 1, 0)
    previous_term = smoothing * instantaneous_snr[0]
    # Each row holds the current frame's term of the a priori SNR until its gain overwrites it.
    gains: Array = np.multiply(instantaneous_snr, 1 - smoothing, out=instantaneous_snr)
    posterior_snr *= smoothing
    # Arrays, because NumPy would convert a scalar again for every frame.
    snr_floor, ones = np.full_like(previous_term, min_snr), np.ones_like(previous_term)
    for row, weighted_snr in zip(gains, posterior_snr, strict=True):
        prior_snr = np.maximum(row + previous_term, snr_floor)
        np.divide(prior_snr, prior_snr + ones, out=row)
        previous_term = row * row * weighted_snr
    return gains


def propagate_uncertainty(
    analysis: MelAnalysis, power: Array, variance: Array
) -> tuple[Floats, Floats]:
    """Propagate independent complex Gaussian FFT bins to MFCCs, to first order.

    Parameters
    ----------
    analysis : MelAnalysis
    power, variance : ndarray of shape (n_frames, n_bins)
        The squared magnitude of each bin's mean, and its variance.

    Returns
    -------
    features : ndarray of shape (n_frames, n_coefficients)
    covariances : ndarray of shape (n_frames, n_coefficients, n_coefficients)
    """
    filterbank, basis = analysis.filterbank.astype(np.float64), analysis.dct_basis
    band_power = analysis.apply_filterbank(power)
    half_power_variance = np.multiply(power, variance, dtype=np.float64)

    # Only adjacent bands overlap, so the covariance of the log band powers is tridiagonal.
    # The variance of a bin's power is 2 * power * variance.
    log_derivative = np.divide(1, band_power, dtype=np.float64)
    diagonal = half_power_variance @ (2 * filterbank**2) * log_derivative**2
    band_covariance = half_power_variance @ (2 * filterbank[:, :-1] * filterbank[:, 1:])
    off_diagonal = band_covariance * log_derivative[:, :-1] * log_derivative[:, 1:]

    diagonal_outer = basis[:, :, None] * basis[:, None, :]
    off_diagonal_outer = basis[:-1, :, None] * basis[1:, None, :]
    outer_products = np.vstack([diagonal_outer, off_diagonal_outer + off_diagonal_outer.mT])
    covariances = np.tensordot(np.hstack([diagonal, off_diagonal]), outer_products, 1)
    return analysis.compute_coefficients(band_power), covariances
