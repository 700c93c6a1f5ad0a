"""Calibration of an encoder that has no shipped background, on the user's own subjects.

Each file is embedded once, under a provisional background that needs no vector length. Those
embeddings fit the calibration, and are then enrolled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from mmcore._types import Array
from mmcore.backends.embedding import EmbeddingBackend, EmbeddingModel, create_embedding
from mmcore.backends.pretrained.encoders import ExternalEncoder
from mmcore.backends.pretrained.store import MODELS
from mmcore.backends.templates import Embedding
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.enrollment import SourceEmbeddings
from mmcore.recognizer.inputs import Record
from mmcore.scoring.calibration import LlrCalibrator
from mmcore.scoring.projection import EmbeddingProjection, normalize_vectors
from mmcore.scoring.tail_calibration import TailCalibration

EmbeddedCorpus = Sequence[tuple[Record, SourceEmbeddings]]

# By SHA-256: the publisher's cosine threshold, and a cautious slope in nats per unit of cosine.
OPERATING_POINTS = {MODELS["sface"].sha256: (0.363, 25.0)}


class _ProvisionalBackend(EmbeddingBackend):
    def compute_representation(self, model: EmbeddingModel, features: Any) -> Embedding:
        return Embedding(features[None], np.empty(0))


@dataclass(frozen=True)
class ExternalCalibrator:
    """Builds the background of an `ExternalEncoder`.

    Attributes
    ----------
    encoder : ExternalEncoder
    min_subjects : int
        Calibration requires this many subjects with two samples or more.
    max_uncalibrated_llr : float
        The bound in nats without them. Any number of files of both modalities, pooled, then give
        a probability below 0.9.
    method : TailCalibration
    """

    encoder: ExternalEncoder
    min_subjects: int = 12
    max_uncalibrated_llr: float = 0.75
    method: TailCalibration = field(default_factory=TailCalibration)

    def create_provisional_background(self) -> ModalityBackground:
        """Return a background that can only embed, and gives the encoder's own unit vectors."""
        background = self._create_background(1, LlrCalibrator.from_operating_point(0, 1))
        return replace(background, backend=_ProvisionalBackend(cast(Any, self.encoder)))

    def fit_background(self, corpora: Sequence[EmbeddedCorpus]) -> ModalityBackground | None:
        """Calibrate on provisional embeddings. Return None if not even their length is known."""
        samples = [
            (domain, record.subject, vector)
            for domain, corpus in enumerate(corpora)
            for record, item in corpus
            if (vector := self._select_vector(item)) is not None
        ]
        source = self.encoder.source
        vectors = [vector for _, _, vector in samples]
        known = [
            e.vectors[0]
            for corpus in corpora
            for _, item in corpus
            for e in self._list_embeddings(item)
        ]
        known += [] if source.fingerprint is None else [source.fingerprint]
        if len(lengths := sorted(set(map(len, known)))) > 1:
            raise ValueError(
                f"the {source.modality} encoder {source.name} must return vectors of one length, "
                f"not {lengths[0]} and {lengths[-1]}"
            )
        if not lengths:
            return None
        subjects: dict[tuple[int, str], int] = {}
        labels = np.array([subjects.setdefault(s[:2], len(subjects)) for s in samples], np.intp)
        domains = np.array([domain for domain, _, _ in samples], np.intp)
        repeated_count = int((np.bincount(labels) >= 2).sum())
        has_pairs = len(subjects) > len(set(domains))
        is_sufficient = has_pairs and repeated_count >= self.min_subjects
        n_features, method = lengths[0], self.method
        if point := OPERATING_POINTS.get(source.sha256):
            if not is_sufficient:
                return self._create_background(
                    n_features, LlrCalibrator.from_operating_point(*point)
                )
            # A gallery may raise the publisher's threshold, but is too small to lower it.
            method = replace(method, min_score=point[0])
        if has_pairs:
            calibrator = method.fit_calibrator(np.array(vectors), labels, domains)
        else:
            calibrator = LlrCalibrator.from_operating_point(0.5, 1.0)
        if is_sufficient:
            return self._create_background(n_features, calibrator)
        warning = (
            f"the encoder {source.name} is not calibrated, so no answer is confident. That needs "
            f"at least {self.min_subjects} subjects with two samples each, and there are "
            f"{repeated_count}: enroll again with more, or give a background of other subjects"
        )
        bounded = replace(calibrator, max_llr=self.max_uncalibrated_llr)
        return replace(self._create_background(n_features, bounded), warning=warning)

    def project_embeddings(
        self, background: ModalityBackground, item: SourceEmbeddings
    ) -> SourceEmbeddings:
        """Return `item` with this encoder's provisional embeddings as `background` gives them."""
        projection = background.model.projection
        projected = [
            create_embedding(projection, normalize_vectors(embedding.vectors[None]), np.empty(0))
            for embedding in self._list_embeddings(item)
        ]
        if self.encoder.source.modality == "voice":
            return item._replace(voice=next(iter(projected), None))
        faces = zip(item.faces, projected, strict=True)
        return item._replace(faces=[face._replace(embedding=new) for face, new in faces])

    def _list_embeddings(self, item: SourceEmbeddings) -> list[Embedding]:
        if self.encoder.source.modality == "voice":
            return [] if item.voice is None else [item.voice]
        return [face.embedding for face in item.faces]

    def _select_vector(self, item: SourceEmbeddings) -> Array | None:
        """Return the unit vector of a file's speech or main face, if it has one."""
        embeddings = self._list_embeddings(item)
        if not embeddings or (self.encoder.source.modality == "face" and not item.faces[0].is_main):
            return None
        return normalize_vectors(embeddings[0].vectors[0])

    def _create_background(self, n_features: int, calibrator: LlrCalibrator) -> ModalityBackground:
        projection = EmbeddingProjection.create_identity(n_features)
        backend = EmbeddingBackend(cast(Any, self.encoder), max_cohort_rank=0)
        return ModalityBackground(backend, EmbeddingModel(None, projection), calibrator)
