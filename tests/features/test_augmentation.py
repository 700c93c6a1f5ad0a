import numpy as np
import pytest
from scipy.signal import welch

from mmcore.features import augmentation
from mmcore.features.augmentation import augment_audio

RATE = 16_000
NOISE = np.random.default_rng(0).standard_normal(2 * RATE)


def measure_band_level(samples, low, high):
    frequencies, power = welch(samples, RATE, nperseg=1024)
    return 10 * np.log10(power[(low <= frequencies) & (frequencies <= high)].mean())


def test_copies_vary_in_duration_and_bandwidth():
    rng = np.random.default_rng(0)
    copies = [augment_audio(NOISE, RATE, rng) for _ in range(40)]
    durations = [len(copy) / RATE for copy in copies]
    assert 0.5 <= min(durations) < 0.8
    assert max(durations) == pytest.approx(2, abs=1e-3)
    slopes = [measure_band_level(c, 5000, 7000) - measure_band_level(c, 500, 3000) for c in copies]
    assert min(slopes) < -60 < -5 < max(slopes)


@pytest.mark.parametrize("rate", [6000, 8000, 22_050, 48_000])
@pytest.mark.parametrize("samples", [NOISE[:4000], NOISE[:3], np.zeros(100)])
def test_any_rate_and_length_give_finite_samples(samples, rate):
    rng = np.random.default_rng(1)
    for _ in range(6):
        copy = augment_audio(samples, rate, rng)
        assert len(copy)
        assert np.isfinite(copy).all()


def test_telephone_passes_only_its_band():
    filtered = augmentation.apply_telephone(NOISE, RATE)
    passband_level = measure_band_level(filtered, 500, 3000)
    assert measure_band_level(filtered, 30, 120) < passband_level - 30
    assert measure_band_level(filtered, 4200, 8000) < passband_level - 60


@pytest.mark.parametrize("step", [-60, -20])
def test_transform_codec_adds_the_noise_of_uniform_quantization(step):
    errors = augmentation.apply_transform_codec(NOISE, RATE, step) - NOISE
    # Two parts with a variance of step**2 / 12 each, of which overlap-add keeps half.
    assert 10 * np.log10(np.mean(errors**2)) == pytest.approx(step - 10 * np.log10(12), abs=0.5)


def test_reverberation_keeps_the_direct_path_and_decays():
    impulse = np.eye(1, RATE)[0]
    response = augmentation.add_reverberation(impulse, RATE, np.random.default_rng(0))
    assert response[0] == pytest.approx(1)
    assert response[400:1200].std() > 30 * response[-4000:].std()
