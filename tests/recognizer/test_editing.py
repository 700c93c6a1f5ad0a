"""Adding and removing subjects, and trial lists."""

import pickle
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from PIL import Image
from synthetic_recipe import (
    generate_photograph,
    generate_portrait,
    generate_samples,
    generate_voice,
)

from mmcore import Recognizer, Sample

PROBES = [generate_samples(identity, 4)[3] for identity in range(5)]
SILENCE = np.zeros(16_000), 16_000


def list_names(recognizer):
    return [result.name for result in recognizer.score(PROBES).identifications()]


def test_adding_subjects_equals_fitting_them(create_recognizer, family):
    edited = create_recognizer()
    for identity, name in (2, "c"), (0, "a"), (1, "b"):
        edited.add_subject(name, generate_samples(identity))
    assert edited.people_ == ("a", "b", "c")
    np.testing.assert_array_equal(edited.score(PROBES).llr, family.score(PROBES).llr)
    assert list_names(edited) == ["a", "b", "c", None, None]


def test_added_samples_extend_a_subject(create_recognizer):
    first, second, third = generate_samples(0, 3)
    whole = create_recognizer().fit({"a": [first, second, third]})
    edited = create_recognizer().fit({"a": [first, second]})
    edited.add_subject("a", Sample(third.audio, third.image, "later"))
    assert edited.describe_subjects() == {"a": (3, 3, 2)}
    assert edited.enrollment_summary_ == {"a": (1, 1, 0, 0)}
    np.testing.assert_allclose(edited.score(PROBES).llr, whole.score(PROBES).llr, atol=0.1)


def test_removing_a_subject_equals_never_enrolling_them(create_recognizer, family):
    expected = create_recognizer().fit({"a": generate_samples(0), "c": generate_samples(2)})
    family.remove_subject("b")
    np.testing.assert_array_equal(family.score(PROBES).llr, expected.score(PROBES).llr)
    assert list_names(family) == ["a", None, "c", None, None]


def test_empty_gallery_answers_unknown_and_can_be_refilled(family):
    for name in "abc":
        family.remove_subject(name)
    assert (family.people_, family.describe_subjects(), family.voice_) == ((), {}, None)
    result = family.identify(PROBES[0].audio, PROBES[0].image)
    assert (result.name, result.probability, result.ranking) == (None, 1, ())
    assert (result.no_speech, result.no_face) == (False, False)
    result = family.identify(image=generate_photograph())
    assert (result.no_face, result.probability) == (True, 0)
    assert [face.name for face in family.identify_faces(PROBES[0].image)] == [None]
    assert [turn.name for turn in family.identify_segments(PROBES[0].audio)] == [None]
    assert list_names(family.add_subject("d", generate_samples(3)))[2:] == [None, "d", None]


def test_adding_a_modality_to_a_gallery_without_it(create_recognizer):
    recognizer = create_recognizer().fit({"a": [Sample(image=generate_portrait(0))]})
    assert (recognizer.weight_, recognizer.voice_) == (0, None)
    recognizer.add_subject("b", Sample(generate_voice(1)))
    assert recognizer.weight_ == 0.5
    assert recognizer.identify(PROBES[1].audio).name == "b"
    assert recognizer.verify("a", PROBES[1].audio) == 0


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_failed_edit_changes_nothing(family, tmp_path):
    before = pickle.dumps(family)
    (tmp_path / "empty.png").touch()
    for edit, cause in [
        (lambda: family.add_subject("a", [*generate_samples(3), tmp_path / "empty.png"]), "empty"),
        (lambda: family.add_subject("d", Sample(SILENCE)), "d has no recording with speech"),
        (lambda: family.add_subject("d", []), "d has no recording"),
        (lambda: family.add_subject("d", "notes.txt"), "notes.txt: the suffix"),
        (lambda: family.add_subject("d", [np.eye(3)]), "a Sample or a path"),
        (lambda: family.add_subject(" ", PROBES[3]), "blank"),
        (lambda: family.add_subject(3, PROBES[3]), "string"),
        (lambda: family.add_subject("A", PROBES[3]), "respelling of the enrolled 'a'"),
        (lambda: family.remove_subject("d"), "'d' is not enrolled"),
    ]:
        with pytest.raises(ValueError, match=cause):
            edit()
    assert pickle.dumps(family) == before


