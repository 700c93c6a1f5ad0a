"""Output files and report directories: written whole or not at all, never over other files."""

import errno
import json
import math
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmcore.metrics import Estimate
from mmcore.report.blocks import Plot, Report, Table

RESULTS_FILENAME, PDF_FILENAME = "results.json", "report.pdf"
# Large enough to need data blocks, since a full disk can still create an empty file.
_TEST_WRITE_BYTES = 1 << 16


def check_output_directory(directory: Path) -> None:
    """Check, before any long computation, that a report can be written to `directory`.

    Nothing is created. A test write to the nearest existing ancestor detects missing permissions,
    a read-only file system and a full disk.

    Raises
    ------
    OSError
        With the path and the cause.
    """
    check_writable_directory(directory)
    _check_replaceable(directory, [RESULTS_FILENAME, PDF_FILENAME])


def check_writable_directory(directory: Path) -> None:
    """Raise an OSError that names `directory` unless it can be created and written to."""
    with _attribute_errors_to(directory):
        ancestor = next(p for p in (directory, *directory.absolute().parents) if os.path.lexists(p))
        if not stat.S_ISDIR(ancestor.stat().st_mode):  # stat raises on a loop or a dangling link.
            raise NotADirectoryError(errno.ENOTDIR, f"{ancestor} is not a directory")
    _check_writable(ancestor, directory)


def check_output_file(path: Path) -> None:
    """Raise an OSError that names `path` unless `write_file` can write it."""
    with _attribute_errors_to(path), suppress(FileNotFoundError):
        if not stat.S_ISREG(mode := path.stat().st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        if not mode & stat.S_IWUSR:
            raise OSError(errno.EACCES, "the file is read-only")
    _check_writable(Path(os.path.realpath(path)).parent, path)


def write_file(path: Path, content: bytes) -> None:
    """Write one file atomically, so that an interrupted command leaves no partial output."""
    target = Path(os.path.realpath(path))
    with _attribute_errors_to(path):
        _write_staged(target.parent, {target.name: content})


def _check_writable(directory: Path, output_path: Path) -> None:
    """Raise an OSError that names `output_path` if a test write to `directory` fails."""
    with _attribute_errors_to(output_path), tempfile.TemporaryFile(dir=directory) as file:
        file.write(bytes(_TEST_WRITE_BYTES))


def write_report(
    report: Report, directory: Path, extra_files: Mapping[str, bytes] | None = None
) -> None:
    """Write report.pdf, results.json, each plot as PNG and each table as CSV.

    The key "files" of results.json is the manifest. A later report replaces or deletes only the
    files that it lists.

    Parameters
    ----------
    report : Report
    directory : Path
        Created if it is missing.
    extra_files : mapping, optional
        The content of further files, by their paths relative to `directory`.
    """
    check_output_directory(directory)
    files = {**_render_files(report), **(extra_files or {})}
    results = _convert_to_json({**report.results, "files": sorted([*files, RESULTS_FILENAME])})
    results_content = json.dumps(results, indent=1, allow_nan=False).encode() + b"\n"
    changed_files = {
        name: content
        for name, content in {RESULTS_FILENAME: results_content, **files}.items()
        if not _has_content(directory / name, content)
    }
    _check_replaceable(directory, changed_files)
    stale_names = read_manifest(directory) - {RESULTS_FILENAME, *files}

    with _attribute_errors_to(directory):
        _write_staged(directory, changed_files)
    for path in directory.iterdir():
        if path.name in stale_names and path.suffix in (".csv", ".png"):
            path.unlink()


@contextmanager
def _attribute_errors_to(output_path: Path) -> Iterator[None]:
    """Re-raise an OSError with `output_path` as its filename, not a temporary file or none."""
    try:
        yield
    except OSError as error:
        message = f"cannot write the output: {error.strerror or error}"
        raise OSError(error.errno, message, str(output_path)) from error


def _write_staged(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write all `files` to a staging directory, and only then rename them into `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mmcore-", dir=directory) as staging_directory:
        for index, (name, content) in enumerate(files.items()):
            Path(staging_directory, str(index)).write_bytes(content)
            with suppress(FileNotFoundError, PermissionError):  # A private file stays private.
                shutil.copymode(directory / name, Path(staging_directory, str(index)))
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for index, name in enumerate(files):
            Path(staging_directory, str(index)).replace(directory / name)


def _render_files(report: Report) -> dict[str, bytes]:
    """Return the content of the PDF, PNG and CSV files, by filename."""
    # Matplotlib and ReportLab are slow to import, and a command that fails early needs neither.
    from mmcore.report.figures import render_plot, use_report_style
    from mmcore.report.pdf import render_pdf

    tables = [block for block in report.blocks if isinstance(block, Table)]
    plots = [block for block in report.blocks if isinstance(block, Plot)]
    text = {cell for table in tables for row in table.rows for cell in row if isinstance(cell, str)}
    with use_report_style("".join([report.subtitle, *text])):
        plot_images = {plot.name: render_plot(plot) for plot in plots}
        return {
            PDF_FILENAME: render_pdf(report, plot_images),
            **{f"{name}.png": image for name, image in plot_images.items()},
            **{f"{table.name}.csv": table.to_csv() for table in tables},
        }


def _convert_to_json(value: Any) -> Any:
    """Convert `value` to strict JSON types: arrays become lists, and non-finite numbers null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Estimate):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def read_manifest(directory: Path) -> set[str]:
    """Return the names of the files that an earlier report wrote to `directory`."""
    try:
        names = set(json.loads((directory / RESULTS_FILENAME).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    return names if {RESULTS_FILENAME, PDF_FILENAME} <= names else set()


def _check_replaceable(directory: Path, names: Iterable[str]) -> None:
    """Raise if any of `names` exists in `directory` and is not a file of the manifest."""
    manifest = read_manifest(directory)
    for name in names:
        path = directory / name
        if path.is_dir() or (os.path.lexists(path) and name not in manifest):
            raise FileExistsError(
                f"{path}: not part of an earlier report, so it won't be replaced; "
                "move it, or choose another output directory"
            )
