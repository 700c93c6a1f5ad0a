"""Where an encoder's embeddings come from, and the identity that a model file records of it."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array
from mmcore.backends.pretrained.networks import FaceNetwork, VoiceNetwork
from mmcore.backends.pretrained.runtime import load_network
from mmcore.backends.pretrained.store import (
    MODELS,
    compute_sha256,
    fetch_model,
    get_model_directory,
)
from mmcore.features.face.detection import Face

EncoderArgument: TypeAlias = str | os.PathLike[str] | Callable[..., Any]
Modality: TypeAlias = Literal["voice", "face"]

# Relative to the fingerprint's length. Rounding on another CPU or device stays far below this.
_FINGERPRINT_TOLERANCE = 0.01
_NETWORK_CLASSES: dict[str, Any] = {"voice": VoiceNetwork, "face": FaceNetwork}


@cache
def _get_call_lock(process_id: int) -> Any:
    """Return the lock around users' callables, which need not be thread-safe."""
    return threading.RLock()


def list_model_names(modality: Modality) -> list[str]:
    """Return the names of the pretrained encoders of `modality`."""
    return [name for name, model in MODELS.items() if model.task == f"{modality} embedding"]


def check_encoder_argument(encoder: object, modality: Modality) -> None:
    """Raise ValueError unless `encoder` is a callable, a model's name or the path of a file."""
    names = list_model_names(modality)
    if callable(encoder) or (isinstance(encoder, str) and encoder in names):
        return
    if not isinstance(encoder, str | os.PathLike) or not Path(encoder).is_file():
        raise ValueError(
            f"{modality}_encoder must be {', '.join(map(repr, names))}, the path of an existing "
            f"ONNX file or a callable, not {encoder!r}"
        )


