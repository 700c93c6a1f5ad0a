"""Identification and verification metrics, with subject-level bootstrap confidence intervals.

A *target* score compares a probe with its true subject, and an *impostor* score with any other.
Higher scores mean a better match. Scores may be infinite, but not NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mmcore._lazy_import import import_on_call
from mmcore._types import Array, Floats, Indices
from mmcore._validation import as_numeric_array

isotonic_regression = import_on_call("scipy.optimize", "isotonic_regression")

TARGET_PRIOR = 0.01
_RESAMPLE_COUNT = 1000
_NORMAL_QUANTILE = 1.959963984540054  # at 0.975


class Estimate(NamedTuple):
    """A point estimate and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


class Verification(NamedTuple):
    """The results of `eer`, `min_dcf` and `cllr`, each with its interval."""

    eer: Estimate
    min_dcf: Estimate
    cllr: Estimate


def cmc(scores: ArrayLike, truth: ArrayLike) -> Floats:
    """Compute the cumulative match characteristic.

    Tied subjects divide their ranks evenly, so the result is independent of the column order.

    Parameters
    ----------
    scores : array of shape (n_probes, n_subjects)
    truth : integer array of shape (n_probes,)
        The column of each probe's true subject, or -1 for an out-of-set probe, which is a miss.

    Returns
    -------
    ndarray of shape (n_subjects,)
        Element ``r`` is the fraction of probes whose true subject ranks in the top ``r + 1``.
    """
    matrix, is_target = _validate_score_matrix(scores, truth)
    rows, target_scores = matrix[is_target.any(axis=1)], matrix[is_target][:, None]
    n_higher, n_tied = (rows > target_scores).sum(axis=1), (rows == target_scores).sum(axis=1)
    ranks = np.arange(1, matrix.shape[1] + 1)
    hit_probabilities = np.clip((ranks - n_higher[:, None]) / n_tied[:, None], 0, 1)
    return np.asarray(hit_probabilities.sum(axis=0) / len(matrix))


def split_scores(scores: ArrayLike, truth: ArrayLike) -> tuple[Floats, Floats]:
    """Split a matrix of scores, given as to `cmc`, into its target and its impostor scores."""
    matrix, is_target = _validate_score_matrix(scores, truth)
    return matrix[is_target], matrix[~is_target]


def det(
    targets: ArrayLike, impostors: ArrayLike, *, convex_hull: bool = False
) -> tuple[Floats, Floats]:
    """Compute the operating points of the detection error trade-off curve.

    Parameters
    ----------
    targets : array of shape (n_targets,)
    impostors : array of shape (n_impostors,)
    convex_hull : bool
        Return only the vertices of the ROC curve's convex hull, on which `eer` lies.

    Returns
    -------
    false_alarm, miss : ndarray of shape (n_thresholds,)
        The false-alarm and miss rates, by increasing threshold.
    """
    compute_rates = _compute_hull_error_rates if convex_hull else _compute_error_rates
    return compute_rates(*_count_scores_per_bin(targets, impostors))


def open_set_curve(
    top_scores: ArrayLike, correct: ArrayLike, out_of_set_scores: ArrayLike
) -> tuple[Floats, Floats, Floats]:
    """Compute the open-set identification rate against the false-positive identification rate.

    Parameters
    ----------
    top_scores : array of shape (n_probes,)
        The highest score of each probe of an enrolled subject.
    correct : boolean array of shape (n_probes,)
        Whether that score is the true subject's.
    out_of_set_scores : array of shape (n_out_of_set,)
        The highest score of each out-of-set probe.

    Returns
    -------
    false_positive, identified, thresholds : ndarray of shape (n_thresholds,)
        The fraction of out-of-set probes that score above each threshold, and the fraction of the
        others that are correct and do. The thresholds increase from minus infinity.
    """
    scores = _validate_scores(top_scores, "top_scores")
    if np.shape(correct) != scores.shape:
        raise ValueError(f"correct must have shape {scores.shape}, got {np.shape(correct)}")
    hits = np.sort(scores[np.asarray(correct, dtype=bool)])
    impostors = np.sort(_validate_scores(out_of_set_scores, "out_of_set_scores"))
    thresholds = np.unique(np.concatenate([[-np.inf], hits, impostors]))
    hit_counts, false_counts = (
        len(values) - np.searchsorted(values, thresholds, "right") for values in (hits, impostors)
    )
    return false_counts / len(impostors), hit_counts / len(scores), thresholds


