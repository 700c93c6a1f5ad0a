"""Subject names in file and directory names, less what devices and file managers add to them."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mmcore.media.formats import get_media_kind

_SEPARATORS = " _.-"
_COPY_WORDS = "copy|kopie|kopia|kopi|copie|copia|cópia|копия|edited|bearbeitet|modifié|editado"
_COPY_PREFIX = re.compile(r"^(copy( \(\d+\))? of|kopie v[oa]n|copie de|c[oó]pia d[ei]) ", re.I)
_COPY_SUFFIX = re.compile(
    rf"""(
        [\s_\N{{EN DASH}}\N{{EM DASH}}-]+ ({_COPY_WORDS}) (\s?\d+ | \s?\(\d+\))?  # Explorer, Finder
        | [\s-]* (副本|のコピー|コピー|복사본) (\s?\d+ | \s?\(\d+\))?
        | \s* \( [^()]* \b({_COPY_WORDS}|conflict)\b [^()]* \) (\s?\(\d+\))?  # GNOME, Dropbox
        | \.sync-conflict-[\w-]+  # Syncthing
        | -(DESKTOP|LAPTOP)-[A-Z0-9]{{7,8}} (-\d+)?  # OneDrive
        | (?<=\d) ~\d+  # Android
    )$""",
    re.I | re.X,
)
# Browsers number a second download this way, and Windows numbers a batch of renamed files.
_COUNTER_AFTER_NUMBER = re.compile(r"(?<=\d)(\s?\(\d+\))+$")
_TRAILING_NUMBER = re.compile(r"[\s_.-]*(\d+|(\s?\(\d+\))+)$")
_TIMESTAMP = re.compile(
    r"""(?<!\d)
    ( (19|20)\d\d (?P<separator>[_.-]?) (0[1-9]|1[0-2]) (?P=separator) (0[1-9]|[12]\d|3[01])
    | \d\d? [.-] \d\d? [.-] (19|20)\d\d )
    ( (\s[^\W\d]{1,3}\s | [\sT_-])? [012]?\d [_.:h-]? [0-5]\d ([_.:m-]? [0-5]\d (\.?\d{3})?)?
      (\s?[AP]M\b | Z)? )?
    (?!\d)""",
    re.X,
)
_DEVICE_NAME = re.compile(
    r"""(^|(?<=[\s_.-]))
    ( (IMG|img|MVIMG|VID|MVI|MOV|PXL|DSC|DSCF|DSCN|CIMG|IMGP|PICT|GOPR|DJI|AUD|PTT|REC|WIN|ZOOM)
      [_-]? E? \d{3,} .*
    | ^P\d{7}$
    | ^(?i: WhatsApp\ (Image|Video|Audio|Ptt) | Screen\ ?(shot|recording) | (New\ )?Recording
        | Voice(\ Memo)? | Photo(\ on)? | Image | Video | Audio | Untitled | signal )
      ([\s_-]*[\d(].*)?$
    | ^(?i: [0-9a-f]{8} (-[0-9a-f]{4}){3} -[0-9a-f]{12} ) .* )""",
    re.X,
)
_RENAME_ADVICE = "rename the files, or give each subject a subdirectory"


def normalize_name(name: str) -> str:
    """Return a file name in Unicode NFC, with any bytes that are not UTF-8 escaped."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def compute_name_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case and in word separators."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def is_device_name(stem: str) -> bool:
    """Return whether a camera or a recorder generated `stem`, as in ``IMG_1234``."""
    return bool(_DEVICE_NAME.match(stem) or _TIMESTAMP.fullmatch(stem))


def get_original_stem(path: Path) -> str:
    """Return the stem of the file of which `path` may be a copy."""
    return _COUNTER_AFTER_NUMBER.sub("", _strip_copy_marks(path.stem))


def has_subject_name(path: Path) -> bool:
    """Return whether the name of `path` holds more than numbers and a device's prefix."""
    return bool(_parse_subject(_strip_copy_marks(path.stem)))


def parse_file_subjects(paths: Sequence[Path], directory_names: Sequence[str]) -> dict[Path, str]:
    """Return the subject of each top-level file, spelled as in `directory_names` if it is there.

    Raises
    ------
    ValueError
        If a name gives no subject, or if it is ambiguous whether two files are of one subject.
    """
    subjects: dict[Path, str] = {}
    counted_paths: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        if not has_subject_name(path):
            raise ValueError(
                f"{path}: the name gives no subject; name it like anna_1{path.suffix}, "
                "or give each subject a subdirectory"
            )
        stem, original_stem = _strip_copy_marks(path.stem), get_original_stem(path)
        if stem != original_stem and not _TIMESTAMP.search(stem):
            counted_paths[_parse_subject(original_stem)].append(path)
        else:
            subjects[path] = _parse_subject(original_stem)
    known_keys = set(map(compute_name_key, {*subjects.values(), *directory_names}))
    for subject, group in counted_paths.items():
        if compute_name_key(subject) in known_keys:
            subjects |= dict.fromkeys(group, subject)
        else:
            subjects |= _parse_renamed_batch(group, subject)
    subjects = _unify_spellings(subjects, directory_names)
    _check_extended_names(subjects)
    return {path: normalize_name(name) for path, name in subjects.items()}


def check_directory_names(directories: Iterable[Path]) -> None:
    """Raise ValueError if two subjects' directories differ only in case or by a copy mark."""
    by_key: dict[str, Path] = {}
    for directory in directories:
        other = by_key.setdefault(compute_name_key(normalize_name(directory.name)), directory)
        # One name in two Unicode forms is one subject.
        if normalize_name(other.name) != normalize_name(directory.name):
            raise _create_directory_error(other, directory)
    for directory in by_key.values():
        original_name = re.sub(
            r"\s?\(\d\d?\)$", "", _strip_copy_marks(normalize_name(directory.name))
        )
        if (other := by_key.get(compute_name_key(original_name), directory)) != directory:
            raise _create_directory_error(other, directory)


def _create_directory_error(first: Path, second: Path) -> ValueError:
    return ValueError(
        f"{first} and {second}: these may be one subject or two; merge the directories, or give "
        "them clearly different names"
    )


def _strip_copy_marks(name: str) -> str:
    """Remove the marks of copies, edits and sync conflicts, and a doubled media suffix."""
    name, previous = unicodedata.normalize("NFC", name).strip(), None
    while name != previous:
        previous = name
        name = Path(name).stem if get_media_kind(name) else name
        name = _COPY_PREFIX.sub("", _COPY_SUFFIX.sub("", name)) or name
    return name


def _parse_subject(stem: str) -> str:
    """Remove a device's name, a timestamp and a trailing number. The result may be empty."""
    if match := _DEVICE_NAME.search(stem) or _TIMESTAMP.search(stem):
        if prefix := stem[: match.start()].strip(_SEPARATORS + "("):
            return prefix
        stem = stem[match.end() :].lstrip(_SEPARATORS)
    return _TRAILING_NUMBER.sub("", stem).strip()


def _parse_renamed_batch(paths: Sequence[Path], shorter_subject: str) -> dict[Path, str]:
    """Parse names like ``p01 (1)`` and ``p01 (2)``, where no other file is of the subject ``p``."""
    subjects = {path: get_original_stem(path) for path in paths}
    stem_count = len({_strip_copy_marks(path.stem) for path in paths})
    if shorter_subject and stem_count == len(set(subjects.values())):
        raise ValueError(
            f"{paths[0]}: the subject may be {shorter_subject!r} or {subjects[paths[0]]!r}; "
            f"{_RENAME_ADVICE}"
        )
    return subjects


def _unify_spellings(
    subjects: Mapping[Path, str], preferred_names: Sequence[str]
) -> dict[Path, str]:
    """Give names of one key their most frequent spelling, and of equals the capitalized one."""
    counts = Counter(subjects.values())
    ranked = sorted(counts, key=lambda name: (counts[name], name.istitle(), name))
    spellings = {compute_name_key(name): name for name in (*ranked, *set(preferred_names))}
    return {path: spellings[compute_name_key(name)] for path, name in subjects.items()}


def _check_extended_names(subjects: Mapping[Path, str]) -> None:
    """Raise ValueError for ``Anna_1_small`` or ``Anna_beach`` beside ``Anna_2``.

    ``Anna Lee_1`` is another subject, and so is ``Anna Lee`` beside an unnumbered ``Anna``.
    """
    paths = {compute_name_key(name): path for path, name in subjects.items()}
    numbered_keys = {
        compute_name_key(name)
        for path, name in subjects.items()
        if compute_name_key(_strip_copy_marks(path.stem)) != compute_name_key(name)
    }
    for key, path in paths.items():
        for boundary in re.finditer(r"[ .(]+(?P<digit>\d)?|(?<!\d)(?=\d)", key):
            prefix = key[: boundary.start()]
            continues_with_digit = not boundary[0] or boundary["digit"]
            is_description = prefix in numbered_keys and key not in numbered_keys
            if prefix in paths and (continues_with_digit or is_description):
                raise ValueError(
                    f"{paths[prefix]} and {path}: these may be of one subject, or of "
                    f"{subjects[paths[prefix]]!r} and {subjects[path]!r}; {_RENAME_ADVICE}"
                )
