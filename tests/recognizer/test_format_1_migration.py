"""Format 1 recognizers keep their rankings, decide cautiously, and allow some edits."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmcore import Sample, detect_faces, load, save
from mmcore.datasets.demo import write_demo_corpus
from mmcore.features.face.hog import HogDescriptor, normalize_length
from mmcore.recognizer.format_1 import Format1Faces, Format1FaceScorer
from mmcore.recognizer.format_1_limits import Format1LlrLimiter
from mmcore.recognizer.gallery import JointScorers

MODEL_DIRECTORY = Path(__file__).parents[1] / "models_v1"


@pytest.fixture
def model():
    return load(MODEL_DIRECTORY / "robust.npz")


@pytest.fixture(scope="module")
def probe():
    with np.load(MODEL_DIRECTORY / "probe.npz") as arrays:
        return Sample((arrays["clip"], 16_000), arrays["face"])


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    write_demo_corpus(path := tmp_path_factory.mktemp("corpus"))
    return path / "train"


def list_ranking(model, probe):
    return [name for name, _ in model.identify(probe.audio, probe.image).ranking]


def create_face_scorer(model, vectors, labels, enrolled_count, mean=None):
    """Return a format 1 scorer of unit `vectors`, whose first labels are the enrolled subjects."""
    n_features = vectors.shape[1]
    mean = np.zeros(n_features) if mean is None else mean
    faces = Format1Faces(HogDescriptor(), mean, np.empty((0, n_features)), vectors, labels)
    calibrator = replace(
        model.face_.calibrator,
        gallery_indices=np.arange(enrolled_count),
        n_calibration_subjects=labels.max() + 1,
    )
    return Format1FaceScorer(faces, calibrator)


def test_small_gallery_keeps_its_ranking_and_is_never_confident(model, probe):
    scores = model.score([probe])
    released_order = np.argsort(-(scores.audio + scores.image)[0])
    assert list_ranking(model, probe) == [model.people_[index] for index in released_order]
    assert "only 3 subjects" in model.calibration_warning_
    for scale in -50, 0, 50:
        extreme = replace(scores, audio=scale + 20 * scores.audio, image=20 * scores.image)
        assert extreme.identifications()[0].probability < 0.9


def test_two_subjects_give_no_evidence_against_a_stranger(model, probe):
    first, second, third = list_ranking(model, probe)
    result = model.remove_subject(second).identify(probe.audio, probe.image)
    assert [name for name, _ in result.ranking] == [first, third]
    assert (result.name, sum(dict(result.ranking).values())) == (None, pytest.approx(0.5))
    assert model.identify(probe.audio, probe.image, stranger_prior=0).name == first
    disagreeing = replace(
        model.score([probe]), audio=np.array([[4, -9.0]]), image=np.array([[-9.0, 4]])
    )
    assert not disagreeing.pooled().conflict[0]


def test_removal_deletes_templates_and_finally_the_trained_models(model, probe, tmp_path):
    path, sizes, offsets = tmp_path / "model", [], model.voice_.speakers.mean_offsets
    for index, name in enumerate(model.people_):
        save(model, path)
        assert offsets[index].tobytes() in path.read_bytes()
        save(model.remove_subject(name), path)
        assert offsets[index].tobytes() not in path.read_bytes()
        model = load(path)
        assert len(list_ranking(model, probe)) == 2 - index
        sizes.append(path.stat().st_size)
    assert sizes[0] > sizes[1] > sizes[2]
    assert (model.gallery_.joint, model.calibration_warning_) == (None, None)


def test_new_subject_is_enrolled_beside_the_format_1_ones(model, probe, corpus_directory, tmp_path):
    before = model.score([probe])
    paths = sorted((corpus_directory / "Ivy/s1").iterdir())
    save(model.add_subject("Ivy", paths), tmp_path / "model")
    model = load(tmp_path / "model")
    columns = [model.people_.index(name) for name in before.people]
    np.testing.assert_array_equal(model.score([probe]).audio[:, columns], before.audio)
    np.testing.assert_array_equal(model.score([probe]).image[:, columns], before.image)
    assert model.identify(paths[1], paths[0]).name == "Ivy"
    summaries = model.describe_subjects()
    assert (summaries["Ivy"], summaries[before.people[0]].voice_samples) == ((2, 2, 1), None)


def test_format_1_subject_cannot_be_extended(model, probe):
    with pytest.raises(ValueError, match=r"format 1.*remove that subject"):
        model.add_subject(model.people_[0], probe)


def test_face_is_found_in_a_whole_photograph(model, corpus_directory):
    photographs, descriptors = [], []
    for path in sorted(corpus_directory.glob("*/s1/1.png"))[:6]:
        photographs.append(Image.open(path).resize((128, 128)))
        crop = photographs[-1].crop(detect_faces(np.asarray(photographs[-1]))[0].box)
        descriptors.append(HogDescriptor().compute_augmented_descriptors(np.divide(crop, 255))[0])
    mean = np.mean(descriptors, axis=0)
    scorer = create_face_scorer(model, normalize_length(descriptors - mean), np.arange(6), 6, mean)
    model.gallery_ = replace(model.gallery_, joint=JointScorers(tuple("abcdef"), None, scorer))
    scene = Image.new("L", (400, 300), 128)
    for index, corner in (1, (30, 40)), (4, (250, 150)):
        scene.paste(photographs[index], corner)
    faces = sorted(model.identify_faces(np.asarray(scene)), key=lambda face: face.box)
    assert [face.ranking[0][0] for face in faces] == ["b", "e"]
    assert model.identify(image=np.random.default_rng(0).random((300, 400))).no_face


@pytest.mark.parametrize(("enrolled_count", "foreign_count"), [(1, 1), (3, 3), (13, 1), (3, 0)])
def test_faces_from_another_camera_than_their_cohort_are_not_named(
    model, enrolled_count, foreign_count
):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(13, 400))
    vectors[:foreign_count] += 2 * rng.normal(size=400)
    vectors = normalize_length(vectors - vectors.mean(axis=0))
    scorer = create_face_scorer(model, vectors, np.arange(13), enrolled_count)
    limiter = Format1LlrLimiter.from_scorers([scorer], np.arange(enrolled_count))
    llrs = np.tile(12 * np.eye(enrolled_count)[0] - 4, (2, 1))
    with_face, voice_only = limiter(llrs, np.array([True, False]))
    np.testing.assert_allclose(voice_only, llrs[0])
    assert (with_face[0] <= np.log(enrolled_count) + 1e-9) == bool(foreign_count)
    assert (limiter.describe_limit() is not None) == bool(foreign_count)
