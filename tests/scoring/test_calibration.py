from dataclasses import replace

import numpy as np

from mmcore.scoring.calibration import LabeledScoreSet, LlrCalibrator, ScoreSet


def create_score_set(scores, measures):
    n_templates = scores.shape[1]
    return ScoreSet(scores, measures[:, None], np.zeros((n_templates, 1)), np.zeros(n_templates))


def test_fit_recovers_the_exact_llr_of_gaussian_scores():
    """With unit variances and a target mean of d, the LLR is d * (score - d / 2)."""
    rng = np.random.default_rng(0)
    separations = rng.choice([1.0, 2.5], 40_000)
    is_target = rng.random((40_000, 1)) < 0.2
    scores = rng.standard_normal((40_000, 1)) + is_target * separations[:, None]
    labeled = LabeledScoreSet(
        create_score_set(5 + scores / 9, separations), 1.0 * is_target, 1.0 * ~is_target
    )
    calibrator = LlrCalibrator.fit([labeled])
    grid, separations = np.tile(np.linspace(0, 2.5, 6), 2), np.repeat([1.0, 2.5], 6)
    actual = calibrator.compute_llrs(create_score_set(5 + grid[:, None] / 9, separations))[:, 0]
    np.testing.assert_allclose(actual, separations * (grid - separations / 2), atol=0.12)
    extreme = calibrator.compute_llrs(create_score_set(5 + grid[6:, None] / 9, np.full(6, 1e6)))
    np.testing.assert_allclose(extreme[:, 0], actual[6:])


def test_operating_point_ignores_measures_and_other_subjects():
    scores = np.array([[0.3, 0.4, 0.5], [0.35, 0.45, 1e3]])
    calibrator = LlrCalibrator.from_operating_point(0.4, 10.0)
    llrs = calibrator.compute_llrs(create_score_set(scores, np.array([1.0, 9.0])))
    np.testing.assert_allclose(llrs.ravel()[:5], [-1, 0, 1, -0.5, 0.5], atol=0.01)
    assert 20 < llrs[1, 2] < 100


def test_outliers_bound_the_evidence_against_a_subject_and_keep_the_ranking():
    score_set = create_score_set(np.array([[-9.0, -5.0, 0.0, 3.0]]), np.zeros(1))
    plain = LlrCalibrator.from_operating_point(0.0, 1.0)
    llrs = replace(plain, outlier_decay=np.log(10)).compute_llrs(score_set)
    np.testing.assert_allclose(np.exp(llrs), 0.1 + 0.9 * np.exp(plain.compute_llrs(score_set)))
    bounded = replace(plain, outlier_decay=50.0, min_outlier_probability=0.1)
    np.testing.assert_allclose(bounded.compute_llrs(score_set), llrs, atol=1e-12)


def test_ranking_scores_divide_the_sum_of_likelihood_ratios():
    score_set = create_score_set(np.array([[0.3, 0.2, 0.1]]), np.zeros(1))
    calibrator = LlrCalibrator.from_operating_point(0.0, 1.0)
    fractions = np.array([[0.2, 0.5, 0.3]])
    expected = fractions * np.exp(calibrator.compute_llrs(score_set)).sum()
    actual = np.exp(calibrator.compute_llrs(score_set, np.log(fractions)))
    np.testing.assert_allclose(actual, expected)


def test_ranking_scores_keep_their_order_within_the_adaptation_bound():
    scores, ranking_scores = np.random.default_rng(0).normal(0, 4, (2, 50, 6))
    score_set = create_score_set(scores, np.zeros(50))
    calibrator = LlrCalibrator.from_operating_point(0.0, 1.0)
    llrs = calibrator.compute_llrs(score_set, ranking_scores)
    np.testing.assert_array_equal(llrs.argsort(), ranking_scores.argsort())
    assert (llrs <= calibrator.compute_llrs(score_set) + np.log(6) + 1e-12).all()


def test_high_resemblance_weakens_only_the_probes_that_show_it():
    scores = np.array([[12.0, 8.0, 7.0, 0.0], [0.0, 0.0, 0.0, 12.0]])
    cross_scores = np.array([6.0, 6.0, 6.0, 0.0])
    score_set = create_score_set(scores, np.zeros(2))._replace(mean_cross_scores=cross_scores)
    plain = LlrCalibrator.from_operating_point(3.0, 1.0)
    llrs = replace(plain, max_resemblance=2.5).compute_llrs(score_set)
    assert llrs[0].argmax() == 0
    assert 0 < llrs[0, 0] < 1
    np.testing.assert_allclose(llrs[1], plain.compute_llrs(score_set)[1])
