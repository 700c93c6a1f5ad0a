import numpy as np
import pytest
import soundfile

from mmcore.datasets.corpus import read_corpus
from mmcore.datasets.segments import read_recording
from mmcore.datasets.trials import read_trials

RAMP = np.arange(16000) / 16000


@pytest.fixture
def directory(tmp_path):
    """A Kaldi data directory of two recordings, of 2 s each, and three segments."""
    for name in ("a.wav", "b c.wav"):
        soundfile.write(tmp_path / name, RAMP, 8000, "DOUBLE")
    (tmp_path / "wav.scp").write_text(f"r1 {tmp_path / 'a.wav'}\r\nr2\tb c.wav\n\n")
    (tmp_path / "segments").write_text("u1 r1 0.5 1.25\nu2 r1 1.5 -1\nu3 r2 0 2.1\n")
    (tmp_path / "utt2spk").write_text("u1 ben\nu2 anna\nu3 ben\n")
    return tmp_path


def test_segments_give_their_samples_speakers_and_sessions(directory):
    corpus = read_corpus(directory)
    assert [probe[:2] for probe in corpus.probes] == [("anna", "r1"), ("ben", "r1"), ("ben", "r2")]
    for probe, expected in zip(corpus.probes, (RAMP[12000:], RAMP[4000:10000], RAMP), strict=True):
        samples, rate = read_recording(probe.audio)
        assert rate == 8000
        np.testing.assert_array_equal(samples, expected)


def test_recordings_are_the_utterances_without_segments(directory):
    (directory / "segments").unlink()
    (directory / "utt2spk").write_text("r1 anna\nr2 ben\n")
    assert read_corpus(directory).recordings == (
        ("anna", None, directory / "a.wav"),
        ("ben", None, directory / "b c.wav"),
    )


def test_command_is_refused_and_not_run(directory):
    (directory / "wav.scp").write_text(f"r1 touch {directory / 'marker'} |\n")
    with pytest.raises(ValueError, match=r"wav\.scp:1: .* is a command"):
        read_corpus(directory)
    assert not (directory / "marker").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "r1 absent.wav", r"wav\.scp:1: no such file: absent"),
        ("wav.scp", "r1 wav.ark:17", "archive"),
        ("wav.scp", "r1 a.wav\nr1 a.wav", r"wav\.scp:2: the ID 'r1' is repeated"),
        ("segments", "u1 r9 0 1", "'r9' is not in wav.scp"),
        ("segments", "u1 r1 1 1", "start < end"),
        ("segments", "u1 r1 nan 1", "start < end"),
        ("segments", "u1 r1 0,5 1", "in seconds"),
        ("utt2spk", "u1 ben\nu2 ben", "'u3' has no speaker"),
        ("utt2spk", "u9 ben", "'u9' is not in"),
        ("utt2spk", "u1", "utt2spk:1: expected an ID and a value"),
    ],
)
def test_invalid_table_error_names_the_line(directory, name, text, message):
    (directory / name).write_text(text)
    with pytest.raises((OSError, ValueError), match=message):
        read_corpus(directory)


def test_segment_past_the_end_is_an_error(directory):
    (directory / "segments").write_text("u1 r1 1 3\nu2 r1 2.5 -1\nu3 r1 2 2.1\n")
    for record in read_corpus(directory).recordings:
        with pytest.raises(ValueError, match=r"a\.wav.*past the end"):
            read_recording(record.source)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('1 a.wav a.wav\n0 a.wav "b c.wav"', [True, False]),
        ('\ufeffa.wav\ta.wav  TARGET\r\n\r\na.wav\t"b c.wav" nontarget \r\n', [True, False]),
        ('a.wav a.wav 1\na.wav "b c.wav" 0', [True, False]),
        ('a.wav a.wav\na.wav "b c.wav"', None),
    ],
)
def test_trial_formats_give_the_same_pairs(directory, text, labels):
    (directory / "wav.scp").unlink()
    (directory / "trials").write_text(text, encoding="utf-8")
    trials = read_trials(directory / "trials", directory)
    assert trials.enrollments == {"a.wav": (directory / "a.wav",)}
    assert list(trials.tests) == ["a.wav", "b c.wav"]
    assert trials.index_pairs.tolist() == [[0, 0], [0, 1]]
    np.testing.assert_equal(trials.is_target, labels)


def test_trials_name_kaldi_speakers_and_utterances(directory):
    (directory / "trials").write_text("ben u2 nontarget\nu1 u3 target\n")
    trials = read_trials(directory / "trials", directory)
    assert [source.start for source in trials.enrollments["ben"]] == [0.5, 0]
    assert [source.path.name for (source,) in trials.tests.values()] == ["a.wav", "b c.wav"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"1 u1 u2\nu1 u2", "trials:2: expected the format of the earlier lines"),
        (b"u1 u2 maybe", "trials:1: expected '1"),
        (b"1 u1 u2\n\n0 u1 u9", "trials:3: 'u9' is not an utterance"),
        ("1 u1 u2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_trial_list_error_names_the_line(directory, content, message):
    (directory / "trials").write_bytes(content)
    with pytest.raises((OSError, ValueError), match=message):
        read_trials(directory / "trials", directory)
