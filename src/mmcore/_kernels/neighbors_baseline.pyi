from mmcore._types import Array, Floats, Indices

MAX_TREE_FEATURES: int

def scan(
    train: Array, queries: Array, distances: Floats, indices: Indices, n_threads: int
) -> bool: ...

class KDTree:
    def __init__(self, train: Array, n_threads: int) -> None: ...
    def search(
        self, queries: Array, distances: Floats, indices: Indices, n_threads: int
    ) -> float: ...
