"""The combined evidence of a probe's files, and the test of whether they show one subject."""

import numpy as np

from mmcore._types import Array, Floats

# The cost of the conflict test is quadratic in the number of files that it compares.
_MAX_CONFLICT_ROWS = 32
_MIN_FRACTION = 1e-15  # Below this, a difference from 1 is rounding error.


def pool_llrs(llrs: Floats, correlation: float) -> Floats:
    """Pool one modality's LLRs, (n_files, n_subjects), whose errors have a given `correlation`.

    The result is their mean times the effective number of independent files, or 0 for no file.
    """
    if not len(llrs):
        return np.zeros(llrs.shape[1])
    return np.asarray(llrs.sum(axis=0) / (1 + (len(llrs) - 1) * correlation))


def compute_mismatch_log_odds(first: Floats, second: Floats) -> float:
    """Return the log Bayes factor of two subjects against one, from two vectors of LLRs.

    A priori, each subject is out of set with probability 1/2. Two out-of-set subjects do not count,
    since "unknown" is right for them.
    """
    log_out_of_set, log_prior = np.log(0.5), np.log(0.5 / len(first))
    first_in_set, second_in_set, both_in_set = (
        np.logaddexp.reduce(llrs) + log_prior for llrs in (first, second, first + second)
    )
    one_enrolled = log_out_of_set + np.logaddexp(first_in_set, second_in_set)
    # Of all pairs of enrolled subjects, this fraction of the probability has one subject twice.
    same_fraction = np.exp(both_in_set + log_prior - first_in_set - second_in_set)
    two_enrolled = first_in_set + second_in_set + np.log(max(1 - same_fraction, _MIN_FRACTION))
    return float(
        np.logaddexp(one_enrolled, two_enrolled) - np.logaddexp(both_in_set, log_out_of_set)
    )


def compute_conflict_probability(
    llrs: Floats, is_voice: Array, correlation: float, prior: float
) -> float:
    """Return the posterior probability that the parts of one probe are of different subjects.

    The alternatives to one subject are equally probable splits into two groups: voices against
    faces, and the parts that match the leading subject best against the rest.

    Parameters
    ----------
    llrs : ndarray of shape (n_parts, n_subjects)
    is_voice : ndarray of bool, of shape (n_parts,)
    correlation : float
        As in `pool_llrs`.
    prior : float
    """
    if len(llrs) < 2 or not llrs.size:
        return 0.0
    ranks = llrs[:, llrs.max(axis=0).argmax()].argsort().argsort()
    cuts = np.linspace(1, len(llrs) - 1, min(len(llrs), _MAX_CONFLICT_ROWS) - 1).round()
    splits = [ranks < cut for cut in cuts]
    if is_voice.any() and not is_voice.all():
        splits.append(is_voice)

    def pool_group(mask: Array) -> Floats:
        voices, faces = llrs[mask & is_voice], llrs[mask & ~is_voice]
        return pool_llrs(voices, correlation) + pool_llrs(faces, correlation)

    factors = [compute_mismatch_log_odds(pool_group(mask), pool_group(~mask)) for mask in splits]
    log_odds = np.logaddexp.reduce(factors) + np.log(prior / (1 - prior) / len(factors))
    return float(np.exp(-np.logaddexp(0, -log_odds)))
