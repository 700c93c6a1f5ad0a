"""Score normalization."""

import numpy as np

from mmcore._types import Floats

# The prior variance has the weight of this many cohort scores.
_PRIOR_COUNT = 4


def apply_tnorm(scores: Floats, prior_variance: float) -> Floats:
    """Standardize each score by the mean and standard deviation of the others in its row (T-norm).

    This removes the shift and scale that noise, a channel or lighting gives all scores of a probe.

    Parameters
    ----------
    scores : ndarray of shape (n_probes, n_subjects)
        NaN is ignored, and stays NaN.
    prior_variance : float
        The typical variance of a row's non-target scores. Each row's own is shrunk toward it.
    """
    count = np.sum(~np.isnan(scores), axis=1, keepdims=True)
    centered = scores - np.nanmean(scores, axis=1, keepdims=True)
    deviations = centered * count / (count - 1)  # From the leave-one-out mean.
    scatter = np.maximum(np.nansum(centered**2, axis=1, keepdims=True) - centered * deviations, 0)
    std = np.sqrt((scatter + _PRIOR_COUNT * prior_variance) / (count - 2 + _PRIOR_COUNT))
    return np.asarray(deviations / std)
