"""Directories of labeled recordings, images and videos."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from mmcore.datasets.files import (
    check_regular_file,
    find_media_files,
    format_listing,
    list_visible_children,
    map_identical_files,
)
from mmcore.datasets.kaldi import is_kaldi_directory, read_kaldi_records
from mmcore.datasets.names import (
    check_directory_names,
    get_original_stem,
    has_subject_name,
    is_device_name,
    normalize_name,
    parse_file_subjects,
)
from mmcore.datasets.records import AudioFile, MediaRecord, Probe
from mmcore.media.formats import get_media_kind

_Record: TypeAlias = MediaRecord[Any]
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Corpus:
    """The files of a corpus, sorted by subject and then by path.

    Attributes
    ----------
    recordings, images, videos : tuple of MediaRecord
        A recording's source is an `AudioSegment` if a Kaldi ``segments`` file defines it.
    redundant : tuple of MediaRecord
        The files that were left out: identical copies, and the video parts of Live Photos.
    """

    recordings: tuple[MediaRecord[AudioFile], ...]
    images: tuple[MediaRecord[Path], ...]
    videos: tuple[MediaRecord[Path], ...] = ()
    redundant: tuple[MediaRecord[Path], ...] = ()

    @property
    def subjects(self) -> tuple[str, ...]:
        """The sorted names of the subjects that have a file."""
        records = self.recordings + self.images + self.videos
        return tuple(sorted({record.subject for record in records}))

    @property
    def probes(self) -> tuple[Probe, ...]:
        """The files paired into probes, sorted by subject. A video is a probe by itself."""
        groups = _group_records(self.recordings, self.images, lambda record: record.subject)
        probes = [
            _create_probe(subject, *pair)
            for subject, group in groups.items()
            for pair in _pair_records(*group)
        ]
        probes += [Probe(name, session, None, None, path) for name, session, path in self.videos]
        return tuple(sorted(probes, key=lambda probe: probe.subject))


def read_corpus(directory: str | os.PathLike[str], *, keep_renamed_copies: bool = False) -> Corpus:
    """List the recordings, images and videos in a directory, without decoding them.

    The subject is the subdirectory's name or, in a flat directory, the file's stem without its
    trailing number, timestamp and copy marks (``A11.jpg``, ``anna_2 copy.wav``). The
    subdirectories of a subject's directory are sessions. A recording and an image with the same
    stem and directory form one probe, and an unpaired file is a probe by itself. If none of a
    subject's stems match, each of their recordings is paired with each of their images. Hidden
    files and files of other types are ignored. A directory with a ``wav.scp`` is read as a Kaldi
    data directory.

    Parameters
    ----------
    directory : path
    keep_renamed_copies : bool
        A subject's identical files count once. With True, as for a test set, that applies only to
        files whose names are equal but for copy marks.

    Returns
    -------
    Corpus

    Raises
    ------
    OSError
        If the directory is missing, or holds a broken symbolic link.
    ValueError
        If it holds no media, or if the names leave a file's subject ambiguous.
    """
    root = Path(directory)
    if not root.exists():
        raise FileNotFoundError(f"{root}: no such directory")
    if not root.is_dir():
        raise NotADirectoryError(f"{root}: a corpus must be a directory, not a file")
    if is_kaldi_directory(root):
        return Corpus(tuple(sorted(read_kaldi_records(root), key=lambda r: r.subject)), ())
    paths = find_media_files(root)
    if not paths:
        raise ValueError(f"{root}: the directory holds no recordings, images or videos")
    for path in paths:
        check_regular_file(path)
    records = _label_files(root, _select_subject_files(root, paths))
    originals = map_identical_files(record.source for record in records)
    _check_distinct_subjects(records, originals)
    return _create_corpus(records, originals, keep_renamed_copies)


def read_subject_files(subject: str, paths: Sequence[Path]) -> Corpus:
    """List one subject's files and directories, as `read_corpus` does for a subject's directory."""
    records = []
    for path in dict.fromkeys(paths):
        files = find_media_files(path) if path.is_dir() else [path]
        if not files:
            raise ValueError(f"{path}: the directory holds no recordings, images or videos")
        for file in files:
            check_regular_file(file)
            if not get_media_kind(file):
                raise ValueError(f"{file}: the suffix is not that of a recording, image or video")
            session, *_ = [*map(normalize_name, file.relative_to(path).parts[:-1]), None]
            records.append(MediaRecord(subject, session, file))
    records = list({record.source: record for record in records}.values())
    return _create_corpus(records, map_identical_files(record.source for record in records))


def _create_corpus(
    records: Sequence[_Record], originals: Mapping[Path, Path], keep_renamed_copies: bool = False
) -> Corpus:
    """Sort `records` by subject and kind. `originals` is from `map_identical_files`."""
    redundant_paths = _find_copies(records, originals, keep_renamed_copies)
    redundant_paths |= _find_live_photo_videos(list(originals))
    kinds = defaultdict(list)
    for record in sorted(records, key=lambda record: record.subject):
        is_redundant = record.source in redundant_paths
        kinds[None if is_redundant else get_media_kind(record.source)].append(record)
    return Corpus(*(tuple(kinds[kind]) for kind in ("audio", "image", "video", None)))


def _select_subject_files(root: Path, paths: Sequence[Path]) -> list[Path]:
    """Drop the links that alias another entry of `root`, and unnamed files beside directories."""
    entries = defaultdict(list)
    for path in paths:
        entries[root / path.relative_to(root).parts[0]].append(path)
    for child in list_visible_children(root):
        if child.is_dir() and child not in entries:
            _warn(f"{child}: skipped, because it holds no recordings, images or videos")
    if links := [entry for entry in entries if entry.is_symlink()]:
        direct_entries = entries.keys() - set(links)
        targets = {path.resolve() for entry in direct_entries for path in entries[entry]}
        for link in links:
            if all(path.resolve() in targets for path in entries[link]):
                _warn(f"{link}: skipped, because it is a link to {link.readlink()} in the corpus")
                del entries[link]
    if directories := [entry for entry in entries if entry.is_dir()]:
        check_directory_names(directories)
        files = [entry for entry in entries if not entry.is_dir()]
        if unnamed_files := [path for path in files if not has_subject_name(path)]:
            _warn(f"{format_listing(unnamed_files)}: skipped, because not in a subject's directory")
        for path in unnamed_files:
            del entries[path]
        if named_file := next((path for path in files if path in entries), None):
            _warn(
                f"{root} mixes two layouts: {named_file.name} takes its subject from its name, "
                f"and {entries[directories[0]][0].relative_to(root)} from its directory"
            )
    return [path for group in entries.values() for path in group]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _label_files(root: Path, paths: Sequence[Path]) -> list[MediaRecord[Path]]:
    """Return the subject and the session that each path encodes, relative to `root`."""
    directory_names = [
        normalize_name(p.relative_to(root).parts[0]) for p in paths if p.parent != root
    ]
    file_subjects = parse_file_subjects([p for p in paths if p.parent == root], directory_names)
    records = []
    for path in paths:
        names = [normalize_name(part) for part in path.relative_to(root).parts[:-1]]
        subject, session, *_ = [*(names or [file_subjects[path]]), None]
        records.append(MediaRecord(str(subject), session, path))
    return records


def _check_distinct_subjects(records: Sequence[_Record], originals: Mapping[Path, Path]) -> None:
    """Raise ValueError if every file of one subject is also a file of another.

    Subjects may share some files, such as group photographs.
    """
    owners: dict[Path, dict[str, Path]] = defaultdict(dict)
    subject_files = defaultdict(list)
    for subject, _, path in records:
        owners[originals[path]].setdefault(subject, path)
        subject_files[subject].append(owners[originals[path]])
    for subject, files in subject_files.items():
        if others := set(files[0]).intersection(*files) - {subject}:
            other = min(others)
            raise ValueError(
                f"{files[0][subject]} and {files[0][other]}: every file of {subject!r} is "
                f"identical to one of {other!r}; remove the copies, or add files of that subject"
            )


def _find_copies(
    records: Sequence[_Record], originals: Mapping[Path, Path], keep_renamed_copies: bool
) -> set[Path]:
    """Return each subject's repeated files, except those that are paired with a new file."""
    groups = defaultdict(list)
    for subject, _, path in records:
        groups[subject, *_get_stem_key(path)].append(path)
    seen: set[tuple[str, str, Path]] = set()
    copies = set()
    # A copy's name is longer than the original's.
    for (subject, *_), paths in sorted(groups.items(), key=lambda item: len(item[1][0].stem)):
        stem = get_original_stem(paths[0]) if keep_renamed_copies else ""
        contents = {(subject, stem, originals[path]) for path in paths}
        if contents <= seen:
            copies.update(paths)
        seen |= contents
    if copies:
        _warn(f"{format_listing(sorted(copies))}: skipped, because identical to another file")
    return copies


