"""Exact nearest-neighbor search and classification."""

from mmcore.neighbors.classifier import KNeighborsClassifier
from mmcore.neighbors.search import knn

__all__ = ["KNeighborsClassifier", "knn"]
