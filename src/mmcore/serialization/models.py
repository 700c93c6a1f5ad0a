"""Saving and loading of fitted models."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmcore._types import Array
from mmcore.serialization.archive import (
    check_output_path,
    read_archive,
    remove_temporary_files,
    write_archive,
)
from mmcore.serialization.schema import SCHEMA, find_stored_name, import_object

_MODEL_NAMES = [name for name, schema in SCHEMA.items() if schema.is_model]
# Whoever may edit the model must be able to open its lock file, which holds no data.
_LOCK_FILE_MODE = 0o666
# What constructors and validators raise for a tree with wrong types or values.
_DECODE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


class _EncoderMismatchError(Exception):
    """A valid file was loaded without its encoder, or with another one."""


def save(model: object, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, at exactly `path`.

    The file is replaced atomically, so a save that fails or is killed leaves the old one intact.
    An existing file keeps its permissions. A new `Recognizer` file is accessible only to its owner.

    Parameters
    ----------
    model : estimator, Recognizer or Calibration
        Of at most 4 GiB. A `random_state` that is a generator is saved as None.
    path : path

    Raises
    ------
    OSError
        If `path` cannot be written, or is a read-only file.
    """
    stored_name = find_stored_name(model)
    if stored_name is None or stored_name not in _MODEL_NAMES:
        expected, actual = ", ".join(_MODEL_NAMES), type(model).__name__
        raise TypeError(f"save takes a model ({expected}) and a path, not a {actual}")
    arrays: list[Array] = []
    tree = _encode_value(model, arrays)
    write_archive(path, tree, arrays, owner_only=SCHEMA[stored_name].is_biometric)


def load(
    path: str | os.PathLike[str],
    *,
    voice_encoder: Any = None,
    face_encoder: Any = None,
    check_encoders: bool = True,
) -> Any:
    """Read a model that `save` wrote. Nothing in the file is unpickled or executed.

    Parameters
    ----------
    path : path
    voice_encoder, face_encoder : callable or path, optional
        A recognizer's own encoders. Callables are not stored, so they must be passed again.
    check_encoders : bool
        With False, the encoders need not be available, which suffices to list or remove subjects.

    Returns
    -------
    estimator, Recognizer or Calibration

    Raises
    ------
    ValueError
        If the file is not a model, is damaged or inconsistent, is over 4 GiB or is from a newer
        version.
    """
    tree, arrays = read_archive(path)
    encoders = {"voice_encoder": voice_encoder, "face_encoder": face_encoder}
    given = {key: value for key, value in encoders.items() if value is not None}
    decoder = _TreeDecoder(arrays, given, check_encoders or bool(given))
    try:
        model = decoder.decode_value(tree)
        if find_stored_name(model) not in _MODEL_NAMES:
            raise ValueError("it holds no model")
    except _EncoderMismatchError as error:
        raise ValueError(f"{path}: {error}") from error
    except _DECODE_ERRORS as error:
        raise ValueError(f"{path}: the model file is malformed ({error})") from error
    unused = decoder.encoders.keys() - decoder.used_encoders
    if unused := unused - set(getattr(model, "_open_encoder_arguments", ())):
        raise ValueError(f"{path}: the model was not made with a {min(unused)}, so it takes none")
    return model


@contextmanager
def lock_model(path: str | os.PathLike[str]) -> Iterator[None]:
    """Exclude other threads and processes that lock `path`, which need not exist yet.

    This waits for the lock, and is not reentrant. The lock is an empty hidden file beside the
    model, since saving replaces the model's own file. The system releases it if the process dies.
    Any temporary files of killed saves to `path` are deleted.
    """
    from filelock import FileLock  # Slow to import.

    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():  # FileLock would create it.
        raise FileNotFoundError(f"{path}: cannot lock the model: no such directory")
    lock = FileLock(target.with_name(f".{target.name}.lock"), mode=_LOCK_FILE_MODE)
    try:
        lock.acquire()
    except OSError as error:
        raise type(error)(f"{path}: cannot lock the model: {error.strerror or error}") from error
    try:
        remove_temporary_files(target)
        yield
    finally:
        lock.release()


