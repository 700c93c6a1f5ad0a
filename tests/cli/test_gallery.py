import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmcore import GaussianMixture, Recognizer, load, metrics, save


@pytest.fixture
def new_corpus(demo_corpus, tmp_path):
    shutil.copytree(demo_corpus / "train/Dune/s1", tmp_path / "new/Dune")
    return tmp_path / "new"


def test_enroll_prints_the_used_and_skipped_files(run_cli, new_corpus, tmp_path):
    Image.linear_gradient("L").save(new_corpus / "Dune/sky.png")
    shutil.copy(new_corpus / "Dune/1.wav", new_corpus / "Dune/1 copy.wav")
    status, stdout, stderr_lines = run_cli("enroll", new_corpus, "--out", tmp_path / "a.npz")
    assert status == 0
    assert stdout.splitlines()[2].split() == ["Dune", "2", "2", "0", "2"]
    assert all(name in "".join(stderr_lines) for name in ("sky.png", "1 copy.wav"))


def test_enroll_loses_no_subject_without_overwrite(run_cli, model_path, new_corpus):
    before, arguments = model_path.read_bytes(), ("enroll", new_corpus, "--out", model_path)
    status, _, (line,) = run_cli(*arguments)
    assert (status, model_path.read_bytes()) == (1, before)
    assert "lose 3 subjects (=Мария, Amber, unknown)" in line
    assert run_cli(*arguments, "--overwrite")[0] == 0
    assert load(model_path).people_ == ("Dune",)
    assert run_cli(*arguments)[0] == 0


def test_enroll_keeps_a_subject_added_during_training(
    run_cli, enrolled_model, new_corpus, tmp_path, monkeypatch
):
    fit = Recognizer.fit

    def fit_during_another_write(self, *args, **kwargs):
        shutil.copy(enrolled_model, tmp_path / "a.npz")
        return fit(self, *args, **kwargs)

    monkeypatch.setattr(Recognizer, "fit", fit_during_another_write)
    assert run_cli("enroll", new_corpus, "--out", tmp_path / "a.npz")[0] == 1
    assert "Amber" in load(tmp_path / "a.npz").people_


def test_commands_replace_no_other_kind_of_model(run_cli, model_path, new_corpus, tmp_path):
    save(GaussianMixture().fit([[0.0], [1.0]]), tmp_path / "mixture.npz")
    for command, path in [("enroll", tmp_path / "mixture.npz"), ("train", model_path)]:
        before = path.read_bytes()
        assert run_cli(command, new_corpus, "--out", path)[0] == 1
        assert path.read_bytes() == before


def test_add_list_and_remove_edit_the_gallery(run_cli, model_path, demo_corpus):
    def list_counts():
        subjects = json.loads(run_cli("list", model_path, "--json")[1])
        return {subject.pop("name"): tuple(subject.values()) for subject in subjects}

    assert "Added Dune" in run_cli("add", model_path, "Dune", demo_corpus / "train/Dune")[1]
    assert list_counts()["Dune"] == (6, 6, 3)
    arguments = "Dune", demo_corpus / "test/Dune/s4/1.wav", "--session", "friday"
    assert "Updated Dune" in run_cli("add", model_path, *arguments)[1]
    assert list_counts()["Dune"] == (7, 6, 4)
    assert '"unknown"' in run_cli("list", model_path)[1]
    assert run_cli("remove", model_path, "unknown")[0] == 0
    assert list(list_counts()) == ["=Мария", "Amber", "Dune"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("remove Nobody", "'Nobody' is not enrolled"),
        ("add amber new/Dune", "Amber"),
        ("add Dune new/Dune absent.wav", "absent.wav: No such"),
        ("add Dune new/Dune broken.png", "broken.png"),
    ],
)
def test_failed_edit_changes_nothing(
    run_cli, model_path, new_corpus, monkeypatch, arguments, message
):
    monkeypatch.chdir(new_corpus.parent)
    (new_corpus.parent / "broken.png").write_text("not an image")
    before, (command, *rest) = model_path.read_bytes(), arguments.split()
    status, _, (line,) = run_cli(command, model_path, *rest)
    assert (status, model_path.read_bytes()) == (1, before)
    assert message in line


