"""Photographs, videos, several files, conflicts and speaker turns, with known right answers."""

import tracemalloc
from itertools import permutations

import numpy as np
import pytest
import soundfile
from media_files import write_audio, write_video
from scipy.signal import resample_poly
from scipy.stats import multivariate_normal
from synthetic_recipe import RATE, generate_photograph, generate_portrait, generate_voice

from mmcore import Sample
from mmcore.recognizer import inputs
from mmcore.recognizer.pooling import compute_mismatch_log_odds, pool_llrs

LEFT, CENTER, RIGHT = 40, 100, 160


def join_voices(*turns):
    """Concatenate (identity, seconds) turns. The identity None is a pause."""
    parts = [
        np.zeros(seconds * RATE) if identity is None else generate_voice(identity, seconds)[0]
        for identity, seconds in turns
    ]
    return np.concatenate(parts), RATE


def test_image_without_a_face_is_flagged(family):
    result = family.identify(image=generate_photograph())
    assert (result.name, result.probability, result.ranking, result.no_face) == (None, 0, (), True)
    with_voice = family.identify(generate_voice(1), generate_photograph())
    assert (with_voice.name, with_voice.no_face) == ("b", True)
    assert not family.identify(image=[generate_photograph(), generate_portrait(1)]).no_face
    assert family.identify_faces(generate_photograph()) == []
    with pytest.raises(ValueError, match="holds no face"):
        family.verify("a", image=generate_photograph())


def test_each_face_is_identified_largest_first(family):
    faces = family.identify_faces(
        generate_photograph((0, LEFT, 30), (5, CENTER, 20), (2, RIGHT, 50))
    )
    assert [(face.name, face.box) for face in faces] == [
        ("c", (135, 25, 185, 75)),
        ("a", (25, 35, 55, 65)),
        (None, (90, 40, 110, 60)),
    ]


@pytest.mark.parametrize(
    ("faces", "name", "conflict"),
    [
        ([(0, CENTER, 50), (5, LEFT, 30)], "a", False),
        ([(5, CENTER, 50), (6, LEFT, 30)], None, False),
        ([(0, LEFT, 40), (1, RIGHT, 40)], None, True),
        ([(0, LEFT, 40), (5, RIGHT, 40)], None, True),
        ([(0, CENTER, 50), (1, LEFT, 30)], None, True),
        ([(5, CENTER, 50), (1, LEFT, 30)], None, True),
    ],
)
def test_group_photograph_gives_its_main_face_or_a_conflict(family, faces, name, conflict):
    result = family.identify(image=generate_photograph(*faces))
    assert (result.name, result.conflict) == (name, conflict)


@pytest.mark.filterwarnings("error")
def test_recurring_face_is_enrolled_from_group_photographs(create_recognizer):
    groups = [
        [(0, LEFT, 40), (1, RIGHT, 44)],
        [(2, LEFT, 44), (0, RIGHT, 40)],
        [(0, LEFT, 40), (3, RIGHT, 40)],
    ]
    samples = [Sample(image=generate_photograph(*faces)) for faces in groups]
    recognizer = create_recognizer().fit({"a": samples})
    recognizer.add_subject("a", Sample(image=generate_photograph((4, LEFT, 44), (0, RIGHT, 40))))
    assert recognizer.describe_subjects()["a"].face_samples == 4
    llrs = [recognizer.verify("a", image=generate_portrait(identity)) for identity in range(5)]
    assert llrs[0] > 7 > -7 > max(llrs[1:])


def test_unclear_group_photographs_are_skipped(create_recognizer):
    couple = [
        Sample(image=generate_photograph((0, LEFT, 40), (1, RIGHT, 44), seed=s)) for s in (0, 9)
    ]
    with pytest.warns(
        UserWarning, match="skipped, because it is unclear which of its 2 faces is a"
    ):
        recognizer = create_recognizer().fit({"a": [*couple, Sample(generate_voice(0))]})
    assert recognizer.enrollment_summary_ == {"a": (1, 0, 0, 2)}
    assert recognizer.face_ is None


