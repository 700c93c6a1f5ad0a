import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from media_files import write_video
from PIL import Image
from pypdf import PdfReader

from mmcore import _native
from mmcore.media.video import read_video_frames
from mmcore.report.evaluation import build_evaluation_report
from mmcore.studies.evaluation import evaluate_recipe

MARKUP_NAMES = {"Amber": "=1+1", "Birch": "$x$", "Cedar": "<b>", "Dune": "[red]Мария é"}


@pytest.fixture
def corpus(demo_corpus, tmp_path):
    """Four demo subjects, with markup characters in their names and one test session."""
    for name, markup_name in MARKUP_NAMES.items():
        shutil.copytree(demo_corpus / "train" / name, tmp_path / "train" / markup_name)
        shutil.copytree(demo_corpus / "test" / name / "s4", tmp_path / "test" / markup_name)
    return tmp_path


def compute_results(corpus, recipe):
    """Return the content of results.json without rendering the report."""
    evaluation = evaluate_recipe(corpus / "train", corpus / "test", recipe=recipe)
    return build_evaluation_report(evaluation, "").results


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_text())


def extract_pdf_text(output_directory):
    pages = PdfReader(output_directory / "report.pdf").pages
    return " ".join(" ".join(page.extract_text() for page in pages).split())


def test_classic_recipe_reproduces_the_course_results(run_cli, data, tmp_path):
    directories = data / "course/train", data / "course/test"
    status, stdout, _ = run_cli("evaluate", *directories, "--recipe", "classic", "--out", tmp_path)
    assert status == 0
    results = read_results(tmp_path)
    assert (results["trials"], results["pca_components"]) == (400, 21)
    assert results["accuracy"]["image"] == 0.675
    assert results["accuracy"]["audio"] >= 0.925
    accuracy_by_weight = {point["weight"]: point["accuracy"] for point in results["sweep"]}
    assert list(accuracy_by_weight) == [step / 10 for step in range(11)]
    assert (accuracy_by_weight[0], accuracy_by_weight[1]) == (
        results["accuracy"]["image"],
        results["accuracy"]["audio"],
    )
    assert (
        accuracy_by_weight[results["weight"]]
        == max(accuracy_by_weight.values())
        == results["accuracy"]["fused"]
    )
    with (tmp_path / "per_person.csv").open() as file:
        assert [float(row["Face"]) for row in csv.DictReader(file)] == [0.9, 0.7, 0.2, 0.9]
    assert "67.5%" in stdout
    assert results["test_files"] == {"audio": 40, "image": 40}
    assert "400 trials (pairings of 40 recordings and 40 images)" in extract_pdf_text(tmp_path)
    assert [row[0] for row in results["per_person_sweep"].values()] == [0.9, 0.7, 0.2, 0.9]
    assert "picks it on the test set" in extract_pdf_text(tmp_path)
    assert {"sweep.png", "confusion.png", "eigenfaces.png", "det.png"} < set(results["files"])


def test_demo_fusion_is_more_accurate_than_each_modality(run_cli, tmp_path):
    status, stdout, stderr_lines = run_cli("demo", "--out", tmp_path)
    assert (status, stderr_lines) == (0, [])
    results = read_results(tmp_path)
    accuracy = results["accuracy"]
    assert min(accuracy["audio"], accuracy["image"]) > 0.6
    assert max(accuracy["audio"], accuracy["image"]) < accuracy["fused"]
    assert "synthetic" in stdout
    assert "synthetic" in extract_pdf_text(tmp_path)
    assert soundfile.info(tmp_path / "synthetic-corpus/train/Amber/s1/1.wav").format == "WAV"
    assert all((tmp_path / name).is_file() for name in results["files"])


