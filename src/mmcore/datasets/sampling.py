"""Deterministic subsampling."""

import numpy as np

from mmcore._types import Indices


def select_spaced_indices(count: int, max_count: int) -> Indices:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.intp)
