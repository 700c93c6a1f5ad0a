import tracemalloc

import numpy as np
import pytest
from llreval.pav_rocch import PAV, ROCCH
from llreval.quick_eval import tarnon_2_eer_cllr_mincllr
from llreval.utils import tarnon_2_scoreslabels
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from sklearn.metrics import roc_curve, top_k_accuracy_score

from mmcore import metrics


def generate_scores(seed, n_subjects=12, probes_per_subject=6):
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.arange(n_subjects), probes_per_subject)
    scores = rng.normal(size=(len(truth), n_subjects)) - 1
    scores[np.arange(len(truth)), truth] += rng.normal(2, 1, n_subjects)[truth]
    return scores, truth


@pytest.mark.parametrize(
    ("targets", "impostors", "expected"),
    [
        ([1, 3], [0, 2], 0.25),
        ([1, 1], [1, 1, 1], 0.5),
        ([2, 3], [0, 1], 0),
        ([0, 1], [2, 3], 0.5),
        ([np.inf, -np.inf], [-np.inf, -np.inf], 1 / 3),
    ],
)
def test_eer_matches_closed_form_cases(targets, impostors, expected):
    assert metrics.eer(targets, impostors) == pytest.approx(expected)


@pytest.mark.parametrize("decimals", [0, 1, 12])
@pytest.mark.parametrize("seed", range(4))
def test_metrics_match_llreval(seed, decimals):
    scores, truth = generate_scores(seed)
    targets, impostors = metrics.split_scores(scores.round(decimals), truth)
    eer, cllr, _ = tarnon_2_eer_cllr_mincllr(targets, impostors)
    assert metrics.eer(targets, impostors) == pytest.approx(eer, abs=1e-6)
    assert metrics.cllr(targets, impostors) == pytest.approx(cllr)
    hull = ROCCH(PAV(*tarnon_2_scoreslabels(targets, impostors)))
    for prior in (0.01, 0.5, 0.9):
        cost = hull.Bayes_error_rate(np.log(prior / (1 - prior))) / min(prior, 1 - prior)
        assert metrics.min_dcf(targets, impostors, prior=prior) == pytest.approx(cost)


def test_det_area_matches_scikit_learn_roc():
    scores, truth = generate_scores(0)
    targets, impostors = metrics.split_scores(scores.round(1), truth)
    fpr, tpr, _ = roc_curve(*tarnon_2_scoreslabels(targets, impostors)[::-1])
    false_alarm, miss = metrics.det(targets, impostors)
    assert np.trapezoid(miss, -false_alarm) == pytest.approx(np.trapezoid(1 - tpr, fpr))


def test_eer_memory_is_linear_in_the_score_count():
    rng = np.random.default_rng(0)
    targets, impostors = rng.normal(2, size=100_000), rng.normal(size=900_000)
    tracemalloc.start()
    eer = metrics.eer(targets, impostors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert eer == pytest.approx(0.1587, abs=0.003)
    assert peak < 8 * (targets.nbytes + impostors.nbytes)


def test_cmc_matches_top_k_accuracy():
    scores, truth = generate_scores(1)
    expected = [top_k_accuracy_score(truth, scores, k=k) for k in range(1, 12)]
    assert_allclose(metrics.cmc(scores, truth), [*expected, 1])


def test_cmc_averages_ties_and_counts_out_of_set_probes_as_misses():
    scores = [[0, -np.inf, -np.inf], [1, 2, 3]]
    assert_allclose(metrics.cmc(scores, [1, -1]), [0, 0.25, 0.5])


def test_accuracy_interval_resamples_subjects():
    subjects = np.repeat(np.arange(10), 100)
    assert metrics.accuracy(subjects < 8, subjects) == pytest.approx((0.8, 0.5, 1.0))


@pytest.mark.parametrize("correct_per_subject", [0, 4, 5])
def test_equal_subjects_give_the_wilson_interval(correct_per_subject):
    correct, subjects = np.arange(85) % 5 < correct_per_subject, np.arange(85) // 5
    expected = binomtest(correct.sum(), 85).proportion_ci(method="wilson")
    assert metrics.accuracy(correct, subjects)[1:] == pytest.approx(expected)
    repeated = metrics.accuracy(correct.repeat(10), subjects.repeat(10), n_distinct=85)
    assert repeated[1:] == pytest.approx(expected)


def test_perfect_verification_has_an_interval_with_width():
    truth = np.arange(85) // 5
    result = metrics.verification(np.eye(17)[truth], truth, truth)
    assert result.eer == pytest.approx((0, 0, binomtest(0, 85).proportion_ci(method="wilson").high))


def test_det_hull_matches_llreval():
    targets, impostors = metrics.split_scores(*generate_scores(0))
    miss, false_alarm = ROCCH(PAV(*tarnon_2_scoreslabels(targets, impostors))).Pmiss_Pfa()
    assert_allclose(
        metrics.det(targets, impostors, convex_hull=True), (false_alarm, miss), atol=1e-9
    )


def test_open_set_curve_matches_direct_counts():
    rng = np.random.default_rng(0)
    scores, others = rng.normal(1, size=50).round(1), rng.normal(size=30).round(1)
    scores[0], correct = -np.inf, rng.random(50) < 0.8
    for false_positive, identified, threshold in zip(
        *metrics.open_set_curve(scores, correct, others), strict=True
    ):
        assert false_positive == np.mean(others > threshold)
        assert identified == np.mean(correct & (scores > threshold))


def test_verification_matches_a_naive_bootstrap():
    scores, truth = generate_scores(2)
    subjects, truth = truth, np.where(truth < 2, -1, truth)
    metric_functions = metrics.eer, metrics.min_dcf, metrics.cllr

    def compute_metrics(rows):
        return [
            metric(*metrics.split_scores(scores[rows], truth[rows])) for metric in metric_functions
        ]

    rng = np.random.default_rng(1)
    rows = np.arange(len(truth)).reshape(12, -1)
    resampled = [compute_metrics(rng.choice(rows, 12).ravel()) for _ in range(600)]
    actual = np.array(metrics.verification(scores, truth, subjects))
    assert_allclose(actual[:, 0], compute_metrics(rows.ravel()))
    assert_allclose(actual[:, 1:].T, np.quantile(resampled, [0.025, 0.975], axis=0), rtol=0.15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.eer([], [1]), "targets must be a non-empty"),
        (lambda: metrics.cllr([1], [np.nan]), "impostors holds NaN"),
        (lambda: metrics.min_dcf([1], [0], prior=1), "prior"),
        (lambda: metrics.cmc([[1, 2]], [2]), "truth"),
        (lambda: metrics.accuracy([True], ["a", "b"]), "people"),
    ],
)
def test_invalid_input_raises_descriptive_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_accuracy_rejects_non_boolean_input():
    with pytest.raises(ValueError, match="True or False"):
        metrics.accuracy([2, 5, 1], [0, 1, 2])


def test_masked_scores_are_rejected():
    with pytest.raises(ValueError, match="masked"):
        metrics.eer(np.ma.array([1, 2, -99], mask=[0, 0, 1]), [0, 0.5])
