"""Large diagonal mixtures on 60-D speech frames, where many responsibilities are significant."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quality_sets import load_speech
from reference import LOG_TWO_PI, iterate_blocks, normalize_log_joint, run_exact_em_step

from mmcore import GaussianMixture, MixtureClassifier, mfcc


@pytest.fixture(scope="module")
def frames():
    def extract_features(samples, sample_rate):
        cepstra = mfcc(samples, sample_rate)
        deltas = np.gradient(cepstra, axis=0)
        return np.hstack([cepstra, deltas, np.gradient(deltas, axis=0)])

    return load_speech("speakers", "*.flac", 1, extract_features)[:216_000]


def train_background(frames, n_components):
    """Return a mixture after a few updates on 30 frames per component."""
    rows = frames[:: len(frames) // (30 * n_components)]
    options = {"covariance_type": "diag", "tol": 0, "max_iter": 4, "reg_covar": 0.01}
    return GaussianMixture(n_components, random_state=0, **options).fit(rows)


def score_top_components(X, start_indices, background, speaker_means, n_selected=5):
    """Approximate each speaker's log-likelihoods from each row's best background components."""
    means, precisions = background.means_, 1 / background.covariances_
    constants = np.log(background.weights_) + 0.5 * (np.log(precisions) - LOG_TWO_PI).sum(axis=1)
    offsets = constants - 0.5 * (means**2 * precisions).sum(axis=1)
    log_densities = np.empty((len(X), len(speaker_means)))
    for block in iterate_blocks(len(X), n_selected * X.shape[1]):
        rows = X[block]
        log_joint = offsets + rows @ (means * precisions).T - 0.5 * rows**2 @ precisions.T
        selected = np.argpartition(log_joint, -n_selected, axis=1)[:, -n_selected:]
        selected_precisions, selected_constants = precisions[selected], constants[selected]
        for speaker, adapted_means in enumerate(speaker_means):
            residuals = rows[:, None] - adapted_means[selected]
            distances = np.vecdot(residuals * selected_precisions, residuals)
            log_densities[block, speaker] = normalize_log_joint(selected_constants - distances / 2)[
                0
            ]
    return np.add.reduceat(log_densities, start_indices)


def test_background_update(frames, time_functions, record_measurement):
    background = train_background(frames, 2048).set_params(n_threads=1)
    seconds, outputs = time_functions({"mmcore": partial(background.compute_statistics, frames)}, 1)
    label = "E step, 216,000 x 60 speech frames, 2,048 diag, one thread"
    record_measurement(label, seconds["mmcore"], "s", at_most=2.5)

    assert_allclose(outputs["mmcore"].first_order.sum(axis=0), frames.sum(axis=0), atol=1e-3)
    rows = frames[::20]
    parameters = background.weights_, background.means_, background.covariances_
    with np.errstate(invalid="ignore"):  # a component with no rows has no mean
        expected_weights = run_exact_em_step(rows, *parameters)[1][0]
    assert_allclose(
        background.compute_statistics(rows).counts / len(rows), expected_weights, atol=1e-12
    )


@pytest.mark.parametrize("n_components", [256, 1024])
def test_adapted_speakers(frames, compare_speed, n_components):
    background, classifier = train_background(frames, n_components), MixtureClassifier()
    parts = np.split(frames, 50)
    classifier.mixtures_ = [background.adapt(part[:2000]) for part in parts]
    classifier.classes_, classifier.n_features_in_ = np.arange(50), frames.shape[1]
    sequences = [part[2000:2200] for part in parts[::3]]
    X, start_indices = np.vstack(sequences), 200 * np.arange(len(sequences))
    speaker_means = [mixture.means_ for mixture in classifier.mixtures_]

    def score_separately():
        log_densities = [mixture.score_samples(X) for mixture in classifier.mixtures_]
        return np.add.reduceat(np.transpose(log_densities), start_indices)

    outputs = compare_speed(
        f"50 adapted speakers, {len(X):,} x 60, {n_components:,} diag",
        partial(classifier.log_likelihood, sequences),
        {
            "NumPy, top 5": partial(
                score_top_components, X, start_indices, background, speaker_means
            ),
            "one at a time": score_separately,
        },
        targets={"NumPy, top 5": 3},
        n_rounds=1,
    )
    assert_allclose(outputs["mmcore"], outputs["one at a time"], rtol=1e-12)
    assert (outputs["NumPy, top 5"] <= outputs["mmcore"] + 1e-6).all()
    assert_allclose(outputs["NumPy, top 5"], outputs["mmcore"], rtol=0, atol=200)  # 1 per frame
