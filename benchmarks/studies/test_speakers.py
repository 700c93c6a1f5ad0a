"""The speaker study: time and memory at the GMMUL toolbox's size, and accuracy on real speech."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from mat_files import write_toolbox_utterance

from mmcore.datasets.noisy_speech import NoisySpeechCorpus
from mmcore.studies.speakers import run_speaker_study

NOISY_CONDITIONS = ["m6dB", "m3dB", "0dB", "3dB", "6dB", "9dB"]
N_SPEAKERS, N_UTTERANCES, N_FRAMES, N_COEFFICIENTS, N_COMPONENTS = 34, 20, 60, 20, 32
# A child process inherits its parent's peak RSS, so a small process launches the command.
PEAK_RSS_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_toolbox_corpus(root, train_conditions, test_conditions):
    """Write speakers with overlapping components and a full error covariance for every frame."""
    rng = np.random.default_rng(0)
    shape = N_FRAMES, N_COEFFICIENTS
    shared_means = rng.normal(size=(N_COMPONENTS, N_COEFFICIENTS))
    speaker_means = shared_means + rng.normal(0, 0.15, (N_SPEAKERS, *shared_means.shape))
    directories = [root / "train" / name for name in train_conditions]
    directories += [root / "test" / name for name in test_conditions]
    for directory in directories:
        for speaker, index in np.ndindex(N_SPEAKERS, N_UTTERANCES):
            clean = rng.choice(speaker_means[speaker], N_FRAMES) + rng.normal(size=shape)
            scales = rng.lognormal(-1.5, 0.7, (N_FRAMES, 1, 1))
            factors = scales * rng.normal(size=(*shape, N_COEFFICIENTS))
            errors = np.vecdot(factors, rng.normal(size=shape)[:, None])
            utterance = clean + 2 * errors, clean + errors, clean + errors, factors @ factors.mT
            write_toolbox_utterance(directory, f"s{speaker + 1}_{index}_mfcc.mat", utterance)


@pytest.mark.parametrize(
    ("job", "train_conditions", "test_conditions", "n_pairs", "target_seconds"),
    [
        ("pair", ["0dB"], ["0dB"], 1, 15),
        ("table", ["clean", *NOISY_CONDITIONS], NOISY_CONDITIONS, 48, 360),
    ],
    ids=["pair", "table"],
)
def test_toolbox_sized_study(
    record_measurement, tmp_path, job, train_conditions, test_conditions, n_pairs, target_seconds
):
    write_toolbox_corpus(tmp_path / "corpus", train_conditions, test_conditions)
    command = [sys.executable, "-m", "mmcore", "study", "speakers", tmp_path / "corpus"]
    command += ["--components", str(N_COMPONENTS), "--frame-share", "1", "--out", tmp_path / "out"]
    start = time.perf_counter()
    launcher = [sys.executable, "-c", PEAK_RSS_SCRIPT]
    output = subprocess.run([*launcher, *command], check=True, capture_output=True).stdout
    elapsed = time.perf_counter() - start
    peak_gigabytes = int(output.split()[-1]) / (1e9 if sys.platform == "darwin" else 1e6)
    label = f"speaker study, toolbox-sized {job}"
    record_measurement(label, elapsed, "s", at_most=target_seconds)
    record_measurement(f"{label}, peak memory", peak_gigabytes, "GB", at_most=2)

    pairs = json.loads((tmp_path / "out/results.json").read_bytes())["pairs"]
    assert len(pairs) == n_pairs
    for pair in pairs:
        assert pair["case4"] > max(pair["case1"], pair["case2"], 3 / N_SPEAKERS)


@pytest.fixture
def corpus(data):
    return NoisySpeechCorpus(data / "speakers/train", data / "speakers/test", data / "noise")


def compute_case_accuracies(corpus, train_condition, test_condition):
    """Return the accuracies of cases 1 to 4, in percent."""
    study = run_speaker_study(corpus, train=[train_condition], test=[test_condition])
    return 100 * study.accuracy[0, 0]


def test_gain_of_uncertainty_decoding(record_measurement, corpus):
    case1, _, case3, _ = compute_case_accuracies(corpus, "clean", "0dB")
    record_measurement("case 3 minus case 1, clean to 0 dB", case3 - case1, "points", at_least=30)
    assert case3 - case1 >= 25


def test_gain_of_uncertainty_training(record_measurement, corpus):
    matched = [compute_case_accuracies(corpus, name, name) for name in NOISY_CONDITIONS]
    *_, case3, case4 = np.mean(matched, axis=0)
    record_measurement("case 4 minus case 3, six matched SNRs", case4 - case3, "points", at_least=5)
    assert case4 - case3 >= 4