def _find_live_photo_videos(paths: Sequence[Path]) -> set[Path]:
    """Return the clips that phones save beside photographs, whose sound may be anyone's."""
    images = {_get_stem_key(path): path for path in paths if get_media_kind(path) == "image"}
    videos = set()
    for path in paths:
        directory, stem = _get_stem_key(path)
        image = images.get((directory, stem.removesuffix("_hevc")))
        if image and path.suffix.lower() in (".mov", ".mp4"):
            is_apple_pair = (image.suffix.lower(), path.suffix.lower()) == (".heic", ".mov")
            if is_apple_pair or is_device_name(image.stem):
                videos.add(path)
    if videos:
        _warn(f"{format_listing(sorted(videos))}: skipped, because it is a Live Photo's video")
    return videos


def _get_stem_key(path: Path) -> tuple[Path, str]:
    return path.parent, normalize_name(path.stem).casefold()


def _group_records(
    recordings: Sequence[_Record], images: Sequence[_Record], get_key: Callable[[_Record], _Key]
) -> dict[_Key, tuple[list[_Record], list[_Record]]]:
    """Return the recordings and the images of each key."""
    groups: dict[_Key, tuple[list[_Record], list[_Record]]] = defaultdict(lambda: ([], []))
    for modality_index, records in enumerate((recordings, images)):
        for record in records:
            groups[get_key(record)][modality_index].append(record)
    return groups


def _pair_records(
    recordings: Sequence[_Record], images: Sequence[_Record]
) -> Iterator[tuple[_Record | None, _Record | None]]:
    """Pair one subject's recordings with their images, by stem or else by the original's stem."""
    if not recordings or not images:
        yield from zip_longest(recordings, images)
        return
    exact_groups = _group_records(recordings, images, lambda record: _get_stem_key(record.source))

    def get_pair_key(record: _Record) -> tuple[Path, str]:
        if all(exact_groups[key := _get_stem_key(record.source)]):
            return key
        return record.source.parent, get_original_stem(record.source).casefold()

    groups = _group_records(recordings, images, get_pair_key).values()
    if any(all(group) for group in groups):
        for group in groups:
            yield from zip_longest(*group)
    else:
        yield from product(recordings, images)


def _create_probe(subject: str, recording: _Record | None, image: _Record | None) -> Probe:
    sessions = {record.session for record in (recording, image) if record}
    return Probe(
        subject,
        sessions.pop() if len(sessions) == 1 else None,
        recording.source if recording else None,
        image.source if image else None,
    )
