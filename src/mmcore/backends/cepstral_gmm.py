"""The cepstral GMM voice back end: a two-component mixture of real cepstra per speaker."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmcore._types import Floats, Indices
from mmcore.backends.protocol import Waveform
from mmcore.features.cepstra import cepstra
from mmcore.features.fbank import FbankFrontEnd
from mmcore.features.signals import resample
from mmcore.mixture import MixtureClassifier

_N_COMPONENTS = 2


@dataclass(frozen=True)
class CepstralGmmBackend:
    """The background is a sample rate, and a representation is a recording's cepstra at that rate.

    Attributes
    ----------
    vad_front_end : FbankFrontEnd
        Used only to detect whether a recording holds speech.
    """

    vad_front_end: FbankFrontEnd = field(default_factory=FbankFrontEnd)

    def extract_features(self, waveform: Waveform) -> Waveform | None:
        """Return `waveform`, or None if it holds no speech."""
        return None if self.vad_front_end.extract_features(*waveform) is None else waveform

    def measure_quality(self, features: Waveform) -> Floats:
        """Return no measures."""
        return np.empty(0)

    def train_background(self, features: Sequence[Waveform], labels: Indices) -> float:
        """Return the most common sample rate. Frame lengths are in samples, so one rate is used."""
        return Counter(rate for _, rate in features).most_common(1)[0][0]

    def compute_representation(self, rate: float, features: Waveform) -> Floats:
        """Return the cepstra of a waveform that is resampled to `rate`."""
        return cepstra(resample(*features, rate))

    def enroll_subject(self, rate: float, representations: Sequence[Floats]) -> list[Floats]:
        """Return the speaker's training sequences."""
        return list(representations)

    def build_gallery(self, rate: float, templates: Sequence[list[Floats]]) -> MixtureClassifier:
        """Fit one mixture to the pooled frames of each template."""
        sequences = [sequence for template in templates for sequence in template]
        labels = [index for index, template in enumerate(templates) for _ in template]
        return MixtureClassifier(_N_COMPONENTS, covariance_prior=None).fit(sequences, labels)

    def score_probes(
        self, rate: float, gallery: MixtureClassifier, probes: Sequence[Floats]
    ) -> Floats:
        """Return each probe's total log-likelihood under each mixture."""
        return gallery.log_likelihood(probes)
