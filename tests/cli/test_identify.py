import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
import soxr
from media_files import write_video
from PIL import ExifTags, Image

from mmcore import Recognizer, load
from mmcore.cli.workers import map_in_processes


@pytest.fixture
def media(demo_corpus, tmp_path, monkeypatch):
    """A directory of a group photograph, a recording, a video and files without an answer."""
    monkeypatch.chdir(tmp_path)
    directory, train = tmp_path / "media", demo_corpus / "train"
    (directory / "trip").mkdir(parents=True)
    group = Image.new("RGB", (360, 200), "gray")
    group.paste(Image.open(train / "Birch/s1/1.png").resize((150, 150)), (10, 20))
    group.paste(Image.open(train / "Cedar/s1/1.png").resize((120, 120)), (220, 30))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (48.0, 8.0, 0.0)
    group.rotate(90, expand=True).save(directory / "group.jpg", exif=exif, quality=95)
    Image.linear_gradient("L").save(directory / "trip/group.jpg")
    shutil.copy(train / "Amber/s1/1.wav", directory / "voice.wav")
    frame = np.asarray(Image.open(train / "Amber/s2/1.png").convert("RGB").resize((128, 128)))
    samples = soxr.resample(*soundfile.read(train / "Amber/s2/1.wav"), 48000)
    write_video(str(directory / "video.mp4"), [frame] * 2, samples=samples)
    soundfile.write(directory / "silence.wav", np.zeros(8000), 16000)
    (directory / "notes.txt").write_text("not media")
    return directory.relative_to(tmp_path)


def test_directory_gives_one_result_for_each_file_and_face(run_cli, model_path, media):
    status, stdout, _ = run_cli("identify", model_path, media, "--json")
    results = json.loads(stdout)
    assert status == 0
    assert [(r["file"], r["face"], r["status"], r["name"]) for r in results] == [
        (str(media / "group.jpg"), 1, "identified", "unknown"),
        (str(media / "group.jpg"), 2, "identified", "=Мария"),
        (str(media / "silence.wav"), None, "no speech", None),
        (str(media / "trip/group.jpg"), None, "no face", None),
        (str(media / "video.mp4"), None, "identified", "Amber"),
        (str(media / "voice.wav"), None, "identified", "Amber"),
    ]
    assert results[0]["box"][2] < 180 < results[1]["box"][0]
    assert len({frozenset(result) for result in results}) == 1
    assert run_cli("identify", model_path, media, "--json", "--jobs", 2)[1] == stdout


def test_unreadable_files_are_rows_and_the_others_get_answers(run_cli, model_path, media):
    (media / "broken.jpg").write_text("not an image")
    (media / "link.wav").symlink_to("absent.wav")
    names = "broken.jpg", "link.wav", "absent.png", "notes.txt", "voice.wav"
    status, stdout, (line,) = run_cli(
        "identify", model_path, *(media / name for name in names), "--each", "--csv"
    )
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert status == 1
    assert "4 of 5 files" in line
    assert [row["status"] for row in rows] == ["error"] * 4 + ["identified"]
    for row, cause in zip(rows, ["damaged", "broken symbolic", "No such", "suffix"], strict=False):
        assert cause in row["error"]


def test_names_are_neither_formulas_nor_statuses(run_cli, model_path, media, demo_corpus):
    shutil.copy(media / "group.jpg", "@a.jpg")
    rows = csv.reader(io.StringIO(run_cli("identify", model_path, "@a.jpg", "--each", "--csv")[1]))
    assert [row[:4] for row in rows][2] == ["'@a.jpg", "2", "identified", "'=Мария"]
    assert '"unknown"' in run_cli("identify", model_path, "@a.jpg", "--each")[1]
    probe_paths = (demo_corpus / "train/Birch/s1").glob("1.*")
    assert run_cli("identify", model_path, *probe_paths)[1].startswith('"unknown" (')


def test_single_probe_prints_no_face_and_conflict(run_cli, model_path, media):
    assert run_cli("identify", model_path, media / "trip/group.jpg")[:2] == (0, "no face\n")
    assert run_cli("identify", model_path, media / "video.mp4")[1].startswith("Amber (")
    _, stdout, (line,) = run_cli("identify", model_path, media / "group.jpg")
    assert stdout.startswith("conflict (")
    assert "--each" in line


