"""The text of a decision, in which no subject's name can be taken for another outcome."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmcore.recognizer.results import Identification

IDENTIFIED, UNKNOWN, CONFLICT, ERROR = "identified", "unknown", "conflict", "error"
NO_SPEECH, NO_FACE, NO_SPEECH_OR_FACE = "no speech", "no face", "no speech or face"
NO_ANSWER = "(no answer)"
_RESERVED_TEXTS = {UNKNOWN, CONFLICT, ERROR, NO_SPEECH, NO_FACE, NO_SPEECH_OR_FACE, NO_ANSWER}


def get_status(result: "Identification") -> str:
    """Return the kind of decision: `IDENTIFIED` if it has a name, or else the reason for none."""
    if result.name is not None:
        return IDENTIFIED
    if result.conflict:
        return CONFLICT
    if result.ranking or not (result.no_speech or result.no_face):
        return UNKNOWN
    if result.no_speech:
        return NO_SPEECH_OR_FACE if result.no_face else NO_SPEECH
    return NO_FACE


def format_subject(name: str) -> str:
    """Return `name`, in double quotes if it could be read as a status."""
    text = name.strip().casefold()
    is_reserved = text in _RESERVED_TEXTS or text.partition(" (")[0] in _RESERVED_TEXTS
    return (
        json.dumps(name, ensure_ascii=False) if is_reserved or text.startswith(('"', "<")) else name
    )


def format_outcome(result: "Identification") -> str:
    """Return the name, or else the status."""
    return get_status(result) if result.name is None else format_subject(result.name)


def format_decision(result: "Identification") -> str:
    """Return the name or the status, and the probability if the decision has one."""
    text, probability = format_outcome(result), get_probability(result)
    return text if probability is None else f"{text} ({probability:.1%})"


def get_probability(result: "Identification") -> float | None:
    """Return the probability of the decision, or None if there was no speech or face to score."""
    return result.probability if get_status(result) in (IDENTIFIED, UNKNOWN, CONFLICT) else None
