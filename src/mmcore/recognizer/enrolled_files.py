"""Hashes of the enrolled files, which show when one is added twice or is about to be lost."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from mmcore._types import Array
from mmcore.recognizer.inputs import Record, is_path


def hash_record(record: Record) -> int | None:
    """Return a 64-bit hash of a file's subject, kind and content. None for an array or segment."""
    if not is_path(record.source.value):
        return None
    with Path(record.source.value).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return _hash_text(f"{digest} {record.source.kind} {record.subject}")


def _hash_text(text: str) -> int:
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


@dataclass(frozen=True, eq=False)
class EnrolledFiles:
    """One entry for each file in a gallery's templates, sorted by `file_hashes`.

    Attributes
    ----------
    file_hashes : int64 ndarray of shape (n_files,)
        From `hash_record`.
    subject_hashes : int64 ndarray of shape (n_files,)
    is_added : bool ndarray of shape (n_files,)
        Whether the file was enrolled by an edit, and not with the first corpus.
    """

    file_hashes: Array = field(default_factory=lambda: np.empty(0, np.int64))
    subject_hashes: Array = field(default_factory=lambda: np.empty(0, np.int64))
    is_added: Array = field(default_factory=lambda: np.empty(0, bool))

    def select_new_records(self, records: Sequence[Record]) -> list[bool]:
        """Return whether each record is neither enrolled nor a copy of an earlier one."""
        seen, is_new = set(self.file_hashes.tolist()), []
        for file_hash in map(hash_record, records):
            is_new.append(file_hash is None or file_hash not in seen)
            seen.add(file_hash)
        return is_new

    def add_records(self, records: Iterable[Record], *, is_added: bool) -> Self:
        """Return a copy that also has the files among `records`."""
        pairs = [(h, _hash_text(r.subject)) for r in records if (h := hash_record(r)) is not None]
        file_hashes, subject_hashes = np.array(pairs, np.int64).reshape(-1, 2).T
        file_hashes, indices = np.unique(
            np.append(self.file_hashes, file_hashes), return_index=True
        )
        return type(self)(
            file_hashes,
            np.append(self.subject_hashes, subject_hashes)[indices],
            np.append(self.is_added, np.full(len(pairs), is_added))[indices],
        )

    def remove_subject(self, name: str) -> Self:
        """Return a copy without the files of `name`."""
        mask = self.subject_hashes != _hash_text(name)
        return type(self)(self.file_hashes[mask], self.subject_hashes[mask], self.is_added[mask])

    def find_incomplete_subjects(self, records: Sequence[Record]) -> list[str]:
        """Return the subjects of `records` that have an added file which `records` lacks."""
        edited = set(self.subject_hashes[self.is_added].tolist())
        records = [record for record in records if _hash_text(record.subject) in edited]
        present = type(self)().add_records(records, is_added=False).file_hashes
        is_lost = self.is_added & ~np.isin(self.file_hashes, present)
        incomplete = set(self.subject_hashes[is_lost].tolist())
        return sorted({r.subject for r in records if _hash_text(r.subject) in incomplete})
