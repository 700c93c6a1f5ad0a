"""One warning that names the neural recipe, where the robust one meets material that is hard."""

import warnings
from collections.abc import Sequence
from weakref import WeakSet

import numpy as np

from mmcore.backends.gmm_ubm.encoder import SupervectorEncoder
from mmcore.backends.templates import Embedding
from mmcore.recognizer.background import ModalityBackground

_MAX_TELEPHONE_MEL_BANDWIDTH = 1.6
_MIN_SNR = 5.0  # dB
_MIN_SNR_DURATION = 1.0  # seconds. A shorter clip has too few pauses to measure its noise.
_MIN_SUBJECTS, _MAX_SUBJECTS = 3, 20
_MIN_MEDIAN_LLR = 1.0  # nats

_HINTED_SCORERS: WeakSet[object] = WeakSet()


def describe_hard_probe(background: ModalityBackground, embedding: Embedding) -> str | None:
    """Return what makes a recording hard for the robust voice encoder, if anything does."""
    if not isinstance(background.backend.encoder, SupervectorEncoder):
        return None
    snr, (duration, mel_bandwidth) = embedding.quality[0], np.exp(embedding.quality[1:3])
    if mel_bandwidth < _MAX_TELEPHONE_MEL_BANDWIDTH:
        return "telephone speech"
    return "speech in loud noise" if snr < _MIN_SNR and duration > _MIN_SNR_DURATION else None


def has_inconsistent_samples(
    background: ModalityBackground, subjects: Sequence[Sequence[Embedding]]
) -> bool:
    """Return whether a subject's first sample typically fails to match their other samples."""
    repeated = [samples for samples in subjects if len(samples) > 1][:_MAX_SUBJECTS]
    if len(repeated) < _MIN_SUBJECTS or hasattr(background.backend.encoder, "source"):
        return False
    llrs = [
        background.compute_llrs(
            background.build_gallery([background.enroll_subject(rest)]), [first]
        )
        for first, *rest in repeated
    ]
    return bool(np.median(llrs) < _MIN_MEDIAN_LLR)


def suggest_neural_recipe(material: str, *scorers: object) -> None:
    """Warn about `material`, unless that was done for one of a recognizer's `scorers`."""
    if _HINTED_SCORERS.isdisjoint(scorers):
        _HINTED_SCORERS.update(scorers)
        warnings.warn(
            f"the neural recipe is more accurate on {material}: "
            "install mmcore with its 'neural' extra, and enroll with --recipe neural",
            stacklevel=2,
        )
