"""The pretrained models: where they are published, and their files on this computer."""

import hashlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

DIRECTORY_VARIABLE = "MMCORE_MODELS"


@dataclass(frozen=True)
class PretrainedModel:
    """One ONNX file on the Hugging Face hub. `sha256` is None where none is published."""

    name: str
    task: str
    repository: str
    filename: str
    sha256: str | None

    @property
    def url(self) -> str:
        """The address from which a browser can download the file."""
        return f"https://huggingface.co/{self.repository}/resolve/main/{self.filename}"


MODELS = {
    model.name: model
    for model in [
        PretrainedModel(
            "yunet",
            "face detection",
            "opencv/face_detection_yunet",
            "face_detection_yunet_2023mar.onnx",
            "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
        ),
        PretrainedModel(
            "sface",
            "face embedding",
            "opencv/face_recognition_sface",
            "face_recognition_sface_2021dec.onnx",
            "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
        ),
        PretrainedModel(
            "campplus",
            "voice embedding",
            "csukuangfj/speaker-embedding-models",
            "3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx",
            None,
        ),
    ]
}


def import_extra(module_name: str) -> Any:
    """Import a dependency of the ``neural`` extra, or raise ImportError with the remedy."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"the neural recipe needs {module_name}: run pip install '.[neural]' in mmcore's source"
        ) from error


def get_model_directory() -> Path | None:
    """Return the directory that ``MMCORE_MODELS`` names, or None to use the hub's cache."""
    directory = os.environ.get(DIRECTORY_VARIABLE)
    return Path(directory).expanduser() if directory else None


def find_model(model: PretrainedModel) -> Path | None:
    """Return the path of the model's local file, or None. This makes no network request."""
    if (directory := get_model_directory()) is not None:
        path = directory / model.filename
        return path if path.is_file() else None
    hub = import_extra("huggingface_hub")
    cached_path = hub.try_to_load_from_cache(model.repository, model.filename)
    return Path(cached_path) if isinstance(cached_path, str) else None


def fetch_model(model: PretrainedModel) -> Path:
    """Return the path of the model's verified file.

    It is downloaded on first use, unless ``MMCORE_MODELS`` is set.
    """
    if (path := find_model(model)) is None:
        if (directory := get_model_directory()) is None:
            return download_model(model)
        raise FileNotFoundError(
            f"the {model.task} model is not in {DIRECTORY_VARIABLE}: save {model.url} as "
            f"{directory / model.filename}, or run `mmcore models download {model.name}`"
        )
    if not has_published_checksum(model, path):
        raise ValueError(
            f"{path} is damaged or is not the {model.task} model (its SHA-256 is not "
            f"{model.sha256}): replace it with {model.url}, or run "
            f"`mmcore models download {model.name}`"
        )
    return path


def download_model(model: PretrainedModel) -> Path:
    """Download a missing or damaged model into ``MMCORE_MODELS``, or else the hub's cache."""
    path = find_model(model)
    if path is not None and has_published_checksum(model, path):
        return path
    if (directory := get_model_directory()) is None:
        return _download_file(model, force_download=path is not None)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as staging_directory:
        staged_path = _download_file(model, local_dir=staging_directory)
        return Path(shutil.move(staged_path, directory / model.filename))


def _download_file(model: PretrainedModel, **options: object) -> Path:
    hub = import_extra("huggingface_hub")
    try:
        path = Path(hub.hf_hub_download(model.repository, model.filename, **options))
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        directory = get_model_directory() or f"a directory, and set {DIRECTORY_VARIABLE} to it"
        raise OSError(
            f"cannot download the {model.task} model ({type(error).__name__}): "
            f"put {model.url} in {directory}"
        ) from error
    if not has_published_checksum(model, path):
        raise ValueError(f"the download of {model.url} does not have the SHA-256 {model.sha256}")
    return path


def has_published_checksum(model: PretrainedModel, path: Path) -> bool:
    """Return whether the file has the model's SHA-256, or the model has none."""
    return model.sha256 is None or compute_sha256(path) == model.sha256


def compute_sha256(path: Path) -> str:
    """Return a file's SHA-256 in hexadecimal. An unchanged file is read only once."""
    status = path.stat()
    return _hash_file(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=16)
def _hash_file(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