def test_names_match_in_any_unicode_normal_form(family):
    decomposed = unicodedata.normalize("NFD", "Zoë")
    family.add_subject("Zoë", PROBES[3]).add_subject(decomposed, generate_samples(3))
    assert family.describe_subjects()["Zoë"].voice_samples == 3
    assert family.remove_subject(decomposed).people_ == ("a", "b", "c")


def test_paths_are_added_by_suffix(family, tmp_path):
    soundfile.write(tmp_path / "1.wav", *generate_voice(3))
    Image.fromarray(generate_portrait(3)).save(tmp_path / "1.png")
    family.add_subject("d", [str(tmp_path / "1.wav"), tmp_path / "1.png"])
    assert (
        family.identify(PROBES[3].audio).name == family.identify(image=PROBES[3].image).name == "d"
    )


def test_adding_a_directory_again_enrolls_only_its_new_files(family, tmp_path):
    (tmp_path / "monday").mkdir()
    soundfile.write(tmp_path / "monday/1.wav", *generate_voice(3))
    expected = family.add_subject("d", tmp_path).score(PROBES).llr
    (tmp_path / "monday").rename(tmp_path / "renamed")
    with pytest.warns(UserWarning, match=r"1\.wav: skipped, because already enrolled"):
        family.add_subject("d", tmp_path)
    np.testing.assert_array_equal(family.score(PROBES).llr, expected)
    Image.fromarray(generate_portrait(3)).save(tmp_path / "1.png")
    with pytest.warns(UserWarning, match="already enrolled"):
        family.add_subject("d", tmp_path)
    assert family.describe_subjects()["d"] == (1, 1, 2)
    assert family.enrollment_summary_ == {"d": (0, 1, 0, 1)}
    assert family.remove_subject("d").add_subject("d", tmp_path).describe_subjects()["d"][0] == 1


def test_concurrent_edits_and_probes_lose_nothing(family):
    def edit_and_identify(index):
        family.add_subject(f"new {index}", Sample(image=generate_portrait(7)))
        return family.identify(PROBES[0].audio).ranking[0][0]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(edit_and_identify, range(20))) == {"a"}
    assert len(family.people_) == 23


def test_pickle_preserves_scores(family):
    expected = family.score(PROBES)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(family)).score(PROBES).llr, expected.llr
    )
    assert pickle.loads(pickle.dumps(expected)).identifications() == expected.identifications()


def test_classic_recipe_refuses_edits():
    images = np.random.default_rng(0).random((2, 8, 8))
    classic = Recognizer("classic").fit({"a": [Sample(image=image) for image in images]})
    assert classic.describe_subjects() == {"a": (0, 2, None)}
    for edit in lambda: classic.add_subject("b", PROBES[0]), lambda: classic.remove_subject("a"):
        with pytest.raises(ValueError, match=r"classic recipe .* cannot be edited"):
            edit()


def test_trial_scores_equal_verification_in_a_gallery_of_one(create_recognizer):
    enrollments = [generate_samples(0), Sample(generate_voice(1)), Sample(SILENCE), "unused.wav"]
    pairs, steps = [(0, 0), (1, 0), (1, 1), (0, 1), (2, 0)], []
    llrs = create_recognizer().compare(
        enrollments, PROBES, pairs, progress=lambda *step: steps.append(step)
    )
    for llr, (first, second) in zip(llrs[:4], pairs, strict=False):
        single = create_recognizer().add_subject("x", enrollments[first])
        assert llr == pytest.approx(single.verify("x", PROBES[second].audio, PROBES[second].image))
    np.testing.assert_array_equal(np.sign(llrs), [1, -1, 1, -1, np.nan])
    assert steps[-1] == (10, 10)


@pytest.mark.parametrize("pairs", [[(0, 5)], [(-1, 0)], [(0.0, 0.0)], [0, 0]])
def test_invalid_trial_indices_are_rejected(family, pairs):
    with pytest.raises(ValueError, match="index_pairs"):
        family.compare(PROBES, PROBES, pairs)
