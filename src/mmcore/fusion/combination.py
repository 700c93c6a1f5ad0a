"""Score-level fusion: the weighted sum of log scores, and the sum of LLRs."""

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Floats
from mmcore.fusion.validation import as_log_scores, as_score_matrix


def fuse(audio_log_scores: ArrayLike, image_log_scores: ArrayLike, weight: float) -> Floats:
    """Return ``weight * audio + (1 - weight) * image``.

    A weight of zero removes its term, even where that term is minus infinity. Where one score is
    NaN, for a missing modality, the result is the other score at every weight.

    Parameters
    ----------
    audio_log_scores, image_log_scores : array-like of one shape
        Usually (n_probes, n_subjects).
    weight : float
        The weight of the audio scores, from 0 to 1.

    Returns
    -------
    ndarray of that shape
    """
    audio = as_log_scores(audio_log_scores, "audio_log_scores")
    image = as_log_scores(image_log_scores, "image_log_scores")
    if audio.shape != image.shape:
        raise ValueError(f"the scores must have one shape, not {audio.shape} and {image.shape}")
    if not 0 <= weight <= 1:
        raise ValueError(f"weight must be from 0 to 1, not {weight!r}")
    fused = sum(
        term_weight * term
        for term_weight, term in ((weight, audio), (1 - weight, image))
        if term_weight
    )
    return np.where(np.isnan(audio), image, np.where(np.isnan(image), audio, fused))


def combine(*llrs: ArrayLike) -> Floats:
    """Sum the log-likelihood ratios of independent systems, ignoring NaN.

    Parameters
    ----------
    *llrs : array-like of shape (n_probes, n_subjects)

    Returns
    -------
    ndarray of shape (n_probes, n_subjects)
        NaN only where every input is NaN.
    """
    terms = [as_score_matrix(llr, "llrs") for llr in llrs]
    if len(shapes := {term.shape for term in terms}) != 1:
        raise ValueError(f"llrs must be matrices of one shape, not of {sorted(shapes)}")
    return np.where(np.isnan(terms).all(axis=0), np.nan, np.nansum(terms, axis=0))
