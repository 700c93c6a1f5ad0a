"""Decisions by face, for the shipped background and with each corpus left out of it.

Probes are from the subjects at odd positions, which no training or tuning used, except where a
label says "all subjects". A probe without a detected face is an error in rank-1, and is not named.
Targets are reported; the assertions are loose.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from face_corpora import (
    add_margin,
    is_enrollment,
    list_face_records,
    load_scenes,
    paste_on_scene,
    read_face,
    tilt_crop,
)
from open_set import (
    ModalityTrials,
    OpenSetBenchmark,
    embed_records,
    record_open_set_figures,
)
from train_face_background import COPY_COUNTS, create_trainer, extract_training_set

import mmcore
from mmcore.recognizer.shipped import load_shipped_background
from mmcore.recognizer.training import TrainingSet

# The least named, and the most false and wrong above 0.9, in percent.
OPEN_SET_TARGETS = {
    "portraits": (85, 3),
    "wild": (None, 5),
    "faces": (None, None),
    "videos": (None, None),
    "paired": (None, None),
}
# For a corpus and a change of its probes, in percent.
RANK_1_TARGETS = {
    ("portraits", None): 95,
    ("portraits", "on a scene"): 92,
    ("wild", None): None,
    ("videos", None): None,
    **{
        (name, change): target
        for name, target in [("paired", 100 * 125 / 128), ("faces", 99.5), ("course", 100)]
        for change in (None, "with a margin", "tilted")
    },
}

UNKNOWN_CAMERA_FAULT = pytest.mark.xfail(
    reason="the offset of this camera, when unknown, gives a third of the strangers a name",
    raises=AssertionError,
    strict=True,
)


class FaceBenchmarks:
    """Extracts each image's features once, and scores them under any background."""

    def __init__(self, data):
        self.data = data
        self.shipped = load_shipped_background("robust", "face")
        self.trainer = create_trainer(self.shipped.backend.encoder)
        self.scenes, self.rng = load_scenes(), np.random.default_rng(0)
        for name in "extract_features", "get_training_set", "train_without":
            setattr(self, name, cache(getattr(self, name)))

    def paste_on_scene(self, path):
        return paste_on_scene(path, self.scenes[self.rng.integers(len(self.scenes))], self.rng)

    def extract_features(self, path, change):
        changes = {
            "with a margin": add_margin,
            "tilted": tilt_crop,
            "on a scene": self.paste_on_scene,
        }
        media = read_face(changes[change](path) if change else path)
        return media and self.shipped.backend.extract_features(media)

    def get_training_set(self):
        return extract_training_set(self.data)[1]

    def train_without(self, name):
        """Return the background without the corpus `name`. Only the mean face still includes it."""
        features, index = self.get_training_set()
        rows = np.flatnonzero(index.domains != list(COPY_COUNTS).index(name))
        training_set = TrainingSet([features[row] for row in rows], index.select_samples(rows))
        return self.trainer.train_background(training_set)

    def embed_records(self, background, records, change=None):
        represent = background.backend.compute_representation
        return [
            record._replace(source=features and represent(background.model, features))
            for record in records
            for features in [self.extract_features(record.source, change)]
        ]

    def split_records(self, name, parity=1):
        records = list_face_records(self.data, name, parity)
        return [[r for r in records if is_enrollment(name, r.source) == x] for x in (True, False)]

    def create_trials(self, background, enrollment, probes, change=None):
        return ModalityTrials(
            background,
            self.embed_records(background, enrollment),
            self.embed_records(background, probes, change),
        )

    def measure_sizes(self, background, name):
        trials = self.create_trials(background, *self.split_records(name))
        return OpenSetBenchmark([trials]).measure_sizes()

    def measure_rank_1(self, background, name, change, parity):
        """Return a percentage. Each session of `paired` is probed against the other three."""
        splits = [self.split_records(name, parity)]
        if name == "paired":
            records = list_face_records(self.data, name, parity)
            splits = [
                [[r for r in records if (r.session == session) == x] for x in (False, True)]
                for session in sorted({record.session for record in records})
            ]
        trials = [self.create_trials(background, *split, change) for split in splits]
        return 100 * np.mean([OpenSetBenchmark([t]).measure_closed_set()[0] for t in trials])

    def create_fused_benchmark(self, background, name, suffix):
        """Pair each face with the sound of the file that has its stem and `suffix`."""
        splits, voice = self.split_records(name), load_shipped_background("robust", "voice")
        voices = [
            embed_records(voice, records, lambda path: mmcore.read_audio(path.with_suffix(suffix)))
            for records in splits
        ]
        return OpenSetBenchmark(
            [self.create_trials(background, *splits), ModalityTrials(voice, *voices)]
        )


