"""Identification of real recordings and faces is invariant to their file format."""

import numpy as np
import pytest
import soundfile
from PIL import ExifTags, Image
from scipy.signal import butter, resample_poly, sosfilt

from mmcore.datasets.corpus import Corpus, read_corpus
from mmcore.datasets.records import Sample
from mmcore.recognizer.recognizer import Recognizer


def assert_identified(recognizer, subject, sample):
    """Assert that the subject ranks first, with a positive log-likelihood ratio."""
    scores = recognizer.score([sample])
    assert scores.identifications()[0].ranking[0][0] == subject
    assert scores.llr.max() > 0


def read_eight_subjects(directory):
    corpus = read_corpus(directory)
    selected = corpus.subjects[::4][:8]
    files = corpus.recordings, corpus.images
    return Corpus(*(tuple(e for e in records if e.subject in selected) for records in files))


@pytest.fixture(scope="module")
def voices(data):
    """A recognizer, and a held-out recording of each of its subjects."""
    recognizer = Recognizer().fit(read_eight_subjects(data / "speakers/train"))
    return recognizer, {
        e.subject: e.source for e in read_eight_subjects(data / "speakers/test").recordings
    }


@pytest.fixture(scope="module")
def faces(data):
    recognizer = Recognizer().fit(read_eight_subjects(data / "faces/train"))
    return recognizer, {
        e.subject: e.source for e in read_eight_subjects(data / "faces/test").images
    }


@pytest.mark.parametrize(
    ("container", "subtype", "rate", "gains"),
    [
        *[("WAV", subtype, 16_000, [1]) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT")],
        *[(container, None, 16_000, [1]) for container in ("FLAC", "OGG", "MP3", "NIST")],
        *[("WAV", "PCM_16", rate, [1]) for rate in (8000, 11_025, 22_050, 44_100, 48_000)],
        *[("WAV", "PCM_16", 16_000, gains) for gains in ([1, 0.5], [0, 1], [0.1])],
    ],
)
def test_audio_format_does_not_change_the_subject(
    voices, tmp_path, container, subtype, rate, gains
):
    recognizer, clips = voices
    # These decode to the same samples as PCM_16, which runs on every subject.
    is_lossless = subtype in ("PCM_24", "FLOAT") or container in ("FLAC", "NIST")
    for subject, clip in list(clips.items())[: 1 if is_lossless else None]:
        samples, original_rate = soundfile.read(clip)
        channels = np.outer(resample_poly(samples, rate, original_rate), gains).clip(-1, 1)
        soundfile.write(tmp_path / "clip", channels, rate, subtype, format=container)
        assert_identified(recognizer, subject, Sample(audio=tmp_path / "clip"))


def test_rank_1_accuracy_on_telephone_band_speech(voices):
    recognizer, clips = voices
    bandpass = butter(6, [300, 3400], "bandpass", fs=16_000, output="sos")
    probes = [
        Sample((sosfilt(bandpass, soundfile.read(clip)[0]), 16_000)) for clip in clips.values()
    ]
    results = recognizer.score(probes).identifications(stranger_prior=0)
    assert sum(result.name == subject for result, subject in zip(results, clips, strict=True)) >= 7


@pytest.mark.parametrize("level", [0, 1e-5])
def test_leading_silence_does_not_bias_the_noise_estimate(voices, level):
    recognizer, clips = voices
    silence = np.random.default_rng(0).normal(0, level, 8000)
    for subject, clip in clips.items():
        samples, rate = soundfile.read(clip)
        assert_identified(recognizer, subject, Sample((np.r_[silence, samples], rate)))


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(path, "JPEG", exif=exif)


SAVERS = {
    "palette": lambda image, path: image.convert("RGB").quantize(64).save(path, "PNG"),
    "alpha": lambda image, path: image.convert("RGBA").save(path, "PNG"),
    "16-bit": lambda image, path: Image.fromarray(np.uint16(image) * 257).save(path, "PNG"),
    "CMYK": lambda image, path: image.convert("CMYK").save(path, "JPEG"),
    "EXIF-rotated": save_with_exif_rotation,
    "smaller": lambda image, path: image.reduce(2).save(path, "PNG"),
    "larger": lambda image, path: image.resize((600, 600)).save(path, "JPEG"),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_image_format_does_not_change_the_subject(faces, tmp_path, kind):
    recognizer, images = faces
    for subject, path in images.items():
        with Image.open(path) as image:
            SAVERS[kind](image, tmp_path / "face")
        assert_identified(recognizer, subject, Sample(image=tmp_path / "face"))
