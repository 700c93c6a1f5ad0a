"""The robust recipe names the neural one once, and only on hard material."""

import warnings
from unittest.mock import Mock

import numpy as np
import pytest
from synthetic_speech import RATE, generate_syllables

from mmcore import Recognizer, Sample
from mmcore.features.augmentation import apply_telephone
from mmcore.recognizer.hints import has_inconsistent_samples


def test_telephone_speech_gives_one_hint():
    samples = generate_syllables(2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        recognizer = Recognizer().fit({"a": [Sample((samples, RATE))]})
        recognizer.identify((samples, RATE))
        assert caught == []
        for _ in range(2):
            recognizer.identify((apply_telephone(samples, RATE), RATE))
    (warning,) = caught
    assert "neural recipe is more accurate on telephone speech" in str(warning.message)


@pytest.mark.parametrize(
    ("llrs", "expected"), [([0, -1, 5], True), ([4, -1, 5], False), ([-3, -3], False)]
)
def test_inconsistency_needs_most_of_three_subjects(llrs, expected):
    background = Mock(compute_llrs=lambda gallery, probes: np.array([probes]))
    background.backend.encoder = object()
    subjects = [[llr, None] for llr in llrs] + [[-9]]
    assert has_inconsistent_samples(background, subjects) == expected
