"""MixtureClassifier: sequence scores, labels, feature names and error covariances."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_parameters_close, generate_covariances
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score

from mmcore import GaussianMixture, MixtureClassifier, load, save

RNG = np.random.default_rng(0)
LABELS = ["b", "a", "c"] * 6
SEQUENCES = [RNG.normal(3 * "abc".index(c), 1, (RNG.integers(9, 60), 2)) for c in LABELS]
ERRORS = [np.full(sequence.shape, 0.1) for sequence in SEQUENCES]


def test_log_likelihood_sums_row_scores_for_mixed_error_formats(monkeypatch):
    monkeypatch.setattr("mmcore.mixture.classifier.BATCH_BYTES", 3000)
    rng = np.random.default_rng(0)
    error_generators = [
        lambda n_rows: generate_covariances(rng, n_rows, 2, 0.1),
        lambda n_rows: rng.random((n_rows, 2)),
        lambda n_rows: 0.1,
    ]
    errors = [error_generators[i // 6](len(sequence)) for i, sequence in enumerate(SEQUENCES)]
    classifier = MixtureClassifier(1).fit(SEQUENCES, LABELS, error_covariance=errors)
    expected = [
        [model.score_samples(X, error_covariance=U).sum() for model in classifier.mixtures_]
        for X, U in zip(SEQUENCES, errors, strict=True)
    ]
    assert_allclose(classifier.log_likelihood(SEQUENCES, error_covariance=errors), expected)
    assert classifier.predict(SEQUENCES, error_covariance=0.1).tolist() == LABELS

    errors[7][3, 1] = -1
    with pytest.raises(ValueError, match=r"sequence 7: .* negative variance in row 3"):
        classifier.predict(SEQUENCES, error_covariance=errors)


def test_class_mixture_is_fitted_to_the_pooled_rows():
    pooled = GaussianMixture(2).fit(np.vstack(SEQUENCES[1::3]))
    assert_parameters_close(MixtureClassifier(2).fit(SEQUENCES, LABELS).mixtures_[0], pooled, 0)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "must have shape"),
        ([0, np.nan, 1], "NaN in row 1"),
        ([0, pd.NA, 1], "NaN in row 1"),
        (["a", None, "b"], "None in row 1"),
        (["a", np.nan, "b"], "nan in row 1"),
        (("a", 1, "b"), "1 in row 1"),
        (pd.Series(["a", None, "b"], dtype="string"), "in row 1"),
        (np.ma.array(["a", "b", "c"], mask=[0, 1, 0]), "masked.* row 1"),
        (np.array(["2020", "NaT", "2021"], "M8[Y]"), "NaT.* row 1"),
    ],
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(ValueError, match=f"^labels.*{message}"):
        MixtureClassifier().fit(SEQUENCES[:3], labels)


def test_score_with_labels_of_another_type_raises():
    classifier = MixtureClassifier().fit(SEQUENCES[:2], ["0", "1"])
    with pytest.raises(ValueError, match=r"labels are numbers .* classes seen in fit are strings"):
        classifier.score(SEQUENCES[:2], [0, 1])
    assert classifier.fit(SEQUENCES[:2], [0, 1]).score(SEQUENCES[:2], [0.0, 1.0]) == 1


def test_reordered_columns_raise(tmp_path):
    frames = [pd.DataFrame(sequence, columns=["x", "y"]) for sequence in SEQUENCES]
    reordered = frames[0][["y", "x"]]
    save(MixtureClassifier().fit(frames, LABELS), tmp_path / "model")
    classifier = load(tmp_path / "model")
    assert classifier.predict(frames).tolist() == LABELS
    for call in (
        lambda: classifier.predict([reordered]),
        lambda: classifier.predict([SEQUENCES[0], frames[0], reordered]),
        lambda: classifier.fit([frames[0], reordered], [0, 1]),
    ):
        with pytest.raises(ValueError, match="Feature names must be in the same order"):
            call()
    with pytest.raises(ValueError, match="error_covariance has the columns"):
        classifier.predict(frames[:1], error_covariance=[reordered**2])


def test_prediction_requires_errors_after_a_fit_with_errors(tmp_path):
    save(MixtureClassifier().fit(SEQUENCES, LABELS, error_covariance=ERRORS), tmp_path / "model")
    classifier = load(tmp_path / "model")
    for call in lambda: classifier.predict(SEQUENCES), lambda: classifier.score(SEQUENCES, LABELS):
        with pytest.raises(ValueError, match="fitted with error_covariance"):
            call()
    assert classifier.score(SEQUENCES, LABELS, error_covariance=0) == 1


def test_cross_validation_uses_the_errors_or_raises():
    classifier, params = MixtureClassifier(), {"error_covariance": ERRORS}
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        GridSearchCV(classifier, {"n_components": [1, 2]}, cv=2).fit(SEQUENCES, LABELS, **params)
    with sklearn.config_context(enable_metadata_routing=True):
        assert_array_equal(cross_val_score(classifier, SEQUENCES, LABELS, params=params, cv=2), 1)
        with pytest.raises(ValueError, match="cross_val_predict"):
            cross_val_predict(classifier, SEQUENCES, LABELS, params=params, cv=2)


def test_assigned_attributes_are_used_or_raise(tmp_path):
    classifier = MixtureClassifier().fit(SEQUENCES, LABELS)
    classifier.mixtures_.reverse()
    assert classifier.predict(SEQUENCES[:3]).tolist() == ["b", "c", "a"]
    classifier.mixtures_.pop()
    with pytest.raises(ValueError, match="one mixture for each class"):
        classifier.predict(SEQUENCES)
    classifier.classes_ = ["c", "b"]
    save(classifier, tmp_path / "model")
    assert load(tmp_path / "model").predict(SEQUENCES[:3]).tolist() == ["b", "b", "c"]
    classifier.mixtures_[0] = classifier.mixtures_[0].marginal([0])
    with pytest.raises(ValueError, match="mixtures_ has 1 features"):
        save(classifier, tmp_path / "model")