def test_evaluate_handles_markup_names_and_out_of_set_silent_and_unpaired_probes(
    run_cli, demo_corpus, corpus
):
    shutil.copytree(demo_corpus / "test/Elm/s4", corpus / "test/Elm")
    soundfile.write(corpus / "test/$x$/1.wav", np.zeros(8000), 16000)
    soundfile.write(corpus / "test/$x$/unpaired.wav", np.zeros(8000), 16000)
    (corpus / "test/<b>/1.wav").unlink()
    Image.new("L", (64, 64)).save(corpus / "test/=1+1/1.png")
    output_directory = corpus / "out"
    status, _, stderr_lines = run_cli(
        "evaluate", corpus / "train", corpus / "test", "--out", output_directory
    )
    assert status == 0
    assert any("Elm: absent from training" in line for line in stderr_lines)
    assert any("unpaired.wav: no speech" in line for line in stderr_lines)
    assert any("1.png: no face" in line for line in stderr_lines)
    results = read_results(output_directory)
    assert (results["trials"], results["strangers"]) == (9, {"people": ["Elm"], "trials": 2})
    assert results["per_person"].keys() == set(MARKUP_NAMES.values())
    assert [row[-1] for row in results["confusion"]] == [1, 0, 0, 0]
    assert results["accuracy"]["fused"] == np.trace(results["confusion"]) / 9
    assert results["accuracy"]["audio"] <= 6 / 8
    assert results["cmc"]["audio"][-1] == 6 / 8
    assert all(name in extract_pdf_text(output_directory) for name in MARKUP_NAMES.values())
    assert "'=1+1," in (output_directory / "per_person.csv").read_text(encoding="utf-8-sig")
    assert results["no_face"] == results["blank"] == [str(corpus / "test/=1+1/1.png")]
    assert results["open_set"]["simulated"] is False
    with (output_directory / "trials.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert all((row["Decision"] == "identified") == bool(row["Name"]) for row in rows)
    assert [row["Decision"] for row in rows if "unpaired" in row["Recording"]] == ["no speech"]
    out_of_set_rows = [row for row in rows if row["Enrolled"] == "False"]
    assert [(row["Person"], row["Fused target score"]) for row in out_of_set_rows] == [
        ("Elm", "")
    ] * 2
    correct_count = sum(row["Correct"] == row["Enrolled"] == "True" for row in rows)
    assert correct_count / 9 == results["decisions"]["enrolled_named_right"]
    assert all(
        (row["Fused top score"] == row["Fused target score"]) == (row["Fused"] == row["Person"])
        for row in rows
        if row["Fused"]
    )


def test_evaluate_takes_videos_and_whole_photographs(data, tmp_path):
    for split, clip, left in (("train", 0, 0), ("test", 1, 300)):
        for index, name in enumerate(["Amber", "Birch", "Cedar"]):
            # Case differs between the corpora, as in files named on two occasions.
            directory = tmp_path / split / (name if split == "train" else name.lower())
            directory.mkdir(parents=True)
            video_path = shutil.copy(data / f"videos/v{2 * index:03}/{clip}.mp4", directory)
            (frame,) = read_video_frames(video_path, max_frame_count=1)
            scene = Image.new("RGB", (800, 500), "gray")
            scene.paste(Image.fromarray(frame.pixels), (left, 50))
            scene.save(directory / "photograph.jpg")
    write_video(str(tmp_path / "test/amber/mute.mp4"), [np.zeros((64, 64, 3), np.uint8)])
    with pytest.warns(UserWarning, match=r"mute\.mp4: no face"):
        results = compute_results(tmp_path, "robust")
    assert (results["trials"], results["test_files"]) == (7, {"audio": 3, "image": 7})
    assert results["accuracy"]["image"] == results["baselines"]["image"] == 6 / 7
    assert (results["no_speech"], results["blank"]) == ([], [])
    for path in [*tmp_path.rglob("*.jpg"), tmp_path / "test/amber/mute.mp4"]:
        path.unlink()
    accuracy = compute_results(tmp_path, "classic")["accuracy"]
    assert (accuracy["image"], accuracy["fused"]) == (None, accuracy["audio"])


@pytest.mark.parametrize(
    ("recipe", "removed_pattern", "absent", "present"),
    [("classic", "*.png", "image", "audio"), ("robust", "*.wav", "audio", "image")],
)
def test_evaluate_accepts_a_single_modality(
    run_cli, corpus, recipe, removed_pattern, absent, present
):
    for path in list(corpus.rglob(removed_pattern)):
        path.unlink()
    directories = corpus / "train", corpus / "test"
    assert run_cli("evaluate", *directories, "--recipe", recipe, "--out", corpus / "out")[0] == 0
    accuracy = read_results(corpus / "out")["accuracy"]
    assert accuracy[absent] is None
    assert accuracy[present] == accuracy["fused"] > 0.25


def test_non_media_files_and_suffix_case_do_not_change_results(corpus):
    expected = compute_results(corpus, "classic")
    for path in list(corpus.rglob("1.*")):
        path.rename(path.with_name(f"1 é{path.suffix.upper()}"))
        for filename in (".DS_Store", "._a.wav", "Thumbs.db", "notes.txt"):
            path.with_name(filename).write_text("not media")
    np.testing.assert_equal(compute_results(corpus, "classic"), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_subject_with_one_training_file_is_accepted_only_by_the_robust_recipe(corpus):
    for path in sorted((corpus / "train/<b>").rglob("*.*"))[1:]:
        path.unlink()
    with pytest.raises(ValueError, match="<b> has no recording"):
        compute_results(corpus, "classic")
    results = compute_results(corpus, "robust")
    assert results["trials"] == 8
    assert "<b>" in results["per_person"]


@pytest.mark.parametrize("name", ["train/<b>/s1/1.wav", "train/<b>/s2/1.png", "test/$x$/2.png"])
@pytest.mark.parametrize("byte_count", [0, 30])
def test_truncated_file_prints_one_error_line_and_writes_no_report(
    run_cli, corpus, name, byte_count
):
    (corpus / name).write_bytes((corpus / name).read_bytes()[:byte_count])
    directories = corpus / "train", corpus / "test"
    status, _, (line,) = run_cli(
        "evaluate", *directories, "--recipe=classic", "--out", corpus / "out"
    )
    assert status == 1
    assert str(corpus / name) in line
    assert not (corpus / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate absent test", "absent: no such"),
        ("evaluate train empty", "empty: .* no recordings"),
        ("evaluate train train/<b>", "no subject is also in train"),
        ("evaluate train test --out train/out", "inside the corpus"),
        ("evaluate train test --out notes.txt/out", "notes.txt is not a directory"),
        ("enroll train --out absent/people.npz", "absent.*[Nn]o such"),
        ("enroll train --out notes.txt", "won't be replaced"),
        ("identify absent.npz a.wav", "absent.npz"),
        ("identify notes.txt a.wav", "notes.txt"),
        ("study speakers train test", "--noise"),
    ],
)
def test_invalid_arguments_print_one_error_line(run_cli, corpus, monkeypatch, arguments, message):
    monkeypatch.chdir(corpus)
    (corpus / "empty").mkdir()
    (corpus / "notes.txt").write_text("notes")
    status, _, (line,) = run_cli(*arguments.split())
    assert status == 1
    assert re.search(message, line)
    assert (corpus / "notes.txt").read_text() == "notes"


def test_identify_names_an_enrolled_subject(run_cli, corpus):
    model_path, session_directory = corpus / "people.npz", corpus / "train/[red]Мария é/s1"
    assert run_cli("enroll", corpus / "train", "--out", model_path)[0] == 0
    status, stdout, _ = run_cli("identify", model_path, *sorted(session_directory.iterdir()))
    assert status == 0
    assert stdout.startswith("[red]Мария é (")
    assert all(name in stdout.split("\n", 1)[1] for name in MARKUP_NAMES.values())

    Image.open(session_directory / "1.png").resize((100, 100)).convert("CMYK").save(
        corpus / "face.JPG"
    )
    result = json.loads(run_cli("identify", model_path, corpus / "face.JPG", "--json")[1])
    assert result["ranking"][0]["name"] == "[red]Мария é"

    soundfile.write(corpus / "silence.wav", np.zeros(16000), 16000)
    assert run_cli("identify", model_path, corpus / "silence.wav")[1] == "no speech\n"
    status, _, (line,) = run_cli("identify", model_path, corpus / "notes.txt")
    assert status == 1
    assert "notes.txt" in line


def test_info_runs_as_a_module():
    command = [sys.executable, "-m", "mmcore", "info"]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"CPU target: {_native.get_cpu_target()}" in stdout
    assert "threads: " in stdout


def test_speaker_study_runs_from_recordings(run_cli, corpus):
    (corpus / "noise").mkdir()
    soundfile.write(
        corpus / "noise/white.wav", np.random.default_rng(0).normal(0, 0.1, 48000), 16000
    )
    directories = corpus / "train", corpus / "test", "--noise", corpus / "noise"
    options = "--train=clean", "--test=9dB", "--components=2", "--updates=2", "--frame-share=0.5"
    status, stdout, _ = run_cli(
        "study", "speakers", *directories, *options, "--out", corpus / "out"
    )
    assert status == 0
    assert "%" in stdout
    assert "report.pdf" in read_results(corpus / "out")["files"]
