"""Time and memory of reading large media files, each in a new process."""

import signal
import subprocess
import sys
import time
from importlib.resources import files

import numpy as np
import pytest
import soundfile
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")

PROGRAM = """
import re, sys, time
from {module} import {function}
print(flush=True)
start = time.process_time()
{function}(sys.argv[1], {arguments})
seconds = time.process_time() - start
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def start_call(name, path, arguments=""):
    module, _, function = f"mmcore.{name}".rpartition(".")
    program = PROGRAM.format(module=module, function=function, arguments=arguments)
    command = [sys.executable, "-c", program, path]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.readline()
    return process


def measure_call(name, path, arguments=""):
    """Return the call's CPU seconds and the process's peak megabytes."""
    with start_call(name, path, arguments) as process:
        output, errors = process.stdout.read(), process.stderr.read()
    assert process.returncode == 0, errors
    seconds, kibibytes = map(float, output.split())
    return seconds, kibibytes * 1024 / 1e6


def write_photograph(path, size):
    image = Image.open(files("skimage") / "data" / "astronaut.png").resize(size)
    noise = np.random.default_rng(0).integers(4, size=(*size[::-1], 1), dtype=np.uint8)
    Image.fromarray(np.asarray(image).clip(max=252) + noise).save(path, quality=92)


def test_one_hour_of_stereo(tmp_path, record_measurement):
    path, minute = tmp_path / "hour.wav", np.random.default_rng(0).normal(0, 0.1, (60 * 48000, 2))
    with soundfile.SoundFile(path, "w", 48000, 2) as sound:
        for _ in range(60):
            sound.write((minute * 2**15).astype(np.int16))
    arguments = "max_sample_rate=16000, dtype='float32'"
    seconds, megabytes = measure_call("media.audio.read_audio", path, arguments)
    record_measurement("one hour of 48 kHz stereo to 16 kHz float32, CPU time", seconds, "s")
    record_measurement("the same, peak memory", megabytes, "MB", at_most=500)
    process = start_call("media.audio.read_audio", path, arguments)
    time.sleep(0.3)
    start = time.perf_counter()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    record_measurement("the same, Ctrl-C to exit", time.perf_counter() - start, "s", at_most=1)
    path.unlink()


def test_a_12_megapixel_photograph(tmp_path, record_measurement):
    write_photograph(tmp_path / "a.jpg", (4000, 3000))
    seconds, megabytes = measure_call("features.face.detection.extract_faces", tmp_path / "a.jpg")
    record_measurement("12-megapixel JPEG to aligned faces, CPU time", seconds, "s", at_most=0.5)
    record_measurement("the same, peak memory", megabytes, "MB", at_most=400)


def test_a_64_megapixel_photograph(tmp_path, record_measurement):
    write_photograph(tmp_path / "a.jpg", (8000, 8000))
    for name in "media.image.read_image", "features.face.detection.extract_faces":
        megabytes = measure_call(name, tmp_path / "a.jpg")[1]
        record_measurement(
            f"8,000 x 8,000 JPEG, {name.split('.')[-1]}", megabytes, "MB", at_most=500
        )
