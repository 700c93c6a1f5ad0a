"""The default recognizer's closed-set accuracy on whole corpora, as a check against regressions.

The shipped backgrounds were trained on half the subjects of each corpus but `course`. The other
files of this directory measure on the rest.
"""

from functools import cache

import numpy as np
import pytest
from scipy.signal import butter, fftconvolve, lfilter, sosfilt

from mmcore import Recognizer, Sample, read_audio
from mmcore.datasets.corpus import Corpus, read_corpus
from mmcore.features.signals import add_noise, resample
from mmcore.metrics import cllr, split_scores

SESSIONS = ("s01", "s02", "s03", "s04")
SYSTEMS = ("voice", "face", "fused")


def filter_corpus(corpus, predicate):
    return Corpus(
        tuple(filter(predicate, corpus.recordings)), tuple(filter(predicate, corpus.images))
    )


def split_by_session(corpus, session):
    """Return the corpus of `session`, and that of all other sessions."""
    return (
        filter_corpus(corpus, lambda record: record.session == session),
        filter_corpus(corpus, lambda record: record.session != session),
    )


@pytest.fixture(scope="module")
def paired_corpus(data):
    train, test = (read_corpus(data / "paired" / name) for name in ("train", "test"))
    return Corpus(
        tuple(sorted(train.recordings + test.recordings)), tuple(sorted(train.images + test.images))
    )


@pytest.fixture(scope="module")
def create_noisy_samples(data):
    """Add noise to the probes' recordings, cycling through the second halves of the noise files."""
    noises = [read_audio(path) for path in sorted((data / "noise").iterdir())]

    @cache
    def resample_noise(index, rate):
        samples, original_rate = noises[index]
        return resample(samples[len(samples) // 2 :], original_rate, rate)

    def create(probes, snr):
        rng, noisy = np.random.default_rng(0), {}
        for index, path in enumerate(dict.fromkeys(probe.audio for probe in probes)):
            samples, rate = read_audio(path)
            noise = resample_noise(index % len(noises), rate)
            noisy[path] = add_noise(samples, noise, snr, start=rng.integers(len(noise))), rate
        return [Sample(noisy[probe.audio], probe.image) for probe in probes]

    return create


def score_probes(recognizer, probes, samples=None):
    """Return the true gallery indices (-1 if out of set), and the voice, face and fused LLRs."""
    scores = recognizer.score(samples or probes)
    gallery_indices = {subject: index for index, subject in enumerate(recognizer.people_)}
    labels = np.array([gallery_indices.get(probe.subject, -1) for probe in probes])
    return labels, scores.audio, scores.image, scores.llr


def concatenate_folds(folds):
    return [np.concatenate(arrays) for arrays in zip(*folds, strict=True)]


def is_rank_one(labels, llr):
    """Return whether each probe's true subject ranks first. An unscored probe is an error."""
    return (llr.argmax(axis=1) == labels) & ~np.isnan(llr[:, 0])


@pytest.fixture
def check_rate(record_measurement):
    """Record the percentage of `is_correct` that is true, and assert that it reaches `minimum`."""

    def check(label, is_correct, minimum=None):
        percentage = 100 * is_correct.mean()
        record_measurement(label, percentage, "%", at_least=minimum)
        assert minimum is None or percentage >= minimum, label

    return check


@pytest.fixture
def check_closed_set(check_rate, record_measurement):
    """Check the rank-1 accuracy of each of `SYSTEMS` against its entry in `minimums`."""

    def check(label, scores, minimums):
        labels, *llrs = scores
        is_correct = [is_rank_one(labels, llr) for llr in llrs]
        for system, mask, minimum in zip(SYSTEMS, is_correct, minimums, strict=True):
            check_rate(f"{label}: {system}", mask, minimum)
        n_voice, n_face, n_fused = map(np.sum, is_correct)
        n_lost = max(n_voice, n_face) - n_fused
        record_measurement(f"{label}: better modality minus fused", n_lost, "probes", at_most=1)
        record_measurement(f"{label}: fused Cllr", cllr(*split_scores(llrs[2], labels)), "bits")

    return check


def test_paired(paired_corpus, create_noisy_samples, check_closed_set):
    clean_folds, noisy_folds = [], []
    for session in SESSIONS:
        test, train = split_by_session(paired_corpus, session)
        recognizer, probes = Recognizer().fit(train), test.probes
        clean_folds.append(score_probes(recognizer, probes))
        noisy_folds.append(score_probes(recognizer, probes, create_noisy_samples(probes, 0)))
    check_closed_set("paired", concatenate_folds(clean_folds), (94, 90, 99))
    check_closed_set("paired, 0 dB", concatenate_folds(noisy_folds), (70, 90, 95))


def test_course(data, create_noisy_samples, check_closed_set):
    recognizer = Recognizer().fit(data / "course/train")
    probes = read_corpus(data / "course/test").probes
    check_closed_set("course", score_probes(recognizer, probes), (92, 95, 99))
    noisy_samples = create_noisy_samples(probes, 0)
    check_closed_set("course, 0 dB", score_probes(recognizer, probes, noisy_samples), (70, 95, 95))


def test_faces(data, check_rate):
    train, probes = read_corpus(data / "faces/train"), read_corpus(data / "faces/test").probes
    labels, *_, llr = score_probes(Recognizer().fit(train), probes)
    check_rate("faces", is_rank_one(labels, llr), 98.5)
    first_images = filter_corpus(train, lambda record: record.source.stem == "1")
    labels, *_, llr = score_probes(Recognizer().fit(first_images), probes)
    check_rate("faces, one image per subject", is_rank_one(labels, llr), 85)


def apply_telephone_filter(samples, rate):
    return sosfilt(butter(6, [300, 3400], "bandpass", fs=rate, output="sos"), samples)


def apply_high_pass_filter(samples, rate):
    return lfilter([1, -0.9], 1, samples)


def add_reverberation(samples, rate):
    """Add reverberation with a direct-to-reverberant ratio of 0 dB and an RT60 of 0.5 s."""
    response = np.random.default_rng(0).normal(size=rate // 2) * np.logspace(0, -3, rate // 2)
    return samples + fftconvolve(samples, response / np.linalg.norm(response))[: len(samples)]


def test_speakers(data, create_noisy_samples, check_rate):
    recognizer = Recognizer().fit(data / "speakers/train")
    probes = read_corpus(data / "speakers/test").probes

    def check_condition(condition, samples, minimum):
        labels, *_, llr = score_probes(recognizer, probes, samples)
        check_rate(f"speakers, {condition}", is_rank_one(labels, llr), minimum)

    check_condition("clean", None, 98)
    for snr, minimum in (9, 92), (0, 80), (-6, 60):
        check_condition(f"{snr} dB", create_noisy_samples(probes, snr), minimum)
    clips = [read_audio(probe.audio) for probe in probes]
    for condition, distort, minimum in [
        ("telephone", apply_telephone_filter, 78),
        ("high-pass filter", apply_high_pass_filter, 92),
        ("reverberation", add_reverberation, 88),
    ]:
        samples = [Sample((distort(clip, rate), rate)) for clip, rate in clips]
        check_condition(condition, samples, minimum)
