"""The neural recipe's voice encoder: a speaker network's embedding beside a GMM-UBM supervector."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.backends.gmm_ubm.encoder import SupervectorEncoder, VoiceFeatures
from mmcore.backends.gmm_ubm.ubm import UniversalBackgroundModel
from mmcore.backends.pretrained.source import EncoderSource
from mmcore.backends.protocol import Waveform
from mmcore.features.signals import resample
from mmcore.features.speech_windows import SpeechWindower
from mmcore.scoring.cosine import compute_class_means
from mmcore.scoring.projection import normalize_vectors

# The shipped calibration is for fewer cepstral orders than the robust recipe keeps.
_COMPACT_SUPERVECTOR_ENCODER = SupervectorEncoder(
    tuple(
        replace(stream, n_orders=n_orders)
        for stream, n_orders in zip(SupervectorEncoder().streams, (36, 24), strict=True)
    ),
    lifter_floor=0.35,
)


class FusedVoiceFeatures(NamedTuple):
    """The network's unit embedding, the supervector's features, and whether it is a telephone's."""

    embedding: Array
    spectra: VoiceFeatures
    is_telephone: bool


@dataclass(frozen=True, eq=False)
class FusedVoiceParameters:
    """What a `FusedVoiceEncoder` learns from a population.

    Attributes
    ----------
    ubms : tuple of UniversalBackgroundModel
    channel_means : float32 ndarray of shape (2, n_features)
        The mean embedding of other speech, and of telephone speech.
    whitening : float32 ndarray of shape (n_features, n_features)
        The inverse square root of the regularized within-speaker covariance (WCCN).
    """

    ubms: tuple[UniversalBackgroundModel, ...]
    channel_means: Array
    whitening: Array


@dataclass(frozen=True)
class FusedVoiceEncoder:
    """An `Encoder` of a `Waveform`, whose cosine is a weighted mean of two encoders' cosines.

    Attributes
    ----------
    source : EncoderSource
        A network that takes filterbanks.
    supervector_encoder : SupervectorEncoder
    supervector_weight : float
        The supervector's fraction of a cosine.
    telephone_bands : tuple of int
        The start and stop index of the network's bands that a telephone passes. In telephone
        speech the others are missing values, and are set to their mean.
    whitening_regularization : float
        Added to each within-speaker variance, as a multiple of their mean.
    windower : SpeechWindower
    """

    source: EncoderSource
    supervector_encoder: SupervectorEncoder = _COMPACT_SUPERVECTOR_ENCODER
    supervector_weight: float = 0.5
    telephone_bands: tuple[int, int] = (7, 57)
    whitening_regularization: float = 2.0
    windower: SpeechWindower = field(default_factory=SpeechWindower)

    def extract_features(self, waveform: Waveform) -> FusedVoiceFeatures | None:
        """Run the network and the filterbanks, or return None if `waveform` holds no speech."""
        if (spectra := self.supervector_encoder.extract_features(waveform)) is None:
            return None
        network, is_telephone = self.source.load_function(), spectra.band_limits[0] > 0
        samples, embeddings = resample(*waveform, network.sample_rate), []
        for window in self.windower.extract_windows(samples, network.sample_rate):
            bands = network.compute_input(window, network.sample_rate)
            if is_telephone:
                bands[:, : self.telephone_bands[0]] = bands[:, self.telephone_bands[1] :] = 0
            embeddings.append(self.source.normalize_embedding(network.embed_input(bands)))
        if not embeddings:
            return None
        embedding = normalize_vectors(np.mean(embeddings, axis=0))
        return FusedVoiceFeatures(embedding, spectra, is_telephone)

    def measure_quality(self, features: FusedVoiceFeatures) -> Floats:
        """Return the measures of `supervector_encoder`."""
        return self.supervector_encoder.measure_quality(features.spectra)

    def augment_media(self, waveform: Waveform, rng: np.random.Generator) -> Waveform:
        """Return a copy through a random channel."""
        return self.supervector_encoder.augment_media(waveform, rng)

    def train_parameters(
        self,
        features: Sequence[FusedVoiceFeatures],
        labels: Indices,
        ubms: tuple[UniversalBackgroundModel, ...] | None = None,
    ) -> FusedVoiceParameters:
        """Train on a population with some telephone speech. The UBMs may be given."""
        if ubms is None:
            spectra = [item.spectra for item in features]
            ubms = self.supervector_encoder.train_parameters(spectra, labels)
        embeddings = np.array([item.embedding for item in features], np.float64)
        channels = np.array([item.is_telephone for item in features], np.intp)
        channel_means = compute_class_means(embeddings, channels)
        centered = embeddings - channel_means[channels]
        residuals = centered - compute_class_means(centered, labels)[labels]
        variances, directions = np.linalg.eigh(residuals.T @ residuals)
        scales = (variances / variances.mean() + self.whitening_regularization) ** -0.5
        whitening = directions * scales @ directions.T
        return FusedVoiceParameters(
            ubms, channel_means.astype(np.float32), whitening.astype(np.float32)
        )

    def compute_vectors(
        self, parameters: FusedVoiceParameters, features: FusedVoiceFeatures
    ) -> Array:
        """Return the embedding joined to each part's supervector, (n_parts, 1, n_features)."""
        supervectors = self.supervector_encoder.compute_vectors(parameters.ubms, features.spectra)
        centered = features.embedding - parameters.channel_means[int(features.is_telephone)]
        embedding = normalize_vectors(centered @ parameters.whitening)
        blocks = (
            np.tile((1 - self.supervector_weight) ** 0.5 * embedding, (len(supervectors), 1, 1)),
            self.supervector_weight**0.5 * normalize_vectors(supervectors),
        )
        return np.concatenate(blocks, axis=2)
