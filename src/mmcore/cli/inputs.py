"""Loading and checking the model and the media files that a subcommand names."""

from collections.abc import Sequence
from pathlib import Path

from mmcore.datasets.files import check_regular_file
from mmcore.media.formats import get_media_kind
from mmcore.recognizer.recognizer import Recognizer
from mmcore.serialization.models import load


def check_recognizer(model: object, model_path: Path) -> Recognizer:
    """Return `model`, or raise ValueError if it is not a `Recognizer`."""
    if not isinstance(model, Recognizer):
        raise ValueError(f"{model_path}: expected a Recognizer, got a {type(model).__name__}")
    return model


def load_recognizer(model_path: Path, *, check_encoders: bool = True) -> Recognizer:
    """Load a model file that must hold a `Recognizer`."""
    return check_recognizer(load(model_path, check_encoders=check_encoders), model_path)


def group_media_paths(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Return `paths` by suffix, as the arguments `audio`, `image` and `video` of `identify`."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        check_regular_file(path)
        if (kind := get_media_kind(path)) is None:
            raise ValueError(f"{path}: the suffix is not that of a recording, image or video")
        groups.setdefault(kind, []).append(path)
    return groups
