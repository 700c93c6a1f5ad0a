"""The container of a model file: a ZIP of a JSON header, NPY arrays and a checksum."""

import hashlib
import io
import json
import os
import stat
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from mmcore._types import Array

FORMAT_VERSION = 2
MAX_BYTES = 2**32

_FORMAT_NAME = "mmcore-model"
_HEADER_MEMBER, _CHECKSUM_MEMBER = "model.json", "sha256"
_OWNER_ONLY_MODE, _DEFAULT_MODE = 0o600, 0o666
_SIZE_LIMIT_MESSAGE = f"the model is over the limit of {MAX_BYTES >> 30} GiB"
# What zipfile, json and NumPy raise for corrupt input.
_PARSE_ERRORS = (
    zipfile.BadZipFile,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _InvalidArchiveError(Exception):
    """A file cannot be loaded. The message is written for users."""


def check_output_path(path: str | os.PathLike[str]) -> None:
    """Raise an OSError that names `path` if a model could not be saved there.

    This writes and removes a temporary file beside `path`, and leaves `path` itself unchanged.
    """
    with _create_temporary_file(path, _OWNER_ONLY_MODE, is_test_write=True) as (file, _):
        file.write(bytes(io.DEFAULT_BUFFER_SIZE))  # A full disk may still accept an empty file.
        _flush_to_disk(file)


def write_archive(
    path: str | os.PathLike[str], tree: Any, arrays: Sequence[Array], *, owner_only: bool = False
) -> None:
    """Write a JSON tree and its arrays atomically. Equal inputs give identical bytes.

    An existing file keeps its permissions. With `owner_only`, a new one has mode 0o600.
    """
    if sum(array.nbytes for array in arrays) > MAX_BYTES:
        raise ValueError(f"{path}: {_SIZE_LIMIT_MESSAGE}")
    header = {
        "format": _FORMAT_NAME,
        "version": FORMAT_VERSION,
        "arrays": len(arrays),
        "model": tree,
    }
    digest = hashlib.sha256()
    mode = _OWNER_ONLY_MODE if owner_only else _DEFAULT_MODE
    with _create_temporary_file(path, mode) as (file, target):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in _serialize_members(header, arrays):
                archive.writestr(zipfile.ZipInfo(name), content)
                digest.update(content)
            archive.writestr(zipfile.ZipInfo(_CHECKSUM_MEMBER), digest.hexdigest())
        if file.tell() > MAX_BYTES:
            raise ValueError(f"{path}: {_SIZE_LIMIT_MESSAGE}")
        _flush_to_disk(file)
        file.close()  # Windows cannot rename an open file.
        Path(file.name).replace(target)


def remove_temporary_files(target: Path) -> None:
    """Delete what killed saves to the resolved path `target` left, which may hold removed data."""
    for path in target.parent.glob(f"{_compute_temporary_prefix(target)}*.tmp"):
        with suppress(OSError):
            path.unlink()


def _compute_temporary_prefix(target: Path) -> str:
    # The name itself could exceed the file system's length limit.
    return f".mmcore-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"


def read_archive(path: str | os.PathLike[str]) -> tuple[Any, list[Array]]:
    """Return the tree and the arrays. No header can make this allocate more than the file holds."""
    with Path(path).open("rb") as file:
        try:
            return _parse_archive(file)
        except _InvalidArchiveError as error:
            raise ValueError(f"{path}: {error}") from None
        except _PARSE_ERRORS as error:
            raise ValueError(f"{path}: the model file is truncated or damaged") from error


def _serialize_members(
    header: dict[str, Any], arrays: Sequence[Array]
) -> Iterator[tuple[str, bytes]]:
    yield _HEADER_MEMBER, json.dumps(header).encode()
    for index, array in enumerate(arrays):
        content = io.BytesIO()
        npy.write_array(content, array, version=(1, 0), allow_pickle=False)
        yield f"{index}.npy", content.getvalue()


def _parse_archive(file: BinaryIO) -> tuple[Any, list[Array]]:
    size = os.fstat(file.fileno()).st_size
    if size > MAX_BYTES:
        raise _InvalidArchiveError(_SIZE_LIMIT_MESSAGE)
    if not size:
        raise _InvalidArchiveError("the file is empty")
    wrong_format_error = _InvalidArchiveError("this is not an mmcore model file")
    if file.read(2) != b"PK":
        raise wrong_format_error
    with zipfile.ZipFile(file) as archive:
        if _HEADER_MEMBER not in archive.namelist():
            raise wrong_format_error
        members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise _InvalidArchiveError(
                "the model file is damaged, or was repacked with compression"
            )
        if sum(max(member.file_size, member.compress_size) for member in members) > size:
            raise EOFError
        header = json.loads(content := archive.read(_HEADER_MEMBER))
        if not isinstance(header, dict) or header.get("format") != _FORMAT_NAME:
            raise wrong_format_error
        if header["version"] > FORMAT_VERSION:
            raise _InvalidArchiveError(
                f"the model is in format version {header['version']}, which is newer than this "
                f"mmcore's {FORMAT_VERSION}: upgrade mmcore"
            )
        digest = hashlib.sha256(content)
        contents = [archive.read(f"{index}.npy") for index in range(header["arrays"])]
        for content in contents:
            digest.update(content)
        if archive.read(_CHECKSUM_MEMBER) != digest.hexdigest().encode():
            raise _InvalidArchiveError(
                "the model file was changed or damaged: its checksum is wrong"
            )
    # Popping frees each member's bytes once its array exists.
    return header["model"], [_parse_array(contents.pop(0)) for _ in range(len(contents))]


def _parse_array(content: bytes) -> Array:
    """Parse an NPY file, allocating by its actual size and not by the shape in its header."""
    stream = io.BytesIO(content)
    npy.read_magic(stream)
    shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    values = np.frombuffer(content, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if fortran_order else "C").astype(
        dtype.newbyteorder("=")
    )


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _create_temporary_file(
    path: str | os.PathLike[str], new_file_mode: int, *, is_test_write: bool = False
) -> Iterator[tuple[BinaryIO, Path]]:
    """Yield a temporary file beside the resolved `path`, and that path. Remove the file on exit.

    The file has the permissions of the one at `path`, or else `new_file_mode` less the umask, and
    never wider ones. Any OSError, including one from the caller's block, is re-raised with `path`.
    """
    try:
        target = Path(os.path.realpath(path))
        target_status = _stat_writable_file(target)
        mode = new_file_mode if target_status is None else _OWNER_ONLY_MODE
        prefix = ".mmcore-" if is_test_write else _compute_temporary_prefix(target)
        temporary_path = target.with_name(f"{prefix}{os.urandom(8).hex()}.tmp")
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as file:
            try:
                if target_status is not None:
                    _copy_permissions(target_status, temporary_path)
                yield file, target
            finally:
                with suppress(OSError):  # On a full disk, closing repeats the failed write.
                    file.close()
                temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise type(error)(f"{path}: cannot save the model: {error.strerror or error}") from error


def _stat_writable_file(path: Path) -> os.stat_result | None:
    """Return the status of a writable regular file, or None if `path` does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError("this is a directory, not a regular file")
    if not stat.S_ISREG(status.st_mode):
        raise OSError("this is not a regular file")
    # A rename ignores the permissions of the file that it replaces, and root passes `os.access`.
    has_write_bit = status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    if not has_write_bit or not os.access(path, os.W_OK):
        raise PermissionError("the file is read-only")
    return status


def _copy_permissions(source_status: os.stat_result, path: Path) -> None:
    """Give `path` the source's mode and, where permitted, its owner and group."""
    mode, status = stat.S_IMODE(source_status.st_mode), path.stat()
    if status.st_gid != source_status.st_gid:
        try:
            os.chown(path, -1, source_status.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # These bits would apply to a different group.
    path.chmod(mode)
    if status.st_uid != source_status.st_uid:
        with suppress(OSError):
            os.chown(path, source_status.st_uid, -1)
