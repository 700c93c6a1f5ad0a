"""The neural recipe on faces, with dlib's ResNet as a callable, beside its cosine and `robust`.

Subjects at even positions calibrate, and fill the largest galleries. Probes are from the others.
"""

from functools import cache

import pytest
from dlib_encoder import DlibEncoder
from embedding_cache import EmbeddingCache
from face_corpora import list_files
from neural_figures import (
    measure_cosine,
    measure_gallery_sizes,
    record_closed_set,
    record_open_set,
    require_model,
)
from open_set import ModalityTrials, OpenSetBenchmark, compute_figures, embed_records

from mmcore import Recognizer, Sample
from mmcore.backends.pretrained.yunet import YuNetDetector
from mmcore.datasets.records import MediaRecord
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.inputs import Source
from mmcore.recognizer.shipped import load_shipped_background
from mmcore.recognizer.sources import SourceReader

TRAINING, EVALUATION = 0, 1
IS_ENROLLMENT = {
    "wild": lambda path: path.stem in "0123",
    "portraits": lambda path: path.parent.name == "light0",
    "paired": lambda path: path.parent.name == "s01",
}
# `paired` has too few subjects to calibrate alone.
CALIBRATION_CORPORA = {
    "wild": ["wild"],
    "portraits": ["portraits"],
    "paired": ["paired", "portraits"],
}


def group_samples(records):
    corpus = {}
    for subject, session, path in records:
        corpus.setdefault(subject, []).append(Sample(image=path, sitting=session))
    return corpus


class FaceBenchmarks:
    def __init__(self, data):
        require_model("yunet")
        self.data, self.encoder = data, DlibEncoder(EmbeddingCache())
        self.recognizer = Recognizer("neural", face_encoder=self.encoder)
        for name in "find_face", "train_background":
            setattr(self, name, cache(getattr(self, name)))

    def list_records(self, name, parity, is_enrollment=None):
        return [
            MediaRecord(subject, None if name == "wild" else path.parent.name, path)
            for path, subject in list_files(self.data, name, parity)
            if is_enrollment in (None, IS_ENROLLMENT[name](path))
        ]

    def find_face(self, path, detector=YuNetDetector()):  # noqa: B008
        reader = SourceReader(RecognizerConfig(), None, detector)
        views = reader.read_face_views(Source("image", path))
        return views[0].encoder_input if views else None

    def train_background(self, *names):
        corpora = [group_samples(self.list_records(name, TRAINING)) for name in names]
        return self.recognizer.train_background(*corpora).face

    def create_trials(self, background, name, fillers=(), find_face=None):
        enrollment = [*self.list_records(name, EVALUATION, True), *fillers]
        probes = self.list_records(name, EVALUATION, False)
        sides = (
            embed_records(background, s, find_face or self.find_face) for s in (enrollment, probes)
        )
        return ModalityTrials(background, *sides)


@pytest.fixture(scope="module")
def faces(data):
    return FaceBenchmarks(data)


@pytest.mark.parametrize("name", IS_ENROLLMENT)
def test_closed_set(faces, record_measurement, name):
    def embed_side(is_enrollment):
        records = faces.list_records(name, EVALUATION, is_enrollment)
        found = [(record, faces.find_face(record.source)) for record in records]
        return [
            r._replace(source=media and faces.encoder(media[0].copy(), media[1]))
            for r, media in found
        ]

    robust = load_shipped_background("robust", "face")
    detector = SourceReader.from_encoders(RecognizerConfig(), None, robust.backend.encoder).detector
    robust_trials = faces.create_trials(robust, name, (), lambda p: faces.find_face(p, detector))
    trials = faces.create_trials(faces.train_background(*CALIBRATION_CORPORA[name]), name)
    record_closed_set(
        record_measurement,
        f"{name}, face",
        OpenSetBenchmark([trials]).measure_closed_set(),
        measure_cosine(embed_side(True), embed_side(False)),
        OpenSetBenchmark([robust_trials]).measure_closed_set(),
    )


@pytest.mark.parametrize("name", IS_ENROLLMENT)
def test_open_set(faces, record_measurement, name):
    names = CALIBRATION_CORPORA[name]
    fillers = [record for other in names for record in faces.list_records(other, TRAINING, True)]
    fillers = [record._replace(subject=f"filler {record.subject}") for record in fillers]
    trials = faces.create_trials(faces.train_background(*names), name, fillers)
    figures = measure_gallery_sizes([trials], [record.subject for record in fillers])
    record_open_set(record_measurement, f"{name}, face", figures, 95, 2)


@pytest.mark.parametrize(
    ("name", "other"), [("portraits", "wild"), ("paired", "wild"), ("wild", "portraits")]
)
def test_foreign_background(faces, record_measurement, name, other):
    trials = faces.create_trials(faces.train_background(other), name)
    figures = measure_gallery_sizes([trials], [])
    record_open_set(record_measurement, f"{name}, calibrated on {other}", figures, None, 5)


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize(("name", "size"), [("wild", 25), ("portraits", 17)])
def test_calibration_from_the_gallery(faces, record_measurement, name, size):
    enrollment = group_samples(faces.list_records(name, EVALUATION, True))
    subjects = sorted(enrollment)[:size]
    recognizer = Recognizer("neural", face_encoder=faces.encoder)
    recognizer.fit({subject: enrollment[subject] for subject in subjects})
    trials = faces.create_trials(recognizer.face_.background, name)
    figures = compute_figures(*OpenSetBenchmark([trials]).compute_llrs(subjects))
    record_open_set(record_measurement, f"{name}, gallery alone", {size: figures}, 95, 2)