def eer(targets: ArrayLike, impostors: ArrayLike) -> float:
    """Compute the equal error rate on the convex hull of the ROC curve, from 0 to 0.5.

    Parameters
    ----------
    targets : array of shape (n_targets,)
    impostors : array of shape (n_impostors,)
    """
    return _compute_eer(*_count_scores_per_bin(targets, impostors))


def min_dcf(targets: ArrayLike, impostors: ArrayLike, *, prior: float = TARGET_PRIOR) -> float:
    """Compute the minimum detection cost, with equal miss and false-alarm costs.

    It is normalized: 0 is perfect, and 1 is the cost of ignoring the scores.

    Parameters
    ----------
    targets : array of shape (n_targets,)
    impostors : array of shape (n_impostors,)
    prior : float
        The prior probability of a target, strictly between 0 and 1.
    """
    if not 0 < prior < 1:
        raise ValueError(f"prior must lie strictly between 0 and 1, got {prior}")
    return _compute_min_dcf(*_count_scores_per_bin(targets, impostors), prior)


def cllr(targets: ArrayLike, impostors: ArrayLike) -> float:
    """Compute the log-likelihood-ratio cost in bits: 0 is perfect, and 1 is uninformative.

    Parameters
    ----------
    targets : array of shape (n_targets,)
    impostors : array of shape (n_impostors,)
        Both are natural logarithms of likelihood ratios.
    """
    target_costs = _compute_log_loss(-_validate_scores(targets, "targets"))
    impostor_costs = _compute_log_loss(_validate_scores(impostors, "impostors"))
    return float(target_costs.mean() + impostor_costs.mean()) / 2


def accuracy(correct: ArrayLike, people: ArrayLike, *, n_distinct: int | None = None) -> Estimate:
    """Estimate the accuracy, with a subject-level bootstrap interval.

    Errors are correlated within a subject, so resampling probes would understate the variance.
    The interval is widened to contain the Wilson interval, since subjects that all score the same
    give a bootstrap no width.

    Parameters
    ----------
    correct : boolean array of shape (n_probes,)
    people : array of shape (n_probes,)
        The true subject of each probe, as labels of any type.
    n_distinct : int, optional
        The sample size of the Wilson interval, where probes share files. `n_probes` by default.
    """
    is_correct = _validate_scores(correct, "correct")
    if not np.isin(is_correct, (0, 1)).all():
        raise ValueError("correct must hold True or False for each probe")
    subject_indices = _encode_subjects(people, len(is_correct))
    correct_counts = np.bincount(subject_indices, is_correct)
    probe_counts = np.bincount(subject_indices)

    def compute_accuracy(draw_counts: Indices) -> list[float]:
        return [float(draw_counts @ correct_counts / (draw_counts @ probe_counts))]

    (estimate,) = _compute_bootstrap_estimates(compute_accuracy, len(probe_counts))
    return _include_wilson_interval(estimate, n_distinct or len(is_correct))


