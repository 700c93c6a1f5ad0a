import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal
from reference_neighbors import search_knn_direct

from mmcore import _native, knn


def search_by_scan(train, queries, k, n_threads=1):
    actual = np.full((len(queries), k), np.inf), np.empty((len(queries), k), np.intp)
    assert _native.neighbors.scan(train, queries, *actual, n_threads)
    return actual


def search_by_tree(train, queries, k, n_threads=1):
    actual = np.full((len(queries), k), np.inf), np.empty((len(queries), k), np.intp)
    _native.neighbors.KDTree(train, n_threads).search(queries, *actual, n_threads)
    return actual


def assert_results_equal(actual, expected):
    assert_array_equal(actual[1], expected[1])
    assert_array_equal(actual[0], expected[0])


def assert_matches_brute_force(train, queries, k):
    """Assert that every algorithm is bit-identical to the brute-force reference."""
    expected = search_knn_direct(train, queries, k)
    algorithms = [knn, search_by_scan, search_by_tree] if train.shape[1] <= 16 else [knn]
    for search in algorithms:
        assert_results_equal(search(train, queries, k), expected)


def generate_with_outliers(rng, shape):
    points = rng.normal(size=shape)
    points[::37] *= 10.0 ** rng.integers(2, 30, size=(len(points[::37]), 1))
    return points


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "float32 offset": lambda rng, shape: (rng.normal(size=shape) + 20_000).astype(np.float32),
    "offset": lambda rng, shape: rng.normal(size=shape) + 1e9,
    "distant clusters": lambda rng, shape: (
        rng.normal(size=shape) + 1e7 * rng.integers(4, size=(shape[0], 1))
    ),
    "outliers": generate_with_outliers,
    "heavy tails": lambda rng, shape: rng.standard_cauchy(size=shape),
    "mixed scales": lambda rng, shape: rng.normal(size=shape) * np.logspace(-6, 6, shape[1]),
    "hypercube vertices": lambda rng, shape: rng.choice([-1.0, 1.0], size=shape),
    "decimal grid": lambda rng, shape: rng.integers(3, size=shape) / 10,
    "duplicates": lambda rng, shape: np.eye(3, shape[1])[rng.integers(3, size=shape[0])],
    "identical": lambda rng, shape: np.full(shape, 0.1),
    "sorted": lambda rng, shape: np.sort(rng.normal(size=shape), axis=0),
    "unit sphere": lambda rng, shape: (
        (x := rng.normal(size=shape)) / np.linalg.norm(x, axis=1)[:, None]
    ),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("n_features", "k"), [(3, 7), (16, 1), (37, 5), (9, 40)])
def test_matches_brute_force_on_each_distribution(target, distribution, n_features, k):
    rng = np.random.default_rng(0)
    train, queries = (
        DISTRIBUTIONS[distribution](rng, (2101, n_features)),
        DISTRIBUTIONS[distribution](rng, (70, n_features)),
    )
    assert_matches_brute_force(train, np.concatenate([queries, train[:5]]), k)


@pytest.mark.parametrize("n_features", [1, 2, 7, 8, 15, 17, 127, 128, 129, 300, 1031])
def test_matches_brute_force_for_any_feature_count(target, n_features):
    rng = np.random.default_rng(n_features)
    assert_matches_brute_force(
        rng.normal(size=(451, n_features)), rng.normal(size=(19, n_features)), 1
    )


@pytest.mark.parametrize("n_features", [129, 255, 300])
def test_many_long_candidates_match_brute_force(target, n_features):
    rng = np.random.default_rng(n_features)
    train = rng.normal(size=(451, n_features))
    assert_matches_brute_force(train, np.r_[rng.normal(size=(19, n_features)), train[:3]], 101)


@pytest.mark.parametrize("k", [1, 2, 24, 25, 64, 200, 599, 600])
def test_matches_brute_force_for_any_k(target, k):
    rng = np.random.default_rng(k)
    assert_matches_brute_force(
        rng.normal(size=(600, 5)).round(), rng.normal(size=(33, 5)).round(), k
    )


