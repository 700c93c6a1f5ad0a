import json
import shutil

import numpy as np
import pytest
import soundfile
from mat_files import write_mat, write_toolbox_utterance
from matplotlib.figure import Figure
from scipy.signal import lfilter

from mmcore.datasets.noisy_speech import (
    NoisySpeechCorpus,
    ToolboxFeatureCorpus,
    normalize_condition,
)
from mmcore.mixture import GaussianMixture
from mmcore.report.output import write_report
from mmcore.report.speakers import build_speaker_report
from mmcore.studies.speakers import run_speaker_study

SAMPLE_RATE = 8000
CONDITIONS = ["clean", "m6dB"]
SMALL_STUDY = {"train": CONDITIONS, "test": CONDITIONS, "n_components": 2, "n_iterations": 3}


@pytest.fixture(scope="module")
def corpus_directories(tmp_path_factory):
    """Four speakers with slightly different resonances, and noise that is white, then AR(1)."""
    root, rng = tmp_path_factory.mktemp("voices"), np.random.default_rng(0)
    for directory in "train", "test", "noise":
        (root / directory).mkdir()
    envelope = 0.01 + np.sin(np.linspace(0, 2 * np.pi, SAMPLE_RATE)) ** 4
    for split, speaker_index, index in np.ndindex(2, 4, 3):
        resonance = [1, -1.8 * np.cos(0.8 + 0.06 * speaker_index), 0.81]
        signal = envelope * lfilter([0.02], resonance, rng.normal(size=SAMPLE_RATE))
        soundfile.write(
            root / ("train", "test")[split] / f"{'abcd'[speaker_index]}{index}.wav",
            signal,
            SAMPLE_RATE,
        )
    white = rng.normal(0, 0.03, 3 * SAMPLE_RATE)
    noise = np.r_[white, lfilter([1], [1, -0.9], white)]
    soundfile.write(root / "noise/noise.WAV", noise, SAMPLE_RATE)
    (root / "noise/notes.txt").write_text("recorded outdoors")
    return root / "train", root / "test", root / "noise"


@pytest.fixture(scope="module")
def corpus(corpus_directories):
    return NoisySpeechCorpus(*corpus_directories)


def export_mat_files(corpus, root, version="5"):
    for split in "train", "test":
        for condition in CONDITIONS:
            for number, speaker in enumerate(corpus.list_speakers(split, condition), 1):
                for index, utterance in enumerate(
                    corpus.load_utterances(split, condition, speaker)
                ):
                    name = f"s{number}_take{index}_mfcc.mat"
                    write_toolbox_utterance(root / split / condition, name, utterance, version)
    return root


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_mat_files_and_source_audio_give_equal_accuracies(corpus, tmp_path, version):
    expected = run_speaker_study(corpus, **SMALL_STUDY)
    assert len(np.unique(expected.accuracy)) > 3
    study = run_speaker_study(
        ToolboxFeatureCorpus(export_mat_files(corpus, tmp_path, version)), **SMALL_STUDY
    )
    np.testing.assert_array_equal(study.accuracy, expected.accuracy)
    assert study.utterance_counts.tolist() == [12, 12]


def test_default_conditions_train_each_model_once(corpus, tmp_path, monkeypatch):
    frame_counts, progress_calls, fit = [], [], GaussianMixture.fit

    def record_fit(self, features, **kwargs):
        frame_counts.append(len(features))
        return fit(self, features, **kwargs)

    monkeypatch.setattr(GaussianMixture, "fit", record_fit)
    data = ToolboxFeatureCorpus(export_mat_files(corpus, tmp_path))
    study = run_speaker_study(
        data, n_components=2, progress=lambda *step: progress_calls.append(step)
    )
    assert (study.train_conditions, study.test_conditions) == (
        ("clean", "m6dB", "multi"),
        ("clean", "m6dB"),
    )
    assert frame_counts == 4 * [90, 90, 90, 90, 180, 180, 180]
    assert progress_calls == [
        (completed, len(progress_calls) - 1) for completed in range(len(progress_calls))
    ]


