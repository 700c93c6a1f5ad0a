"""The classic recipe's scorers, which are trained on the enrolled subjects and give raw scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mmcore._types import Floats
from mmcore.backends.cepstral_gmm import CepstralGmmBackend
from mmcore.backends.eigenface_knn import EigenfaceKnnBackend, EigenfaceSubspace
from mmcore.backends.protocol import AnyBackend, ScoringBackend, Waveform
from mmcore.features.fbank import FbankFrontEnd
from mmcore.mixture import MixtureClassifier
from mmcore.neighbors import KNeighborsClassifier
from mmcore.pca import PCA
from mmcore.recognizer.sources import FaceView


def compute_raw_scores(
    backend: ScoringBackend, background: Any, gallery: Any, media: Any
) -> tuple[Floats, Floats] | None:
    """Return one item's scores, (n_templates,), and its quality, or None if it is unusable."""
    if (features := backend.extract_features(media)) is None:
        return None
    probe = backend.compute_representation(background, features)
    return backend.score_probes(background, gallery, [probe])[0], backend.measure_quality(features)


def _train_and_enroll(backend: AnyBackend, groups: Sequence[Sequence[Any]]) -> tuple[Any, Any]:
    """Return the background and the gallery of each subject's features."""
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    background = backend.train_background([item for group in groups for item in group], labels)
    templates = [
        backend.enroll_subject(
            background, [backend.compute_representation(background, item) for item in group]
        )
        for group in groups
    ]
    return background, backend.build_gallery(background, templates)


@dataclass(frozen=True, eq=False)
class CepstralGmmScorer:
    """A `CepstralGmmBackend` with its sample rate and its mixtures."""

    rate: float
    vad_front_end: FbankFrontEnd
    classifier: MixtureClassifier

    @classmethod
    def fit(cls, groups: Sequence[Sequence[Waveform]]) -> Self:
        """Train on each subject's features."""
        backend = CepstralGmmBackend()
        rate, classifier = _train_and_enroll(backend, groups)
        return cls(rate, backend.vad_front_end, classifier)

    def score_media(self, waveform: Waveform) -> Floats | None:
        """Return the log-likelihoods, (n_subjects,), or None if there is no speech."""
        backend = CepstralGmmBackend(self.vad_front_end)
        result = compute_raw_scores(backend, self.rate, self.classifier, waveform)
        return None if result is None else result[0]


@dataclass(frozen=True, eq=False)
class EigenfaceKnnScorer:
    """An `EigenfaceKnnBackend` with its subspace and its projected images."""

    image_shape: tuple[int, int]
    pca: PCA
    classifier: KNeighborsClassifier

    @classmethod
    def fit(cls, groups: Sequence[Sequence[Floats]]) -> Self:
        """Train on each subject's features."""
        subspace, classifier = _train_and_enroll(EigenfaceKnnBackend(), groups)
        return cls(subspace.image_shape, subspace.pca, classifier)

    @property
    def subspace(self) -> EigenfaceSubspace:
        """The background of the back end."""
        return EigenfaceSubspace(self.image_shape, self.pca)

    def score_media(self, view: FaceView) -> Floats | None:
        """Return the log fractions of the votes, (n_subjects,), or None for a blank image."""
        image = view.photograph.gray
        result = compute_raw_scores(EigenfaceKnnBackend(), self.subspace, self.classifier, image)
        return None if result is None else result[0]
