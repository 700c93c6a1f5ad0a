import csv
import errno
import json
from pathlib import Path

import numpy as np
import pytest
from pypdf import PdfReader

from mmcore import metrics
from mmcore.report.blocks import Heading, Plot, Report, Table
from mmcore.report.decisions import format_subject
from mmcore.report.evaluation_figures import _compute_normal_deviates, _interpolate_det_curve
from mmcore.report.figures import format_label
from mmcore.report.output import write_report

NAMES = ["=1+1", "$x$", r"$\bad{$", "<b>", "a&b;", "[red]", "Zoë", "Мария", "李雷", "김민준"]


def create_report(name="numbers", *blocks):
    table = Table(name, "Numbers", {"n": "d"}, [[1]])
    return Report("Title", "Subtitle", [table, *blocks], {"a": np.array([1.5, np.nan])})


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.filterwarnings("ignore:no installed font")
@pytest.mark.filterwarnings("error:Glyph")
def test_names_are_not_interpreted_as_markup_or_formulas(tmp_path):
    names = [*NAMES, "محمد علي", "דנה", "अनु", "two\nlines"]

    def plot_names(figure):
        figure.subplots().barh([format_label(name) for name in names], 1)

    table = Table("names", "Names", {"Name": "", "Score": ".1%"}, [[name, -0.5] for name in names])
    blocks = [Heading("<i>"), " and ".join(names), table, Plot("bars", "Bars", plot_names)]
    write_report(Report("Title", "Subtitle", blocks, {}), tmp_path)
    (page,) = PdfReader(tmp_path / "report.pdf").pages
    assert all(page.extract_text().count(name) == 2 for name in NAMES)
    assert len(page.images) == 1 + 2 * 3  # the plot, and three names that need shaping or bidi
    with (tmp_path / "names.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [[name, "-0.5"] for name in ["'=1+1", *names[1:]]]


@pytest.mark.parametrize("separation", [1, 3, 6])
def test_eer_marker_lies_on_the_det_curve(separation):
    rng = np.random.default_rng(0)
    targets, impostors = rng.normal(separation, size=40), rng.normal(size=1000)
    x, y = _interpolate_det_curve(*metrics.det(targets, impostors, convex_hull=True))
    marker = _compute_normal_deviates(np.array([metrics.eer(targets, impostors)]))
    assert np.hypot(x - marker, y - marker).min() < 1e-9


def test_no_name_is_formatted_like_a_status_or_like_another_name():
    statuses = {"unknown", "conflict", "error", "no face", "no speech", "(no answer)"}
    names = [*statuses, '"unknown"', "Unknown", "unknown (93%)", "<unknown-1>"]
    texts = {format_subject(name) for name in names}
    assert len(texts) == len(names)
    assert all(text.startswith('"') for text in texts)
    assert format_subject("Unknown Soldier") == "Unknown Soldier"


def test_results_are_strict_json(tmp_path):
    write_report(create_report(), tmp_path / "new/directory")
    assert json.loads((tmp_path / "new/directory/results.json").read_text()) == {
        "a": [1.5, None],
        "files": ["numbers.csv", "report.pdf", "results.json"],
    }


def test_new_report_replaces_only_manifest_files(tmp_path):
    (tmp_path / "user.csv").write_text("user data")
    write_report(create_report("old"), tmp_path)
    write_report(create_report("new"), tmp_path)
    assert read_directory(tmp_path).keys() == {"user.csv", "new.csv", "report.pdf", "results.json"}


@pytest.mark.parametrize("name", ["report.pdf", "results.json", "numbers.csv"])
def test_file_outside_the_manifest_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("[1]")
    with pytest.raises(FileExistsError, match=name):
        write_report(create_report(), tmp_path)
    assert read_directory(tmp_path) == {name: b"[1]"}


def test_full_disk_preserves_the_previous_report_and_names_the_directory(tmp_path, monkeypatch):
    write_report(create_report("old"), tmp_path)
    before, write_bytes = read_directory(tmp_path), Path.write_bytes

    def fail_on_pdf(path, content):
        if content.startswith(b"%PDF"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_on_pdf)
    with pytest.raises(OSError, match="No space") as raised:
        write_report(create_report("new", "More text"), tmp_path)
    assert raised.value.filename == str(tmp_path)
    assert read_directory(tmp_path) == before