@pytest.mark.parametrize("n_features", [2, 16, 64])
def test_near_ties_are_exact_despite_quantization(target, n_features):
    """The distances to each query differ by far less than one quantization step."""
    rng = np.random.default_rng(0)
    queries = rng.uniform(-1, 1, size=(40, n_features))
    offsets = rng.choice([-1, 1], size=(60, 40, n_features)) * np.logspace(-7, -1, 40)[:, None]
    train = queries + offsets * (1 + 1e-6 * rng.random((60, 40, 1)))
    assert_matches_brute_force(train.reshape(-1, n_features), queries, 3)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e6, 0), (1, 1e5), (0, 3)])
def test_out_of_distribution_queries_are_exact(target, scale, shift):
    rng = np.random.default_rng(0)
    assert_matches_brute_force(
        rng.normal(size=(2500, 16)), rng.normal(size=(40, 16)) * scale + shift, 4
    )


@pytest.mark.parametrize("n_features", [2, 20])
def test_underestimated_radius_falls_back_to_full_search(target, n_features):
    """For a large k, the search radius is estimated from every 17th row."""
    rng = np.random.default_rng(0)
    train, queries = rng.normal(size=(3000, n_features)), rng.normal(size=(300, n_features))
    train[::17] /= 100
    queries[::2] /= 100
    assert_matches_brute_force(train, queries, 100)


@pytest.mark.parametrize("k", [1, 5, 70])
def test_duplicates_are_returned_in_index_order(k):
    rng = np.random.default_rng(0)
    distinct = rng.normal(size=(6, 150))
    assert_matches_brute_force(distinct[rng.integers(5, size=4000)], distinct.repeat(3, axis=0), k)


@given(st.data())
def test_matches_brute_force_on_arbitrary_small_arrays(target, data):
    n_samples, n_features = data.draw(st.integers(1, 120)), data.draw(st.integers(1, 18))
    values = st.floats(width=32, allow_nan=False, allow_infinity=False)
    train = data.draw(arrays(np.float32, (n_samples, n_features), elements=values))
    queries = data.draw(arrays(np.float64, (9, n_features), elements=values))
    assert_matches_brute_force(train, queries, data.draw(st.integers(1, n_samples)))


@pytest.mark.parametrize("power", [-1000, -530, -17, 17, 520, 1000])
@pytest.mark.parametrize(("search", "n_features"), [(search_by_scan, 20), (search_by_tree, 3)])
def test_distances_are_exact_when_squares_overflow_or_underflow(target, search, n_features, power):
    rng = np.random.default_rng(0)
    train, queries = rng.normal(size=(2000, n_features)), rng.normal(size=(20, n_features))
    distances, indices = search_knn_direct(train, queries, 4)
    actual = search(np.ldexp(train, power), np.ldexp(queries, power), 4)
    assert_results_equal(actual, (np.ldexp(distances, power), indices))


def test_overflowing_distances_are_infinite(target):
    train = np.tile([[1.7e308], [-1.7e308]], (40, 1))
    for search in (search_by_scan, search_by_tree):
        distances, indices = search(train, train[:8], 41)
        assert_array_equal(distances[0], [0] * 40 + [np.inf])
        assert_array_equal(indices[0], [*range(0, 80, 2), 1])


def test_result_is_independent_of_batch_size(target):
    train = np.float32(100_000) + np.array([[0], [1], [3]], np.float32)
    batch = knn(train, np.tile(train, (3000, 1)), 3)
    assert_array_equal(batch[0][-3:], [[0, 1, 3], [0, 1, 2], [0, 2, 3]])
    assert_array_equal(batch[1][-3:], [[0, 1, 2], [1, 0, 2], [2, 1, 0]])
    for row in range(3):
        assert_results_equal(knn(train, train[[row]], 3), (batch[0][[row]], batch[1][[row]]))


@pytest.mark.parametrize(
    ("search", "n_samples", "n_queries", "k"),
    [
        (search_by_scan, 60_000, 1, 5),
        (search_by_scan, 60_000, 9, 30),
        (search_by_scan, 300, 2300, 3),
        (search_by_tree, 40_000, 150, 5),
    ],
)
def test_result_is_independent_of_thread_count(search, n_samples, n_queries, k):
    rng = np.random.default_rng(0)
    train, queries = rng.normal(size=(n_samples, 6)).round(1), rng.normal(size=(n_queries, 6))
    expected = search_knn_direct(train, queries, k)
    for n_threads in (1, 2, 7, 64):
        assert_results_equal(search(train, queries, k, n_threads), expected)


