"""Conflicts, several files in one probe, speaker turns, videos and fused open-set decisions.

All figures are on the evaluation subjects, whom no background or constant was trained on.
"""

from itertools import pairwise

import numpy as np
import pytest
from face_corpora import is_enrollment, list_files
from open_set import ModalityTrials, OpenSetBenchmark, embed_records, select_worst_figures
from scipy.optimize import linear_sum_assignment
from voice_corpora import EVALUATION, is_enrollment_record, list_voice_records

from mmcore import Recognizer, Sample, read_audio
from mmcore.metrics import cllr, split_scores
from mmcore.recognizer.inputs import Source
from mmcore.recognizer.scorer import create_reader

RATE = 16_000
GALLERY_SIZE, MAX_SUBJECTS = 5, 20
FRAME_RATE = 100  # Hz, of the reference labels


def split_samples(data, corpus, parity=EVALUATION):
    """Return two dicts from subjects to samples: for enrollment, and probes."""
    if corpus in ("portraits", "wild"):
        items = [
            (subject, is_enrollment(corpus, path), Sample(image=path))
            for path, subject in list_files(data, corpus, parity)
        ]
    else:
        items = [
            (record.subject, is_enrollment_record(corpus, record), create_sample(corpus, record))
            for record in list_voice_records(data, corpus, parity)
        ]
    enrollment, probes = {}, {}
    for subject, is_enrolled, sample in items:
        (enrollment if is_enrolled else probes).setdefault(subject, []).append(sample)
    return enrollment, probes


def create_sample(corpus, record):
    _, session, path = record
    if corpus == "videos":
        return Sample(video=path)
    return Sample(path, path.with_suffix(".png") if corpus == "paired" else None, session)


def enroll_first_subjects(enrollment, probes, count):
    return Recognizer().fit({name: enrollment[name] for name in list(probes)[:count]})


def score_all(recognizer, probes):
    """Return the scores, and each probe's column, or a distinct negative number per subject."""
    columns = {name: column for column, name in enumerate(recognizer.people_)}
    labels = [columns.get(name, -1 - i) for i, name in enumerate(probes) for _ in probes[name]]
    return recognizer.score([s for samples in probes.values() for s in samples]), np.array(labels)


def is_named(scores):
    return np.array([result.name is not None for result in scores.identifications()])


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("corpus", ["paired", "audiobooks", "portraits", "wild"])
def test_files_in_one_probe(data, corpus, record_measurement):
    enrollment, probes = split_samples(data, corpus)
    probes = dict(list(probes.items())[:MAX_SUBJECTS])
    scores, labels = score_all(enroll_first_subjects(enrollment, probes, GALLERY_SIZE), probes)
    enrolled = np.flatnonzero(labels >= 0)
    triples = [[i, i + 1, i + 2] for i in range(len(labels) - 2) if labels[i] == labels[i + 2]]
    pooled, pooled_labels = scores.pooled(triples), labels[[triple[0] for triple in triples]]
    mixed = scores.pooled([[i, j] for i in enrolled for j in enrolled if labels[i] < labels[j]])
    for label, values, target in [
        ("false conflicts, one sample", scores.conflict, 2),
        ("false conflicts, three samples", pooled.conflict, 2),
        ("two subjects' samples: conflict", mixed.conflict, None),
        ("two subjects' samples: named", is_named(mixed), None),
    ]:
        record_measurement(f"{corpus}, {label}", 100 * values.mean(), "%", at_most=target)
    for label, llrs, truth in ("one", scores.llr, labels), ("three", pooled.llr, pooled_labels):
        bits = cllr(*split_scores(np.nan_to_num(llrs), truth.clip(min=-1)))
        record_measurement(f"{corpus}, Cllr of {label} in a probe", bits, "bits")
    assert mixed.conflict.mean() >= scores.conflict.mean()


def test_voice_with_another_subject_s_face(data, record_measurement):
    enrollment, probes = split_samples(data, "paired")
    recognizer = enroll_first_subjects(enrollment, probes, GALLERY_SIZE)
    scores = recognizer.score(
        [
            Sample(first.audio, second.image)
            for speaker in recognizer.people_
            for other in recognizer.people_
            if other != speaker
            for first, second in zip(probes[speaker], probes[other], strict=True)
        ]
    )
    record_measurement(
        "paired, another's face: conflict", 100 * scores.conflict.mean(), "%", at_least=80
    )
    record_measurement("paired, another's face: named", 100 * is_named(scores).mean(), "%")
    assert scores.conflict.mean() > is_named(scores).mean()


