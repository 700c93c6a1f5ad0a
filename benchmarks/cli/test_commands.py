"""Commands, each timed from the start of a new process."""

import json
import re
import subprocess
import sys
from functools import partial
from itertools import combinations
from pathlib import Path

import pytest

import mmcore
from mmcore.datasets.corpus import Corpus, read_corpus


@pytest.fixture
def time_command(time_functions, record_measurement):
    """Record the best time of `mmcore *arguments`, and return its standard output."""

    def run(label, *arguments, target_seconds=None):
        command = [sys.executable, "-m", "mmcore", *arguments]
        run_command = partial(subprocess.run, command, check=True, capture_output=True, text=True)
        seconds, processes = time_functions({label: run_command})
        record_measurement(label, seconds[label], "s", at_most=target_seconds)
        return processes[label].stdout

    return run


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_bytes())


@pytest.mark.parametrize(
    ("corpus", "recipe", "target_seconds", "min_accuracy"),
    [("course", "classic", 5, 0.9), ("paired", "robust", 15, 0.95)],
)
def test_evaluate(time_command, data, tmp_path, corpus, recipe, target_seconds, min_accuracy):
    arguments = data / corpus / "train", data / corpus / "test", "--recipe", recipe
    label = f"mmcore evaluate, {recipe} on {corpus}"
    time_command(label, "evaluate", *arguments, "--out", tmp_path, target_seconds=target_seconds)
    assert read_results(tmp_path)["accuracy"]["fused"] >= min_accuracy


def test_demo(time_command, tmp_path):
    time_command("mmcore demo", "demo", "--out", tmp_path, target_seconds=10)
    accuracy = read_results(tmp_path)["accuracy"]
    assert accuracy["fused"] > max(accuracy["audio"], accuracy["image"]) > 0.6


def test_enroll_and_identify(time_command, data, tmp_path):
    model_path = tmp_path / "people.npz"
    time_command("mmcore enroll on paired", "enroll", data / "paired/train", "--out", model_path)
    probe_paths = (data / "paired/test/p01/s04").glob("f16.*")
    label = "mmcore identify, one clip and one face"
    output = time_command(label, "identify", model_path, *probe_paths, target_seconds=1.5)
    assert output.split()[0] == "p01"


def test_edit_gallery(time_command, data, tmp_path):
    model_path, train = tmp_path / "people.npz", data / "paired/train"
    mmcore.save(mmcore.Recognizer().fit(train), model_path)
    time_command("mmcore add, 12 files", "add", model_path, "p01", train / "p01")
    assert "16 people" in time_command("mmcore list", "list", model_path)


def test_identify_directory(time_command, data, tmp_path):
    model_path, corpus = tmp_path / "people.npz", read_corpus(data / "portraits")
    enrolled = tuple(record for record in corpus.images if record.session == "light0")
    mmcore.save(mmcore.Recognizer().fit(Corpus((), enrolled)), model_path)
    label = "mmcore identify, a directory of 420 portraits"
    results = json.loads(time_command(label, "identify", model_path, data / "portraits", "--json"))
    ranked_first = {
        result["file"]
        for result in results
        if result["ranking"] and result["ranking"][0]["name"] == Path(result["file"]).parts[-3]
    }
    assert len(ranked_first) > 0.9 * len(corpus.images)


def test_score_trial_list(time_command, data, tmp_path):
    root, trials_path = data / "audiobooks", tmp_path / "trials.txt"
    lines = [
        f"{int(a.subject == b.subject)} {a.source.relative_to(root)} {b.source.relative_to(root)}"
        for a, b in combinations(read_corpus(root).recordings, 2)
    ]
    trials_path.write_text("\n".join(lines))
    label = f"mmcore score, {len(lines):,} trials of audiobooks"
    output = time_command(label, "score", trials_path, "--root", root, "--out", tmp_path / "scores")
    assert float(re.search(r"EER: (.*)%", output)[1]) < 20


def test_synthetic_study(time_command, tmp_path):
    time_command("mmcore study synthetic", "study", "synthetic", "--out", tmp_path)
    conditions = read_results(tmp_path)["conditions"]
    accuracies = [
        condition["accuracy"]["uncertainty"]["uncertainty"]["value"]
        for condition in conditions
        if condition["ratio_db"] >= 0
    ]
    assert min(accuracies) > 0.8
