import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import norm

from mmcore.fusion import Calibration, combine, fuse, posteriors


def generate_gaussian_scores(rng, separation, n_subjects=10):
    """Return standard normal scores with `separation` added to the targets, and the truth."""
    truth = rng.integers(n_subjects, size=len(separation))
    scores = rng.normal(size=(len(truth), n_subjects))
    scores[np.arange(len(truth)), truth] += separation
    return scores, truth


def test_fuse_is_the_weighted_sum():
    np.testing.assert_allclose(fuse([[-10, -20]], [[-2, -1]], 0.25), [[-4, -5.75]])


@pytest.mark.filterwarnings("error")
def test_zero_weight_removes_minus_infinity():
    audio, image = [-1.0, -np.inf], [-np.inf, -2.0]
    assert fuse(audio, image, 1).tolist() == audio
    assert fuse(audio, image, 0).tolist() == image
    assert fuse(audio, image, 0.5).tolist() == [-np.inf, -np.inf]


@pytest.mark.parametrize("weight", [0, 0.3, 1])
def test_missing_modality_falls_back_to_the_other(weight):
    fused = fuse([np.nan, 2, np.nan], [1, np.nan, np.nan], weight)
    np.testing.assert_array_equal(fused, [1, 2, np.nan])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fuse([1, 2], [1], 0.5), "one shape"),
        (lambda: fuse([1], [1], 1.1), "weight"),
        (lambda: fuse([1], [1], np.nan), "weight"),
        (lambda: fuse([np.inf], [1], 0.5), "audio_log_scores holds plus infinity"),
        (lambda: combine([[1, 2]], [[1]]), "one shape"),
        (lambda: posteriors([1, 2]), "n_probes, n_subjects"),
        (lambda: posteriors([[1, 2]], stranger_prior=1), "stranger_prior"),
        (lambda: Calibration.fit([[1, -np.inf]], [0]), "minus infinity"),
        (lambda: Calibration.fit([[1, 2]], [2]), "truth"),
        (lambda: Calibration.fit([[1, 2]], [0, 1]), "truth"),
        (lambda: Calibration.fit([[1, np.nan]], [0]), "impostor score"),
        (lambda: Calibration.fit([[1, 2]], [0], quality=[np.nan]), "quality holds NaN"),
        (lambda: Calibration.fit([[1, 2]], [0], quality=[3]).llr([[1, 2]]), "as in fit"),
    ],
)
def test_invalid_input_raises_descriptive_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_calibration_recovers_the_true_likelihood_ratio():
    scores, truth = generate_gaussian_scores(np.random.default_rng(0), np.full(8000, 3.0))
    grid = np.linspace(-1, 4, 11)[None]
    expected = norm.logpdf(grid, 3) - norm.logpdf(grid)
    np.testing.assert_allclose(Calibration.fit(scores, truth).llr(grid), expected, atol=0.2)


@given(st.floats(-6, 6), st.floats(-1000, 1000))
def test_calibration_is_invariant_to_affine_score_transforms(exponent, offset):
    scores, truth = generate_gaussian_scores(np.random.default_rng(1), np.full(50, 3.0))
    transformed = (scores + offset) * 10**exponent
    expected = Calibration.fit(scores, truth).llr(scores)
    np.testing.assert_allclose(
        Calibration.fit(transformed, truth).llr(transformed), expected, atol=1e-3
    )


def test_prior_bounds_the_slope_on_small_separable_data():
    scores, truth = generate_gaussian_scores(
        np.random.default_rng(2), np.full(6, 8.0), n_subjects=3
    )
    calibration = Calibration.fit(scores, truth)
    assert 1 < calibration.slope() < 4
    assert calibration.llr([[0.0]]) < 0 < calibration.llr([[8.0]])


@pytest.mark.parametrize("truth", [[0, 1, 0], [-1, -1, -1]])
def test_constant_scores_give_finite_llrs(truth):
    scores = np.ones((3, 2))
    assert np.isfinite(Calibration.fit(scores, truth).llr(scores)).all()


def test_quality_dependent_fusion_is_near_optimal():
    rng = np.random.default_rng(3)
    separation = rng.uniform(0.3, 4, 6000)
    voice, truth = generate_gaussian_scores(rng, separation)
    face = rng.normal(size=voice.shape) + 2 * np.eye(10)[truth]
    train, test = slice(0, 1000), slice(1000, None)

    def compute_accuracy(voice_llr):
        face_llr = Calibration.fit(face[train], truth[train]).llr(face[test])
        return np.mean(combine(voice_llr, face_llr).argmax(axis=1) == truth[test])

    quality_calibration = Calibration.fit(voice[train], truth[train], quality=separation[train])
    weighted = compute_accuracy(quality_calibration.llr(voice[test], quality=separation[test]))
    assert (
        weighted
        > compute_accuracy(Calibration.fit(voice[train], truth[train]).llr(voice[test])) + 0.01
    )
    assert weighted > compute_accuracy(voice[test] * separation[test, None]) - 0.01
    assert (
        quality_calibration.slope(100)
        == quality_calibration.slope(4)
        > 2 * quality_calibration.slope(0.3)
    )


def test_combine_ignores_missing_scores():
    total = combine([[1, np.nan, np.nan]], [[2, 5, np.nan]])
    np.testing.assert_array_equal(total, [[3, 5, np.nan]])


def test_posteriors_follow_bayes_rule():
    llr = np.log([[8, 2, 0.5]])
    joint = np.array([0.25 * 8, 0.25 * 2, 0.25 * 0.5])
    np.testing.assert_allclose(posteriors(llr, stranger_prior=0.25), [joint / (joint.sum() + 0.25)])
    extreme = np.array([[-5000, -5001, -np.inf]])
    np.testing.assert_allclose(posteriors(extreme, stranger_prior=0), softmax(extreme, axis=1))