@pytest.fixture(scope="module")
def faces(data):
    return FaceBenchmarks(data)


@pytest.fixture
def record_figures(record_measurement):
    """Record the named rate at each size, and the worst of each other figure over the sizes."""

    def record(label, figures, min_named=None, max_wrong=None):
        worst = record_open_set_figures(record_measurement, label, figures, min_named, max_wrong)
        assert worst.false < 0.2, label
        assert figures[min(figures)].named > 0.1, label

    return record


@pytest.mark.parametrize("name", OPEN_SET_TARGETS)
def test_shipped_background(faces, record_figures, name):
    record_figures(name, faces.measure_sizes(faces.shipped, name), *OPEN_SET_TARGETS[name])


def test_one_enrolled_photograph(faces, record_figures):
    enrollment, probes = faces.split_records("wild")
    enrollment = [record for record in enrollment if record.source.stem == "0"]
    benchmark = OpenSetBenchmark([faces.create_trials(faces.shipped, enrollment, probes)])
    figures = benchmark.measure_sizes()
    record_figures("wild, one photograph enrolled", figures, None, 5)


@pytest.mark.parametrize(("name", "change"), RANK_1_TARGETS)
def test_closed_set(faces, record_measurement, name, change):
    parity = None if name == "course" else 1  # It has four subjects, and trains nothing.
    rank_1 = faces.measure_rank_1(faces.shipped, name, change, parity)
    label = f"{name}, probes {change or 'as they are'}: rank-1"
    record_measurement(label, rank_1, "%", at_least=RANK_1_TARGETS[name, change])
    assert rank_1 > 60


def test_fusion(faces, record_figures, record_measurement):
    paired = faces.create_fused_benchmark(faces.shipped, "paired", ".flac")
    record_figures("paired, fused", paired.measure_sizes(), 90, 3)
    rank_1, _ = faces.create_fused_benchmark(faces.shipped, "videos", ".mp4").measure_closed_set()
    record_measurement("videos, fused: rank-1", 100 * rank_1, "%", at_least=99)


@pytest.mark.parametrize(
    "name", ["portraits", pytest.param("paired", marks=UNKNOWN_CAMERA_FAULT), "faces", "videos"]
)
def test_corpus_left_out(faces, record_figures, record_measurement, name):
    background = faces.train_without(name)
    parity = None if name in ("paired", "faces") else 1
    label = f"{name} left out{'' if parity else ', all subjects'}: rank-1"
    rank_1 = faces.measure_rank_1(background, name, None, parity)
    record_measurement(label, rank_1, "%", at_least=RANK_1_TARGETS[name, None])
    figures = faces.measure_sizes(background, name)
    record_figures(f"{name} left out", figures, *OPEN_SET_TARGETS[name])


@pytest.mark.parametrize("name", ["portraits", "wild", "paired"])
def test_foreign_background(faces, record_figures, name):
    """Adapt to the camera of `faces`, and recognize subjects from another."""
    trainer = replace(faces.trainer, augmented_copy_count=0)
    training_set = trainer.extract_training_set([faces.split_records("faces")[0]], read_face)
    adapted = trainer.adapt_background(faces.shipped, training_set)
    record_figures(f"{name}, adapted to faces", faces.measure_sizes(adapted, name), None, 5)


@pytest.mark.parametrize(
    ("name", "is_left_out"),
    [
        ("portraits", False),
        ("portraits", True),
        ("paired", False),
        pytest.param("paired", True, marks=UNKNOWN_CAMERA_FAULT),
    ],
)
def test_one_subject_from_another_camera(faces, record_measurement, name, is_left_out):
    """Enroll 12 subjects of `faces` and one of `name`, whose other subjects are out of set."""
    background = faces.train_without(name) if is_left_out else faces.shipped
    others, (enrollment, probes) = faces.split_records("faces")[0], faces.split_records(name)
    fillers = sorted({record.subject for record in others})
    trials = faces.create_trials(background, enrollment + others, probes)
    figures = OpenSetBenchmark([trials], unused=fillers[12:]).measure_size(13, fillers[:12])
    label = f"12 of faces and 1 of {name}{' left out' * is_left_out}: false"
    record_measurement(label, 100 * figures.false, "%", at_most=5)
    assert figures.false < 0.2
