"""The closed-set and verification metrics of one score matrix."""

from dataclasses import dataclass

import numpy as np

from mmcore import metrics
from mmcore._types import Array, Floats, Indices
from mmcore.metrics import Estimate, Verification


@dataclass(frozen=True)
class SystemMetrics:
    """The metrics of the audio, image or fused system, over the probes that have its modality.

    Attributes
    ----------
    probe_count : int
        The number of those probes whose subject is enrolled. `accuracy`, `accuracy_by_subject` and
        `cmc` count only these; `det` and `verification` add out-of-set probes as impostors.
    distinct_count : int
        The same, but at most the number of their files, which a Cartesian pairing repeats.
    scores : ndarray of shape (n_probes, n_subjects)
    predictions : ndarray of shape (n_probes,)
        The index of the top-scoring subject for every probe of the corpus, or -1 if unscored.
    det, verification
        `det` is the convex hull. Both are None unless there are both target and impostor scores.
    """

    probe_count: int
    distinct_count: int
    scores: Floats
    predictions: Indices
    accuracy: Estimate
    accuracy_by_subject: dict[str, float]
    cmc: Floats
    det: tuple[Floats, Floats] | None
    verification: Verification | None


def predict_labels(scores: Floats) -> Indices:
    """Return the argmax of each row of `scores`, or -1 for a row of NaN."""
    return np.where(np.isnan(scores[:, 0]), -1, scores.argmax(axis=1))


def average_by_subject(values: Array, subjects: Array) -> dict[str, float]:
    """Return the mean of `values` for each distinct item of `subjects`, in sorted order."""
    names, indices = np.unique(subjects, return_inverse=True)
    means = np.bincount(indices, values) / np.bincount(indices)
    return dict(zip(names.tolist(), means.tolist(), strict=True))


def compute_system_metrics(
    scores: Floats,
    labels: Indices,
    true_subjects: Array,
    has_modality: Array,
    *,
    distinct_count: int,
    calibrated: bool,
) -> SystemMetrics:
    """Evaluate `scores`, (n_probes, n_subjects), against `labels`, which are -1 out of set."""
    predictions = predict_labels(scores)
    is_counted, is_scored = has_modality & (labels >= 0), predictions >= 0
    is_correct, counted_subjects = (predictions == labels)[is_counted], true_subjects[is_counted]
    scored_labels = np.where(is_scored, labels, -1)

    det = verification = None
    has_targets = (scored_labels >= 0).any()
    has_impostors = scores.shape[1] > 1 or (calibrated and (labels[is_scored] < 0).any())
    if has_targets and has_impostors:
        trial_scores = scores[is_scored] if calibrated else _compute_margins(scores[is_scored])
        det = metrics.det(*metrics.split_scores(trial_scores, labels[is_scored]), convex_hull=True)
        verification = metrics.verification(
            trial_scores, labels[is_scored], true_subjects[is_scored], n_distinct=distinct_count
        )
    filled_scores = np.where(is_scored[:, None], scores, 0)
    return SystemMetrics(
        probe_count=len(is_correct),
        distinct_count=distinct_count,
        scores=scores,
        predictions=predictions,
        accuracy=metrics.accuracy(is_correct, counted_subjects, n_distinct=distinct_count),
        accuracy_by_subject=average_by_subject(is_correct, counted_subjects),
        cmc=metrics.cmc(filled_scores[is_counted], scored_labels[is_counted]),
        det=det,
        verification=verification,
    )


def _compute_margins(scores: Floats) -> Floats:
    """Subtract from each raw score the best other score of its row, to make rows comparable."""
    second_best, best = np.sort(scores, axis=1)[:, -2:].T[..., None]
    best_other = np.where(scores == best, second_best, best)
    margins = np.subtract(scores, best_other, out=np.zeros_like(scores), where=scores != best_other)
    return np.asarray(margins)
