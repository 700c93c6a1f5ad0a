"""A recipe whose right answers are known: a voice is a pitch, and a face is a colored square."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mmcore import Face, Sample
from mmcore.backends.embedding import EmbeddingBackend, EmbeddingModel
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.recipes import Recipe
from mmcore.scoring.calibration import LlrCalibrator
from mmcore.scoring.projection import EmbeddingProjection

RATE = 16_000
IDENTITY_COUNT = 8
PITCHES = 400 + 300 * np.arange(IDENTITY_COUNT)


def generate_voice(identity, seconds=2.0, seed=0):
    """Return a tone that pauses for 0.15 s of every 0.5 s, in weak noise."""
    times = np.arange(round(seconds * RATE)) / RATE
    tone = 0.3 * np.sin(2 * np.pi * PITCHES[identity] * times) * (times % 0.5 < 0.35)
    return tone + np.random.default_rng(seed).normal(0, 0.003, len(times)), RATE


def generate_photograph(*faces, seed=0):
    """Draw each (identity, center x, side) on a 200 x 100 image."""
    image = np.zeros((100, 200, 3), np.uint8)
    for identity, x, side in faces:
        square = image[50 - side // 2 : 50 + side // 2, x - side // 2 : x + side // 2]
        square[:] = 30 * identity + 15, 255, seed
    return image


def generate_portrait(identity, seed=0):
    return generate_photograph((identity, 100, 40), seed=seed)


def generate_samples(identity, count=2):
    return [
        Sample(generate_voice(identity, seed=seed), generate_portrait(identity, seed))
        for seed in range(count)
    ]


def detect_squares(image):
    slices = ndimage.find_objects(ndimage.label(image[..., 1] > 200)[0])
    return [Face((x.start, y.start, x.stop, y.stop), None, 1.0) for y, x in slices]


class UntrainedEncoder:
    def measure_quality(self, features):
        return np.empty(0)

    def compute_vectors(self, parameters, features):
        return features


@dataclass(frozen=True)
class PitchEncoder(UntrainedEncoder):
    sample_rate: int = 8000

    def extract_features(self, waveform):
        samples, rate = waveform
        if np.abs(samples).max() < 0.05:
            return None
        frequencies = np.fft.rfftfreq(len(samples), 1 / rate)
        is_near = np.abs(frequencies - PITCHES[:, None]) < 100
        return is_near @ np.abs(np.fft.rfft(samples)) ** 2


@dataclass(frozen=True)
class ColorEncoder(UntrainedEncoder):
    detector = staticmethod(detect_squares)

    def extract_features(self, media):
        image, face = media
        x, y = np.reshape(face.box, (2, 2)).mean(axis=0).astype(int)
        red, _, blue = image[y, x]
        return np.eye(IDENTITY_COUNT)[red // 30] + blue / 1000


def create_background(encoder):
    """Return a background that gives about +7 nats for a match and -7 for a mismatch."""
    model = EmbeddingModel(None, EmbeddingProjection.create_identity(IDENTITY_COUNT))
    calibrator = LlrCalibrator.from_operating_point(threshold=0.5, slope=16)
    return ModalityBackground(EmbeddingBackend(encoder), model, calibrator)


RECIPE = Recipe(
    lambda: create_background(PitchEncoder()), lambda: create_background(ColorEncoder())
)
