"""Cosine scoring of unit vectors."""

import numpy as np

from mmcore._types import Floats, Indices
from mmcore.neighbors import knn


def compute_class_means(vectors: Floats, labels: Indices) -> Floats:
    """Return the mean vector of each label from 0 to the largest, (n_classes, n_features)."""
    return np.array([vectors[labels == label].mean(axis=0) for label in range(labels.max() + 1)])


def score_nearest_neighbor(enrollment: Floats, labels: Indices, probes: Floats) -> Floats:
    """Return each probe's highest cosine to a vector of each class, (n_probes, n_classes)."""
    classes = range(labels.max() + 1)
    distances = np.hstack([knn(enrollment[labels == label], probes, 1)[0] for label in classes])
    return 1 - distances**2 / 2


def score_class_means(enrollment: Floats, labels: Indices, probes: Floats) -> Floats:
    """Return each probe's mean cosine to the vectors of each class, (n_probes, n_classes)."""
    return probes @ compute_class_means(enrollment, labels).T
