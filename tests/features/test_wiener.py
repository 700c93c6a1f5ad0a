import numpy as np
import pytest
import scipy.fft
from synthetic_speech import RATE, create_frame_masks, generate_noise, generate_syllables

from mmcore.features.cepstra import mfcc
from mmcore.features.mel import create_mel_analysis
from mmcore.features.noise import detect_speech
from mmcore.features.signals import add_noise
from mmcore.features.wiener import compute_wiener_gain, propagate_uncertainty, uncertain_mfcc

ANALYSIS = create_mel_analysis(RATE, 20, 40, 0.032, 0.01, 0.0, None)


def test_propagation_matches_monte_carlo_where_variances_are_small():
    rng = np.random.default_rng(0)
    power = rng.lognormal(0, 1, 257)
    variance = 1e-3 * power * rng.uniform(0.1, 1, 257)
    (features,), (covariance,) = propagate_uncertainty(ANALYSIS, power[None], variance[None])

    errors = rng.normal(size=(20000, 257, 2)) @ [1, 1j] * np.sqrt(variance / 2)
    band_power = abs(np.sqrt(power) + errors) ** 2 @ ANALYSIS.filterbank
    samples = scipy.fft.dct(np.log(band_power), norm="ortho")[:, :20]
    std = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(features, samples.mean(axis=0), atol=5e-3)
    np.testing.assert_allclose((np.cov(samples.T) - covariance) / np.outer(std, std), 0, atol=0.03)


def test_propagation_equals_the_dense_jacobian_product():
    power, variance = np.random.default_rng(0).lognormal(0, 3, (2, 5, 257))
    filterbank = ANALYSIS.filterbank.T.astype(float)
    for frame, covariance in enumerate(propagate_uncertainty(ANALYSIS, power, variance)[1]):
        jacobian = ANALYSIS.dct_basis.T @ np.diag(1 / (filterbank @ power[frame])) @ filterbank
        expected = jacobian @ np.diag(2 * power[frame] * variance[frame]) @ jacobian.T
        np.testing.assert_allclose(covariance, expected, atol=1e-12 * expected.max())


def test_gain_follows_the_decision_directed_rule():
    power = np.array([[22.0], [8.0], [0.0], [0.0], [0.0]])
    expected, speech = [], 20.0
    for (observed,) in power:
        variance = max(0.7 * speech + 0.3 * max(observed - 2, 0), 2 * 0.06)
        expected.append([variance / (variance + 2)])
        speech = expected[-1][0] ** 2 * observed
    np.testing.assert_allclose(compute_wiener_gain(power, np.array([2.0])), expected)


def test_enhancement_reduces_feature_error_and_variance_grows_with_noise():
    clean, total_variances = mfcc(generate_syllables(), RATE), []
    voiced, _ = create_frame_masks(len(clean))
    for snr in 30, 15, 0:
        noisy = add_noise(generate_syllables(), generate_noise(3 * RATE), snr)
        features, covariances = uncertain_mfcc(noisy, RATE)
        if snr < 30:
            assert np.linalg.norm(features - clean) < 0.7 * np.linalg.norm(
                mfcc(noisy, RATE) - clean
            )
        total_variances.append(np.trace(covariances[voiced].mean(axis=0)))
        np.testing.assert_allclose(covariances, covariances.mT, atol=1e-13)
        assert np.linalg.eigvalsh(covariances).min() > 0
    assert total_variances == sorted(total_variances)


def test_noise_estimate_tracks_a_change_in_noise_power():
    signal = generate_syllables(20) + generate_noise(20 * RATE) * np.repeat([0.1, 1], 10 * RATE)
    second_half = uncertain_mfcc(signal, RATE)[0][1010:]
    np.testing.assert_allclose(
        second_half, uncertain_mfcc(signal[10 * RATE :], RATE)[0][10:], atol=0.1
    )


def test_covariances_are_invariant_to_gain():
    noisy = generate_syllables() + generate_noise(3 * RATE)
    for original, attenuated in zip(
        uncertain_mfcc(noisy, RATE), uncertain_mfcc(noisy / 10, RATE), strict=True
    ):
        np.testing.assert_allclose(original[:, 1:], attenuated[:, 1:], atol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "signal",
    [
        np.zeros(RATE),
        np.full(RATE, 2**31 - 1),
        np.ones(3),
        generate_noise(2 * RATE),
        np.sin(0.17 * np.arange(RATE)),
        np.r_[np.zeros(RATE), np.sin(0.17 * np.arange(RATE))],
        np.r_[generate_noise(RATE), 1, generate_noise(RATE)],
    ],
    ids=["silence", "constant", "short", "white noise", "tone", "zeros then tone", "click"],
)
def test_non_speech_gives_finite_features_and_an_empty_vad_mask(signal):
    features, covariances = uncertain_mfcc(signal, RATE)
    speech = detect_speech(signal, RATE)
    assert len(features) == len(covariances) == len(speech) == len(mfcc(signal, RATE))
    assert np.isfinite(features).all()
    assert np.isfinite(covariances).all()
    assert not speech.any()