def test_companion_in_every_group_photograph_is_not_enrolled(create_recognizer):
    couple = [Sample(image=generate_photograph((0, LEFT, 40), (1, RIGHT, 44)))] * 5
    recognizer = create_recognizer().fit({"a": [*couple, Sample(image=generate_portrait(0))]})
    assert recognizer.enrollment_summary_["a"].used == 6
    assert recognizer.verify("a", image=generate_portrait(1)) < -7


@pytest.mark.parametrize(
    "probe",
    [
        {"audio": generate_voice(0), "image": generate_portrait(1)},
        {"audio": generate_voice(5), "image": generate_portrait(1)},
        {"audio": [generate_voice(0), generate_voice(1)]},
        {"image": [*(generate_portrait(0, seed) for seed in range(5)), generate_portrait(1)]},
        {"image": [generate_portrait(identity) for identity in range(3)]},
        {"audio": join_voices((0, 6), (1, 3))},
        {"audio": join_voices((0, 3), (5, 3), (0, 3)), "image": generate_portrait(0)},
    ],
)
def test_different_subjects_in_one_probe_conflict(family, probe):
    for prior in 0.5, 0:
        result = family.identify(**probe, stranger_prior=prior)
        assert (result.name, result.conflict) == (None, True)
        assert result.probability > 0.5 > sum(dict(result.ranking).values())
    assert max(family.verify(name, **probe) for name in family.people_) <= 0


@pytest.mark.parametrize(("identity", "name"), [(0, "a"), (5, None)])
def test_one_subject_in_many_files_is_no_conflict(family, identity, name):
    audio = [generate_voice(identity, 8, seed) for seed in range(3)]
    result = family.identify(audio, [generate_portrait(identity, seed) for seed in range(40)])
    assert (result.name, result.conflict) == (name, False)


def test_files_add_bounded_evidence_and_copies_add_none(family):
    images = [generate_portrait(0, seed) for seed in range(4)]
    llrs = [family.verify("a", image=images[:count]) for count in (1, 2, 4)]
    assert llrs[0] < llrs[1] < llrs[2] < 2 * llrs[0]
    assert family.verify("a", image=[images[0], images[0].copy()]) == llrs[0]


def test_pooled_llr_is_exact_for_correlated_gaussian_scores():
    llrs, correlation, variance = np.array([1.0, 4.0, -0.5]), 0.6, 5.0
    covariance = variance * (correlation + (1 - correlation) * np.eye(3))
    target, nontarget = (
        multivariate_normal.logpdf(llrs, np.full(3, mean), covariance) for mean in (2.5, -2.5)
    )
    assert pool_llrs(llrs[:, None], correlation) == pytest.approx([target - nontarget])


def test_mismatch_odds_equal_an_enumeration_of_identities():
    first, second = np.random.default_rng(0).normal(0, 4, (2, 3))
    priors = [1 / 6] * 3 + [1 / 2]
    a, b = (np.append(np.exp(llrs), 1) for llrs in (first, second))
    two = sum(priors[i] * priors[j] * a[i] * b[j] for i, j in permutations(range(4), 2))
    one = sum(priors[i] * a[i] * b[i] for i in range(4))
    assert compute_mismatch_log_odds(first, second) == pytest.approx(np.log(two / one))


def test_turns_of_enrolled_and_unknown_speakers(family):
    turns = (None, 1), (0, 3), (5, 4.5), (None, 3), (6, 3), (0, 3), (5, 3)
    segments = family.identify_segments(join_voices(*turns))
    labels = [(segment.name, segment.speaker_index) for segment in segments]
    assert labels == [("a", 0), (None, 1), (None, 2), ("a", 0), (None, 1)]
    expected = [(1, 4), (4, 8.5), (11.5, 14.5), (14.5, 17.5), (17.5, 20.5)]
    np.testing.assert_allclose([(s.start, s.end) for s in segments], expected, atol=0.4)