def verification(
    scores: ArrayLike, truth: ArrayLike, people: ArrayLike, *, n_distinct: int | None = None
) -> Verification:
    """Estimate the EER, minDCF and Cllr, with subject-level bootstrap intervals.

    Parameters
    ----------
    scores : array of shape (n_probes, n_subjects)
        Cllr is meaningful only if these are log-likelihood ratios.
    truth : integer array of shape (n_probes,)
        The column of each probe's true subject, or -1 for an out-of-set probe, which has only
        impostor scores.
    people : array of shape (n_probes,)
        The true subject of each probe, as labels of any type.
    n_distinct : int, optional
        As in `accuracy`, for the EER and minDCF. The number of target scores by default.
    """
    matrix, is_target = _validate_score_matrix(scores, truth)
    subject_indices = np.broadcast_to(_encode_subjects(people, len(matrix))[:, None], matrix.shape)
    n_subjects = int(subject_indices.max()) + 1
    target_bins, impostor_bins, n_bins = _assign_bins(matrix[is_target], matrix[~is_target])
    target_histogram = _SubjectHistogram(
        subject_indices[is_target], target_bins, n_bins, _compute_log_loss(-matrix[is_target])
    )
    impostor_histogram = _SubjectHistogram(
        subject_indices[~is_target], impostor_bins, n_bins, _compute_log_loss(matrix[~is_target])
    )

    def compute_metrics(draw_counts: Indices) -> list[float]:
        target_counts = target_histogram.count_scores(draw_counts)
        impostor_counts = impostor_histogram.count_scores(draw_counts)
        if not (target_counts.any() and impostor_counts.any()):
            return []
        target_cost = target_histogram.sum_costs(draw_counts) / target_counts.sum()
        impostor_cost = impostor_histogram.sum_costs(draw_counts) / impostor_counts.sum()
        return [
            _compute_eer(target_counts, impostor_counts),
            _compute_min_dcf(target_counts, impostor_counts, TARGET_PRIOR),
            (target_cost + impostor_cost) / 2,
        ]

    equal_error, cost, llr_cost = _compute_bootstrap_estimates(compute_metrics, n_subjects)
    count = n_distinct or len(target_bins)
    return Verification(
        _include_wilson_interval(equal_error, count),
        _include_wilson_interval(cost, count),
        llr_cost,
    )


class _SubjectHistogram:
    """Score counts by subject and bin, so that a resample needs no pass over the scores."""

    def __init__(self, subject_indices: Indices, bins: Indices, n_bins: int, costs: Floats) -> None:
        flat_indices, self._entry_counts = np.unique(
            subject_indices * n_bins + bins, return_counts=True
        )
        self._entry_subjects, self._entry_bins = np.divmod(flat_indices, n_bins)
        self._n_bins = n_bins
        self._subject_costs = np.bincount(subject_indices, costs)

    def count_scores(self, draw_counts: Indices) -> Array:
        """Return the count in each bin when subject ``i`` is drawn ``draw_counts[i]`` times."""
        return np.bincount(
            self._entry_bins, draw_counts[self._entry_subjects] * self._entry_counts, self._n_bins
        )

    def sum_costs(self, draw_counts: Indices) -> float:
        """Return the total cost in bits when subject ``i`` is drawn ``draw_counts[i]`` times."""
        # Exclude the subjects with no draws: a cost may be infinite, and 0 * inf is NaN.
        drawn = np.flatnonzero(draw_counts[: len(self._subject_costs)])
        return float(draw_counts[drawn] @ self._subject_costs[drawn])


def _compute_bootstrap_estimates(
    compute_metrics: Callable[[Indices], list[float]], n_subjects: int
) -> list[Estimate]:
    """Return percentile intervals, skipping resamples for which `compute_metrics` returns []."""
    rng = np.random.default_rng(0)
    draws = rng.multinomial(n_subjects, np.full(n_subjects, 1 / n_subjects), size=_RESAMPLE_COUNT)
    unique_draws, inverse = np.unique(draws, axis=0, return_inverse=True)
    unique_metrics = [compute_metrics(draw_counts) for draw_counts in unique_draws]
    resampled = [unique_metrics[index] for index in inverse.ravel() if unique_metrics[index]]
    bounds = np.quantile(resampled, [0.025, 0.975], axis=0, method="inverted_cdf")
    values = compute_metrics(np.ones(n_subjects, dtype=np.intp))
    return [Estimate(*map(float, row)) for row in zip(values, *bounds, strict=True)]


def _include_wilson_interval(estimate: Estimate, count: int) -> Estimate:
    """Widen `estimate`, a proportion of `count` samples, to contain its Wilson score interval."""
    value, ratio = estimate.value, _NORMAL_QUANTILE**2 / count
    center = (value + ratio / 2) / (1 + ratio)
    radius = (ratio * max(value * (1 - value), 0) + ratio**2 / 4) ** 0.5 / (1 + ratio)
    low, high = max(center - radius, 0.0), min(center + radius, 1.0)
    return Estimate(value, min(estimate.low, low), max(estimate.high, high))


