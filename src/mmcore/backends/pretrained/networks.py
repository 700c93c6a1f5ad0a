"""The input conventions of voice and face embedding networks in ONNX files."""

from dataclasses import dataclass

import numpy as np

from mmcore._types import Array
from mmcore.backends.pretrained.runtime import OnnxNetwork
from mmcore.features.face.alignment import compute_landmarks
from mmcore.features.face.detection import Face
from mmcore.features.face.five_point import align_face
from mmcore.features.kaldi_fbank import compute_kaldi_fbank
from mmcore.features.signals import resample

_DEFAULT_SAMPLE_RATE = 16_000  # Hz
_DEFAULT_BAND_COUNT = 80
_DEFAULT_CROP_SIZE = 112
# Kaldi's floor on a band's power is absolute, so every recording is scaled to this RMS amplitude.
_STANDARD_LEVEL = 0.05
_MIN_DURATION = 0.25  # seconds. A shorter signal is repeated, to fill the convolutions.


@dataclass(frozen=True)
class VoiceNetwork:
    """A network from Kaldi filterbanks less their mean, or from samples, to an embedding.

    The input's shape tells which: (batch, frames, bands), (batch, bands, frames) with a fixed
    number of bands, or (batch, samples). The metadata key ``sample_rate`` overrides 16,000 Hz.
    """

    network: OnnxNetwork

    def __post_init__(self) -> None:
        shape = self.network.input_shape
        if len(shape) not in (2, 3) or None not in shape[1:]:
            raise ValueError(
                f"{self.network.path} is not a voice encoder: its input has the shape {shape}, but "
                "(batch, frames, bands) or (batch, samples) of any duration is expected"
            )

    @property
    def sample_rate(self) -> int:
        """The rate in Hz of the samples that the network takes."""
        return int(self.network.metadata.get("sample_rate", _DEFAULT_SAMPLE_RATE))

    def __call__(self, samples: Array, sample_rate: float) -> Array:
        """Return the embedding of mono `samples` at `sample_rate` Hz."""
        return self.embed_input(self.compute_input(samples, sample_rate))

    def compute_input(self, samples: Array, sample_rate: float) -> Array:
        """Return samples (n_samples,) or filterbanks (n_frames, n_bands), as the network takes."""
        samples = resample(samples, sample_rate, self.sample_rate)
        samples = np.resize(samples, max(len(samples), round(_MIN_DURATION * self.sample_rate)))
        samples = samples * (_STANDARD_LEVEL / (samples.std() or 1))
        if len(shape := self.network.input_shape) == 2:
            return np.asarray(samples)
        n_bands = shape[2] or shape[1] or _DEFAULT_BAND_COUNT
        features = compute_kaldi_fbank(samples, self.sample_rate, n_bands)
        return np.asarray(features - features.mean(axis=0))

    def embed_input(self, values: Array) -> Array:
        """Return the embedding of a result of `compute_input`."""
        has_bands_first = self.network.input_shape[1] is not None
        return self.network.compute_embedding(values.T if has_bands_first else values)


@dataclass(frozen=True)
class FaceNetwork:
    """A network from an aligned RGB crop with levels from 0 to 255 to an embedding.

    The input's shape is (batch, 3, size, size) or (batch, size, size, 3). With the metadata keys
    ``input_mean`` and ``input_std``, the levels are standardized by those numbers.
    """

    network: OnnxNetwork

    def __post_init__(self) -> None:
        match self.network.input_shape:
            case (_, 3, height, width) | (_, height, width, 3) if height == width:
                pass
            case shape:
                raise ValueError(
                    f"{self.network.path} is not a face encoder: its input has the shape {shape}, "
                    "but (batch, 3, size, size) or (batch, size, size, 3) is expected"
                )

    def __call__(self, image: Array, face: Face) -> Array:
        """Return the embedding of `face` in a uint8 RGB image of shape (height, width, 3)."""
        shape, metadata = self.network.input_shape, self.network.metadata
        landmarks = compute_landmarks(face.pose) if face.landmarks is None else face.landmarks
        crop = align_face(image, landmarks, shape[2] or _DEFAULT_CROP_SIZE)
        levels = (crop - float(metadata.get("input_mean", 0))) / float(metadata.get("input_std", 1))
        return self.network.compute_embedding(
            levels.transpose(2, 0, 1) if shape[1] == 3 else levels
        )
