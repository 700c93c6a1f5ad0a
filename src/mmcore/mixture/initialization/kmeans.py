"""k-means: bisection, Ward merging, k-means++ seeding and Lloyd's algorithm."""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from mmcore import _native
from mmcore._types import Array, Floats, Indices
from mmcore._validation import as_2d_array, check_choice, check_count, check_finite
from mmcore.mixture.buffers import check_buffer
from mmcore.mixture.e_step.accumulate import accumulate_hard_statistics
from mmcore.mixture.initialization.scaling import ScaledSubsample

MAX_LLOYD_ITERATIONS = 20


class _ClusterPartition:
    """Weighted points, permuted so that each cluster is a contiguous index range."""

    def __init__(self, points: Array, weights: Floats | float, max_iter: int, tol: float) -> None:
        n_points, d = points.shape
        # The rows are the features, the weights, the original indices and two scratch rows.
        self._workspace = np.empty((d + 4, n_points))
        self._axis = np.empty(d)
        for start in range(0, n_points, 1024):  # a blocked transpose is faster
            block = points[start : start + 1024]
            self._workspace[:d, start : start + len(block)] = block.T
        self._workspace[d] = weights
        self._indices: Floats = self._workspace[d + 1]
        self._indices[:] = np.arange(n_points)
        self._points, self._max_iter, self._tol = points, max_iter, tol

    def bisect_cluster(self, start: int, stop: int) -> tuple[int, float]:
        """Return the second half's start index, and the decrease in inertia (0 if not split)."""
        if not 0 <= start < stop <= len(self._indices):
            raise ValueError(
                f"[{start}, {stop}) must be a non-empty range of the {len(self._indices)} points"
            )
        return _native.kmeans.bisect_cluster(
            self._workspace, self._axis, start, stop, self._max_iter, self._tol
        )

    def bisect_greedily(self, n_clusters: int) -> tuple[Floats, Floats]:
        """Return the centroids and total weights of up to `n_clusters` clusters of the points."""
        if n_clusters < 1 or not len(self._points):
            raise ValueError(
                f"n_clusters ({n_clusters}) must be positive, and [0, {len(self._points)}) must be "
                "a non-empty range of points"
            )
        ranges = np.empty((n_clusters, 3), np.intp)
        n_clusters = _native.kmeans.bisect_greedily(
            self._workspace, self._axis, self._max_iter, self._tol, ranges, np.empty(n_clusters)
        )
        centroids, cluster_weights = np.zeros((n_clusters, len(self._axis))), np.zeros(n_clusters)
        points = np.asarray(self._points, np.float64)
        _native.kmeans.compute_centroids(
            points, self._workspace, ranges, centroids, cluster_weights
        )
        return centroids, cluster_weights

    def get_permutation(self) -> Indices:
        """Return the points' original indices, in cluster order."""
        return self._indices.astype(np.intp)


def run_bisecting_kmeans(points: Floats, weights: Floats, n_clusters: int) -> tuple[Floats, Floats]:
    """Return the centroids and total weights of up to `n_clusters` clusters.

    Each step takes the bisection that decreases the inertia most.
    """
    return _ClusterPartition(points, weights, max_iter=10, tol=5e-3).bisect_greedily(n_clusters)


def merge_clusters(centroids: Floats, cluster_weights: Floats, n_clusters: int) -> Floats:
    """Return at most `n_clusters` centroids, merged by Ward's criterion. Overwrites the inputs."""
    n_initial, d = centroids.shape
    check_buffer(centroids, "centroids", (n_initial, d))
    check_buffer(cluster_weights, "cluster_weights", (n_initial,))
    # The kernel marks a merged cluster by weight 0, and each merge needs two unmerged ones.
    if n_clusters < 1 or not cluster_weights.min() > 0:
        raise ValueError(
            f"n_clusters ({n_clusters}) and the minimum cluster weight ({cluster_weights.min()}) "
            "must be positive: rescale sample_weight"
        )
    nearest_clusters, costs = np.empty(n_initial, np.intp), np.empty(n_initial)
    _native.kmeans.merge_clusters(centroids, cluster_weights, n_clusters, nearest_clusters, costs)
    return centroids[cluster_weights > 0]


def run_lloyd(scaled: ScaledSubsample, centroids: Floats) -> Floats:
    """Run Lloyd's algorithm until an iteration decreases the inertia by at most 0.2%."""
    for _ in range(MAX_LLOYD_ITERATIONS):
        _, counts, first_order, second_order = accumulate_hard_statistics(
            scaled.dataset, centroids, full_moments=False
        )
        shifts = first_order / np.where(counts > 0, counts, 1)[:, None]
        centroids = centroids + shifts
        if (shifts * first_order).sum() <= 2e-3 * second_order.sum():
            break
    return centroids


