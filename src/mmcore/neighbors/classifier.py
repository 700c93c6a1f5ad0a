"""Classification by the majority vote of the nearest neighbors."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._estimator import Estimator, as_labels, check_label_types
from mmcore._types import Array, Floats, Indices
from mmcore._validation import as_2d_array, as_finite_array, check_count, check_finite
from mmcore.neighbors.index import NeighborIndex

_MAX_VOTE_COUNTS_PER_BLOCK = 2**18


class KNeighborsClassifier(Estimator):
    """Classify each query by the majority vote of its nearest training rows, as in `knn`.

    A tie goes to the tied class with the nearest neighbor, regardless of the label order.

    Parameters
    ----------
    n_neighbors : int, default 5

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The distinct labels, sorted.
    rows_ : ndarray of shape (n_samples, n_features)
        A read-only copy of the training rows. To change them, assign a new array.
    row_classes_ : ndarray of shape (n_samples,)
        The index of each training row's label in `classes_`.

    Examples
    --------
    >>> KNeighborsClassifier(3).fit([[0], [1], [5], [6]], list("aabb")).predict([[4]])
    array(['b'], dtype='<U1')
    """

    _kind = "classifier"
    _metadata: ClassVar[dict[str, tuple[str, ...]]] = {"score": ("sample_weight",)}
    _index: NeighborIndex | None = None
    rows_: Array
    classes_: Array
    row_classes_: Indices

    def __init__(self, n_neighbors: int = 5) -> None:
        self.n_neighbors = n_neighbors

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store the rows `X`, of shape (n_samples, n_features), and their labels `y`."""
        check_count(self.n_neighbors, "n_neighbors")
        rows = as_2d_array(X, "X")
        check_finite(rows, "X")
        classes, row_classes = np.unique(as_labels(y, len(rows)), return_inverse=True)
        self.classes_, self.row_classes_ = classes, row_classes
        self._set_rows(rows)
        self._record_features(X, rows.shape[1])
        return self

    def kneighbors(self, X: ArrayLike, n_neighbors: int | None = None) -> tuple[Floats, Indices]:
        """Return distances and row indices, each of shape (n_queries, n_neighbors)."""
        queries = as_2d_array(X, "X")
        self._check_features(X, queries.shape[1])
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        return self._get_index().search(queries, check_count(k, "n_neighbors"))

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return each class's fraction of the votes, of shape (n_queries, n_classes).

        Where ``argmax`` would break a tie differently from `predict`, the probability of the
        predicted class is raised by one ulp.
        """
        neighbor_labels = self._get_neighbor_labels(X)
        vote_counts = _count_votes(neighbor_labels, len(self.classes_))
        probabilities = vote_counts / float(neighbor_labels.shape[1])
        majority_classes = _select_majority_class(neighbor_labels, vote_counts)
        tied = np.flatnonzero(vote_counts.argmax(axis=1) != majority_classes)
        tied_entries = tied, majority_classes[tied]
        probabilities[tied_entries] = np.nextafter(probabilities[tied_entries], 1)
        return probabilities

    def predict(self, X: ArrayLike) -> Array:
        """Return the majority label of each query, of shape (n_queries,)."""
        neighbor_labels = self._get_neighbor_labels(X)
        n_classes = len(self.classes_)
        n_blocks = 1 + len(neighbor_labels) * n_classes // _MAX_VOTE_COUNTS_PER_BLOCK
        blocks = np.array_split(neighbor_labels, n_blocks)
        majority_classes = [
            _select_majority_class(block, _count_votes(block, n_classes)) for block in blocks
        ]
        return self.classes_[np.concatenate(majority_classes)]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on `X` and `y`, weighted by `sample_weight` (n_samples,)."""
        predicted = self.predict(X)
        labels = as_labels(y, len(predicted))
        check_label_types(labels, self.classes_)
        if sample_weight is not None:
            sample_weight = as_finite_array(sample_weight, "sample_weight", predicted.shape)
            if sample_weight.min() < 0 or not sample_weight.any():
                raise ValueError("sample_weight must be non-negative with a positive sum")
        return float(np.average(predicted == labels, weights=sample_weight))

    def __getstate__(self) -> dict[str, Any]:
        """Omit the search index, which is rebuilt from `rows_` on demand."""
        return {name: value for name, value in vars(self).items() if name != "_index"}

    def _check_fitted(self) -> None:
        """Also convert assigned attributes to arrays, and check that their shapes agree."""
        super()._check_fitted()
        rows = as_2d_array(self.rows_, "rows_")
        classes, row_classes = np.asarray(self.classes_), np.asarray(self.row_classes_)
        if rows.shape[1] != check_count(self.n_features_in_, "n_features_in_"):
            raise ValueError(
                f"rows_ has {rows.shape[1]} features, but n_features_in_ is {self.n_features_in_}"
            )
        if classes.ndim != 1:
            raise ValueError(f"classes_ must have shape (n_classes,), not {classes.shape}")
        if row_classes.shape != (len(rows),) or row_classes.dtype.kind != "i":
            raise ValueError(
                f"row_classes_ must hold one signed integer for each of the {len(rows)} rows of "
                f"rows_, but has shape {row_classes.shape} and dtype {row_classes.dtype}"
            )
        self.rows_, self.classes_, self.row_classes_ = rows, classes, row_classes

    def _set_rows(self, rows: Array) -> NeighborIndex:
        """Store a read-only copy of `rows`, and return a new index over it.

        The index may copy the rows into a k-d tree, which an in-place change would leave stale.
        `rows_` is a view, because NumPy refuses to make a view of a read-only array writable.
        """
        read_only_rows = np.array(rows, order="C")
        read_only_rows.flags.writeable = False
        index = NeighborIndex(read_only_rows)
        self.rows_, self._index = read_only_rows.view(), index
        return index

    def _get_index(self) -> NeighborIndex:
        """Return the index over `rows_`, rebuilding it if `rows_` was assigned or loaded."""
        index, rows = self._index, self.rows_
        if index is not None and _is_identical_view(rows, index.rows):
            return index
        check_finite(rows, "rows_")
        return self._set_rows(rows)

    def _get_neighbor_labels(self, X: ArrayLike) -> Indices:
        """Return each neighbor's class index, of shape (n_queries, n_neighbors), nearest first."""
        _, indices = self.kneighbors(X)
        neighbor_labels = self.row_classes_[indices]
        if neighbor_labels.min() < 0 or neighbor_labels.max() >= len(self.classes_):
            raise ValueError(
                f"row_classes_ must hold indices of classes_, from 0 to {len(self.classes_) - 1}"
            )
        return neighbor_labels


def _is_identical_view(view: Array, base: Array) -> bool:
    """Return whether `view` shows all of `base`, with the same shape, strides and dtype."""
    has_same_layout = view.shape == base.shape and view.strides == base.strides
    return view.base is base and has_same_layout and view.dtype == base.dtype


def _count_votes(neighbor_labels: Indices, n_classes: int) -> Indices:
    """Return the vote counts, of shape (n_queries, n_classes)."""
    flat_indices = neighbor_labels + n_classes * np.arange(len(neighbor_labels))[:, None]
    return np.bincount(flat_indices.ravel(), minlength=len(neighbor_labels) * n_classes).reshape(
        -1, n_classes
    )


def _select_majority_class(neighbor_labels: Indices, vote_counts: Indices) -> Indices:
    """Return each query's majority class index. The nearest neighbor breaks a tie."""
    neighbor_vote_counts = np.take_along_axis(vote_counts, neighbor_labels, axis=1)
    majority_classes: Indices = neighbor_labels[
        np.arange(len(neighbor_labels)), neighbor_vote_counts.argmax(axis=1)
    ]
    return majority_classes
