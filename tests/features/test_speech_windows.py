"""The windows that a speaker network takes."""

import numpy as np
from synthetic_speech import RATE, generate_noise, generate_syllables

from mmcore.features.speech_windows import SpeechWindower


def test_continuous_speech_is_kept_whole():
    samples = generate_syllables(3)[: int(2.7 * RATE) + 13]
    (window,) = SpeechWindower().extract_windows(samples, RATE)
    np.testing.assert_array_equal(window, samples.astype(np.float32))


def test_long_pauses_are_dropped_and_silence_gives_nothing():
    speech, pause = generate_syllables(2), generate_noise(5 * RATE) / 100
    (window,) = SpeechWindower().extract_windows(np.concatenate([speech, pause, speech]), RATE)
    assert 4 <= len(window) / RATE < 5
    assert SpeechWindower().extract_windows(np.zeros(RATE), RATE) == []


def test_a_long_recording_gives_a_bounded_number_of_windows():
    windower = SpeechWindower(max_window_duration=2, max_window_count=3)
    windows = windower.extract_windows(generate_syllables(11), RATE)
    assert [round(len(window) / RATE) for window in windows] == [2, 2, 2]
