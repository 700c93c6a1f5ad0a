import numpy as np
import pytest
from synthetic_speech import RATE, create_frame_masks, generate_noise, generate_syllables

from mmcore.features.mel import create_mel_analysis
from mmcore.features.noise import detect_speech, estimate_noise
from mmcore.features.signals import add_noise

ANALYSIS = create_mel_analysis(RATE, 20, 40, 0.032, 0.01, 0.0, None)


@pytest.mark.parametrize("n_zeros", [0, 5 * RATE])
def test_noise_estimate_needs_no_leading_pause(n_zeros):
    signal = np.r_[np.zeros(n_zeros), generate_syllables() + generate_noise(3 * RATE)]
    power = np.vstack([block for _, block in ANALYSIS.iterate_power_spectra(signal)])
    assert estimate_noise(power).sum() == pytest.approx(0.01**2, rel=0.15)


@pytest.mark.parametrize("snr", [60, 10, 0])
@pytest.mark.parametrize("gain", [1, 1e-3])
def test_vad_separates_speech_from_pauses(snr, gain):
    speech = detect_speech(gain * add_noise(generate_syllables(), generate_noise(RATE), snr), RATE)
    voiced, pauses = create_frame_masks(len(speech))
    assert speech[voiced].all()
    assert not speech[pauses].any()
