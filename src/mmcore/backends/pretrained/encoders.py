"""The `Encoder`s of a pretrained network or a user's function."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.backends.pretrained.source import EncoderSource
from mmcore.backends.pretrained.yunet import YuNetDetector
from mmcore.backends.protocol import Waveform
from mmcore.features.face.detection import Face
from mmcore.features.signals import resample
from mmcore.features.speech_windows import SpeechWindower


@dataclass(frozen=True)
class ExternalEncoder:
    """An encoder whose features are the unit embedding of `source`, with nothing to train."""

    source: EncoderSource

    def measure_quality(self, features: Array) -> Floats:
        """Return no measures: a gallery has too few samples to learn their effect."""
        return np.empty(0)

    def augment_media(self, media: Any, rng: np.random.Generator) -> Any:
        """Return `media` unchanged."""
        return media

    def train_parameters(self, features: Sequence[Array], labels: Indices) -> None:
        """Return None."""

    def compute_vectors(self, parameters: None, features: Array) -> Array:
        """Return the embedding."""
        return features


@dataclass(frozen=True)
class ExternalVoiceEncoder(ExternalEncoder):
    """Averages the embeddings of a `Waveform`'s windows of speech, at `sample_rate` Hz."""

    sample_rate: int = 16_000
    windower: SpeechWindower = field(default_factory=SpeechWindower)

    def extract_features(self, waveform: Waveform) -> Array | None:
        """Return the embedding, or None if `waveform` holds no speech."""
        samples = resample(*waveform, self.sample_rate)
        embeddings = [
            self.source.compute_embedding(window, self.sample_rate)
            for window in self.windower.extract_windows(samples, self.sample_rate)
        ]
        return self.source.normalize_embedding(np.mean(embeddings, axis=0)) if embeddings else None


@dataclass(frozen=True)
class ExternalFaceEncoder(ExternalEncoder):
    """Embeds a face that `detector` found. None stands for the default detector."""

    detector: YuNetDetector | None = None

    def extract_features(self, media: tuple[Array, Face]) -> Array:
        """Return the embedding of a `Face` in a uint8 RGB image."""
        image, face = media
        # A function gets its own copy, because it may write to it and other faces share the image.
        return self.source.compute_embedding(image.copy() if self.source.function else image, face)
