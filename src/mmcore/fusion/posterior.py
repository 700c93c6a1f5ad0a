"""Open-set posterior probabilities from log-likelihood ratios."""

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Floats
from mmcore.fusion.validation import as_score_matrix


def posteriors(llr: ArrayLike, *, stranger_prior: float = 0.5) -> Floats:
    """Convert log-likelihood ratios to the posterior probability of each subject.

    Parameters
    ----------
    llr : array-like of shape (n_probes, n_subjects)
    stranger_prior : float
        The prior probability of an out-of-set probe, in [0, 1). The enrolled subjects have equal
        priors.

    Returns
    -------
    ndarray of shape (n_probes, n_subjects)
        One minus a row's sum is the out-of-set posterior. A row with a NaN is all NaN.
    """
    if not 0 <= stranger_prior < 1:
        raise ValueError(f"stranger_prior must be from 0 to below 1, not {stranger_prior!r}")
    llrs = as_score_matrix(llr, "llr", allow_negative_infinity=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        out_of_set_log_odds = np.log(llrs.shape[1] * stranger_prior / (1 - stranger_prior))
        log_normalizer = np.logaddexp.reduce(
            llrs, axis=1, keepdims=True, initial=out_of_set_log_odds
        )
        return np.asarray(np.exp(llrs - log_normalizer))
