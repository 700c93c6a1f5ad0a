import numpy as np
import pytest

from mmcore.fusion import posteriors
from mmcore.studies.open_set import compute_open_set_metrics


def generate_llrs(labels, subject_count, separation=2.0):
    """Draw exactly calibrated ratios: Gaussians of means ±s²/2 and standard deviation s."""
    rng = np.random.default_rng(0)
    llr = rng.normal(-(separation**2) / 2, separation, (len(labels), subject_count))
    return llr + separation**2 * (labels[:, None] == np.arange(subject_count))


@pytest.mark.parametrize("out_of_set_count", [0, 5000])
def test_calibrated_ratios_lie_on_the_diagonal_at_any_out_of_set_fraction(out_of_set_count):
    labels = np.append(np.arange(30_000) % 20, np.full(out_of_set_count, -1))
    llr = generate_llrs(labels, 20, separation=3.0)
    result = compute_open_set_metrics(llr, labels, 0.8)
    assert result.is_simulated == (out_of_set_count == 0)
    assert all(abs(b.accuracy - b.mean_probability) < 0.03 for b in result.reliability)
    overconfident = compute_open_set_metrics(3 * llr, labels, 0.8).reliability[-1]
    assert overconfident.accuracy < overconfident.mean_probability - 0.05


def test_default_point_is_the_decision_at_the_least_probability():
    labels = np.arange(600) % 6 - 1
    llr = generate_llrs(labels, 5, separation=3.0)
    probabilities = posteriors(llr)
    is_named = probabilities.max(axis=1) > 0.8
    result = compute_open_set_metrics(llr, labels, 0.8)
    assert result.false_positive_rates[result.default_index] == is_named[labels < 0].mean()
    is_correct = is_named & (llr.argmax(axis=1) == labels)
    assert result.identification_rates[result.default_index] == is_correct[labels >= 0].mean()


def test_one_subject_without_out_of_set_probes_has_no_curve():
    assert compute_open_set_metrics(np.ones((3, 1)), np.zeros(3, int), 0.8) is None
