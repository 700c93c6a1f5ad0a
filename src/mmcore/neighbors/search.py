"""The functional interface to exact k-nearest-neighbor search."""

from numpy.typing import ArrayLike

from mmcore._types import Floats, Indices
from mmcore._validation import as_2d_array, check_count
from mmcore.neighbors.index import NeighborIndex


def knn(train: ArrayLike, queries: ArrayLike, k: int) -> tuple[Floats, Indices]:
    """Find the `k` nearest rows of `train` for each query.

    The result equals a float64 brute-force search, with ties broken by the lower index. It does
    not depend on the other queries, the thread count or the CPU.

    Parameters
    ----------
    train : array_like of shape (n_samples, n_features)
    queries : array_like of shape (n_queries, n_features)
    k : int
        From 1 to ``n_samples``.

    Returns
    -------
    distances : ndarray of shape (n_queries, k)
        Euclidean distances, in ascending order.
    indices : ndarray of shape (n_queries, k)
        The corresponding row indices of `train`.

    Examples
    --------
    >>> knn([[0, 0], [3, 4], [6, 8]], [[3, 4]], 2)
    (array([[0., 5.]]), array([[1, 0]]))
    """
    index, query_rows = NeighborIndex(train), as_2d_array(queries, "queries")
    return index.search(query_rows, check_count(k, "k"))