def compute_vq_centroids(scaled: ScaledSubsample, n_clusters: int) -> Floats:
    """Bisect into more than `n_clusters` clusters, merge the closest, and run Lloyd's algorithm.

    Merging rejoins the true clusters that an early bisection divided.
    """
    if n_clusters == 1:
        return run_bisecting_kmeans(scaled.points, scaled.weights, 1)[0]
    n_initial = n_clusters + min(n_clusters, 64)
    centroids, cluster_weights = run_bisecting_kmeans(scaled.points, scaled.weights, n_initial)
    return run_lloyd(scaled, merge_clusters(centroids, cluster_weights, n_clusters))


def seed_kmeans_plusplus(
    scaled: ScaledSubsample, n_clusters: int, rng: np.random.Generator
) -> Floats:
    """Return up to `n_clusters` greedy k-means++ seeds."""
    points, weights = scaled.points, scaled.weights
    n_points, d = points.shape
    columns = np.ascontiguousarray(points.T)
    check_buffer(columns, "the transposed points", (d, n_points))
    check_buffer(weights, "weights", (n_points,))
    distances = np.full((3, n_points), np.inf)  # squared, to the nearest seed; then workspace
    seed_indices: list[int] = []
    while len(seed_indices) < n_clusters:
        cumulative = (weights * distances[0] if seed_indices else weights).cumsum()
        if cumulative[-1] == 0:
            break
        n_candidates = 2 + int(math.log(n_clusters)) if seed_indices else 1
        # Without the last element, every index is below n_points, even for NaN.
        candidates = cumulative[:-1].searchsorted(
            cumulative[-1] * rng.random(n_candidates), "right"
        )
        seed_indices.append(_native.kmeans.add_seed(columns, weights, candidates, distances))
    return points[seed_indices]


def compute_random_centroids(
    scaled: ScaledSubsample, method: str, n_clusters: int, rng: np.random.Generator
) -> Floats:
    """Return centroids by `method`, which is one of scikit-learn's `init_params`."""
    if method in ("kmeans", "k-means++"):
        centroids = seed_kmeans_plusplus(scaled, n_clusters, rng)
    else:
        probabilities = scaled.weights / scaled.weights.sum()
        n_draws = min(n_clusters, len(probabilities))
        centroids = rng.choice(scaled.points, n_draws, replace=False, p=probabilities)
    if method == "random":
        # Random responsibilities would make all components coincide, a saddle point where EM
        # stalls. Rows shrunk towards the mean partition the data into random cones instead.
        centroids = 0.01 * centroids + 0.99 * np.average(scaled.points, 0, scaled.weights)
    return centroids if method == "k-means++" else run_lloyd(scaled, centroids)


def vq(
    X: ArrayLike, levels: int, *, covariance_type: str = "diag"
) -> tuple[Floats, Floats, Indices]:
    """Quantize rows into cells by deterministic, recursive bisection.

    At each level, every cell is split along its principal axis and the two halves are refined by
    2-means. A cell whose rows are all equal is not split.

    Parameters
    ----------
    X : array_like of shape (n_samples, n_features)
        Finite rows.
    levels : int
        The depth of the bisection, which gives at most ``2 ** levels`` cells.
    covariance_type : {"diag", "full"}, default "diag"
        Whether to return variances or matrices.

    Returns
    -------
    means : ndarray of shape (n_cells, n_features)
    covariances : ndarray of shape (n_cells, n_features) or (n_cells, n_features, n_features)
        Of each cell's rows, divided by their count and with no floor.
    labels : ndarray of shape (n_samples,)
        Each row's cell index.

    Examples
    --------
    >>> means, variances, labels = vq([[0.0], [2.0], [10.0], [12.0]], levels=1)
    >>> means.ravel(), labels
    (array([ 1., 11.]), array([0, 0, 1, 1]))
    """
    points = as_2d_array(X, "X")
    if not -1e150 < float(points.min()) <= float(points.max()) < 1e150:
        check_finite(points, "X")
        raise ValueError("X holds values too large to square: rescale it")
    check_choice(covariance_type, "covariance_type", ("diag", "full"))
    partition = _ClusterPartition(points, 1.0, max_iter=100, tol=1e-4)
    boundaries = [0, len(points)]
    for _ in range(check_count(levels, "levels", 0)):
        splits = [partition.bisect_cluster(start, stop) for start, stop in pairwise(boundaries)]
        new_boundaries = [middle for middle, gain in splits if gain > 0]
        if not new_boundaries:
            break
        boundaries = sorted(boundaries + new_boundaries)

    permutation = partition.get_permutation()
    labels = np.empty(len(points), np.intp)
    means, covariances = [], []
    subscripts = "ni,nj->ij" if covariance_type == "full" else "ni,ni->i"
    for label, (start, stop) in enumerate(pairwise(boundaries)):
        labels[permutation[start:stop]] = label
        residuals = points[permutation[start:stop]].astype(np.float64, copy=False)
        means.append(residuals.mean(axis=0))
        residuals -= means[-1]
        covariances.append(np.einsum(subscripts, residuals, residuals) / len(residuals))
    return np.array(means), np.array(covariances), labels
