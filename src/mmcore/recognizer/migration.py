"""Conversion of a format 1 recognizer's fitted attributes to format 2."""

from typing import Any

from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.gallery import Gallery, JointScorers
from mmcore.recognizer.recipes import RECIPES
from mmcore.recognizer.recognizer import Recognizer
from mmcore.recognizer.validation import validate_gallery, validate_joint_scorers


def migrate_state(recognizer: Recognizer, state: dict[str, Any]) -> dict[str, Any]:
    """Move format 1's subjects and scorers into a `Gallery`. Return a later `state` as it is.

    A robust recognizer gains the shipped background, for added subjects and for diarization.
    """
    if "gallery_" in state:
        return state
    migrated = dict(state)
    joint = JointScorers(migrated.pop("people_"), migrated.pop("voice_"), migrated.pop("face_"))
    validate_joint_scorers(joint)
    gallery = Gallery(None, None, joint)
    if (recipe := RECIPES[recognizer.recipe]) is not None:
        gallery = Gallery.from_background(recipe.load_background(), joint)
        migrated["calibration_warning_"] = gallery.describe_calibration()
    validate_gallery(gallery)
    return migrated | {"gallery_": gallery, "config_": RecognizerConfig()}
