"""The backgrounds inside the package."""

from functools import cache
from pathlib import Path

from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.sources import Modality
from mmcore.serialization.models import load

SHIPPED_DIRECTORY = Path(__file__).with_name("backgrounds")


@cache
def load_shipped_background(name: str, modality: Modality) -> ModalityBackground:
    """Read ``backgrounds/<name>-<modality>.npz`` in the package, once in each process."""
    path = SHIPPED_DIRECTORY / f"{name}-{modality}.npz"
    background: ModalityBackground = load(path, check_encoders=False)
    return background
