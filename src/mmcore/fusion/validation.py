"""Validation of score arrays."""

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Floats
from mmcore._validation import as_numeric_array


def as_log_scores(values: ArrayLike, name: str) -> Floats:
    """Return `values` as float64. NaN and minus infinity are valid; plus infinity is not."""
    scores = as_numeric_array(values, name).astype(np.float64)
    if np.isposinf(scores).any():
        raise ValueError(f"{name} holds plus infinity")
    return scores


def as_score_matrix(
    values: ArrayLike, name: str, *, allow_negative_infinity: bool = False
) -> Floats:
    """Return `values` as a float64 matrix of shape (n_probes, n_subjects)."""
    scores = as_log_scores(values, name)
    if scores.ndim != 2 or not scores.shape[1]:
        raise ValueError(f"{name} must have shape (n_probes, n_subjects), not {scores.shape}")
    if not allow_negative_infinity and np.isneginf(scores).any():
        raise ValueError(f"{name} holds minus infinity: clip it to a finite floor")
    return scores