@dataclass(frozen=True, eq=False)
class EncoderSource:
    """A pretrained model, an ONNX file or a callable that maps one sample to a vector.

    Attributes
    ----------
    modality : {"voice", "face"}
    kind : {"model", "file", "callable"}
    name : str
        The model's name, the file's absolute path, or the callable's qualified name.
    sha256 : str or None
        Of the ONNX file. It is None for a callable, and in a shipped background.
    fingerprint : float32 ndarray of shape (n_features,) or None
        The embedding of a fixed synthetic input, which identifies a callable, and a network in any
        export. It is None for a callable that refuses that input or is not deterministic.
    function : callable or None
        It is not stored, so a loaded source has none until `bind_encoder`.
    """

    modality: Modality
    kind: Literal["model", "file", "callable"]
    name: str
    sha256: str | None
    fingerprint: Array | None
    function: Callable[..., Any] | None = None

    @classmethod
    def from_argument(cls, encoder: EncoderArgument, modality: Modality) -> Self:
        """Identify `encoder`. This loads a network, and downloads a model on its first use."""
        check_encoder_argument(encoder, modality)
        if callable(encoder):
            name = getattr(encoder, "__qualname__", type(encoder).__qualname__)
            source = cls(modality, "callable", name, None, None, encoder)
        elif isinstance(encoder, str) and encoder in MODELS:
            source = cls(
                modality, "model", encoder, compute_sha256(fetch_model(MODELS[encoder])), None
            )
        else:
            path = Path(encoder).absolute()
            source = cls(modality, "file", str(path), compute_sha256(path), None)
        return replace(source, fingerprint=source._compute_fingerprint())

    def bind_encoder(self, encoder: EncoderArgument | None) -> Self:
        """Return this source with `encoder`, which must be the same one, or else with its own."""
        if encoder is None:
            if self.kind == "callable":
                self.load_function()
            else:
                self._find_file()
            return self
        other = self.from_argument(encoder, self.modality)
        if not self.is_same(other):
            raise ValueError(
                f"the model was made with the {self.modality} encoder {self.name}, and the given "
                f"{self.modality}_encoder ({other.name}) is a different one"
            )
        return replace(other, fingerprint=self.fingerprint)

    def is_same(self, other: "EncoderSource") -> bool:
        """Compare the files, or else the fingerprints, or where neither has one, the names."""
        if self.sha256 is not None and self.sha256 == other.sha256:
            return True
        if self.fingerprint is None or other.fingerprint is None:
            return self.fingerprint is other.fingerprint and self.name == other.name
        return _are_close(self.fingerprint, other.fingerprint)

    def load_function(self) -> Any:
        """Return the callable, or a `VoiceNetwork` or `FaceNetwork`."""
        if self.kind != "callable":
            return _NETWORK_CLASSES[self.modality](load_network(self._path))
        if self.function is None:
            raise ValueError(
                f"the model was made with the Python callable {self.name}, which is not stored: "
                f"pass it again, as mmcore.load(path, {self.modality}_encoder=...)"
            )
        return self.function

    def compute_embedding(self, *arguments: object) -> Array:
        """Call the encoder, and return `normalize_embedding` of its result."""
        function = self.load_function()
        if self.kind != "callable":
            return self.normalize_embedding(function(*arguments))
        with _get_call_lock(os.getpid()):
            return self.normalize_embedding(function(*arguments))

    def normalize_embedding(self, result: Any) -> Array:
        """Return an encoder's `result` as a float32 unit vector, or raise ValueError."""
        prefix = f"the {self.modality} encoder {self.name} must return"
        try:
            vector = np.squeeze(np.asarray(result, dtype=np.float64))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix} numbers, not a {type(result).__name__}") from error
        if vector.ndim != 1 or not vector.size:
            actual = "None" if result is None else f"the shape {np.shape(result)}"
            raise ValueError(f"{prefix} one vector of 2 or more numbers, not {actual}")
        if self.fingerprint is not None and len(vector) != len(self.fingerprint):
            raise ValueError(f"{prefix} {len(self.fingerprint)} numbers, not {len(vector)}")
        if not 0 < (norm := np.linalg.norm(vector)) < np.inf:
            raise ValueError(f"{prefix} a finite, nonzero vector, not one of length {norm}")
        return np.asarray(vector / norm, dtype=np.float32)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the verified path, so that another process or computer verifies its own file."""
        return {name: value for name, value in vars(self).items() if name != "_path"}

    @cached_property
    def _path(self) -> Path:
        return self._find_file()

    def _find_file(self) -> Path:
        path = fetch_model(MODELS[self.name]) if self.kind == "model" else Path(self.name)
        if not path.is_file() and (directory := get_model_directory()):
            moved_path = directory / PureWindowsPath(self.name).name  # It takes both separators.
            path = moved_path if moved_path.is_file() else path
        remedy = f"put the original in MMCORE_MODELS, or pass it to load as {self.modality}_encoder"
        if not path.is_file():
            raise FileNotFoundError(f"the {self.modality} encoder {path} is missing: {remedy}")
        if compute_sha256(path) != self.sha256:
            raise ValueError(
                f"{path} is not the {self.modality} encoder that the model was made with "
                f"(SHA-256 {self.sha256}): {remedy}"
            )
        return path

    def _compute_fingerprint(self) -> Array | None:
        create_input = _create_voice_input if self.modality == "voice" else _create_face_input
        if self.kind != "callable":
            return self.compute_embedding(*create_input())
        try:
            first, second = (self.compute_embedding(*create_input()) for _ in range(2))
        except Exception:  # A callable may refuse an input that is no real voice or face.
            return None
        return first if _are_close(first, second) else None


def _are_close(first: Array, second: Array) -> bool:
    is_comparable = first.shape == second.shape
    return is_comparable and bool(np.linalg.norm(first - second) < _FINGERPRINT_TOLERANCE)


def _create_voice_input() -> tuple[Array, int]:
    """Return 200 frames of a gliding, pulsing harmonic tone over a sweep.

    Model files hold its embedding, so it must never change.
    """
    sample_rate = 16_000
    times = np.arange(32_240) / sample_rate
    phases = 2 * np.pi * 130 * times + 20 * np.sin(2 * np.pi * times)
    harmonics = np.arange(1, 51)[:, None]
    gains = (1.1 + np.sin(0.7 * harmonics + 19 * times)) / harmonics
    samples = 0.05 * (gains * np.sin(harmonics * phases)).sum(axis=0) * np.sin(7 * times) ** 2
    return (samples + 0.005 * np.sin(2e6 * times**2)).astype(np.float32), sample_rate


def _create_face_input() -> tuple[Array, Face]:
    """Return a drawing of a face: an oval with a dark spot at each landmark.

    Model files hold its embedding, so it must never change.
    """
    y, x = np.mgrid[:200, :200] + 0.5
    landmarks = np.array([[82, 87.5], [118, 87.5], [100, 110], [85, 126], [115, 126]])
    spots = sum(np.exp(-((x - u) ** 2 + 2 * (y - v) ** 2) / 60) for u, v in landmarks)
    oval = np.exp(-((((x - 100) / 48) ** 2 + ((y - 100) / 62) ** 2) ** 4))
    levels = (0.15 + 0.001 * x + 0.6 * oval) * (1 - 0.8 * spots)
    image = (levels[:, :, None] * [250, 200, 170]).astype(np.uint8)
    return image, Face((50.0, 50.0, 150.0, 150.0), landmarks, 1.0)
