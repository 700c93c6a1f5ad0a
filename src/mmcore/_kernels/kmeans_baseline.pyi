from mmcore._types import Floats, Indices

def bisect_cluster(
    workspace: Floats, axis: Floats, start: int, stop: int, max_iter: int, tol: float
) -> tuple[int, float]: ...
def add_seed(points: Floats, weights: Floats, candidates: Indices, distances: Floats) -> int: ...
def merge_clusters(
    means: Floats,
    cluster_weights: Floats,
    n_clusters: int,
    nearest_clusters: Indices,
    costs: Floats,
) -> None: ...
def bisect_greedily(
    workspace: Floats, axis: Floats, max_iter: int, tol: float, ranges: Indices, gains: Floats
) -> int: ...
def compute_centroids(
    points: Floats, workspace: Floats, ranges: Indices, centroids: Floats, cluster_weights: Floats
) -> None: ...
