"""The recognizer on a large gallery and on large files, from reading to the answer."""

import signal
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import soundfile
from PIL import Image
from scipy.signal import resample_poly

import mmcore
from mmcore.datasets.corpus import read_corpus
from mmcore.serialization.models import edit_model

SUBJECT_COUNT = 10_000
PROGRAM = """
import re, sys, time, mmcore
recognizer = mmcore.load(sys.argv[1])
print(flush=True)
start = time.process_time()
name = recognizer.{call}.name
seconds = time.process_time() - start
print(name, seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")


def read_samples(data, subject, session):
    paths = sorted((data / "paired/train" / subject / session).glob("*.flac"))
    return [mmcore.Sample(path, path.with_suffix(".png")) for path in paths]


def add_permuted_templates(scorer, rng):
    """Fill a scorer with copies of its first template, each with its features shuffled."""
    templates = scorer.map_templates()
    first = next(iter(templates.values()))
    for index in range(SUBJECT_COUNT - len(templates)):
        templates[f"subject {index}"] = replace(first, codes=rng.permutation(first.codes))
    return scorer.replace_templates(templates)


def test_ten_thousand_subjects(data, tmp_path, time_functions, record_measurement):
    recognizer = mmcore.Recognizer().fit({"p01": read_samples(data, "p01", "s01")})
    gallery, rng, path = recognizer.gallery_, np.random.default_rng(0), tmp_path / "model"
    voice, face = (add_permuted_templates(scorer, rng) for scorer in (gallery.voice, gallery.face))
    recognizer.gallery_ = replace(gallery, voice=voice, face=face)
    mmcore.save(recognizer, path)
    probe, samples = read_samples(data, "p01", "s02")[0], read_samples(data, "p03", "s01")

    # A new name for each round, since files that a subject already has are skipped.
    names, stored_names = (f"new {index}" for index in count()), []

    def add_to_file():
        stored_names.append(next(names))
        with edit_model(path) as model:
            model.add_subject(stored_names[-1], samples)

    seconds, outputs = time_functions(
        {
            "identify a recording and a face": lambda: recognizer.identify(
                probe.audio, probe.image
            ),
            "add a subject from 4 files": lambda: recognizer.add_subject(next(names), samples),
            "the same, with loading and saving": add_to_file,
        }
    )
    for (label, value), target in zip(seconds.items(), (0.3, 1, 1), strict=True):
        record_measurement(f"10,000 subjects: {label}", value, "s", at_most=target)
    record_measurement("10,000 subjects: file size", path.stat().st_size / 1e6, "MB")
    assert outputs["identify a recording and a face"].ranking[0][0] == "p01"
    assert len(mmcore.load(path).people_) == SUBJECT_COUNT + len(stored_names)


def start_call(recognizer, call, path):
    mmcore.save(recognizer, model_path := path.with_name("model"))
    command = [sys.executable, "-c", PROGRAM.format(call=call), model_path, path]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.readline()
    return process


def measure_call(recognizer, call, path):
    """Return the name that a new process answers, the call's CPU seconds and the peak megabytes."""
    with start_call(recognizer, call, path) as process:
        output, errors = process.stdout.read(), process.stderr.read()
    assert process.returncode == 0, errors
    name, seconds, kibibytes = output.split()
    return name, float(seconds), float(kibibytes) * 1024 / 1e6


@requires_linux
def test_a_12_megapixel_photograph(data, tmp_path, record_measurement):
    paths = [record.source for record in read_corpus(data / "portraits").images[:3]]
    recognizer = mmcore.Recognizer().add_subject("subject", paths)
    Image.open(paths[0]).resize((3000, 4000)).save(tmp_path / "a.jpg", quality=92)
    call = "identify(image=sys.argv[2])"
    name, seconds, megabytes = measure_call(recognizer, call, tmp_path / "a.jpg")
    record_measurement("12-megapixel JPEG, read to answer, CPU time", seconds, "s", at_most=0.5)
    record_measurement("the same, peak memory", megabytes, "MB", at_most=400)
    assert name == "subject"


@requires_linux
@pytest.mark.parametrize("method", ["identify", "identify_segments"])
def test_one_hour_of_stereo(data, tmp_path, record_measurement, method):
    paths = sorted((data / "audiobooks/a000/chapter0").iterdir())
    recognizer = mmcore.Recognizer().add_subject("subject", paths)
    speech = resample_poly(np.concatenate([mmcore.read_audio(path)[0] for path in paths]), 3, 1)
    with soundfile.SoundFile(path := tmp_path / "hour.wav", "w", 48_000, 2) as sound:
        for _ in range(60):
            sound.write(np.resize(speech, 60 * 48_000)[:, None] * [0.5, 0.4])
    call = f"{method}(sys.argv[2])" + "[0]" * (method == "identify_segments")
    name, seconds, megabytes = measure_call(recognizer, call, path)
    record_measurement(f"{method}, one hour of 48 kHz stereo, CPU time", seconds, "s")
    record_measurement("the same, peak memory", megabytes, "MB", at_most=500)
    process = start_call(recognizer, call, path)
    time.sleep(1)
    start = time.perf_counter()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    record_measurement("the same, Ctrl-C to exit", time.perf_counter() - start, "s", at_most=1)
    path.unlink()
    assert name == "subject"