def _validate_scores(values: ArrayLike, name: str, ndim: int = 1) -> Floats:
    array = as_numeric_array(values, name).astype(np.float64, copy=False)
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"{name} must be a non-empty {ndim}-D array, got shape {array.shape}")
    if np.isnan(array).any():
        raise ValueError(f"{name} holds NaN or a masked value")
    return array


def _validate_score_matrix(scores: ArrayLike, truth: ArrayLike) -> tuple[Floats, Array]:
    """Return the scores as a matrix, and the mask of its target scores."""
    matrix, columns = _validate_scores(scores, "scores", 2), np.asarray(truth)
    n_probes, n_subjects = matrix.shape
    if columns.shape != (n_probes,) or not np.isin(columns, np.arange(-1, n_subjects)).all():
        raise ValueError(f"truth must hold {n_probes} integers from -1 to {n_subjects - 1}")
    return matrix, columns[:, None] == np.arange(n_subjects)


def _encode_subjects(people: ArrayLike, n_probes: int) -> Indices:
    if np.shape(people) != (n_probes,):
        raise ValueError(f"people must have shape ({n_probes},), got {np.shape(people)}")
    return np.unique(np.asarray(people), return_inverse=True)[1]


def _compute_log_loss(error_log_odds: Floats) -> Floats:
    """Return the logistic loss in bits, given the log odds of the incorrect hypothesis."""
    return np.asarray(np.logaddexp(0, error_log_odds) / np.log(2))


def _assign_bins(targets: ArrayLike, impostors: ArrayLike) -> tuple[Indices, Indices, int]:
    """Return the target bins, the impostor bins and the bin count.

    Each distinct target score has an odd bin, and the intervals around them have the even bins.
    """
    unique_targets, target_ranks = np.unique(
        _validate_scores(targets, "targets"), return_inverse=True
    )
    impostor_scores = _validate_scores(impostors, "impostors")
    impostor_ranks = np.searchsorted(unique_targets, impostor_scores)
    is_tied = impostor_scores == unique_targets.take(impostor_ranks, mode="clip")
    return 2 * target_ranks + 1, 2 * impostor_ranks + is_tied, 2 * len(unique_targets) + 1


def _count_scores_per_bin(targets: ArrayLike, impostors: ArrayLike) -> tuple[Array, Array]:
    target_bins, impostor_bins, n_bins = _assign_bins(targets, impostors)
    return np.bincount(target_bins, minlength=n_bins), np.bincount(impostor_bins, minlength=n_bins)


def _compute_error_rates(target_counts: Array, impostor_counts: Array) -> tuple[Floats, Floats]:
    """Return the false-alarm and miss rates at the edges of the non-empty bins."""
    is_occupied = target_counts + impostor_counts > 0
    missed, rejected = (
        np.append(0, counts[is_occupied].cumsum()) for counts in (target_counts, impostor_counts)
    )
    return 1 - rejected / rejected[-1], missed / missed[-1]


def _compute_hull_error_rates(
    target_counts: Array, impostor_counts: Array
) -> tuple[Floats, Floats]:
    false_alarm, miss = _compute_error_rates(target_counts, impostor_counts)
    bin_counts = target_counts + impostor_counts
    is_occupied = bin_counts > 0
    # The blocks of an isotonic fit to the target fraction are the edges of the convex hull.
    hull_vertices = isotonic_regression(
        target_counts[is_occupied] / bin_counts[is_occupied], weights=bin_counts[is_occupied]
    ).blocks
    return false_alarm[hull_vertices], miss[hull_vertices]


def _compute_eer(target_counts: Array, impostor_counts: Array) -> float:
    false_alarm, miss = _compute_hull_error_rates(target_counts, impostor_counts)
    return float(np.interp(0, miss - false_alarm, miss))


def _compute_min_dcf(target_counts: Array, impostor_counts: Array, prior: float) -> float:
    false_alarm, miss = _compute_error_rates(target_counts, impostor_counts)
    return float(np.min(prior * miss + (1 - prior) * false_alarm) / min(prior, 1 - prior))
