"""Finding the media files under a directory, and the duplicates among them."""

import errno
import hashlib
import mimetypes
import os
import re
import stat
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from mmcore.datasets.names import normalize_name
from mmcore.media.formats import get_media_kind

_SYSTEM_NAMES = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|@Recycle|@__thumb|#recycle|#snapshot|lost\+found"
    r"|\$RECYCLE\.BIN|System Volume Information|(Folder|AlbumArtSmall|AlbumArt_\{.*)\.jpg",
    re.DOTALL,
)
_ICLOUD_PLACEHOLDER = re.compile(r"\.(.+)\.icloud")
# Files that may hold a subject's media, so that skipping them deserves a warning.
_SKIP_CAUSES = {
    **dict.fromkeys(
        [".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".jxl", ".psd"],
        "the image format is not supported; export as JPEG",
    ),
    **dict.fromkeys(
        [".ape", ".dss", ".ds2", ".gsm", ".m4p", ".shn", ".silk", ".wv"],
        "the audio format is not supported; export as WAV",
    ),
    **dict.fromkeys([".7z", ".rar", ".tar", ".tgz", ".zip"], "archives are not opened"),
    **dict.fromkeys([".crdownload", ".part"], "the download is unfinished"),
    ".lnk": "Windows shortcuts are not followed",
    ".icloud": "not downloaded from iCloud",
}
_SAMPLE_BYTES = 4096
_MAX_LISTED_ITEMS = 5


def format_listing(items: Sequence[object]) -> str:
    """Join the first few `items` with commas, and count the rest."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(str, items[:_MAX_LISTED_ITEMS])) + suffix


def list_visible_children(directory: Path) -> list[Path]:
    """List a directory in a platform-independent order, without hidden and system entries."""
    children = (
        path
        for path in directory.iterdir()
        if not _SYSTEM_NAMES.fullmatch(path.name) or _is_media_placeholder(path)
    )
    return sorted(
        children, key=lambda path: (normalize_name(path.stem), path.suffix.lower(), path.name)
    )


def find_media_files(directory: Path) -> list[Path]:
    """List the recordings, images and videos under `directory`, by their suffixes.

    Symbolic links are followed, except those to an ancestor. A broken link or an unreadable
    directory is listed too, unless its suffix is that of another type of file:
    `check_regular_file` gives the error for it.

    Warns
    -----
    UserWarning
        For skipped files that may hold media, such as camera RAW files and archives.
    """
    paths, skipped_paths = [], defaultdict(list)
    for path in _walk_directory(directory, ()):
        if get_media_kind(path) or not (os.path.isfile(path) or mimetypes.guess_type(path.name)[0]):  # noqa: PTH113
            paths.append(path)
        elif cause := _SKIP_CAUSES.get(path.suffix.lower()):
            skipped_paths[cause].append(path)
    for cause, group in skipped_paths.items():
        warnings.warn(f"{format_listing(group)}: skipped ({cause})", stacklevel=2)
    return paths


def check_regular_file(path: Path) -> None:
    """Raise an error that names `path` if it is absent, a broken link, a pipe or a directory."""
    if path.is_symlink() and not path.exists():
        cause = f"broken symbolic link to {path.readlink()}"
        raise FileNotFoundError(errno.ENOENT, cause, str(path))
    if stat.S_ISDIR(mode := path.stat().st_mode):
        os.scandir(path).close()
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path}: not a regular file")


def map_identical_files(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each path to the first one with the same content. Empty files are all distinct.

    Only files of equal size are opened, and only those with equal middles are read whole.
    """
    originals = {path: path for path in paths}
    groups = [[path for path in originals if path.stat().st_size]]
    for compute_key in (os.path.getsize, _read_middle_bytes, _compute_digest):
        groups = [part for group in groups for part in _find_collisions(group, compute_key)]
    return originals | {path: group[0] for group in groups for path in group}


def _is_media_placeholder(path: Path) -> bool:
    match = _ICLOUD_PLACEHOLDER.fullmatch(path.name)
    return bool(match and get_media_kind(match[1]))


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    resolved = directory.resolve()
    if any(ancestor.is_relative_to(resolved) for ancestor in ancestors):
        return
    try:
        children = list_visible_children(directory)
    except PermissionError:
        if not ancestors:
            raise
        yield directory
        return
    for path in children:
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises PermissionError.)
            yield from _walk_directory(path, (*ancestors, resolved))
        else:
            yield path


def _find_collisions(
    paths: Iterable[Path], compute_key: Callable[[Path], Hashable]
) -> list[list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[compute_key(path)].append(path)
    return [group for group in groups.values() if len(group) > 1]


def _read_middle_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return file.read(_SAMPLE_BYTES)


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
