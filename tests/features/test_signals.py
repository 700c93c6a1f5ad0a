import numpy as np
import pytest

from mmcore.features.signals import add_noise, resample

RATE = 16000


def generate_tone(rate=RATE, frequency=440):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(rate) / rate)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_resampling_preserves_frequency_and_phase(rate):
    np.testing.assert_allclose(
        resample(generate_tone(rate), rate, RATE)[500:-500], generate_tone()[500:-500], atol=1e-4
    )


def test_resampling_does_not_alias_or_return_nothing():
    assert np.abs(resample(generate_tone(48000, 10000), 48000, RATE)[500:-500]).max() < 1e-4
    assert len(resample(np.ones(1), 48000, 8000)) == 1


@pytest.mark.parametrize("snr", [-6, 0, 9])
def test_noise_is_looped_from_its_start_and_added_at_the_ratio(snr):
    noise = np.random.default_rng(0).normal(size=5000)
    added = add_noise(generate_tone(), noise, snr, start=4000) - generate_tone()
    assert 10 * np.log10(np.mean(generate_tone() ** 2) / np.mean(added**2)) == pytest.approx(snr)
    assert np.corrcoef(added, np.resize(np.roll(noise, -4000), RATE))[0, 1] == pytest.approx(1)


def test_silent_noise_is_an_error():
    with pytest.raises(ValueError, match="noise is silent"):
        add_noise(generate_tone(), np.zeros(10), 0)