@contextmanager
def edit_model(path: str | os.PathLike[str], **encoders: Any) -> Iterator[Any]:
    """Lock and load a model, yield it, and save it unless the block raises.

    Concurrent edits run one after another, so none is lost. Readers need no lock.

    Parameters
    ----------
    path : path
    **encoders
        As in `load`.
    """
    Path(path).stat()  # A mistyped path must leave no lock file.
    check_output_path(path)
    with lock_model(path):
        model = load(path, **encoders)
        yield model
        save(model, path)


def _encode_value(value: Any, arrays: list[Array]) -> Any:
    """Return `value` as a JSON tree, appending its arrays to `arrays`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    if isinstance(value, list | tuple):
        items = [_encode_value(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if stored_name := find_stored_name(value):
        return _encode_instance(value, stored_name, arrays)
    if not np.ndim(value) and not isinstance(value, np.ndarray):
        raise ValueError(f"the model holds a {type(value).__name__}, which cannot be saved")
    array = np.asarray(value)
    if array.dtype.hasobject:
        return {"objects": _encode_value(array.tolist(), arrays)}
    arrays.append(array)
    return {"array": len(arrays) - 1}


def _encode_instance(instance: Any, stored_name: str, arrays: list[Array]) -> dict[str, Any]:
    schema = SCHEMA[stored_name]
    if schema.state:
        instance._check_fitted()
    state = {name: value for name, value in vars(instance).items() if _is_fitted_attribute(name)}
    arguments = {key: getattr(instance, name) for key, name in schema.arguments.items()}
    for key in schema.encoder_arguments:
        is_path = isinstance(arguments[key], str | os.PathLike)
        arguments[key] = os.fspath(arguments[key]) if is_path else None
    stored_keys = {name: key for key, name in schema.state.items()}
    return {
        "class": stored_name,
        "arguments": {key: _encode_value(value, arrays) for key, value in arguments.items()},
        "state": {
            stored_keys.get(name, name): _encode_value(value, arrays)
            for name, value in state.items()
            if name not in schema.transient
        },
    }


@dataclass
class _TreeDecoder:
    """Builds and validates the values of one file, with the `encoders` that `load` was given."""

    arrays: list[Array]
    encoders: dict[str, Any]
    check_encoders: bool
    used_encoders: set[str] = field(default_factory=set)

    def decode_value(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode_value(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        match tree:
            case {"tuple": list(items)}:
                return tuple(self.decode_value(items))
            case {"objects": list(items)}:
                return np.array(self.decode_value(items), dtype=object)
            case {"array": int(index)}:
                return self.arrays[index]
            case {"class": str(stored_name), "arguments": dict(arguments), "state": dict(state)}:
                return self._decode_instance(stored_name, arguments, state)
        raise ValueError(f"an entry has the unknown keys {list(tree)}")

    def _decode_instance(
        self, stored_name: str, arguments: Mapping[str, Any], state: Mapping[str, Any]
    ) -> Any:
        if stored_name not in SCHEMA or not all(map(_is_fitted_attribute, state)):
            raise ValueError(f"{stored_name!r} with the state {list(state)} is not an mmcore model")
        schema = SCHEMA[stored_name]
        values = {key: self.decode_value(tree) for key, tree in arguments.items()}
        values |= {k: value for k, value in self.encoders.items() if k in schema.encoder_arguments}
        instance = import_object(schema.class_path)(
            **{schema.arguments[key]: value for key, value in values.items()}
        )
        attributes = {schema.state.get(k, k): self.decode_value(tree) for k, tree in state.items()}
        if schema.migration_path:
            attributes = import_object(schema.migration_path)(instance, attributes)
        vars(instance).update(attributes)
        schema.validate_instance(instance)
        if not (schema.binds_encoder and self.check_encoders):
            return instance
        self.used_encoders.add(keyword := f"{instance.modality}_encoder")
        try:
            return instance.bind_encoder(self.encoders.get(keyword))
        except ValueError as error:
            raise _EncoderMismatchError(error) from error


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")
