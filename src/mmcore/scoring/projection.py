"""Centering, domain removal and cohort normalization of embeddings, from aggregate statistics."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats, Indices
from mmcore.pca import PCA
from mmcore.scoring.cosine import compute_class_means

# A mean or a principal direction summarizes at least this many subjects, so it is not a template.
MIN_SUBJECTS_PER_STATISTIC = 4
_MAX_NUISANCE_SAMPLES = 1000
_MIN_NORM = 1e-12
_MIN_SINGULAR_VALUE = 1e-3
# A domain whose mean has a squared length well below this is too indistinct to be matched.
_DOMAIN_RIDGE = 0.02


def normalize_vectors(vectors: Array) -> Array:
    """Scale the last axis to unit length. A zero vector stays zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, _MIN_NORM))


@dataclass(frozen=True, eq=False)
class EmbeddingProjection:
    """Maps unit embeddings to the space in which they are compared.

    Subjects who share a microphone or a camera (a domain) share an offset, which looks like a
    shared identity. The offsets of the training domains are projected out.

    Attributes
    ----------
    mean : float32 ndarray of shape (n_features,)
        The mean of the training domains' means.
    domain_offsets : float32 ndarray of shape (n_domains, n_features)
        Each domain's mean, less `mean`.
    cohort_basis : float16 ndarray of shape (rank, n_features)
        The principal directions of the projected subjects, each times its standard deviation, in
        units where the remaining directions have variance 1.
    nuisance_basis : float32 ndarray of shape (n_directions, n_features), or None
        The directions in which distortions move an embedding most. They are projected out too.
    ridge : float
        A direction in which the offsets have this sum of squares is only half removed. A weak
        offset is mostly its subjects' own mean, and removing that would lower their scores.
    """

    mean: Array
    domain_offsets: Array
    cohort_basis: Array
    nuisance_basis: Array | None = None
    ridge: float = 0.0

    @classmethod
    def create_identity(cls, n_features: int) -> Self:
        """Return the projection under which a score is the plain cosine."""
        empty = np.empty((0, n_features), np.float32)
        return cls(np.zeros(n_features, np.float32), empty, empty.astype(np.float16))

    @classmethod
    def fit(
        cls,
        vectors: Array,
        labels: Indices,
        domains: Indices,
        max_rank: int,
        nuisance_basis: Array | None = None,
        ridge: float = 0.0,
    ) -> Self:
        """Fit to unit `vectors`, (n_samples, n_features), with each one's subject and domain."""
        subject_means, domain_means = _compute_means(vectors, labels, domains)
        identity = cls.create_identity(vectors.shape[1])
        if not len(domain_means):
            return identity
        mean = domain_means.mean(axis=0)
        offsets = domain_means - mean if len(domain_means) > 1 else identity.domain_offsets
        centered = cls(mean, offsets, identity.cohort_basis, nuisance_basis, ridge)
        rank = min(max_rank, len(subject_means) // MIN_SUBJECTS_PER_STATISTIC, len(mean) // 2)
        if not rank:
            return centered
        pca = PCA(rank).fit(centered.project_vectors(subject_means))
        excess = np.maximum(pca.explained_variance_ / max(pca.noise_variance_, _MIN_NORM) - 1, 0)
        basis = np.sqrt(excess.clip(max=len(mean)))[:, None] * pca.components_
        return replace(centered, cohort_basis=basis.astype(np.float16))

    def add_domains(self, vectors: Array, labels: Indices, domains: Indices) -> Self:
        """Return a copy that also removes the offsets of new domains. Arguments are as in `fit`."""
        offsets = _compute_means(vectors, labels, domains)[1] - self.mean
        return replace(self, domain_offsets=np.vstack([self.domain_offsets, offsets]))

    def project_vectors(self, vectors: Array) -> Array:
        """Center unit `vectors`, (..., n_features), project the offsets out, and renormalize."""
        centered = vectors - self.mean
        return normalize_vectors(centered - centered @ self._removed_basis.T @ self._removed_basis)

    def measure_domain_match(self, vector: Array) -> float:
        """Return the largest fraction, from 0 to 1, of a domain's mean that a unit vector holds.

        Near 0, the sample is from an unknown domain, whose offset remains in its scores.
        """
        return float((self._domain_regression @ vector).max(initial=0).clip(max=1))

    def compute_score_scales(self, vectors: Array) -> Floats:
        """Return the factor by which each projected vector's scores are normalized.

        The product of two factors divides a cosine by the geometric mean of the standard deviations
        of both vectors' cohort scores. That is symmetric normalization (S-norm) without the cohort.
        """
        directions = normalize_vectors(vectors) @ self._float_cohort_basis.T
        return np.asarray((1 + np.vecdot(directions, directions)) ** -0.25, dtype=np.float64)

    @cached_property
    def _removed_basis(self) -> Array:
        directions = self.domain_offsets
        if self.nuisance_basis is not None:
            directions = np.vstack([directions, self.nuisance_basis])
        _, singular_values, basis = np.linalg.svd(directions, full_matrices=False)
        is_used = singular_values > _MIN_SINGULAR_VALUE
        gains = (1 + self.ridge / singular_values[is_used] ** 2) ** -0.5
        return np.asarray(gains[:, None] * basis[is_used], dtype=np.float32)

    @cached_property
    def _domain_regression(self) -> Array:
        """Maps a vector to its ridge regression coefficients on the domains' means."""
        means = self.domain_offsets + self.mean
        gram = means @ means.T + _DOMAIN_RIDGE * np.eye(len(means))
        return np.asarray(np.linalg.solve(gram, means), dtype=np.float32)

    @cached_property
    def _float_cohort_basis(self) -> Array:
        return self.cohort_basis.astype(np.float32)


def train_nuisance_basis(differences: Array, rank: int) -> Array | None:
    """Return the leading directions of distorted less original vectors, or None if too few."""
    rank = min(rank, min(differences.shape) // MIN_SUBJECTS_PER_STATISTIC)
    if not rank:
        return None
    differences = differences[:: -(-len(differences) // _MAX_NUISANCE_SAMPLES)]
    # The mean difference is a nuisance too, so the differences are not centered.
    weights = np.linalg.eigh(differences @ differences.T)[1][:, -rank:]
    return normalize_vectors(weights.T @ differences).astype(np.float32)


def _compute_means(vectors: Array, labels: Indices, domains: Indices) -> tuple[Array, Array]:
    """Return the mean of each subject, and of each domain that has enough subjects."""
    _, first_indices, labels = np.unique(labels, return_index=True, return_inverse=True)
    subject_means = compute_class_means(vectors, labels)
    _, subject_domains, counts = np.unique(
        domains[first_indices], return_inverse=True, return_counts=True
    )
    domain_means = compute_class_means(subject_means, subject_domains).astype(np.float32)
    return subject_means, domain_means[counts >= MIN_SUBJECTS_PER_STATISTIC]