def join_turns(probes, speakers, rng):
    """Concatenate 2 to 6 s of a recording of each speaker. Return it and each frame's speaker."""
    pieces, frame_speakers = [], []
    for speaker in speakers:
        sample = probes[speaker][rng.integers(len(probes[speaker]))]
        samples = read_audio(sample.audio, max_sample_rate=RATE)[0]
        frame_count = min(len(samples) * FRAME_RATE // RATE, rng.integers(2, 7) * FRAME_RATE)
        start = (len(samples) - frame_count * RATE // FRAME_RATE) // 2
        piece = samples[start : start + frame_count * RATE // FRAME_RATE]
        pieces.append(0.05 * piece / piece.std())
        frame_speakers += [speaker] * frame_count
    return (np.concatenate(pieces), RATE), np.array(frame_speakers)


def draw_conversation(enrolled, others, rng, turn_count=10):
    """Return the speaker of each turn, among two enrolled subjects and one other."""
    speakers = [*rng.choice(enrolled, 2, replace=False), rng.choice(others)]
    return [speakers[index] for index in np.cumsum(rng.integers(1, 3, turn_count)) % 3]


def count_frames(segments, frame_speakers, enrolled):
    """Count segmented frames: enrolled, named rightly and wrongly; others, named; confused."""
    names = np.full(len(frame_speakers), None)
    clusters = np.full(len(frame_speakers), -1)
    for segment in segments:
        frames = slice(round(segment.start * FRAME_RATE), round(segment.end * FRAME_RATE))
        names[frames], clusters[frames] = segment.name, segment.speaker_index
    names, truth, clusters = (values[clusters >= 0] for values in (names, frame_speakers, clusters))
    is_enrolled, has_name = np.isin(truth, enrolled), names.astype(bool)
    overlaps = (truth[:, None] == np.unique(truth)).T.astype(int) @ (
        clusters[:, None] == np.unique(clusters)
    )
    return [
        is_enrolled.sum(),
        (names == truth).sum(),
        (is_enrolled & has_name & (names != truth)).sum(),
        (~is_enrolled).sum(),
        (~is_enrolled & has_name).sum(),
        len(truth) - overlaps[linear_sum_assignment(overlaps, maximize=True)].sum(),
    ]


@pytest.mark.parametrize("corpus", ["audiobooks", "speakers", "paired"])
def test_several_speakers_in_one_recording(data, corpus, record_measurement):
    enrollment, probes = split_samples(data, corpus)
    recognizer = enroll_first_subjects(enrollment, probes, min(GALLERY_SIZE, len(probes) - 2))
    enrolled, rng = list(recognizer.people_), np.random.default_rng(0)
    others = [name for name in probes if name not in enrolled]
    counts = np.zeros(6)
    for _ in range(6):
        audio, frame_speakers = join_turns(probes, draw_conversation(enrolled, others, rng), rng)
        counts += count_frames(recognizer.identify_segments(audio), frame_speakers, enrolled)
    pairs = [*pairwise([*enrolled, enrolled[0]])] * 2
    two = recognizer.score([Sample(join_turns(probes, pair * 2, rng)[0]) for pair in pairs])
    for label, fraction in [
        ("enrolled speech named rightly", counts[1] / counts[0]),
        ("enrolled speech named wrongly", counts[2] / counts[0]),
        ("out-of-set speech named", counts[4] / counts[3]),
        ("speaker confusion", counts[5] / (counts[0] + counts[3])),
        ("identify on two speakers: conflict", two.conflict.mean()),
    ]:
        record_measurement(f"{corpus}, {label}", 100 * fraction, "%")
    assert counts[1] > counts[2]


def test_videos(data, record_measurement):
    enrollment, probes = split_samples(data, "videos")
    scores, labels = score_all(Recognizer().fit(enrollment), probes)
    for label, llrs in ("voice", scores.audio), ("face", scores.image), ("fused", scores.llr):
        rank_1 = 100 * np.mean((llrs.argmax(axis=1) == labels) & ~np.isnan(llrs[:, 0]))
        target = 99 if label == "fused" else None
        record_measurement(f"videos, {label} rank-1", rank_1, "%", at_least=target)
    record_measurement("videos, false conflicts", 100 * scores.conflict.mean(), "%", at_most=2)
    assert rank_1 > 90


def test_open_set_paired_fused(data, record_measurement):
    records = list_voice_records(data, "paired", EVALUATION)
    recognizer = Recognizer().add_subject("any", create_sample("paired", records[0]))
    gallery = recognizer.gallery_
    reader = create_reader(gallery, recognizer.config_)
    modalities = []
    for scorer, load_media in [
        (gallery.voice, lambda path: reader.read_speech(Source("audio", path))),
        (
            gallery.face,
            lambda path: reader.read_main_face(Source("image", path.with_suffix(".png"))),
        ),
    ]:
        embedded = embed_records(scorer.background, records, load_media)
        enrollment = [record for record in embedded if is_enrollment_record("paired", record)]
        probes = [record for record in embedded if not is_enrollment_record("paired", record)]
        modalities.append(ModalityTrials(scorer.background, enrollment, probes))
    worst = select_worst_figures(OpenSetBenchmark(modalities).measure_sizes().values())
    label = "paired, fused, the worst of galleries of 1 to 7"
    record_measurement(f"{label}: named", 100 * worst.named, "%", at_least=90)
    record_measurement(f"{label}: false", 100 * worst.false, "%", at_most=3)
    record_measurement(f"{label}: wrong above 0.9", 100 * worst.wrong_confident, "%", at_most=3)
    record_measurement(
        f"{label}: Cllr above its minimum", worst.cllr - worst.min_cllr, at_most=0.05
    )
    assert worst.named > 0.5 > worst.false