def test_annotations_are_upright_distinct_and_without_metadata(run_cli, model_path, media):
    for name in ("a.png", "a.png.jpg"):
        Image.open(media / "trip/group.jpg").save(media / name)
    for _ in range(2):  # The second run replaces the first one's files, and doesn't read them.
        status, stdout, _ = run_cli("identify", model_path, media, "--annotate", media / "out")
        assert status == 0
        assert str(media / "out") not in stdout
    outputs = {path.relative_to(media / "out").as_posix() for path in media.glob("out/**/*.*")}
    assert outputs == {"group.jpg", "trip/group.jpg", "a.png.jpg", "a.png-2.jpg"}
    with Image.open(media / "out/group.jpg") as image:
        assert (image.size, dict(image.getexif())) == ((360, 200), {})
        is_colored = np.ptp(np.asarray(image), axis=2) > 60
    assert is_colored[:, :180].sum() > 400 < is_colored[:, 180:].sum()


@pytest.mark.parametrize("directory", ["media", "media/trip", "link"])
def test_annotation_replaces_no_photograph(run_cli, model_path, media, directory):
    os.symlink("media", "link")  # noqa: PTH211
    before = {path: path.read_bytes() for path in media.rglob("*.*")}
    status, _, (line,) = run_cli(
        "identify", model_path, media / "group.jpg", "--annotate", directory
    )
    assert status == 1
    assert "won't be replaced" in line
    assert {path: path.read_bytes() for path in media.rglob("*.*")} == before


def test_interrupted_batch_prints_the_finished_results(run_cli, model_path, media, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(Recognizer, "identify", interrupt)
    status, stdout, (line,) = run_cli("identify", model_path, media, "--json")
    assert (status, len(json.loads(stdout))) == (130, 2)
    assert "interrupted after 1 of 5 files" in line


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_workers_end_with_their_parent(signal_number):
    code = """
import signal, time
from mmcore.cli.workers import map_in_processes
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in map_in_processes(time.sleep, [0, 600, 600, 600], 2):
    print(flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.send_signal(signal_number)
        process.communicate(timeout=60)  # The pipes stay open while any worker lives.
    assert process.returncode == -signal_number


def test_dead_worker_is_an_error():
    with pytest.raises(OSError, match="worker process died"):
        list(map_in_processes(os._exit, [1, 1], 2))


def test_verify_prints_the_ratio_and_the_decision(run_cli, model_path, media):
    llr = load(model_path).verify("Amber", video=media / "video.mp4")
    arguments = "verify", model_path, "Amber", media / "video.mp4"
    assert run_cli(*arguments)[:2] == (0, f"accepted: Amber (log-likelihood ratio {llr:.2f})\n")
    result = json.loads(run_cli(*arguments, "--threshold", llr + 1, "--json")[1])
    assert result == {"name": "Amber", "llr": pytest.approx(llr), "accepted": False}
    assert run_cli("verify", model_path, "Nobody", media / "video.mp4")[0] == 1


def test_segment_prints_the_turns_as_rttm(run_cli, model_path, demo_corpus, tmp_path):
    paths = [path for s in ("Amber", "Birch") for path in demo_corpus.glob(f"train/{s}/*/*.wav")]
    path = tmp_path / "two people.wav"
    soundfile.write(path, np.concatenate([soundfile.read(each)[0] for each in paths]), 16000)
    segments = load(model_path).identify_segments(path)
    lines = [
        line.split() for line in run_cli("segment", model_path, path, "--rttm")[1].splitlines()
    ]
    assert {(len(fields), *fields[:3]) for fields in lines} == {(10, "SPEAKER", "two_people", "1")}
    labels = {"Amber": "Amber", "unknown": '"unknown"', "=Мария": "=Мария"}
    assert [fields[7] for fields in lines] == [
        labels.get(segment.name, f"<unknown-{segment.speaker_index + 1}>") for segment in segments
    ]
    times = [(float(fields[3]), float(fields[3]) + float(fields[4])) for fields in lines]
    np.testing.assert_allclose(times, [(s.start, s.end) for s in segments], atol=2e-3)
    assert len(run_cli("segment", model_path, path)[1].splitlines()) == 2 + len(segments)
