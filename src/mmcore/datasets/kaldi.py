"""Kaldi data directories: ``wav.scp``, and optionally ``utt2spk`` and ``segments``."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mmcore.datasets.records import AudioFile, AudioSegment, MediaRecord

_ARCHIVE_OFFSET = re.compile(r"\.ark:\d+$")


class KaldiUtterance(NamedTuple):
    """An utterance's audio, and its recording's ID if it is a segment."""

    source: AudioFile
    recording_id: str | None


def is_kaldi_directory(directory: Path) -> bool:
    """Return whether `directory` has a ``wav.scp``."""
    return (directory / "wav.scp").is_file()


def read_text_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location (``path:number``) and the stripped text of each line that is not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip():
            yield f"{path}:{number}", line


def read_kaldi_utterances(directory: Path) -> dict[str, KaldiUtterance]:
    """Return the utterances by ID. A command in ``wav.scp`` is an error, and is never run."""
    recordings = {
        recording_id: _resolve_audio_path(location, value, directory)
        for recording_id, (location, value) in _read_table(directory / "wav.scp").items()
    }
    if not (directory / "segments").exists():
        return {key: KaldiUtterance(path, None) for key, path in recordings.items()}
    return {
        utterance_id: _parse_segment(location, value, recordings)
        for utterance_id, (location, value) in _read_table(directory / "segments").items()
    }


def read_kaldi_records(directory: Path) -> list[MediaRecord[AudioFile]]:
    """Return the utterances with their speakers. Segments of one recording share a session."""
    utterances, speakers_path = read_kaldi_utterances(directory), directory / "utt2spk"
    speakers = _read_table(speakers_path)
    for utterance_id, (location, speaker) in speakers.items():
        if len(speaker.split()) > 1:
            raise ValueError(f"{location}: expected an utterance ID and one speaker ID")
        if utterance_id not in utterances:
            raise ValueError(f"{location}: {utterance_id!r} is not in wav.scp or segments")
    if unlabeled_ids := utterances.keys() - speakers.keys():
        raise ValueError(f"{speakers_path}: the utterance {min(unlabeled_ids)!r} has no speaker")
    return [
        MediaRecord(speakers[utterance_id][1], utterance.recording_id, utterance.source)
        for utterance_id, utterance in sorted(utterances.items())
    ]


def _read_table(path: Path) -> dict[str, tuple[str, str]]:
    """Return the location and the rest of each line, by its first field."""
    table: dict[str, tuple[str, str]] = {}
    for location, line in read_text_lines(path):
        key, *rest = line.split(maxsplit=1)
        if not rest:
            raise ValueError(f"{location}: expected an ID and a value, got {line[:80]!r}")
        if key in table:
            raise ValueError(f"{location}: the ID {key!r} is repeated from {table[key][0]}")
        table[key] = location, rest[0]
    if not table:
        raise ValueError(f"{path}: the file is empty")
    return table


def _resolve_audio_path(location: str, value: str, directory: Path) -> Path:
    """Resolve a relative path against the working directory, as Kaldi does, or `directory`."""
    if value.endswith("|") or value.startswith("|"):
        raise ValueError(
            f"{location}: {value[:80]!r} is a command, and mmcore never runs one; list the audio "
            "file itself, which may be FLAC, SPHERE, MP3 or M4A"
        )
    if value == "-" or _ARCHIVE_OFFSET.search(value):
        raise ValueError(f"{location}: expected an audio file, not a stream or an archive: {value}")
    for path in (Path(value), directory / value):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{location}: no such file: {value}")


def _parse_segment(location: str, value: str, recordings: dict[str, Path]) -> KaldiUtterance:
    recording_id, *times = value.split()
    if recording_id not in recordings:
        raise ValueError(f"{location}: the recording {recording_id!r} is not in wav.scp")
    if len(times) == 3:
        raise ValueError(f"{location}: a channel field is not supported; use one file per channel")
    try:
        start, end = map(float, times)
    except ValueError:
        raise ValueError(f"{location}: expected a start and an end in seconds: {value}") from None
    end = math.inf if end == -1 else end  # Kaldi's notation for the end of the file.
    if not 0 <= start < end:
        raise ValueError(f"{location}: expected 0 <= start < end, got {start:g} and {end:g}")
    return KaldiUtterance(AudioSegment(recordings[recording_id], start, end), recording_id)
