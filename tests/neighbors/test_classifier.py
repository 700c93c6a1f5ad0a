import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from reference_neighbors import search_knn_direct
from sklearn import config_context
from sklearn import neighbors as sklearn_neighbors
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from mmcore import PCA, KNeighborsClassifier, load, save


def test_predictions_match_scikit_learn():
    rng = np.random.default_rng(0)
    X, queries, y = rng.normal(size=(900, 4)), rng.normal(size=(200, 4)), rng.integers(2, size=900)
    model = KNeighborsClassifier(7).fit(X, y)
    reference = sklearn_neighbors.KNeighborsClassifier(7).fit(X, y)
    assert_allclose(model.predict_proba(queries), reference.predict_proba(queries))
    assert_array_equal(model.predict(queries), reference.predict(queries))
    assert_array_equal(model.kneighbors(queries, 2)[1], reference.kneighbors(queries, 2)[1])
    weights = rng.random(900)
    assert model.score(X, y, weights) == pytest.approx(reference.score(X, y, weights))


@pytest.mark.parametrize("names", ["abc", "cba", "bca"])
def test_nearest_neighbor_breaks_ties_regardless_of_label_order(names):
    first, second, third = names
    model = KNeighborsClassifier(5).fit(
        [[1], [2], [3], [4], [5]], [third, first, second, second, first]
    )
    assert_array_equal(model.predict([[0], [3.4]]), [first, second])
    probabilities = model.predict_proba([[0], [3.4]])
    assert_allclose(np.sort(probabilities), [[0.2, 0.4, 0.4]] * 2, rtol=1e-15)
    assert_array_equal(model.classes_[probabilities.argmax(axis=1)], [first, second])


def test_predicts_thousands_of_classes():
    X = np.arange(3000.0)[:, None]
    assert_array_equal(KNeighborsClassifier(3).fit(X, -X[:, 0]).predict(X + 0.1), -X[:, 0])


def test_concurrent_and_restored_models_give_identical_results():
    """The first single queries use the scan, and later ones the k-d tree."""
    X = np.random.default_rng(0).normal(size=(2000, 3)).round(1)
    model = KNeighborsClassifier().fit(X, X[:, 0] > 0)
    expected = search_knn_direct(X, X[:200], 5)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.kneighbors, X[:200, None]))
    assert_equal(tuple(map(np.concatenate, zip(*results, strict=True))), expected)

    from_attributes = KNeighborsClassifier()
    vars(from_attributes).update({n: v for n, v in vars(model).items() if n.endswith("_")})
    for restored in (pickle.loads(pickle.dumps(model)), from_attributes):
        assert_equal(restored.kneighbors(X[:200]), expected)


def test_fit_copies_the_training_rows():
    X = np.array([[0.0], [1.0]])
    model = KNeighborsClassifier(1).fit(X, ["zero", "one"])
    X[0] = 9
    assert model.predict([[0]]) == "zero"


def test_object_labels_are_converted_to_strings():
    model = KNeighborsClassifier(1).fit([[0], [1]], np.array(["a", "b"], dtype=object))
    assert model.classes_.dtype.kind == "U"
    with pytest.raises(ValueError, match="is a label missing"):
        model.fit([[0], [1]], np.array(["a", None], dtype=object))


@pytest.mark.filterwarnings("ignore:.*does not inherit from")
def test_passes_scikit_learn_estimator_checks():
    check_estimator(KNeighborsClassifier(), on_skip=None)


ROWS = np.random.default_rng(0).normal(size=(2000, 3))
LABELS = np.where(ROWS[:, 0] > 0, "positive", "negative")


@pytest.fixture
def indexed_model():
    """A fitted model whose k-d tree, which holds a copy of the rows, is built."""
    model = KNeighborsClassifier().fit(ROWS, LABELS)
    model.predict(ROWS)
    assert model._index._tree is not None
    return model


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("rows_", np.negative),
        ("rows_", lambda rows: rows[::-1]),
        ("rows_", lambda rows: (10 * rows).astype(int).tolist()),
        ("row_classes_", lambda indices: (1 - indices).astype(np.int8)),
        ("classes_", lambda _: ["low", "high"]),
    ],
)
def test_assigned_attribute_matches_save_and_load(indexed_model, tmp_path, name, transform):
    original = indexed_model.predict(ROWS)
    setattr(indexed_model, name, transform(getattr(indexed_model, name)))
    save(indexed_model, tmp_path / "model.npz")
    predicted = indexed_model.predict(ROWS)
    assert (predicted != original).any()
    assert_array_equal(predicted, load(tmp_path / "model.npz").predict(ROWS))
    expected = search_knn_direct(indexed_model.rows_, ROWS[:50], 5)
    assert_equal(indexed_model.kneighbors(ROWS[:50]), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rows_", ROWS[:, :2]),
        ("rows_", ROWS[:100]),
        ("rows_", ROWS.ravel()),
        ("rows_", ROWS * np.nan),
        ("row_classes_", np.full(2000, -1)),
        ("row_classes_", np.full(2000, 2)),
        ("row_classes_", np.zeros(2000)),
        ("classes_", ["negative"]),
        ("classes_", None),
        ("n_features_in_", 60),
    ],
)
def test_inconsistent_attribute_is_rejected(indexed_model, name, value):
    setattr(indexed_model, name, value)
    with pytest.raises(ValueError, match=name):
        indexed_model.predict(ROWS)


@pytest.mark.parametrize("restore", [lambda model: model, copy.copy, copy.deepcopy])
def test_indexed_rows_cannot_be_modified_in_place(indexed_model, restore):
    model = restore(indexed_model)
    model.predict(ROWS)
    with pytest.raises(ValueError, match="read-only"):
        model.rows_[0] = 9
    with pytest.raises(ValueError, match="WRITEABLE"):
        model.rows_.flags.writeable = True


def test_modifying_an_assigned_array_does_not_leave_the_index_stale(indexed_model):
    indexed_model.rows_ = assigned = -ROWS
    indexed_model.predict(ROWS)
    assigned *= 2
    expected = search_knn_direct(indexed_model.rows_, ROWS[:50], 5)
    assert_equal(indexed_model.kneighbors(ROWS[:50]), expected)


def test_pipeline_scores_with_metadata_routing():
    pipeline = make_pipeline(PCA(2), KNeighborsClassifier())
    expected = cross_val_score(pipeline, ROWS, LABELS, cv=2)
    weights = np.linspace(0, 1, len(ROWS))
    with config_context(enable_metadata_routing=True):
        assert_array_equal(cross_val_score(pipeline, ROWS, LABELS, cv=2), expected)
        is_correct = pipeline.fit(ROWS, LABELS).predict(ROWS) == LABELS
        assert pipeline.score(ROWS, LABELS) == is_correct.mean()
        weighted_score = pipeline.score(ROWS, LABELS, sample_weight=weights)
    assert weighted_score == np.average(is_correct, weights=weights)


def test_score_rejects_labels_of_another_type():
    model = KNeighborsClassifier(1).fit([[0], [1]], ["0", "1"])
    with pytest.raises(ValueError, match="same type"):
        model.score([[0], [1]], [0, 1])