def test_train_and_test_splits_use_disjoint_noise_halves(corpus):
    for split, autocorrelation in ("train", 0), ("test", 0.9):
        clean, noisy = (corpus.load_signals(split, name, "b") for name in CONDITIONS)
        for speech, mixed in zip(clean, noisy, strict=True):
            noise = mixed - speech
            assert 10 * np.log10(speech @ speech / (noise @ noise)) == pytest.approx(-6)
            assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(
                autocorrelation, abs=0.05
            )


def test_selected_speakers_and_conditions_are_sorted_and_deduplicated(corpus):
    study = run_speaker_study(corpus, train=["20"], test=["20dB", "20"], speakers=["d", "a"])
    assert (study.speakers, study.train_conditions, study.test_conditions) == (
        ("a", "d"),
        ("20dB",),
        ("20dB",),
    )
    assert study.utterance_counts.tolist() == [6]


def test_normalize_condition_returns_toolbox_names():
    spellings = ["-6", "m6db", "-0", "2.5", "Clean"]
    assert list(map(normalize_condition, spellings)) == ["m6dB", "m6dB", "0dB", "2.5dB", "clean"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speakers": ["a", "zoe"]}, "speaker zoe has no training data"),
        ({"speakers": ["a"]}, "at least 2 speakers"),
        ({"frame_fraction": 0}, "frame_fraction"),
        ({"test": ["multi"]}, "got 'multi'"),
        ({"n_components": 500}, "training a on clean"),
    ],
)
def test_invalid_options_raise_with_the_cause(corpus, options, message):
    with pytest.raises(ValueError, match=message):
        run_speaker_study(corpus, **SMALL_STUDY | options)


def test_empty_noise_directory_error_names_the_directory(corpus_directories, tmp_path):
    with pytest.raises(ValueError, match=f"{tmp_path.name}: .* no noise recordings"):
        NoisySpeechCorpus(*corpus_directories[:2], tmp_path)


def test_invalid_toolbox_layout_error_names_the_path(corpus, tmp_path):
    def assert_study_raises(error_type, message):
        with pytest.raises(error_type, match=message):
            run_speaker_study(ToolboxFeatureCorpus(tmp_path), **SMALL_STUDY)

    directory = export_mat_files(corpus, tmp_path) / "train/m6dB"
    path = directory / "ssep_uncrt/s2_take1_mfcc.mat"
    write_mat(path, "5", mfcc=np.ones((20, 1)), mfcc_covar=-np.eye(20))
    assert_study_raises(ValueError, f"{path.name}: .*covar")
    write_mat(path, "5", mfcc=np.ones((13, 1)), mfcc_covar=np.eye(13))
    assert_study_raises(ValueError, f"{path.name}: mfcc has 13 rows")
    path.unlink()
    assert_study_raises(FileNotFoundError, f"ssep_uncrt.{path.name}")
    shutil.rmtree(directory)
    assert_study_raises(FileNotFoundError, "m6dB.*no such directory")


def test_report_contains_every_condition_pair(corpus, tmp_path):
    study = run_speaker_study(corpus, **SMALL_STUDY)
    write_report(build_speaker_report(study), tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["files"] == ["accuracy.csv", "accuracy_by_snr.png", "report.pdf", "results.json"]
    cases = {f"case{n + 1}": accuracy for n, accuracy in enumerate(study.accuracy[0, 1])}
    assert results["pairs"][1] == {"train": "clean", "test": "m6dB", "trials": 12, **cases}


def test_panels_fill_the_figure_without_a_clean_test_condition(corpus):
    study = run_speaker_study(corpus, **{**SMALL_STUDY, "test": ["m6dB"]})
    figure = Figure(layout="constrained")
    build_speaker_report(study).blocks[1].draw(figure)
    figure.draw_without_rendering()
    assert min(axes.get_position().width for axes in figure.axes) > 0.4


def test_uncertainty_decoding_improves_accuracy_on_real_speech_at_0_db(data):
    corpus = NoisySpeechCorpus(data / "speakers/train", data / "speakers/test", data / "noise")
    speakers = corpus.list_speakers("train", "clean")[::3]
    study = run_speaker_study(corpus, train=["clean"], test=["0dB"], speakers=speakers)
    noisy, _, uncertainty_decoding, _ = study.accuracy[0, 0]
    assert uncertainty_decoding - noisy >= 0.25
