import math

import numpy as np
import pytest
import scipy.fft
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from mmcore.features.cepstra import cepstra, mfcc

RATE = 16000
EXTRACTORS = [cepstra, lambda signal: mfcc(signal, RATE)]


def generate_colored_noise(n_samples):
    white = np.random.default_rng(0).normal(0, 0.05, n_samples)
    return scipy.signal.lfilter([1], [1, -0.9], white)


@given(st.integers(1, 3000) | st.sampled_from([500, 501, 950, 951, 130_000]))
def test_cepstra_match_per_frame_reference(n_samples):
    signal, expected, start = generate_colored_noise(n_samples), [], 0
    while not expected or start + 50 < n_samples:
        frame = signal[start : start + 500]
        frame = np.pad(frame, (0, 500 - len(frame))) * scipy.signal.windows.hamming(500)
        expected.append(scipy.fft.ifft(np.log10(abs(scipy.fft.fft(frame)))).real[:12])
        start += 450
    np.testing.assert_allclose(cepstra(signal), expected, atol=1e-11)


@pytest.mark.parametrize(
    ("rate", "n_fft", "parameters"),
    [
        (8000, 256, {}),
        (16000, 512, {}),
        (22050, 720, {}),
        (44100, 1440, {"min_frequency": 100, "max_frequency": 8000}),
        (16000, 400, {"frame_duration": 0.025, "n_bands": 26, "n_coefficients": 13}),
    ],
)
def test_mfcc_matches_librosa(rate, n_fft, parameters):
    import librosa

    signal = generate_colored_noise(3 * rate + 17)
    actual = mfcc(signal, rate, deltas=True, **parameters)
    window = np.hamming(round(parameters.get("frame_duration", 0.032) * rate))
    power = librosa.feature.melspectrogram(
        y=np.pad(signal, (0, n_fft)),
        sr=rate,
        n_fft=n_fft,
        hop_length=round(0.01 * rate),
        window=np.pad(window, (0, n_fft - len(window))),
        center=False,
        n_mels=parameters.get("n_bands", 40),
        fmin=parameters.get("min_frequency", 0),
        fmax=parameters.get("max_frequency"),
        htk=True,
        norm=None,
    )[:, : len(actual)]
    log_power = np.log(2 * power / (n_fft * np.sum(window**2)))
    static = librosa.feature.mfcc(S=log_power, n_mfcc=parameters.get("n_coefficients", 20))
    deltas = librosa.feature.delta(static, width=5, mode="nearest")
    np.testing.assert_allclose(actual, np.vstack([static, deltas]).T, atol=2e-5)


@given(st.integers(1, 5000), st.sampled_from([1234, 8000, 11025, 16000, 48000, 192000]))
def test_mfcc_frame_count(n_samples, rate):
    frame, hop = round(0.032 * rate), round(0.01 * rate)
    features = mfcc(generate_colored_noise(n_samples), rate)
    assert features.shape == (1 + math.ceil(max(n_samples - frame, 0) / hop), 20)
    assert np.isfinite(features).all()


def test_multithreaded_mfcc_matches_concatenated_segments():
    signal = generate_colored_noise(100 * RATE)
    segment_features = [
        mfcc(signal[start : start + RATE + 352], RATE) for start in range(0, len(signal), RATE)
    ]
    np.testing.assert_allclose(mfcc(signal, RATE), np.vstack(segment_features), atol=1e-5, rtol=0)


def test_gain_changes_only_the_zeroth_coefficient():
    signal = generate_colored_noise(RATE)
    difference = mfcc(signal / 1000, RATE) - mfcc(signal, RATE)
    np.testing.assert_allclose(difference[:, 0], np.sqrt(40) * np.log(1e-6), atol=1e-4)
    np.testing.assert_allclose(difference[:, 1:], 0, atol=1e-4)


@pytest.mark.parametrize("extract", EXTRACTORS)
class TestFeatureExtractors:
    @pytest.mark.filterwarnings("error")
    def test_silent_and_short_signals_give_finite_features(self, extract):
        for signal in np.zeros(4000), np.r_[np.zeros(4000), np.sin(np.arange(4000))], [0.1]:
            assert np.isfinite(extract(signal)).all()

    def test_frames_are_independent_of_later_samples(self, extract):
        tone = 1e-4 * np.sin(0.2 * np.arange(5000))
        expected = extract(tone)[:-1]
        actual = extract(np.r_[tone, 10 * generate_colored_noise(9000)])
        np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-12, rtol=0)

    def test_features_are_independent_of_dtype_and_strides(self, extract):
        pcm = (3000 * generate_colored_noise(4000)).astype(np.int16)
        pcm.flags.writeable = False
        expected = extract(pcm.astype(float))
        for signal in pcm, pcm.astype(">f4"), pcm.tolist(), np.repeat(pcm, 2)[::2]:
            np.testing.assert_array_equal(extract(signal), expected)

    @pytest.mark.parametrize(
        ("signal", "message"),
        [
            ([], "one channel"),
            (np.zeros((900, 2)), "one channel"),
            ([0, np.nan], "NaN"),
            ([0, -np.inf], "infinity"),
            ([1e30], "beyond"),
            ([1j], "must be real"),
        ],
    )
    def test_invalid_signal_raises(self, extract, signal, message):
        with pytest.raises(ValueError, match=message):
            extract(signal)


@pytest.mark.parametrize(
    "parameters",
    [
        {"rate": 0},
        {"n_coefficients": 41},
        {"n_bands": 30.5},
        {"frame_duration": 25},
        {"hop_duration": 0},
        {"max_frequency": 9000},
    ],
)
def test_invalid_mfcc_parameter_is_named_in_error(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        mfcc(np.ones(100), **{"rate": RATE, **parameters})


@pytest.mark.parametrize("parameters", [{"n_coefficients": 501}, {"hop_length": 0}])
def test_invalid_cepstra_parameter_is_named_in_error(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        cepstra(np.ones(100), **parameters)
