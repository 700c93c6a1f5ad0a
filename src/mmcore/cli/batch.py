"""Identification of many files, with one result for each file and face."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mmcore import _native
from mmcore.cli.inputs import group_media_paths, load_recognizer
from mmcore.cli.results import MAX_PRINTED_RANKS, FileResult
from mmcore.cli.terminal import format_error, show_progress
from mmcore.cli.workers import map_in_processes
from mmcore.datasets.files import find_media_files
from mmcore.recognizer.recognizer import Recognizer
from mmcore.recognizer.results import Identification
from mmcore.report.annotation import FaceLabel, render_annotation
from mmcore.report.decisions import format_decision
from mmcore.report.output import write_file

# A process takes about as long to start as this much work.
_MIN_FILES_PER_PROCESS, _MIN_BYTES_PER_PROCESS = 16, 8 << 20


class BatchTask(NamedTuple):
    """A file to identify, and the path of its annotated copy, if any."""

    path: Path
    annotation_path: Path | None


@dataclass
class FileIdentifier:
    """Identifies one file at a time. Each process loads the model on first use."""

    model_path: Path
    out_of_set_prior: float
    recognizer: Recognizer | None = None

    def __call__(self, task: BatchTask) -> tuple[list[FileResult], list[str]]:
        """Return the results of a file, and the messages of the warnings that it raised."""
        self.recognizer = self.recognizer or load_recognizer(self.model_path)
        results = []
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", UserWarning)
            try:
                results = self._identify_file(self.recognizer, task.path)
                if task.annotation_path:
                    _write_annotation(task.path, results, task.annotation_path)
            except ImportError:
                raise
            except Exception as error:  # No one file may cost the results of the others.
                cause = format_error(error).removeprefix(f"{task.path}: ")
                results.append(FileResult(str(task.path), None, error=cause))
        return results, [str(warning.message) for warning in caught_warnings]

    def _identify_file(self, recognizer: Recognizer, path: Path) -> list[FileResult]:
        arguments, prior = group_media_paths([path]), self.out_of_set_prior
        if "image" not in arguments:
            decision = recognizer.identify(**arguments, stranger_prior=prior)
            return [FileResult(str(path), _truncate_ranking(decision))]
        return [
            FileResult(str(path), _truncate_ranking(face), number, face.box)
            for number, face in enumerate(recognizer.identify_faces(path, stranger_prior=prior), 1)
        ] or [FileResult(str(path), Identification(None, 0.0, (), no_speech=False, no_face=True))]


def expand_directories(paths: Sequence[Path]) -> list[Path]:
    """Replace each directory by the media files under it, and drop repeated paths."""
    files = []
    for path in paths:
        children = find_media_files(path) if path.is_dir() else [path]
        if not children:
            warnings.warn(
                f"{path}: the directory holds no recordings, images or videos", stacklevel=2
            )
        files += children
    if not files:
        raise ValueError(f"{paths[0]}: the directory holds no recordings, images or videos")
    return list(dict.fromkeys(files))


def identify_files(
    identifier: FileIdentifier,
    paths: Sequence[Path],
    annotation_paths: Mapping[Path, Path],
    process_count: int | None,
) -> tuple[list[FileResult], bool]:
    """Return the results in the order of `paths`, and whether Ctrl-C cut them short."""
    tasks = [BatchTask(path, annotation_paths.get(path)) for path in paths]
    process_count = min(process_count or _choose_process_count(paths), max(len(tasks), 1))
    if process_count > 1:
        identifier = replace(identifier, recognizer=None)
    results: list[list[FileResult]] = [[] for _ in tasks]
    is_interrupted = False
    try:
        with (
            show_progress("Identifying") as progress,
            closing(map_in_processes(identifier, tasks, process_count)) as outputs,
        ):
            for completed_count, (index, (rows, messages)) in enumerate(outputs, 1):
                results[index] = rows
                for message in messages:
                    warnings.warn(message, stacklevel=2)
                progress(completed_count, len(tasks))
    except KeyboardInterrupt:
        is_interrupted = True
    return [result for group in results for result in group], is_interrupted


def _choose_process_count(paths: Sequence[Path]) -> int:
    byte_count = sum(path.stat().st_size for path in paths if os.path.isfile(path))  # noqa: PTH113
    useful_count = max(
        len(paths) // _MIN_FILES_PER_PROCESS, byte_count // _MIN_BYTES_PER_PROCESS, 1
    )
    return min(_native.get_thread_count(), useful_count)


def _truncate_ranking(decision: Identification) -> Identification:
    return replace(decision, ranking=decision.ranking[:MAX_PRINTED_RANKS])


def _write_annotation(path: Path, results: Sequence[FileResult], output_path: Path) -> None:
    labels = [
        FaceLabel(box, f"{number}: {format_decision(decision)}", decision.name is not None)
        for _, decision, number, box, _ in results
        if decision and box
    ]
    write_file(output_path, render_annotation(path, labels))
