"""`knn`, compared with the fastest peers. Every peer's time includes building its index."""

import time
from _thread import interrupt_main
from functools import partial
from threading import Timer

import faiss
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pykdtree.kdtree import KDTree
from reference_neighbors import search_knn_direct, search_knn_gemm
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

from mmcore import knn


def generate_problem(n_samples, n_queries, n_features, dtype=np.float64):
    rows = np.random.default_rng(0).standard_normal((n_samples + n_queries, n_features), dtype)
    return rows[:n_samples], rows[n_samples:]


def create_estimator_runner(estimator_class, train, queries, k, **options):
    return lambda: estimator_class(n_neighbors=k, **options).fit(train).kneighbors(queries)


def assert_exact_neighbors(output, train, queries, k):
    """Check about 20 evenly spaced queries against the direct search, since peers are inexact."""
    subset = slice(None, None, max(1, len(queries) // 20))
    distances, indices = output
    expected_distances, expected_indices = search_knn_direct(train, queries[subset], k)
    assert_array_equal(indices[subset], expected_indices)
    assert_allclose(distances[subset], expected_distances, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("size", [(100_000, 10_000, 32), (20_000, 5_000, 128)], ids=str)
def test_high_dimensional(compare_speed, size, dtype):
    intel_class = pytest.importorskip("sklearnex.neighbors").NearestNeighbors
    problem = (*generate_problem(*size, dtype), 10)
    train, queries, k = problem
    peers = {"sklearnex": create_estimator_runner(intel_class, *problem, algorithm="brute")}
    if dtype == "float64":
        peers["scikit-learn"] = create_estimator_runner(NearestNeighbors, *problem)
        targets = {"sklearnex": 4, "scikit-learn": 5 if size[2] == 32 else 4}
    else:
        peers["faiss"] = partial(faiss.knn, queries, train, k)
        targets = dict.fromkeys(peers, 2.5)
    outputs = compare_speed(
        "knn, {:,} x {:,} in {}-D, {}".format(*size, dtype),
        partial(knn, *problem),
        peers,
        targets=targets,
        flops=2 * np.prod(size, dtype=float),
        n_rounds=2,
    )
    assert_allclose(outputs["mmcore"][0], outputs["sklearnex"][0], rtol=1e-5)
    assert_exact_neighbors(outputs["mmcore"], *problem)


def test_low_dimensional(compare_speed):
    train, queries = generate_problem(100_000, 10_000, 3)
    outputs = compare_speed(
        "knn, 100,000 x 10,000 in 3-D",
        partial(knn, train, queries, 10),
        {
            "SciPy": lambda: cKDTree(train).query(queries, 10, workers=-1),
            "pykdtree": lambda: KDTree(train).query(queries, 10),
        },
        targets={"SciPy": 1 / 1.3},
    )
    assert_allclose(outputs["mmcore"][0], outputs["SciPy"][0], rtol=1e-12)
    assert_array_equal(outputs["mmcore"][1], outputs["SciPy"][1])


def test_small_input(compare_speed):
    problem = (*generate_problem(60, 40, 20), 10)
    outputs = compare_speed(
        "knn, 60 x 40 in 20-D",
        partial(knn, *problem),
        {
            "scikit-learn": create_estimator_runner(NearestNeighbors, *problem),
            "NumPy": partial(search_knn_gemm, *problem),
        },
        targets={"scikit-learn": 10, "NumPy": 1},
    )
    assert_exact_neighbors(outputs["mmcore"], *problem)


def test_single_query(compare_speed):
    train, query = generate_problem(1_000_000, 1, 32, np.float32)
    outputs = compare_speed(
        "knn, one query against 1,000,000 in 32-D, float32",
        partial(knn, train, query, 10),
        {"faiss": partial(faiss.knn, query, train, 10)},
        targets={"faiss": 2},
        memory_traffic=train.nbytes,
    )
    assert_exact_neighbors(outputs["mmcore"], train, query, 10)


def offset_clusters(X):
    return X + 1e6 * (np.arange(len(X)) % 4)[:, None]


# name: ((n_samples, n_queries, n_features), k, transform of both arrays)
EDGE_CASES = {
    "k = 1,000": ((20_000, 500, 32), 1000, np.asarray),
    "k = 500 of 2,000 in 300-D": ((2_000, 300, 300), 500, np.asarray),
    "200 images of 10,304 pixels": ((200, 200, 10_304), 1, np.asarray),
    "distant clusters": ((20_000, 1_000, 32), 10, offset_clusters),
    "duplicates": ((20_000, 1_000, 32), 10, lambda X: X[np.arange(len(X)) % 3]),
    "sorted, Fortran order": ((20_000, 1_000, 32), 10, lambda X: np.sort(X.T.copy()).T),
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_search_speed_on_special_inputs(compare_speed, name):
    size, k, transform = EDGE_CASES[name]
    problem = (*map(transform, generate_problem(*size)), k)
    peers = {
        "scikit-learn": create_estimator_runner(NearestNeighbors, *problem),
        "NumPy": partial(search_knn_gemm, *problem),
    }
    outputs = compare_speed(
        f"knn, {name}", partial(knn, *problem), peers, targets={"NumPy": 1}, n_rounds=1
    )
    assert_exact_neighbors(outputs["mmcore"], *problem)


def test_interrupt_latency(record_measurement):
    train, queries = generate_problem(500_000, 100_000, 32, np.float32)
    Timer(0.5, interrupt_main).start()
    start = time.perf_counter()
    with pytest.raises(KeyboardInterrupt):
        knn(train, queries, 10)
    latency = time.perf_counter() - start - 0.5
    record_measurement("knn, latency of Ctrl-C", latency, "s", at_most=1)
    assert_exact_neighbors(knn(train, queries[:2], 10), train, queries[:2], 10)
