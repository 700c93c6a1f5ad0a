"""The neural recipe on voices, beside CAM++'s own cosine and `robust`.

Probes are from the subjects at odd positions. The largest galleries are filled with the other
subjects and with `population`. Embeddings are cached: see `embedding_cache`.
"""

from functools import cache

import numpy as np
import pytest
from embedding_cache import EmbeddingCache
from neural_figures import (
    measure_cosine,
    measure_gallery_sizes,
    record_closed_set,
    record_open_set,
    require_model,
)
from open_set import ModalityTrials, OpenSetBenchmark
from recognizer.test_voice_open_set import VoiceBenchmarks
from train_neural_background import EXCERPT_DURATIONS, list_population_excerpts
from voice_corpora import EVALUATION, TRAINING, is_enrollment_record, list_voice_records

from mmcore import read_audio
from mmcore.recognizer.recipes import RECIPES

# For a corpus and a channel: the least named and the most false, in percent.
OPEN_SET_TARGETS = {
    ("audiobooks", "clean"): (95, 2),
    ("audiobooks", "telephone"): (85, 3),
    ("audiobooks", "rooms"): (None, None),
    ("audiobooks", "0 dB"): (85, 3),
    ("speakers", "0 dB"): (85, 3),
    ("videos", "clean"): (None, None),
    ("numbers", "clean"): (None, None),
    ("paired", "clean"): (None, None),
}
POPULATION_FILLER_COUNT = 46


class NeuralVoiceBenchmarks:
    def __init__(self, data):
        self.data, self.robust = data, VoiceBenchmarks(data)
        self.background = RECIPES["neural"].voice()
        self.network = self.background.backend.encoder.source.load_function()
        for name in "read_records", "embed_records":
            setattr(self, name, cache(getattr(self, name)))

    def read_records(self, name, parity, is_enrollment, channel):
        records = list_voice_records(self.data, name, parity)
        records = [r for r in records if is_enrollment_record(name, r) == is_enrollment]
        waveforms = (read_audio(record.source, max_sample_rate=16_000) for record in records)
        return [
            record._replace(source=self.robust.apply_channel(channel, index, *waveform))
            for index, (record, waveform) in enumerate(zip(records, waveforms, strict=True))
        ]

    def embed_records(self, *selection):
        return self.represent_waveforms(self.read_records(*selection))

    def represent_waveforms(self, records):
        return [r._replace(source=self.background.represent_media(r.source)) for r in records]

    def create_trials(self, name, channel, fillers=()):
        enrollment = [*self.embed_records(name, EVALUATION, True, "clean"), *fillers]
        probes = self.embed_records(name, EVALUATION, False, channel)
        return ModalityTrials(self.background, enrollment, probes)

    def list_fillers(self, name):
        """Return records of subjects who are never probed, from the same source as `name`."""
        fillers = self.embed_records(name, TRAINING, True, "clean")
        return fillers + (self.embed_population() if name == "audiobooks" else [])

    @cache  # noqa: B019
    def embed_population(self):
        excerpts = list_population_excerpts(self.data)
        return self.represent_waveforms(
            excerpts[: POPULATION_FILLER_COUNT * len(EXCERPT_DURATIONS)]
        )

    def measure_network(self, name, channel):
        sides = [
            [
                record._replace(
                    source=self.network(record.source[0].astype(np.float32), record.source[1])
                )
                for record in self.read_records(name, EVALUATION, is_enrollment, side_channel)
            ]
            for is_enrollment, side_channel in ((True, "clean"), (False, channel))
        ]
        return measure_cosine(*sides)


@pytest.fixture(scope="module")
def voices(data):
    require_model("campplus")
    with EmbeddingCache().patch_networks():
        yield NeuralVoiceBenchmarks(data)


def test_closed_set(voices, record_measurement):
    eers = []
    for name, channel in OPEN_SET_TARGETS:
        neural = OpenSetBenchmark([voices.create_trials(name, channel)]).measure_closed_set()
        cosine = voices.measure_network(name, channel)
        robust, _ = voices.robust.create_benchmark(voices.robust.shipped, name, channel)
        record_closed_set(
            record_measurement, f"{name}, {channel}", neural, cosine, robust.measure_closed_set()
        )
        eers.append([neural[1], cosine[1]])
    neural_eer, cosine_eer = 100 * np.mean(eers, axis=0)
    record_measurement("mean EER of network's cosine", cosine_eer, "%")
    record_measurement("mean EER", neural_eer, "%", at_most=cosine_eer / 2)


@pytest.mark.parametrize(("name", "channel"), OPEN_SET_TARGETS)
def test_open_set(voices, record_measurement, request, name, channel):
    if name == "speakers":
        reason = "a few pairs of speakers score as one, so over 20% of strangers are named"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    fillers = voices.list_fillers(name)
    trials = voices.create_trials(name, channel, fillers)
    figures = measure_gallery_sizes([trials], [record.subject for record in fillers])
    record_open_set(
        record_measurement, f"{name}, {channel}", figures, *OPEN_SET_TARGETS[name, channel]
    )


def test_voice_and_face(voices, data, record_measurement):
    from recognizer.test_neural_faces import CALIBRATION_CORPORA, FaceBenchmarks

    faces, voice_fillers = FaceBenchmarks(data), voices.list_fillers("paired")
    voice = voices.create_trials("paired", "clean", voice_fillers)
    background = faces.train_background(*CALIBRATION_CORPORA["paired"])
    face = faces.create_trials(background, "paired", faces.list_records("paired", TRAINING, True))
    # Both lists of probes are put in the order of their paths, so that they correspond.
    records = list_voice_records(data, "paired", EVALUATION)
    paths = [r.source for r in records if not is_enrollment_record("paired", r)]
    voice.probes = [voice.probes[index] for index in np.argsort(paths)]
    assert [r[:2] for r in voice.probes] == [r[:2] for r in face.probes]
    figures = measure_gallery_sizes([voice, face], [record.subject for record in voice_fillers])
    record_open_set(record_measurement, "paired, voice and face", figures, 95, 2)