def test_background_file_equals_its_corpus(run_cli, demo_corpus, new_corpus, tmp_path):
    others = tmp_path / "others"
    shutil.copytree(demo_corpus / "test", others, ignore=shutil.ignore_patterns("Dune", "s[56]"))
    assert run_cli("train", others, "--out", tmp_path / "background.npz")[0] == 0
    llrs = []
    for background in (tmp_path / "background.npz", others):
        run_cli("enroll", new_corpus, "--out", tmp_path / "a.npz", "--background", background)
        llrs.append(load(tmp_path / "a.npz").verify("Dune", demo_corpus / "test/Dune/s4/1.wav"))
    assert llrs[0] == pytest.approx(llrs[1], rel=1e-4)


def test_score_writes_each_trial_and_prints_the_metrics(run_cli, demo_corpus, tmp_path):
    files = [f"{name}/{session}/1.wav" for name in ("Amber", "Elm") for session in ("s1", "s2")]
    pairs = list(combinations(files, 2))
    is_target = np.array([first[:3] == second[:3] for first, second in pairs])
    trials_path, output_path = tmp_path / "trials.txt", tmp_path / "scores.txt"
    text = "".join(
        f"{int(label)} {a} {b}\n" for label, (a, b) in zip(is_target, pairs, strict=True)
    )
    trials_path.write_text(text)
    arguments = "score", trials_path, "--root", demo_corpus / "train", "--out"
    output_path.write_text("earlier scores 1.5\n")
    output_path.chmod(0o600)
    mode = output_path.stat().st_mode
    status, stdout, _ = run_cli(*arguments, output_path)
    assert (status, output_path.stat().st_mode) == (0, mode)
    rows = [line.split() for line in output_path.read_text().splitlines()]
    assert [tuple(row[:2]) for row in rows] == pairs
    scores = np.array([float(row[2]) for row in rows])
    assert scores[is_target].mean() > scores[~is_target].mean()
    assert f"EER: {metrics.eer(scores[is_target], scores[~is_target]):.2%}" in stdout
    assert f"minDCF: {metrics.min_dcf(scores[is_target], scores[~is_target]):.4f}" in stdout
    assert run_cli(*arguments, trials_path)[0] == 1
    assert trials_path.read_text() == text


def test_enroll_loses_no_added_file_without_overwrite(run_cli, demo_corpus, new_corpus, tmp_path):
    model_path, added_path = tmp_path / "a.npz", demo_corpus / "test/Dune/s4/1.wav"
    arguments = "enroll", new_corpus, "--out", model_path
    run_cli(*arguments)
    run_cli("add", model_path, "Dune", added_path)
    before = model_path.read_bytes()
    status, _, (line,) = run_cli(*arguments)
    assert (status, model_path.read_bytes()) == (1, before)
    assert "files that were added to Dune" in line
    shutil.copy(added_path, new_corpus / "Dune/renamed.wav")
    assert run_cli(*arguments)[0] == 0


def test_name_that_is_not_utf_8_can_be_removed(run_cli, model_path, new_corpus):
    before, name = model_path.read_bytes(), "Andr\udce9"
    assert run_cli("add", model_path, name, new_corpus / "Dune/1.wav")[0] == 0
    assert run_cli("remove", model_path, name)[0] == 0
    assert model_path.read_bytes() == before


def test_queries_print_the_calibration_warning(run_cli, new_corpus):
    model_path, path = Path(__file__).parents[1] / "models_v1/robust.npz", new_corpus / "Dune/1.wav"
    model = load(model_path)
    for command, *arguments in ("identify",), ("segment",), ("verify", model.people_[0]):
        status, _, stderr_lines = run_cli(command, model_path, *arguments, path)
        assert status == 0
        assert f"warning: {model.calibration_warning_}" in stderr_lines
