"""The back end of every calibrated recipe: an encoder's vectors, compared by normalized cosine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.backends.protocol import AnyEncoder
from mmcore.backends.templates import (
    Embedding,
    Template,
    TemplateGallery,
    hash_sessions,
    quantize_vector,
)
from mmcore.scoring.projection import EmbeddingProjection, normalize_vectors


@dataclass(frozen=True, eq=False)
class EmbeddingModel:
    """What an `EmbeddingBackend` learns from a population.

    Attributes
    ----------
    encoder_parameters : object
        As returned by the encoder's `train_parameters`.
    projection : EmbeddingProjection
    """

    encoder_parameters: Any
    projection: EmbeddingProjection


@dataclass(frozen=True)
class EmbeddingBackend:
    """A `Backend` whose representation is an `Embedding` and whose template is a `Template`.

    Attributes
    ----------
    encoder : Encoder
    max_cohort_rank : int
        The most principal directions that score normalization keeps. 0 disables it.
    nuisance_rank : int
        This many directions are projected out because augmentation moves vectors along them.
    """

    encoder: AnyEncoder
    max_cohort_rank: int = 64
    nuisance_rank: int = 0

    def extract_features(self, media: Any) -> Any | None:
        """Return the encoder's features, or None if `media` has no usable content."""
        return self.encoder.extract_features(media)

    def measure_quality(self, features: Any) -> Floats:
        """Return the encoder's quality measures."""
        return self.encoder.measure_quality(features)

    def train_background(self, features: Sequence[Any], labels: Indices) -> EmbeddingModel:
        """Train the encoder and the projection on a population from one domain."""
        parameters = self.encoder.train_parameters(features, labels)
        vectors = np.array([self.encode_features(parameters, item)[0, 0] for item in features])
        domains = np.zeros_like(labels)
        projection = EmbeddingProjection.fit(vectors, labels, domains, self.max_cohort_rank)
        return EmbeddingModel(parameters, projection)

    def encode_features(self, encoder_parameters: Any, features: Any) -> Array:
        """Return the encoder's unit vectors, as float32 of shape (n_parts, n_views, n_features)."""
        vectors = self.encoder.compute_vectors(encoder_parameters, features)
        return normalize_vectors(np.array(vectors, ndmin=3)).astype(np.float32)

    def compute_representation(self, model: EmbeddingModel, features: Any) -> Embedding:
        """Encode and project one sample."""
        vectors = self.encode_features(model.encoder_parameters, features)
        return create_embedding(model.projection, vectors, self.measure_quality(features))

    def enroll_subject(
        self,
        model: EmbeddingModel,
        representations: Sequence[Embedding],
        sessions: Sequence[str | None] | None = None,
        template: Template | None = None,
    ) -> Template:
        """Average `representations`, and the samples of `template` if one is given."""
        if not representations:
            raise ValueError("representations must hold at least one embedding")
        sample_count = len(representations)
        vector_sum = np.sum([embedding.vectors[0] for embedding in representations], axis=0)
        quality_sum = np.sum([embedding.quality for embedding in representations], axis=0)
        session_hashes = hash_sessions(sessions or [None])
        if template is not None:
            sample_count += template.sample_count
            vector_sum = vector_sum + template.sample_count * template.step * template.codes
            quality_sum = quality_sum + template.sample_count * template.quality
            session_hashes = np.union1d(session_hashes, template.session_hashes)
        codes, step = quantize_vector(vector_sum / sample_count)
        direction = codes.astype(np.float32)
        score_scale = float(model.projection.compute_score_scales(direction))
        score_scale /= max(float(np.linalg.norm(direction)), 1.0)
        quality = quality_sum / sample_count
        return Template(codes, step, score_scale, sample_count, quality, session_hashes)

    def build_gallery(
        self, model: EmbeddingModel, templates: Sequence[Template]
    ) -> TemplateGallery:
        """Stack the templates."""
        return TemplateGallery.from_templates(templates)

    def score_probes(
        self, model: EmbeddingModel, gallery: TemplateGallery, probes: Sequence[Embedding]
    ) -> Floats:
        """Return the normalized cosines, (n_probes, n_templates), at each probe's best view."""
        vectors = np.concatenate([probe.vectors for probe in probes])
        scores = gallery.multiply_vectors(vectors)
        scores *= model.projection.compute_score_scales(vectors)[:, None]
        starts = np.cumsum([0, *(len(probe.vectors) for probe in probes[:-1])])
        return np.maximum.reduceat(scores, starts, axis=0)

    def compute_ranking_scores(
        self, model: EmbeddingModel, gallery: TemplateGallery, probes: Sequence[Embedding]
    ) -> Floats | None:
        """Return closed-set scores, (n_probes, n_templates), of each probe's first view.

        The result is None for one template, or if the encoder has no `compute_ranking_weights`.
        """
        compute_weights = getattr(self.encoder, "compute_ranking_weights", None)
        if compute_weights is None or len(gallery) == 1:
            return None
        return gallery.compute_weighted_cosines(
            np.array([probe.vectors[0] for probe in probes], np.float32),
            np.array([compute_weights(model.encoder_parameters, p.quality) for p in probes]),
        )


def create_embedding(projection: EmbeddingProjection, vectors: Array, quality: Floats) -> Embedding:
    """Project the result of `EmbeddingBackend.encode_features`, and average over its parts.

    The mean is not renormalized, so a long sample's expected score is that of its parts.
    """
    domain_match = projection.measure_domain_match(vectors[:, 0].mean(axis=0))
    projected = projection.project_vectors(vectors.reshape(-1, vectors.shape[2]))
    return Embedding(
        projected.reshape(vectors.shape).mean(axis=0), np.append(quality, domain_match)
    )
