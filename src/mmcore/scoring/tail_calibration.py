"""Calibration of an unknown encoder's cosine from the upper tail of its non-target scores.

On a few dozen subjects, a good encoder's target and non-target scores do not overlap, and targets
from one session are too high. Logistic regression then has no data where decisions are made. The
non-target scores are plentiful and have no such bias, so here they set the false-match rate.

The cosine is neither centered nor normalized: on so few subjects that gains nothing, and it
transfers worse to another device.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.scoring.calibration import N_COHORT_STATISTICS, LlrCalibrator
from mmcore.scoring.projection import normalize_vectors

# The rates whose empirical quantiles give the shape of the tail. One pair of look-alikes among a
# dozen subjects stays beyond both.
_SHAPE_RATES = np.array([0.2, 0.03])
# An extrapolated tail is noisy, so it counts only where it is well beyond a Gaussian's.
_EXTRAPOLATION_DISCOUNT = 0.9
_MAX_COSINE = 1 - 1e-9
_MIN_STD = 1e-6
_MIN_SLOPE = 1e-3
_TAIL_SCALE = 8.0  # nats


@dataclass(frozen=True)
class TailCalibration:
    """Fits a linear LLR whose non-target rate above L is at most ``false_match_rate * exp(-L)``.

    Attributes
    ----------
    false_match_rate : float
        The bound at an LLR of 0. At odds of 4, a quarter of it get a name.
    anchor_llr : float
        The bound also holds at this LLR, which a name needs in a gallery of 50.
    threshold_fraction : float
        The LLR is 0 no nearer than this fraction of the way from non-targets to targets.
    min_score : float
        Nor is it 0 below this cosine.
    max_slope : float
        In nats per standard deviation of the non-target scores.
    max_subjects, max_samples : int
        A larger domain is subsampled to this many subjects, and samples of each.
    """

    false_match_rate: float = 0.08
    anchor_llr: float = 5.3
    threshold_fraction: float = 0.42
    min_score: float = -1.0
    max_slope: float = 9.0
    max_subjects: int = 300
    max_samples: int = 20

    def fit_calibrator(self, vectors: Array, labels: Indices, domains: Indices) -> LlrCalibrator:
        """Fit to unit `vectors`, (n_samples, n_features), with each one's subject and domain.

        Trials stay within a domain, so one of them must have two subjects.
        """
        trials = [
            self._score_domain(vectors[domains == domain], labels[domains == domain])
            for domain in np.unique(domains)
        ]
        targets, nontargets = (np.concatenate(scores) for scores in zip(*trials, strict=True))
        mean, std = float(nontargets.mean()), max(float(nontargets.std()), _MIN_STD)
        rates, subject_count = (
            self.false_match_rate * np.exp([0, -self.anchor_llr]),
            len(set(labels)),
        )
        # Near 1, a cosine's tail is lighter than a Gaussian's, and heavier than Fisher's transform
        # predicts. Near 0 the two agree.
        transformed = np.arctanh(nontargets.clip(-_MAX_COSINE, _MAX_COSINE))
        quantiles = _predict_quantiles(nontargets, rates, subject_count)
        quantiles += np.tanh(_predict_quantiles(transformed, rates, subject_count))
        low, high = (quantiles / 2 - mean) / std
        separation = max((np.median(targets) - mean) / std, 0) if len(targets) else 2 * low
        threshold = max(low, self.threshold_fraction * separation, (self.min_score - mean) / std)
        # The calibrator compresses its tails, so this is the anchor before that.
        anchor = _TAIL_SCALE * np.sinh(self.anchor_llr / _TAIL_SCALE)
        slope = min(
            anchor / max(high - threshold, anchor / self.max_slope),
            # For Gaussian scores, the LLR at the non-target mean is -separation**2 / 2.
            separation**2 / 2 / max(threshold, 1),
        )
        return LlrCalibrator(
            mean,
            std,
            np.empty((4, 0)),
            np.array([np.log(max(slope, _MIN_SLOPE)), 0]),
            np.array([threshold, 0]),
            np.zeros(N_COHORT_STATISTICS),
            tail_scale=_TAIL_SCALE,
        )

    def _score_domain(self, vectors: Array, labels: Indices) -> tuple[Floats, Floats]:
        """Return leave-one-out target scores, and non-target scores against whole templates."""
        subjects = np.random.default_rng(0).permutation(np.unique(labels))[: self.max_subjects]
        rows = np.concatenate([np.flatnonzero(labels == s)[: self.max_samples] for s in subjects])
        probes, is_target = vectors[rows].astype(np.float64), labels[rows, None] == subjects
        sums = is_target.T @ probes
        has_others = is_target @ is_target.sum(axis=0) > 1
        targets = np.vecdot(probes, normalize_vectors(is_target @ sums - probes))[has_others]
        return targets, (probes @ normalize_vectors(sums).T)[~is_target]


def _predict_quantiles(scores: Floats, rates: Floats, subject_count: int) -> Floats:
    """Return the values that the scores of new subjects exceed at `rates`.

    They are those of a Gaussian that fits the upper half or, for a heavier tail, are extrapolated
    on a normal probability plot.
    """
    probits, shape_probits = (
        -np.array([NormalDist().inv_cdf(rate) for rate in values])
        for values in (rates, _SHAPE_RATES)
    )
    median = np.median(scores)
    std = np.sqrt(2 * np.mean(np.maximum(scores - median, 0) ** 2))
    # The median and the variance are estimates, so the predictive distribution is wider.
    gaussian = std * probits * (1 + 2 / subject_count) ** 0.5
    line = np.polyfit(shape_probits, np.quantile(scores - median, 1 - _SHAPE_RATES), 1)
    extrapolated = _EXTRAPOLATION_DISCOUNT * np.polyval(line, probits)
    return np.asarray(median + np.maximum(gaussian, extrapolated))
