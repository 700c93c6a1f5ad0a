"""Scores of mixtures that share their covariances, on every CPU target, against SciPy."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import expand_covariances, generate_problem
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from mmcore import GaussianMixture, MixtureClassifier
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.e_step import adapted
from mmcore.mixture.e_step.accumulate import NonFiniteDensityError
from mmcore.mixture.parameters import MixtureParameters

pytestmark = pytest.mark.usefixtures("target")
START_INDICES = np.array([0, 1, 2, 100, 150, 299])


@pytest.fixture
def separate_scorer(monkeypatch):
    """A spy on the scoring of one mixture at a time."""
    spy = Mock(wraps=adapted.score_sequences)
    monkeypatch.setattr(adapted, "score_sequences", spy)
    return spy


def generate_mixtures(d, k, n_mixtures, covariance_type, spread=1.0, shift=0.3):
    X, (weights, means, covariances) = generate_problem(301, d, k, covariance_type, spread=spread)
    shifts = shift * np.random.default_rng(1).normal(size=(n_mixtures, k, d))
    return X, [MixtureParameters(weights, means + shifts, covariances) for shifts in shifts]


def score_with_scipy(X, mixtures):
    scores = []
    for mixture in mixtures:
        covariance_type = "full" if mixture.is_full else "diag"
        matrices = expand_covariances(mixture.covariances, covariance_type, *mixture.means.shape)
        log_densities = np.array(
            [
                multivariate_normal.logpdf(X, mean, matrix) if weight else np.full(len(X), -np.inf)
                for weight, mean, matrix in zip(
                    mixture.weights, mixture.means, matrices, strict=True
                )
            ]
        )
        rows = logsumexp(log_densities, axis=0, b=mixture.weights[:, None])
        scores.append([sequence.sum() for sequence in np.split(rows, START_INDICES[1:])])
    return np.transpose(scores)


def score_mixtures(X, mixtures, n_threads=None):
    dataset = create_dataset(X, None, n_threads=n_threads).validate_values()
    return adapted.score_mixtures(dataset, mixtures, START_INDICES)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize(
    ("d", "k", "n_mixtures", "spread", "shift"),
    [(8, 1, 4, 1, 0.3), (9, 3, 67, 1, 0.3), (13, 12, 13, 2, 0.3), (21, 7, 6, 3, 3)],
)
def test_scores_match_scipy(
    monkeypatch, separate_scorer, d, k, n_mixtures, spread, shift, covariance_type
):
    monkeypatch.setattr(adapted, "BATCH_ROWS", 250 if k > 3 else 50)
    X, mixtures = generate_mixtures(d, k, n_mixtures, covariance_type, spread, shift)
    X[1] *= 1e4
    assert_allclose(score_mixtures(X, mixtures), score_with_scipy(X, mixtures), rtol=1e-12)
    separate_scorer.assert_not_called()


def test_weights_may_differ_and_be_zero(separate_scorer):
    X, mixtures = generate_mixtures(10, 5, 5, "diag", spread=9)
    weights = (1 - np.eye(5)) / 4
    mixtures = [
        replace(mixture, weights=row) for mixture, row in zip(mixtures, weights, strict=True)
    ]
    assert_allclose(score_mixtures(X, mixtures), score_with_scipy(X, mixtures), rtol=1e-12)
    separate_scorer.assert_not_called()


@pytest.mark.parametrize("field", ["means", "covariances"])
def test_unrelated_mixtures_are_scored_separately(separate_scorer, field):
    X, mixtures = generate_mixtures(10, 3, 5, "diag")
    mixtures[4] = replace(mixtures[4], **{field: 1e6 * getattr(mixtures[4], field)})
    assert_allclose(score_mixtures(X, mixtures), score_with_scipy(X, mixtures), rtol=1e-12)
    assert separate_scorer.call_count == 5


def test_result_is_bit_identical_across_threads_strides_and_storage_dtypes():
    X, mixtures = generate_mixtures(20, 30, 9, "diag")
    X = X.round()
    expected = score_mixtures(X, mixtures, 1)
    for values in X.astype(np.float32), X.astype(np.int16), np.asfortranarray(X):
        assert_array_equal(score_mixtures(values, mixtures, 2), expected)


def test_overflow_reports_its_row():
    X, mixtures = generate_mixtures(10, 3, 5, "diag")
    X[57] = 1e200
    with pytest.raises(NonFiniteDensityError, match="row 57 "):
        score_mixtures(X, mixtures)


def test_classifier_scores_adapted_mixtures_together(separate_scorer):
    X, parameters = generate_problem(600, 10, 6, "diag")
    background = GaussianMixture.from_parameters(*parameters, covariance_type="diag")
    sequences, classifier = np.split(X, 6), MixtureClassifier()
    classifier.classes_, classifier.n_features_in_ = np.arange(6), 10
    classifier.mixtures_ = [background.adapt(sequence) for sequence in sequences]
    expected = [
        [mixture.score_samples(rows).sum() for mixture in classifier.mixtures_]
        for rows in sequences
    ]
    assert_allclose(classifier.log_likelihood(sequences), expected, rtol=1e-12)
    separate_scorer.assert_not_called()