@pytest.mark.parametrize("sample_count", [10, RATE])
def test_silence_has_no_turns(family, sample_count):
    assert family.identify_segments((np.zeros(sample_count), RATE)) == []


def test_long_recording_keeps_its_speakers_in_bounded_memory(family, tmp_path):
    minute = join_voices((0, 30), (5, 30))[0]
    with soundfile.SoundFile(tmp_path / "long.wav", "w", RATE, 1) as file:
        for _ in range(8):
            file.write(minute)
    tracemalloc.start()
    try:
        segments = family.identify_segments(tmp_path / "long.wav")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [(s.name, s.speaker_index) for s in segments] == [("a", 0), (None, 1)] * 8
    assert peak_bytes < 8 * minute.nbytes
    assert family.identify(tmp_path / "long.wav").conflict


def test_brief_speech_in_a_long_recording_is_found(family):
    assert family.identify(join_voices((None, 95), (1, 2), (None, 200))).name == "b"


def test_files_are_decoded_at_the_encoder_s_rate(family, tmp_path, monkeypatch):
    rates, read_recording = [], inputs.read_recording

    def record_rate(*arguments, **options):
        samples, rate = read_recording(*arguments, **options)
        rates.append(rate)
        return samples, rate

    monkeypatch.setattr(inputs, "read_recording", record_rate)
    soundfile.write(tmp_path / "a.wav", *generate_voice(0))
    assert (family.identify(tmp_path / "a.wav").name, rates) == ("a", [8000])


def test_inverted_channel_of_an_array_is_corrected(family):
    samples, rate = generate_voice(1)
    assert family.identify((np.c_[samples, -samples], rate)) == family.identify((samples, rate))


def write_clip(path, voice=None, face=None):
    frames = [generate_photograph() if face is None else generate_portrait(face)] * 10
    samples = None if voice is None else resample_poly(generate_voice(voice)[0], 3, 1)
    write_video(path, frames, samples=samples)
    return path


def test_video_gives_both_modalities_or_either(family, tmp_path):
    both = write_clip(tmp_path / "both.mp4", voice=1, face=1)
    silent, faceless = (
        write_clip(tmp_path / "s.mp4", face=1),
        write_clip(tmp_path / "f.mp4", voice=1),
    )
    write_audio(tmp_path / "sound.mp4", *generate_voice(1), "aac")
    scores = family.score(
        [Sample(video=p) for p in (both, silent, faceless, tmp_path / "sound.mp4")]
    )
    assert [result.name for result in scores.identifications()] == ["b"] * 4
    assert scores.no_speech.tolist() == [False, True, False, False]
    assert scores.no_face.tolist() == [False, False, True, True]
    assert scores.llr[0, 1] == pytest.approx(scores.llr[1:3, 1].sum(), abs=0.1)
    assert family.identify(video=write_clip(tmp_path / "dubbed.mp4", voice=0, face=1)).conflict
    assert [segment.name for segment in family.identify_segments(both)] == ["b"]
    assert family.identify_segments(silent) == []


def test_videos_are_enrolled_from_a_corpus(create_recognizer, tmp_path):
    write_clip(tmp_path / "a_1.mp4", voice=0, face=0)
    write_clip(tmp_path / "b_1.mp4", face=1)
    write_clip(tmp_path / "b_2.mp4")
    with pytest.warns(
        UserWarning, match="b_2.mp4: skipped, because it holds no speech and no face"
    ):
        recognizer = create_recognizer().fit(tmp_path)
    assert recognizer.describe_subjects() == {"a": (1, 1, 1), "b": (0, 1, 1)}
    assert recognizer.enrollment_summary_ == {"a": (0, 0, 1, 0), "b": (0, 0, 1, 1)}
    assert recognizer.identify(generate_voice(0)).name == "a"
