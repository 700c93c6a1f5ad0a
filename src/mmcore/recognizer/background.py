"""What is learned from a population, and how it turns media into likelihood ratios."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmcore._types import Floats
from mmcore.backends.embedding import EmbeddingBackend, EmbeddingModel
from mmcore.backends.templates import Embedding, Template, TemplateGallery
from mmcore.scoring.calibration import LlrCalibrator, ScoreSet

# Bounds the memory of the (n_probes, n_templates) temporaries.
_MAX_BATCH_TRIALS = 2**16
_MAX_BATCH_PROBES = 256


@dataclass(frozen=True, eq=False)
class ModalityBackground:
    """One modality's back end, with its trained model and calibration. It holds no subject's data.

    Attributes
    ----------
    backend : EmbeddingBackend
    model : EmbeddingModel
    calibrator : LlrCalibrator
    warning : str or None
        If training had too little data, how much is required. LLRs are then bounded.
    """

    backend: EmbeddingBackend
    model: EmbeddingModel
    calibrator: LlrCalibrator
    warning: str | None = None

    def represent_media(self, media: Any) -> Embedding | None:
        """Return the embedding of loaded media, or None if it has no usable content."""
        features = self.backend.extract_features(media)
        if features is None:
            return None
        return self.backend.compute_representation(self.model, features)

    def enroll_subject(
        self,
        embeddings: Sequence[Embedding],
        sessions: Sequence[str | None] | None = None,
        template: Template | None = None,
    ) -> Template:
        """Return the template of `embeddings` and their `sessions`, added to any `template`."""
        return self.backend.enroll_subject(self.model, embeddings, sessions, template)

    def build_gallery(self, templates: Sequence[Template]) -> TemplateGallery:
        """Join one or more templates. `TemplateGallery.list_templates` is the inverse."""
        return self.backend.build_gallery(self.model, templates)

    def compute_llrs(self, gallery: TemplateGallery, probes: Sequence[Embedding]) -> Floats:
        """Return natural-log likelihood ratios, (n_probes, n_templates).

        Each compares "the probe is this subject" with "it is an unknown subject on that device".
        """
        llrs = np.empty((len(probes), len(gallery)))
        batch_size = min(max(_MAX_BATCH_TRIALS // len(gallery), 1), _MAX_BATCH_PROBES)
        for start in range(0, len(probes), batch_size):
            batch = slice(start, start + batch_size)
            score_set = compute_score_set(self.backend, self.model, gallery, probes[batch])
            ranking_scores = self.backend.compute_ranking_scores(self.model, gallery, probes[batch])
            llrs[batch] = self.calibrator.compute_llrs(score_set, ranking_scores)
        return llrs

    def compare_embeddings(self, enrollment: Embedding, probes: Sequence[Embedding]) -> Floats:
        """Return the LLRs, (n_probes,), that each probe is of the subject of `enrollment`."""
        gallery = self.build_gallery([self.enroll_subject([enrollment])])
        return self.compute_llrs(gallery, probes)[:, 0]


@dataclass(frozen=True, eq=False)
class Background:
    """The backgrounds of a recipe's modalities. One that was not trained is None."""

    voice: ModalityBackground | None
    face: ModalityBackground | None


def compute_score_set(
    backend: EmbeddingBackend,
    model: EmbeddingModel,
    gallery: TemplateGallery,
    probes: Sequence[Embedding],
) -> ScoreSet:
    """Score `probes`, and collect the measures that calibration uses."""
    # The variance of a mean falls with the reciprocal of each count.
    counts = np.column_stack([gallery.sample_counts, gallery.session_counts])
    measures = [gallery.quality, 1 / counts]
    if (typical_cosine := getattr(backend.encoder, "typical_cosine", None)) is not None:
        measures.append(gallery.measure_diversity(typical_cosine)[:, None])
    return ScoreSet(
        backend.score_probes(model, gallery, probes),
        np.array([probe.quality for probe in probes]),
        np.hstack(measures),
        gallery.mean_cross_scores,
    )
