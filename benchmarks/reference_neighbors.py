"""NumPy reference implementations of the k-nearest-neighbor search."""

import numpy as np


def search_knn_direct(train, queries, k):
    """Compute every distance from float64 differences. Ties go to the lower index."""
    train = np.ascontiguousarray(train, dtype=np.float64)
    distances, indices = [], []
    for query in np.asarray(queries, dtype=np.float64):
        all_distances = np.sqrt(((train - query) ** 2).sum(axis=1))
        indices.append(np.argsort(all_distances, kind="stable")[:k])
        distances.append(all_distances[indices[-1]])
    return np.array(distances), np.array(indices)


def search_knn_gemm(train, queries, k):
    """Use one matrix product per block of queries: fast, but inexact far from the origin."""
    half_norms = np.einsum("ij,ij->i", train, train) / 2
    block_size = max(64, 2**21 // len(train))
    distances, indices = [], []
    for start in range(0, len(queries), block_size):
        block = queries[start : start + block_size]
        scores = block @ train.T
        np.subtract(half_norms, scores, out=scores)
        nearest = np.argpartition(scores, k - 1, axis=1)[:, :k]
        squared_distances = (
            2 * np.take_along_axis(scores, nearest, axis=1) + (block**2).sum(axis=1)[:, None]
        )
        order = np.argsort(squared_distances, axis=1)
        distances.append(np.sqrt(np.take_along_axis(squared_distances, order, axis=1).clip(0)))
        indices.append(np.take_along_axis(nearest, order, axis=1))
    return np.concatenate(distances), np.concatenate(indices)
