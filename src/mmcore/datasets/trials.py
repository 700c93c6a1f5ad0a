"""Verification trial lists, in the formats of VoxCeleb and Kaldi."""

import csv
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmcore._types import Array, Indices
from mmcore.datasets.kaldi import (
    is_kaldi_directory,
    read_kaldi_records,
    read_kaldi_utterances,
    read_text_lines,
)
from mmcore.datasets.records import AudioFile, Sample
from mmcore.media.formats import get_media_kind

_LABELS = {"1": True, "0": False, "target": True, "nontarget": False}
_FORMATS = "'1|0 ENROLLMENT TEST', 'ENROLLMENT TEST target|nontarget' or 'ENROLLMENT TEST'"


@dataclass(frozen=True, eq=False)
class TrialList:
    """Pairs of an enrollment and a test, in the order of their file.

    Attributes
    ----------
    enrollments, tests : dict
        The files of each distinct ID, in order of first use. A Kaldi speaker has several.
    index_pairs : ndarray of shape (n_trials, 2)
        Indices into `enrollments` and `tests`.
    is_target : ndarray of bool, of shape (n_trials,), or None
        None if the list has no labels.
    """

    enrollments: dict[str, tuple[AudioFile, ...]]
    tests: dict[str, tuple[AudioFile, ...]]
    index_pairs: Indices
    is_target: Array | None

    def list_samples(self) -> tuple[list[list[Any]], list[list[Any]]]:
        """Return the enrollments and the tests as `Recognizer.compare` takes them."""
        enrollments, tests = (
            [[_create_sample(source) for source in sources] for sources in side.values()]
            for side in (self.enrollments, self.tests)
        )
        return enrollments, tests

    def list_id_pairs(self) -> list[tuple[str, str]]:
        """Return each trial's two IDs as in a list: quoted if they hold a space."""
        enrollments, tests = (
            list(map(_quote_field, side)) for side in (self.enrollments, self.tests)
        )
        return [(enrollments[first], tests[second]) for first, second in self.index_pairs.tolist()]


def read_trials(path: str | os.PathLike[str], root: str | os.PathLike[str]) -> TrialList:
    """Read a trial list, and check that each of its files exists.

    Parameters
    ----------
    path : path
        UTF-8 lines of ``1|0 ENROLLMENT TEST`` (VoxCeleb), ``ENROLLMENT TEST target|nontarget``
        (Kaldi) or ``ENROLLMENT TEST``. Fields are separated by spaces or tabs. One that holds a
        space needs double quotes.
    root : path
        The directory that the IDs are relative to, or a Kaldi data directory whose utterances or
        speakers they name.

    Returns
    -------
    TrialList
    """
    lines = [
        (location, _split_fields(location, line)) for location, line in read_text_lines(Path(path))
    ]
    if not lines:
        raise ValueError(f"{path}: the trial list is empty")
    label_index = _find_label_index(lines)
    resolver = _IdResolver(Path(root))
    sources: tuple[dict[str, tuple[AudioFile, ...]], ...] = ({}, {})
    indices: tuple[dict[str, int], ...] = ({}, {})
    index_pairs, labels = np.empty((len(lines), 2), np.intp), []
    for row, (location, fields) in enumerate(lines):
        if label_index is not None:
            labels.append(_LABELS[fields.pop(label_index).lower()])
        for side, identifier in enumerate(fields):
            if identifier not in sources[side]:
                sources[side][identifier] = resolver.resolve_id(location, identifier)
            index_pairs[row, side] = indices[side].setdefault(identifier, len(indices[side]))
    return TrialList(sources[0], sources[1], index_pairs, np.array(labels) if labels else None)


def _create_sample(source: AudioFile) -> Sample | Path:
    """Take a file of no known suffix for a recording, as every file of a ``wav.scp`` is."""
    return source if isinstance(source, Path) and get_media_kind(source) else Sample(audio=source)


def _quote_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if " " in text or '"' in text else text


def _split_fields(location: str, line: str) -> list[str]:
    if '"' not in line:
        return line.split()
    try:
        return next(csv.reader([line.expandtabs(1)], delimiter=" ", skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"{location}: {error}") from None


def _find_label_index(lines: Sequence[tuple[str, list[str]]]) -> int | None:
    """Return the field that is a label on every line, or None if every line has two fields."""
    candidates: set[int | None] = {0, 2, None}
    for location, fields in lines:
        matches: set[int | None] = {None} if len(fields) == 2 else set()
        if len(fields) == 3:
            matches = {index for index in (0, 2) if fields[index].lower() in _LABELS}
        if not (candidates := candidates & matches):
            expected = "the format of the earlier lines" if matches else _FORMATS
            raise ValueError(f"{location}: expected {expected}, got {' '.join(fields)[:120]!r}")
    return 2 if 2 in candidates else candidates.pop()


class _IdResolver:
    """Maps an ID of a trial list to its files."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise NotADirectoryError(f"{root}: no such directory")
        self._root = root
        self._utterances = read_kaldi_utterances(root) if is_kaldi_directory(root) else {}
        self._speakers: dict[str, list[AudioFile]] = defaultdict(list)
        if self._utterances and (root / "utt2spk").exists():
            for record in read_kaldi_records(root):
                self._speakers[record.subject].append(record.source)

    def resolve_id(self, location: str, identifier: str) -> tuple[AudioFile, ...]:
        if identifier in self._utterances:
            return (self._utterances[identifier].source,)
        if identifier in self._speakers:
            return tuple(self._speakers[identifier])
        path = self._root / identifier
        # VoxCeleb 2 is distributed as M4A, and its lists name the files as WAV.
        for candidate in [path, *([path.with_suffix(".m4a")] if path.suffix == ".wav" else [])]:
            if candidate.is_file():
                return (candidate,)
        kind = "an utterance, a speaker or a file" if self._utterances else "a file"
        raise FileNotFoundError(f"{location}: {identifier!r} is not {kind} in {self._root}")
