"""Selects the fastest exact search algorithm. All of them return identical results."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mmcore import _native
from mmcore._types import Array, Floats, Indices
from mmcore._validation import as_2d_array, check_finite

if TYPE_CHECKING:
    from mmcore._native import KDTree

_TRIAL_QUERY_COUNT = 16
_SUBSAMPLE_STRIDE = 17
_MIN_K_FOR_RADIUS_ESTIMATE = 20


class NeighborIndex:
    """A search index that builds a k-d tree once the accumulated scan cost justifies it.

    `train`, of shape (n_samples, n_features), is not copied, and must not change afterwards.
    """

    def __init__(self, train: ArrayLike) -> None:
        self.rows = as_2d_array(train, "train")
        self._tree: KDTree | None = None
        self._total_scan_cost = 0.0

    def search(self, queries: Array, k: int) -> tuple[Floats, Indices]:
        """Return the distances and indices of each query's `k` nearest rows."""
        n_samples, n_features = self.rows.shape
        if queries.shape[1] != n_features:
            raise ValueError(f"train has {n_features} features, but queries has {queries.shape[1]}")
        if k > n_samples:
            raise ValueError(f"{k} neighbors were requested, but there are {n_samples} sample(s)")
        if self._should_use_tree(queries, k):
            return _search_with_estimated_radius(self.rows, self._tree, queries, k)
        is_large_scan = len(queries) >= 16 and len(queries) * self.rows.size > 1e7
        if is_large_scan and _has_many_duplicates(self.rows):
            check_finite(self.rows, "train")
            retained_indices = _drop_excess_duplicates(self.rows, k)
            distances, indices = _search_with_estimated_radius(
                self.rows[retained_indices], None, queries, k
            )
            return distances, retained_indices[indices]
        return _search_with_estimated_radius(self.rows, None, queries, k)

    def _should_use_tree(self, queries: Array, k: int) -> bool:
        """Compare the estimated scan time with a trial tree search, building the tree if needed.

        A trial is necessary because pruning depends on the data. Costs are in nanoseconds.
        """
        n_samples, n_features = self.rows.shape
        if n_samples < max(128, 16 * k) or n_features > _native.neighbors.MAX_TREE_FEATURES:
            return False
        query_cost = n_samples * (0.1 + 0.012 * n_features) + 30 * k * math.log(n_samples / k)
        scan_cost = n_samples * (4 + n_features / 2) + len(queries) * query_cost
        self._total_scan_cost += scan_cost
        if self._tree is None:
            build_cost = 6 * n_samples * math.log2(n_samples)
            if self._total_scan_cost < build_cost * max(1.5, n_features / 3):
                return False
            check_finite(self.rows, "train")
            self._tree = _native.neighbors.KDTree(self.rows, _native.get_thread_count())
        check_finite(queries, "queries")
        if len(queries) <= _TRIAL_QUERY_COUNT:
            return True
        trial_queries = queries[:: len(queries) // _TRIAL_QUERY_COUNT]
        results = _allocate_results(len(trial_queries), k, np.inf)
        n_distances = self._tree.search(trial_queries, *results, _native.get_thread_count())
        tree_cost = n_distances / len(trial_queries) * len(queries) * (4 + n_features / 3)
        return bool(tree_cost < scan_cost)


def _allocate_results(n_queries: int, k: int, radii: Floats | float) -> tuple[Floats, Indices]:
    """Return the kernel's output buffers, with the search radii in the last distance column."""
    distances = np.empty((n_queries, k))
    distances[:, -1] = radii
    return distances, np.zeros((n_queries, k), dtype=np.intp)


def _search_within_radius(
    rows: Array, tree: "KDTree | None", queries: Array, k: int, radii: Floats | float
) -> tuple[Floats, Indices]:
    """Search within `radii`. The last distance is NaN where fewer than `k` rows are in range."""
    results = _allocate_results(len(queries), k, radii)
    if tree is not None:
        tree.search(queries, *results, _native.get_thread_count())
    elif not _native.neighbors.scan(rows, queries, *results, _native.get_thread_count()):
        check_finite(queries, "queries")
        check_finite(rows, "train")
    return results


def _search_with_estimated_radius(
    rows: Array, tree: "KDTree | None", queries: Array, k: int
) -> tuple[Floats, Indices]:
    """Search; for a large `k`, within radii that are estimated from a subsample of `rows`.

    An initial radius avoids most top-k insertions. Queries whose radius is too small are repeated
    with an infinite one.
    """
    subsample, expected_rank = rows[::_SUBSAMPLE_STRIDE], k / _SUBSAMPLE_STRIDE
    rank = math.ceil(expected_rank + 3 * math.sqrt(expected_rank))
    # With a tree, estimating the radii costs more than it saves unless k is large.
    max_subsample_size = len(rows) if tree is None else 8 * k
    if (
        k < _MIN_K_FOR_RADIUS_ESTIMATE
        or len(queries) < 16
        or not 2 * rank <= len(subsample) <= max_subsample_size
    ):
        return _search_within_radius(rows, tree, queries, k, np.inf)
    check_finite(rows, "train")
    radii = _search_with_estimated_radius(subsample, None, queries, rank)[0][:, -1]
    distances, indices = _search_within_radius(rows, tree, queries, k, radii)
    is_incomplete = np.isnan(distances[:, -1])
    if is_incomplete.any():
        distances[is_incomplete], indices[is_incomplete] = _search_within_radius(
            rows, tree, queries[is_incomplete], k, np.inf
        )
    return distances, indices


def _has_many_duplicates(rows: Array) -> bool:
    """Return whether over 10% of a subsample are duplicates, which the filter cannot prune."""
    subsample = rows[:: max(1, len(rows) // 64)]
    return len({row.tobytes() for row in subsample}) < 0.9 * len(subsample)


def _drop_excess_duplicates(rows: Array, k: int) -> Indices:
    """Return the indices of the rows with fewer than `k` earlier duplicates in their block."""
    is_retained = np.ones(len(rows), dtype=bool)
    block_size = max(4 * k, 2**21 // rows.shape[1] // 4)
    for start in range(0, len(rows), block_size):
        block = np.ascontiguousarray(rows[start : start + block_size])
        keys = block.view(f"V{block[0].nbytes}")[:, 0]
        order = np.argsort(keys, kind="stable")
        sorted_block = block[order]
        is_retained[start + order[k:]] = (sorted_block[k:] != sorted_block[:-k]).any(axis=1)
    return np.flatnonzero(is_retained)
