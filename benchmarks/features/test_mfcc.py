"""The speed of `mfcc` compared with librosa, and the speed and memory use of `uncertain_mfcc`."""

import tracemalloc

import librosa
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mmcore import mfcc, uncertain_mfcc

RATE = 16000
WINDOW = np.hamming(512)
# The framing and mel bands of `mfcc` at this sample rate.
LIBROSA_OPTIONS = {
    "sr": RATE,
    "n_mels": 40,
    "n_fft": 512,
    "hop_length": 160,
    "htk": True,
    "window": WINDOW,
    "center": False,
}


def generate_noise(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape)


def process_clips(extract_features, clips):
    """Return only the last clip's features, so that memory use does not grow with the clips."""
    for clip in clips:
        features = extract_features(clip)
    return features


def assert_noise_is_suppressed(output, clip):
    """On stationary noise, the Wiener gain is near its floor and the covariances are definite."""
    features, covariances = output
    # The zeroth coefficient is sqrt(n_bands) times the mean natural log of the band powers.
    attenuation_db = 10 / np.log(10) * np.mean(mfcc(clip, RATE)[:, 0] - features[:, 0]) / 40**0.5
    assert 20 < attenuation_db <= -20 * np.log10(0.06 / 1.06)
    assert np.linalg.eigvalsh(covariances[::50]).min() > 0


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("job", "n_clips", "duration"), [("ten minutes", 1, 600), ("1,000 one-second clips", 1000, 1)]
)
def test_mfcc(compare_speed, job, n_clips, duration, dtype):
    clips = generate_noise(n_clips, duration * RATE).astype(dtype)

    def compute_librosa_mfcc(clip):
        return librosa.feature.mfcc(y=clip, n_mfcc=20, **LIBROSA_OPTIONS)

    outputs = compare_speed(
        f"mfcc, {job}, {dtype}",
        lambda: process_clips(lambda clip: mfcc(clip, RATE), clips),
        {"librosa": lambda: process_clips(compute_librosa_mfcc, clips)},
        targets={"librosa": 4},
    )
    # librosa's defaults differ in scale: decibels, area-normalized bands and an unscaled window.
    power = librosa.feature.melspectrogram(y=clips[-1], norm=None, **LIBROSA_OPTIONS)
    log_power = np.log(2 * power / (len(WINDOW) * np.sum(WINDOW**2)))
    expected = librosa.feature.mfcc(S=log_power, n_mfcc=20).T
    # librosa drops the last, incomplete frame.
    assert_allclose(outputs["mmcore"][:-1], expected, atol=1e-4)


@pytest.mark.parametrize(("n_clips", "duration"), [(1, 600), (200, 3)])
def test_uncertain_mfcc_speed(time_functions, record_measurement, n_clips, duration):
    clips = generate_noise(n_clips, duration * RATE)
    seconds, outputs = time_functions(
        {"mmcore": lambda: process_clips(lambda clip: uncertain_mfcc(clip, RATE), clips)}, 1
    )
    label = f"uncertain_mfcc, {n_clips} x {duration} s"
    record_measurement(label, n_clips * duration / seconds["mmcore"], "x real time", at_least=500)
    assert_noise_is_suppressed(outputs["mmcore"], clips[-1])


def test_uncertain_mfcc_memory(record_measurement):
    target = None
    for duration in 30, 600:
        clip = generate_noise(duration * RATE)
        tracemalloc.start()
        output = uncertain_mfcc(clip, RATE)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        megabytes = (peak_bytes - sum(array.nbytes for array in output)) / 1e6
        label = f"uncertain_mfcc, working memory, {duration} s"
        record_measurement(label, megabytes, "MB", at_most=target)
        target = 1.1 * megabytes
        assert_noise_is_suppressed(output, clip)
