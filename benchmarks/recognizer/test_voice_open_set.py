"""Open-set decisions by voice, for the shipped background and with each corpus left out of it.

Probes are from the subjects at odd positions, whom no background was trained on. Where they are too
few for a gallery size, the other subjects fill it. Targets are reported; the assertions are loose.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from open_set import (
    GALLERY_SIZES,
    ModalityTrials,
    OpenSetBenchmark,
    embed_records,
    record_open_set_figures,
)
from scipy.signal import oaconvolve
from train_voice_background import TRAINER, extract_training_set
from voice_corpora import (
    CORPUS_DIRECTORIES,
    EVALUATION,
    TRAINING,
    is_enrollment_record,
    list_voice_records,
)

from mmcore import read_audio
from mmcore.features.augmentation import apply_telephone
from mmcore.features.signals import add_noise, resample
from mmcore.fusion import posteriors
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.inputs import Source
from mmcore.recognizer.recipes import load_shipped_background
from mmcore.recognizer.sources import SourceReader
from mmcore.recognizer.training import TrainingSet

# For a corpus and a channel: the least named, and the most false and wrong above 0.9, in percent.
OPEN_SET_TARGETS = {
    ("audiobooks", "clean"): (90, 3),
    ("audiobooks", "telephone"): (75, 5),
    ("audiobooks", "rooms"): (75, 5),
    ("videos", "clean"): (None, 5),
    ("paired", "clean"): (None, None),
    ("speakers", "clean"): (None, None),
    ("speakers", "0 dB"): (None, None),
    ("numbers", "clean"): (None, None),
}
RANK_1_TARGETS = {
    ("audiobooks", "telephone"): 80,
    ("numbers", "clean"): 97,
    ("numbers", "8 kHz"): 97,
}


@dataclass(frozen=True)
class PrecomputedEncoder:
    """Its media is a pair of vectors and quality measures, so each recording is encoded once."""

    def extract_features(self, media):
        return media

    def measure_quality(self, features):
        return features[1]

    def compute_vectors(self, parameters, features):
        return features[0]

    def compute_ranking_weights(self, parameters, quality):
        return TRAINER.backend.encoder.compute_ranking_weights(parameters, quality)


class VoiceBenchmarks:
    """Encodes recordings with the shipped UBMs, and scores them under any background."""

    def __init__(self, data):
        self.data = data
        self.encoding = load_shipped_background("robust", "voice")
        self.backend = replace(self.encoding.backend, encoder=PrecomputedEncoder())
        self.shipped = replace(self.encoding, backend=self.backend)
        self.trainer = replace(TRAINER, backend=self.backend)
        self.rooms = [read_audio(path) for path in sorted((data / "rooms").glob("*.wav"))]
        self.noises = [read_audio(path) for path in sorted((data / "noise").iterdir())]
        for name in "encode_records", "encode_training_set", "train_without", "resample_noise":
            setattr(self, name, cache(getattr(self, name)))

    def encode_features(self, features):
        if features is None:
            return None
        backend, model = self.encoding.backend, self.encoding.model
        vectors = backend.encode_features(model.encoder_parameters, features)
        return vectors, backend.measure_quality(features)

    def resample_noise(self, index, rate):
        samples, noise_rate = self.noises[index]
        return resample(samples[len(samples) // 2 :], noise_rate, rate)

    def apply_channel(self, channel, index, samples, rate):
        if channel == "telephone":
            return resample(apply_telephone(samples, rate), rate, 8000), 8000
        if channel == "8 kHz":
            return resample(samples, rate, 8000), 8000
        if channel == "rooms":
            response, response_rate = self.rooms[index % len(self.rooms)]
            return oaconvolve(samples, resample(response, response_rate, rate)), rate
        if channel.endswith("dB"):
            noise = self.resample_noise(index % len(self.noises), rate)
            return add_noise(samples, noise, float(channel.split()[0]), start=7919 * index), rate
        return samples, rate

    def encode_records(self, name, parity, is_enrollment, channel):
        records = list_voice_records(self.data, name, parity)
        records = [r for r in records if is_enrollment_record(name, r) == is_enrollment]
        encoded = []
        for index, record in enumerate(records):
            waveform = self.apply_channel(channel, index, *read_audio(record.source))
            features = self.encoding.backend.extract_features(waveform)
            encoded.append(record._replace(source=self.encode_features(features)))
        return encoded

    def encode_training_set(self):
        features, index = extract_training_set(self.data)
        return TrainingSet([*map(self.encode_features, features)], index)

    def train_without(self, name):
        """Return the shipped background as it would be without the corpus `name`."""
        features, index = self.encode_training_set()
        rows = np.flatnonzero(index.domains != 1 + list(CORPUS_DIRECTORIES).index(name))
        training_set = TrainingSet([features[row] for row in rows], index.select_samples(rows))
        return self.trainer.train_background(training_set, self.shipped.model.encoder_parameters)

    def create_benchmark(self, background, name, channel, filler_corpus=None, enrollment="clean"):
        """Return a benchmark, and the subjects that may fill its galleries."""

        def embed(records):
            return [r._replace(source=background.represent_media(r.source)) for r in records]

        fillers = (
            self.encode_records(filler_corpus, TRAINING, True, enrollment) if filler_corpus else []
        )
        enrolled = self.encode_records(name, EVALUATION, True, enrollment) + fillers
        probes = self.encode_records(name, EVALUATION, False, channel)
        trials = ModalityTrials(background, embed(enrolled), embed(probes))
        return OpenSetBenchmark([trials]), sorted({record.subject for record in fillers})

    def measure_sizes(self, background, name, channel, enrollment="clean"):
        """Return the figures by gallery size."""
        benchmark, _ = self.create_benchmark(background, name, channel, None, enrollment)
        if len(benchmark.subjects) > max(GALLERY_SIZES):
            return benchmark.measure_sizes()
        filled = self.create_benchmark(background, name, channel, name, enrollment)
        return measure_filled_sizes(*filled)


def measure_filled_sizes(benchmark, fillers):
    """Return the figures by size. `fillers` are enrolled only where the others are too few."""
    max_size = len(benchmark.subjects) - len(fillers) - 1
    figures = {}
    for size in GALLERY_SIZES:
        filler_count = 0 if size <= max_size else min(size - max_size // 2, len(fillers))
        reduced = replace(benchmark, unused=fillers[filler_count:])
        figures[size] = reduced.measure_size(size, fillers[:filler_count])
    return figures


@pytest.fixture(scope="module")
def voices(data):
    return VoiceBenchmarks(data)


@pytest.fixture
def record_figures(record_measurement):
    """Record the named rate at each size, and the worst of each other figure over the sizes."""

    def record(label, figures, min_named=None, max_wrong=None):
        worst = record_open_set_figures(record_measurement, label, figures, min_named, max_wrong)
        assert worst.false < 0.25, label
        assert figures[min(figures)].named > 0.3, label

    return record


@pytest.mark.parametrize(("name", "channel"), OPEN_SET_TARGETS)
def test_shipped_background(voices, record_figures, name, channel):
    figures = voices.measure_sizes(voices.shipped, name, channel)
    record_figures(f"{name}, {channel}", figures, *OPEN_SET_TARGETS[name, channel])


@pytest.mark.parametrize(("name", "channel"), OPEN_SET_TARGETS)
def test_corpus_left_out(voices, record_figures, name, channel):
    figures = voices.measure_sizes(voices.train_without(name), name, channel)
    record_figures(f"{name} left out, {channel}", figures, *OPEN_SET_TARGETS[name, channel])


def test_paired_fused(data, voices, record_figures):
    """Each recording of `paired` has an image of the same name."""
    benchmark, fillers = voices.create_benchmark(voices.shipped, "paired", "clean", "paired")
    face = load_shipped_background("robust", "face")
    reader = SourceReader.from_encoders(RecognizerConfig(), None, face.backend.encoder)

    def embed_faces(parity, is_enrollment):
        records = list_voice_records(data, "paired", parity)
        return embed_records(
            face,
            [r for r in records if is_enrollment_record("paired", r) == is_enrollment],
            lambda path: reader.read_main_face(Source("image", path.with_suffix(".png"))),
        )

    enrolled = [*embed_faces(EVALUATION, True), *embed_faces(TRAINING, True)]
    faces = ModalityTrials(face, enrolled, embed_faces(EVALUATION, False))
    fused = OpenSetBenchmark([*benchmark.modalities, faces])
    record_figures("paired, fused", measure_filled_sizes(fused, fillers), 90, 3)


def test_enrollment_by_telephone(voices, record_figures):
    figures = voices.measure_sizes(voices.shipped, "audiobooks", "telephone", "telephone")
    record_figures("audiobooks, enrolled and probed by telephone", figures, 75, 5)


def test_foreign_background(voices, record_figures):
    """Adapt to one corpus that the background has never seen, and recognize another."""
    base = voices.train_without("speakers")
    records = voices.encode_records("speakers", TRAINING, True, "clean")
    trainer = replace(voices.trainer, augmented_copy_count=0)
    training_set = trainer.extract_training_set([records], lambda source: source)
    adapted = trainer.adapt_background(base, training_set)
    for name in "speakers", "audiobooks", "videos":
        figures = voices.measure_sizes(adapted, name, "clean")
        record_figures(f"{name}, adapted to speakers", figures, None, 5)


def test_one_subject_from_another_device(voices, record_measurement):
    """Enroll 12 subjects of `speakers` and one of `videos`, whose other subjects are out of set."""
    benchmark, fillers = voices.create_benchmark(voices.shipped, "videos", "clean", "speakers")
    figures = replace(benchmark, unused=fillers[12:]).measure_size(13, fillers[:12])
    record_measurement(
        "12 voices and 1 of another device: false", 100 * figures.false, "%", at_most=5
    )
    assert figures.false < 0.2


def test_high_out_of_set_prior(voices, record_measurement):
    benchmark, _ = voices.create_benchmark(voices.shipped, "speakers", "clean")
    llrs, truth = benchmark.compute_llrs(benchmark.subjects)
    probabilities = posteriors(llrs, stranger_prior=0.95)[np.arange(len(truth)), truth]
    named = np.mean(probabilities >= 0.8)
    record_measurement("17 voices, stranger_prior=0.95: named", 100 * named, "%")
    assert named > 0.1


@pytest.mark.parametrize(
    ("name", "channel"),
    [*OPEN_SET_TARGETS, ("numbers", "8 kHz")],
)
def test_closed_set(voices, record_measurement, name, channel):
    benchmark, _ = voices.create_benchmark(voices.shipped, name, channel)
    rank_1, eer = benchmark.measure_closed_set()
    label, target = f"{name}, {channel}", RANK_1_TARGETS.get((name, channel))
    record_measurement(f"{label}: rank-1", 100 * rank_1, "%", at_least=target)
    record_measurement(f"{label}: EER", 100 * eer, "%")
    assert rank_1 > 0.5