def test_scan_of_several_row_chunks_is_exact():
    rng = np.random.default_rng(0)
    train, queries = rng.random((120_000, 17), np.float32), rng.random((1024, 17))
    distances, indices = search_by_scan(train, queries, 3)
    assert_results_equal(
        (distances[::100], indices[::100]), search_knn_direct(train, queries[::100], 3)
    )


@pytest.mark.parametrize("n_features", [3, 21])
def test_result_is_independent_of_memory_layout_and_input_is_unmodified(target, n_features):
    X = np.random.default_rng(0).integers(0, 100, (400, n_features)).astype(float)
    expected = search_knn_direct(X, X, 3)
    unaligned = np.frombuffer(b"." + X.tobytes(), offset=1).reshape(X.shape)
    layouts = [
        np.asfortranarray(X, dtype=np.float32),
        X.repeat(2, axis=1)[:, ::2],
        X[::-1, ::-1].copy()[::-1, ::-1],
        np.frombuffer(X.tobytes()).reshape(X.shape),
        unaligned,
        *(X.astype(dtype) for dtype in (">f8", np.float32, np.float16, np.uint8)),
        X.tolist(),
    ]
    for variant in layouts:
        assert_results_equal(knn(variant, X, 3), expected)
        assert_results_equal(knn(X, variant, 3), expected)
        assert_array_equal(variant, X)
    assert_matches_brute_force(np.broadcast_to(X[0], X.shape), X[:20], 3)


@pytest.mark.parametrize("shape", [(5, 3), (3000, 2), (3000, 33)])
@pytest.mark.parametrize(
    ("value", "description"), [(np.nan, "NaN"), (-np.inf, "an infinite value")]
)
def test_non_finite_input_is_rejected_by_every_algorithm(target, shape, value, description):
    clean = np.random.default_rng(0).normal(size=shape)
    corrupted = clean.copy()
    corrupted[-2, -1] = value
    for valid in (clean, clean[:1]):
        with pytest.raises(ValueError, match=f"train holds {description} in row {shape[0] - 2}"):
            knn(corrupted, valid, 1)
        with pytest.raises(ValueError, match=f"queries holds {description} in row {shape[0] - 2}"):
            knn(valid, corrupted, 1)


@pytest.mark.parametrize(
    ("queries", "k", "message"),
    [
        (np.eye(3), 4, "4 neighbors were requested"),
        (np.eye(3), 0, "k must be"),
        (np.eye(3), 1.5, "k must be"),
        (np.eye(2), 1, "train has 3 features, but queries has 2"),
        (np.ones(3), 1, "queries must have shape"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(queries, k, message):
    with pytest.raises(ValueError, match=message):
        knn(np.eye(3), queries, k)


@pytest.mark.parametrize(
    ("queries", "distances_shape", "indices_shape", "message"),
    [
        (np.ones((2, 60)), (2, 1), (2, 1), "features"),
        (np.ones((2, 3)), (2, 4), (2, 4), "k must be"),
        (np.ones((2, 3)), (2, 0), (2, 0), "k must be"),
        (np.ones((2, 3)), (1, 1), (2, 1), "must have shape"),
        (np.ones((2, 3)), (2, 2), (2, 1), "must have shape"),
        (np.ones((2, 3), np.int8), (2, 1), (2, 1), "float32 or float64"),
        (np.ones((0, 3)), (0, 1), (0, 1), "non-empty"),
        (np.ones(3), (3, 1), (3, 1), "2-D"),
    ],
)
def test_kernels_reject_inconsistent_buffers(queries, distances_shape, indices_shape, message):
    outputs = np.full(distances_shape, np.inf), np.empty(indices_shape, np.intp)
    with pytest.raises(ValueError, match=message):
        _native.neighbors.scan(np.eye(3), queries, *outputs, 1)
    with pytest.raises(ValueError, match=message):
        _native.neighbors.KDTree(np.eye(3), 1).search(queries, *outputs, 1)


def test_kd_tree_rejects_too_many_features():
    with pytest.raises(ValueError, match="at most 16 features"):
        _native.neighbors.KDTree(np.eye(17), 1)
