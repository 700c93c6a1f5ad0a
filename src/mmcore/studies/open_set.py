"""Open-set metrics of calibrated scores: decision rates, their trade-off and their reliability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from mmcore import metrics
from mmcore._types import Array, Floats, Indices
from mmcore.fusion import posteriors
from mmcore.recognizer.results import Identification

_PROBABILITY_EDGES = (0.0, 0.3, 0.6, 0.8, 0.9, 0.99, 1.0)


@dataclass(frozen=True)
class DecisionRates:
    """The rates of the open-set decisions of `Recognizer.identify`.

    Attributes
    ----------
    correct_identification, misidentification, false_rejection : float
        Fractions of the enrolled subjects' probes. They sum to 1.
    correct_rejection : float or None
        The fraction of the out-of-set probes that gets no name, or None if there are none.
    """

    correct_identification: float
    misidentification: float
    false_rejection: float
    correct_rejection: float | None


class ReliabilityBin(NamedTuple):
    """The decisions whose probability is above `low` and at most `high`."""

    low: float
    high: float
    decision_count: int
    mean_probability: float
    accuracy: float


@dataclass(frozen=True)
class OpenSetMetrics:
    """The open-set behavior of the fused log-likelihood ratios, at an out-of-set prior of 0.5.

    Attributes
    ----------
    is_simulated : bool
        Whether the test set has no scored out-of-set probe, so that each probe was also scored
        against the gallery without its own subject.
    false_positive_rates, identification_rates, thresholds : ndarray of shape (n_thresholds,)
        As in `metrics.open_set_curve`. A threshold is on the top subject's posterior log odds.
    default_threshold : float
        That of `Recognizer.identify`.
    reliability : list of ReliabilityBin
        In-set and out-of-set probes each have half of the weight, as the probabilities assume.
    """

    is_simulated: bool
    false_positive_rates: Floats
    identification_rates: Floats
    thresholds: Floats
    default_threshold: float
    reliability: list[ReliabilityBin]

    @property
    def default_index(self) -> int:
        """The index of the default decision's point on the curve."""
        return int(np.searchsorted(self.thresholds, self.default_threshold, "right")) - 1


def compute_decision_rates(
    decisions: Sequence[Identification], true_subjects: Array, is_in_set: Array
) -> DecisionRates:
    """Return the rates of `decisions`. Any decision without a name is a rejection."""
    is_rejected = np.array([decision.name is None for decision in decisions])
    is_correct = ~is_rejected & (np.array([d.name or "" for d in decisions]) == true_subjects)
    return DecisionRates(
        correct_identification=float(is_correct[is_in_set].mean()),
        misidentification=float((~is_correct & ~is_rejected)[is_in_set].mean()),
        false_rejection=float(is_rejected[is_in_set].mean()),
        correct_rejection=None if is_in_set.all() else float(is_rejected[~is_in_set].mean()),
    )


def compute_open_set_metrics(
    llr: Floats, labels: Indices, min_name_probability: float
) -> OpenSetMetrics | None:
    """Evaluate the scored rows of `llr`, (n_probes, n_subjects), against labels of -1 out of set.

    Return None without in-set probes, or with one subject and no out-of-set probes.
    """
    is_scored = ~np.isnan(llr[:, 0])
    in_set, out_of_set = llr[is_scored & (labels >= 0)], llr[is_scored & (labels < 0)]
    in_set_labels = labels[is_scored & (labels >= 0)]
    if is_simulated := not len(out_of_set):
        is_other = np.arange(llr.shape[1]) != in_set_labels[:, None]
        out_of_set = in_set[is_other].reshape(len(in_set), llr.shape[1] - 1)
    if not in_set.size or not out_of_set.size:
        return None
    threshold = float(logit(min_name_probability))
    in_set_odds, out_of_set_odds = _compute_top_log_odds(in_set), _compute_top_log_odds(out_of_set)
    is_top_correct = in_set.argmax(axis=1) == in_set_labels
    probabilities = [
        np.where(log_odds > threshold, expit(log_odds), 1 - posteriors(scores).sum(axis=1))
        for scores, log_odds in ((in_set, in_set_odds), (out_of_set, out_of_set_odds))
    ]
    reliability = _bin_decisions(
        np.concatenate(probabilities),
        np.concatenate([is_top_correct & (in_set_odds > threshold), out_of_set_odds <= threshold]),
        np.concatenate([np.full(len(s), 1 / len(s)) for s in (in_set, out_of_set)]),
    )
    curve = metrics.open_set_curve(in_set_odds, is_top_correct, out_of_set_odds)
    return OpenSetMetrics(is_simulated, *curve, threshold, reliability)


def _compute_top_log_odds(llr: Floats) -> Floats:
    """Return the log odds of each row's highest posterior, which itself would round to 1."""
    ranked = np.sort(llr, axis=1)
    alternatives = np.logaddexp.reduce(ranked[:, :-1], axis=1, initial=np.log(llr.shape[1]))
    return np.asarray(ranked[:, -1] - alternatives)


def _bin_decisions(
    probabilities: Floats, is_correct: Array, weights: Floats
) -> list[ReliabilityBin]:
    """Return the weighted means of the bins that are not empty."""
    indices = np.searchsorted(_PROBABILITY_EDGES[1:-1], probabilities)
    bins = []
    for index in np.unique(indices):
        rows = indices == index
        mean_probability, accuracy = (
            float(np.average(values[rows], weights=weights[rows]))
            for values in (probabilities, is_correct)
        )
        low, high = _PROBABILITY_EDGES[index : index + 2]
        bins.append(ReliabilityBin(low, high, int(rows.sum()), mean_probability, accuracy))
    return bins
