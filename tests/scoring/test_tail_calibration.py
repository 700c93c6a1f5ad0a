"""The false-match rate of a tail calibration, on subjects that it has not seen."""

import numpy as np
import pytest

from mmcore.scoring.calibration import ScoreSet
from mmcore.scoring.projection import normalize_vectors
from mmcore.scoring.tail_calibration import TailCalibration


def draw_vectors(rng, subject_count, noise_std, offset=1.0):
    """Return unit vectors of shape (subject_count, 4, 64) that share an offset."""
    identities = rng.normal(size=(subject_count, 1, 64))
    return normalize_vectors(
        offset + identities + noise_std * rng.normal(size=(subject_count, 4, 64))
    )


def compute_held_out_llrs(training_noise_std, noise_std, seed=0):
    rng, method = np.random.default_rng(seed), TailCalibration()
    vectors = draw_vectors(rng, 24, training_noise_std).reshape(-1, 64)
    labels = np.repeat(np.arange(24), 4)
    calibrator = method.fit_calibrator(vectors, labels, np.zeros_like(labels))
    unseen = draw_vectors(rng, 300, noise_std)
    scores = unseen[:, 0] @ normalize_vectors(unseen[:, 1:].mean(axis=1)).T
    score_set = ScoreSet(
        scores.reshape(-1, 1), np.empty((scores.size, 0)), np.empty((1, 0)), np.zeros(1)
    )
    llrs = calibrator.compute_llrs(score_set).reshape(scores.shape)
    return llrs.diagonal(), llrs[~np.eye(300, dtype=bool)]


@pytest.mark.parametrize("training_noise_std", [0.2, 0.7])
def test_false_matches_are_bounded_and_optimistic_targets_do_no_harm(training_noise_std):
    # The bound is on the expectation over training sets.
    runs = [compute_held_out_llrs(training_noise_std, 0.7, seed) for seed in range(10)]
    targets, nontargets = map(np.concatenate, zip(*runs, strict=True))
    for gallery_size in 1, 50:
        threshold = np.log(4 * gallery_size)
        assert gallery_size * np.mean(nontargets > threshold) < 0.02
        assert np.mean(targets > threshold) > 0.95


def test_an_encoder_that_separates_nothing_gives_no_evidence():
    assert np.abs(np.concatenate(compute_held_out_llrs(100, 100))).max() < 0.5


def test_identical_vectors_give_a_finite_calibration():
    labels = np.repeat(np.arange(12), 2)
    calibrator = TailCalibration().fit_calibrator(np.full((24, 4), 0.5), labels, 0 * labels)
    assert np.isfinite([*calibrator.threshold, calibrator.typical_slope]).all()
    assert calibrator.typical_slope < 0.01
