"""Embeddings, and the compact templates and galleries that are enrolled from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats, Indices

_MAX_CODE = 127
_TINY = 1e-12
# Codes are converted to float32 in blocks of this many values, which stay in the cache.
_BLOCK_VALUES = 2**18


@dataclass(frozen=True, eq=False)
class Embedding:
    """The representation of one sample.

    Attributes
    ----------
    vectors : float32 ndarray of shape (n_views, n_features)
        Projected, with a length of at most 1. The first view is enrolled, and a probe's score is
        the highest over its views.
    quality : ndarray of shape (n_measures,)
        The encoder's quality measures, followed by the domain match.
    """

    vectors: Array
    quality: Floats


def pool_embeddings(embeddings: Sequence[Embedding]) -> Embedding:
    """Average the embeddings of one subject's correlated samples, such as a video's frames."""
    return Embedding(
        np.mean([embedding.vectors for embedding in embeddings], axis=0),
        np.mean([embedding.quality for embedding in embeddings], axis=0),
    )


@dataclass(frozen=True, eq=False)
class Template:
    """One subject's mean embedding and enrollment summary. More samples can be added to it.

    Attributes
    ----------
    codes : int8 ndarray of shape (n_features,)
    step : float
        ``step * codes`` is the mean of the enrolled vectors.
    score_scale : float
        ``score_scale * codes`` is the vector that probes are multiplied by.
    sample_count : int
    quality : ndarray of shape (n_measures,)
        The mean over the enrolled samples.
    session_hashes : int64 ndarray of shape (n_sessions,)
    """

    codes: Array
    step: float
    score_scale: float
    sample_count: int
    quality: Floats
    session_hashes: Array

    @property
    def session_count(self) -> int:
        """The number of distinct sessions. All samples without a session count as one."""
        return len(self.session_hashes)


def quantize_vector(vector: Array) -> tuple[Array, float]:
    """Return int8 codes and the step whose product approximates `vector`."""
    step = float(np.abs(vector).max()) / _MAX_CODE or 1.0
    return np.rint(vector / step).astype(np.int8), step


def hash_sessions(sessions: Sequence[str | None]) -> Array:
    """Return the sorted, distinct 64-bit hashes of session names."""
    names = [(session or "").encode(errors="surrogatepass") for session in sessions]
    digests = b"".join(blake2b(name, digest_size=8).digest() for name in names)
    return np.unique(np.frombuffer(digests, "<i8"))


@dataclass(frozen=True, eq=False)
class TemplateGallery:
    """The fields of `Template`, stacked along a first axis of length n_templates.

    `session_hashes` is concatenated instead, and `session_counts` holds each template's length.
    """

    codes: Array
    steps: Floats
    score_scales: Floats
    sample_counts: Indices
    quality: Floats
    session_counts: Indices
    session_hashes: Array

    @classmethod
    def from_templates(cls, templates: Sequence[Template]) -> Self:
        """Stack one or more templates."""
        return cls(
            np.array([template.codes for template in templates]),
            np.array([template.step for template in templates]),
            np.array([template.score_scale for template in templates]),
            np.array([template.sample_count for template in templates]),
            np.array([template.quality for template in templates]),
            np.array([template.session_count for template in templates]),
            np.concatenate([template.session_hashes for template in templates]),
        )

    def __len__(self) -> int:
        return len(self.codes)

    def list_templates(self) -> list[Template]:
        """Return the templates, as views. To edit a gallery, edit this list and stack it again."""
        stops = np.cumsum(self.session_counts).tolist()
        fields = zip(
            self.codes,
            self.steps.tolist(),
            self.score_scales.tolist(),
            self.sample_counts.tolist(),
            self.quality,
            [self.session_hashes[a:b] for a, b in zip([0, *stops], stops, strict=False)],
            strict=True,
        )
        return [Template(*values) for values in fields]

    def multiply_vectors(self, vectors: Array) -> Floats:
        """Return the products of (n_vectors, n_features) with the templates' scoring vectors."""
        products = np.empty((len(vectors), len(self)))
        vectors = vectors.astype(np.float32, copy=False)
        for block in self._list_blocks():
            products[:, block] = vectors @ self.codes[block].astype(np.float32).T
        products *= self.score_scales
        return products

    def compute_weighted_cosines(self, vectors: Array, weights: Array) -> Floats:
        """Return the cosines, (n_vectors, n_templates), under each vector's own feature weights.

        Both arguments are float32 of shape (n_vectors, n_features). A cosine is multiplied by its
        vector's unweighted length, as in `multiply_vectors`.
        """
        weighted = vectors * weights
        squared_scales = np.vecdot(vectors, vectors) / np.vecdot(weighted, vectors).clip(_TINY)
        weighted *= np.sqrt(squared_scales)[:, None]
        cosines = np.empty((len(vectors), len(self)))
        for block in self._list_blocks():
            codes = self.codes[block].astype(np.float32)
            products = weighted @ codes.T
            codes *= codes
            cosines[:, block] = products / np.sqrt(weights @ codes.T).clip(_TINY)
        return cosines

    @cached_property
    def mean_cross_scores(self) -> Floats:
        """Each template's mean score against the other templates, or 0 if there are none."""
        total = np.zeros(self.codes.shape[1], np.float32)
        for block in self._list_blocks():
            codes = self.codes[block].astype(np.float32)
            total += self.score_scales[block].astype(np.float32) @ codes
        self_scores = self._squared_code_norms * self.score_scales**2
        sums: Floats = self.multiply_vectors(total[None])[0] - self_scores
        return sums / max(len(self) - 1, 1)

    def measure_diversity(self, typical_cosine: float) -> Floats:
        """Return how far the mean cosine between a template's samples is below `typical_cosine`.

        This is shrunk by ``1 - 1 / sample_count``, so it is 0 for one sample, as for near copies.
        """
        reciprocals = 1 / self.sample_counts
        squared_norms = self.steps**2 * self._squared_code_norms
        return np.maximum(reciprocals + (1 - reciprocals) * typical_cosine - squared_norms, 0)

    @cached_property
    def _squared_code_norms(self) -> Floats:
        blocks = (self.codes[block].astype(np.float32) for block in self._list_blocks())
        return np.concatenate([np.vecdot(codes, codes) for codes in blocks], dtype=np.float64)

    def _list_blocks(self) -> list[slice]:
        row_count = max(_BLOCK_VALUES // self.codes.shape[1], 1)
        return [slice(start, start + row_count) for start in range(0, len(self), row_count)]
