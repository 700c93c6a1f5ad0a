import numpy as np
from scipy.spatial.distance import cdist

from mmcore.scoring.cosine import score_class_means, score_nearest_neighbor
from mmcore.scoring.normalization import apply_tnorm
from mmcore.scoring.wccn import apply_wccn, train_wccn


def test_cosine_scores_match_scipy():
    vectors = np.random.default_rng(0).normal(size=(14, 5))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    enrollment, labels, probes = vectors[:9], np.repeat(np.arange(3), 3), vectors[9:]
    cosines = 1 - cdist(probes, enrollment, "cosine").reshape(5, 3, 3)
    np.testing.assert_allclose(score_nearest_neighbor(enrollment, labels, probes), cosines.max(2))
    np.testing.assert_allclose(score_class_means(enrollment, labels, probes), cosines.mean(2))


def test_wccn_whitens_the_regularized_within_class_covariance():
    residuals = np.random.default_rng(0).normal(size=(500, 4)) * [3, 2, 1, 1]
    covariance = np.cov(residuals.T)
    regularizer = 0.3 * np.trace(covariance) / 4
    transform = apply_wccn(np.eye(4), train_wccn(residuals))
    whitened = transform.T @ (covariance + regularizer * np.eye(4)) @ transform
    np.testing.assert_allclose(whitened, regularizer * np.eye(4), atol=1e-5)


def test_tnorm_matches_an_explicit_leave_one_out_loop():
    scores = np.random.default_rng(0).normal(size=(3, 7))
    scores[1, 2] = np.nan
    expected = np.empty_like(scores)
    for (row, column), score in np.ndenumerate(scores):
        cohort = np.delete(scores[row], column)
        cohort = cohort[~np.isnan(cohort)]
        variance = (len(cohort) * cohort.var() + 4 * 0.5) / (len(cohort) - 1 + 4)
        expected[row, column] = (score - cohort.mean()) / np.sqrt(variance)
    np.testing.assert_allclose(apply_tnorm(scores, 0.5), expected)
