"""Calibration of normalized scores to log-likelihood ratios (LLRs), from the amount of evidence.

With z the standardized score and x the standardized measures of the probe and the enrollment,

    LLR = compress(exp(x . log_slope) * (z - c . cohort_weights - x . threshold)),

where c holds statistics of the other enrolled subjects' scores, and is 0 if there are none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mmcore._types import Array, Floats

N_COHORT_STATISTICS = 3
_MIN_LLR_GAP = 1e-9
# Means and standard deviations of the Gaussian priors: of the log slope, the threshold, and the
# change of each per standard deviation of a measure.
_LOG_SLOPE_PRIOR = np.log(2.0), 0.5
_THRESHOLD_PRIOR = 2.0, 2.0
_LOG_SLOPE_CHANGE_STD, _THRESHOLD_CHANGE_STD = 0.1, 0.2
# The weights of the two means stay near a sum of 1, so that a large gallery cancels an offset of
# any size, and not only those of the training corpora.
_COHORT_WEIGHT_PRIOR = (0.7, 0.3, 0.0), (0.02, 0.02, 0.3)


class ScoreSet(NamedTuple):
    """The scores of probes against one gallery, with all that calibration uses.

    Attributes
    ----------
    scores : ndarray of shape (n_probes, n_templates)
    probe_measures : ndarray of shape (n_probes, n_probe_measures)
    enrollment_measures : ndarray of shape (n_templates, n_enrollment_measures)
        The first columns are the means of the same measures as the probes'.
    mean_cross_scores : ndarray of shape (n_templates,)
        Each template's mean score against the others.
    """

    scores: Floats
    probe_measures: Floats
    enrollment_measures: Floats
    mean_cross_scores: Floats


class LabeledScoreSet(NamedTuple):
    """A `ScoreSet` with the weights of its target and non-target trials, each like `scores`.

    The weights of each class add up to its effective number of independent trials.
    """

    score_set: ScoreSet
    target_weights: Floats
    nontarget_weights: Floats


@dataclass(frozen=True, eq=False)
class LlrCalibrator:
    """Maps a `ScoreSet` to LLRs.

    Attributes
    ----------
    score_mean, score_std : float
        Of non-target scores.
    measure_statistics : ndarray of shape (4, n_measures)
        The minimum, maximum, mean and standard deviation in training of the probe measures, the
        enrollment measures, and their absolute differences. A measure is clipped to that range.
    log_slope, threshold : ndarray of shape (2 + n_measures,)
        The constant, then the coefficients of the adaptation weight and of each measure.
    cohort_weights : ndarray of shape (3,)
        Of the mean of the probe's other scores, the template's mean cross score, and the excess
        standard deviation of the probe's other scores.
    cohort_prior_count : float
        With this many other subjects enrolled, the adaptation weight is one half.
    tail_scale : float
        Scores have heavy tails, so beyond this many nats an LLR grows only logarithmically.
    max_llr : float or None
        A bound on the magnitude, for a calibration with too little data.
    outlier_decay : float or None
        With probability ``exp(-outlier_decay * slope**2)``, a target is taken to score like a
        non-target. So where the evidence is weak, a low score never rules a subject out.
    min_outlier_probability : float
        A lower bound on that probability, for a modality that another session can change entirely.
    max_resemblance : float or None
        In non-target standard deviations. Where a probe and its best template score this high
        against the other subjects, the domain is outside the training range, and the slope falls.
    ranking_cross_weight : float
        The weight of a template's mean cross score that is subtracted from its ranking scores.
    """

    score_mean: float
    score_std: float
    measure_statistics: Floats
    log_slope: Floats
    threshold: Floats
    cohort_weights: Floats
    cohort_prior_count: float = 2.0
    tail_scale: float = 8.0
    max_llr: float | None = None
    outlier_decay: float | None = None
    min_outlier_probability: float = 0.0
    max_resemblance: float | None = None
    ranking_cross_weight: float = 0.35

    @classmethod
    def from_operating_point(cls, threshold: float, slope: float) -> Self:
        """Return the calibrator ``slope * (score - threshold)``, which uses no measures."""
        return cls(
            0.0,
            1 / slope,
            np.empty((4, 0)),
            np.zeros(2),
            np.array([slope * threshold, 0.0]),
            np.zeros(N_COHORT_STATISTICS),
        )

    @classmethod
    def fit(cls, labeled_sets: Sequence[LabeledScoreSet]) -> Self:
        """Fit by MAP logistic regression to held-out trials, of which some must be non-targets."""
        scores = np.concatenate([item.score_set.scores.ravel() for item in labeled_sets])
        target_weights = np.concatenate([item.target_weights.ravel() for item in labeled_sets])
        nontarget_weights = np.concatenate([s.nontarget_weights.ravel() for s in labeled_sets])
        weights = target_weights + nontarget_weights
        score_mean, score_std = _compute_moments(scores, nontarget_weights)
        measures = np.vstack([_list_trial_measures(item.score_set) for item in labeled_sets])
        means, stds = _compute_moments(measures, weights)
        is_used = weights > 0
        statistics = np.array([measures[is_used].min(0), measures[is_used].max(0), means, stds])
        n_changes = 1 + len(means)
        prior = cls(
            float(score_mean),
            float(score_std),
            statistics,
            np.append(_LOG_SLOPE_PRIOR[0], np.zeros(n_changes)),
            np.append(_THRESHOLD_PRIOR[0], np.zeros(n_changes)),
            np.array(_COHORT_WEIGHT_PRIOR[0]),
        )
        if not target_weights.any():
            return prior
        score_sets = [item.score_set for item in labeled_sets]
        adaptation_weights = np.repeat(
            [prior._compute_adaptation_weight(item) for item in score_sets],
            [item.scores.size for item in score_sets],
        )
        design = np.column_stack(
            [np.ones(len(scores)), adaptation_weights, prior._standardize_measures(measures)]
        )
        cohort = np.hstack(
            [
                prior._compute_cohort_statistics(s).reshape(N_COHORT_STATISTICS, -1)
                for s in score_sets
            ]
        )
        return prior._maximize_posterior(
            (scores[is_used] - score_mean) / score_std,
            design[is_used],
            cohort.T[is_used],
            target_weights[is_used] > 0,
            weights[is_used],
        )

    def compute_llrs(self, score_set: ScoreSet, ranking_scores: Floats | None = None) -> Floats:
        """Return natural-log likelihood ratios, (n_probes, n_templates).

        Adaptation to n subjects raises no LLR by more than log(n), which the prior of each subject
        loses. So enrolling others, from any device, never raises the odds of a false name.

        Within that bound, `ranking_scores`, which are like the scores in shape and scale, order the
        subjects and divide the sum of each probe's likelihood ratios among them.
        """
        coefficients = np.array([self.log_slope, self.threshold])
        terms = np.tile(coefficients[:, :1], score_set.scores.size)
        if self.measure_statistics.size:
            terms += (
                coefficients[:, 2:] @ self._standardize_measures(_list_trial_measures(score_set)).T
            )
        log_slopes, thresholds = terms.reshape(2, *score_set.scores.shape)
        margins = (score_set.scores - self.score_mean) / self.score_std - thresholds
        slopes = np.exp(log_slopes)
        llrs = self._mix_outliers(self._compress_tails(slopes * margins), slopes)
        if (n_templates := llrs.shape[1]) > 1:
            weight = self._compute_adaptation_weight(score_set)
            statistics = self._compute_cohort_statistics(score_set)
            margins -= np.tensordot(self.cohort_weights, statistics, 1) + weight * self.threshold[1]
            slopes *= np.exp(weight * self.log_slope[1])
            slopes /= (1 + self._measure_excess_resemblance(score_set)) ** 2
            adapted = self._compress_tails(slopes * margins)
            # One outlier probability for all subjects keeps the ranking of a weak probe.
            mean_slopes = slopes.mean(axis=1, keepdims=True)
            if ranking_scores is not None:
                corrected = ranking_scores - self.ranking_cross_weight * score_set.mean_cross_scores
                logits = mean_slopes * corrected / self.score_std
                adapted = logits + _compute_log_sums(adapted) - _compute_log_sums(logits)
            llrs = np.minimum(self._mix_outliers(adapted, mean_slopes), llrs + np.log(n_templates))
            if ranking_scores is not None:
                llrs = _enforce_order(llrs, logits)
        if self.max_llr is None:
            return llrs
        return np.asarray(self.max_llr * llrs / np.hypot(self.max_llr, llrs))

    @property
    def typical_slope(self) -> float:
        """The LLR increase per non-target standard deviation, at the mean of every measure."""
        return float(np.exp(self.log_slope[0]))

    def _standardize_measures(self, measures: Floats) -> Floats:
        low, high, means, stds = self.measure_statistics
        return np.asarray((measures.clip(low, high) - means) / stds)

    def _compute_adaptation_weight(self, score_set: ScoreSet) -> float:
        n_others = int(score_set.scores.shape[1]) - 1
        return n_others / (n_others + self.cohort_prior_count)

    def _compute_cohort_statistics(self, score_set: ScoreSet) -> Floats:
        """Return the shrunk leave-one-out statistics, (3, n_probes, n_templates)."""
        z = (score_set.scores - self.score_mean) / self.score_std
        n_others = max(z.shape[1] - 1, 1)
        means = (z.sum(axis=1, keepdims=True) - z) / n_others
        scatter = np.maximum(np.vecdot(z, z)[:, None] - z**2 - n_others * means**2, 0)
        prior_count = 2 * self.cohort_prior_count
        stds = np.sqrt((scatter + prior_count) / (n_others - 1 + prior_count))
        cross_scores = (score_set.mean_cross_scores - self.score_mean) / self.score_std
        weight = self._compute_adaptation_weight(score_set)
        return np.asarray(weight * np.array(np.broadcast_arrays(means, cross_scores, stds - 1)))

    def _measure_excess_resemblance(self, score_set: ScoreSet) -> Floats:
        """Return how far each probe's resemblance exceeds `max_resemblance`, (n_probes, 1).

        Resemblance is the mean of the best template's mean cross score, and of the root mean square
        of the probe's positive scores against the other templates.
        """
        if self.max_resemblance is None:
            return np.zeros((len(score_set.scores), 1))
        z = (score_set.scores - self.score_mean) / self.score_std
        squares = z.clip(0) ** 2
        probe_levels = np.sqrt((squares.sum(axis=1) - squares.max(axis=1)) / (z.shape[1] - 1))
        cross_scores = score_set.mean_cross_scores[z.argmax(axis=1)]
        resemblance = (probe_levels + (cross_scores - self.score_mean) / self.score_std) / 2
        return np.asarray((resemblance - self.max_resemblance).clip(0)[:, None])

    def _compress_tails(self, llrs: Floats) -> Floats:
        return np.asarray(self.tail_scale * np.arcsinh(llrs / self.tail_scale))

    def _mix_outliers(self, llrs: Floats, slopes: Floats) -> Floats:
        if self.outlier_decay is None:
            return llrs
        log_probabilities = -self.outlier_decay * slopes**2
        if self.min_outlier_probability:
            log_probabilities = log_probabilities.clip(np.log(self.min_outlier_probability))
        inlier_llrs = llrs + np.log(-np.expm1(log_probabilities))
        return np.asarray(np.logaddexp(inlier_llrs, log_probabilities))

    def _maximize_posterior(
        self, z: Floats, design: Floats, cohort: Floats, is_target: Array, weights: Floats
    ) -> Self:
        """Return the MAP calibrator, under priors whose means are this one's coefficients."""
        from scipy.optimize import minimize  # Slow to import, and needed only for fitting.

        n_terms = design.shape[1]
        prior_means = np.concatenate([self.log_slope, self.threshold, self.cohort_weights])
        prior_stds = np.repeat(
            [
                *(_LOG_SLOPE_PRIOR[1], _LOG_SLOPE_CHANGE_STD),
                *(_THRESHOLD_PRIOR[1], _THRESHOLD_CHANGE_STD),
                *_COHORT_WEIGHT_PRIOR[1],
            ],
            [1, n_terms - 1, 1, n_terms - 1, *[1] * N_COHORT_STATISTICS],
        )
        offset_design = np.hstack([design, cohort])
        prior_log_odds = np.log(weights[is_target].sum() / weights[~is_target].sum())
        signs = np.where(is_target, -1.0, 1.0)

        def compute_loss_and_gradient(deviations: Floats) -> tuple[float, Floats]:
            coefficients = prior_means + prior_stds * deviations
            slopes = np.exp(design @ coefficients[:n_terms])
            linear = slopes * (z - offset_design @ coefficients[n_terms:])
            losses = np.logaddexp(0, signs * (self._compress_tails(linear) + prior_log_odds))
            derivatives = (
                -weights * signs * np.expm1(-losses) / np.hypot(1, linear / self.tail_scale)
            )
            gradient = np.append(
                (derivatives * linear) @ design, -(derivatives * slopes) @ offset_design
            )
            loss = float(weights @ losses + deviations @ deviations / 2)
            return loss, prior_stds * gradient + deviations

        result = minimize(
            compute_loss_and_gradient,
            np.zeros(len(prior_means)),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-10.0, 10.0)] * len(prior_means),
            options={"ftol": 1e-6},
        )
        log_slope, threshold, cohort_weights = np.split(
            prior_means + prior_stds * result.x, [n_terms, 2 * n_terms]
        )
        return replace(
            self, log_slope=log_slope, threshold=threshold, cohort_weights=cohort_weights
        )


def _list_trial_measures(score_set: ScoreSet) -> Floats:
    """Return the measures of each trial, (n_probes * n_templates, n_measures)."""
    n_probes, n_templates = score_set.scores.shape
    probe_measures = np.repeat(score_set.probe_measures, n_templates, axis=0)
    enrollment_measures = np.tile(score_set.enrollment_measures, (n_probes, 1))
    # Where the two differ in channel, no shared device raises the score of a non-target.
    mismatches = np.abs(probe_measures - enrollment_measures[:, : probe_measures.shape[1]])
    return np.hstack([probe_measures, enrollment_measures, mismatches])


def _compute_log_sums(log_values: Floats) -> Floats:
    """Return the logarithm of each row's sum of exponentials, (n_rows, 1)."""
    return np.asarray(np.logaddexp.reduce(log_values, axis=1, keepdims=True))


def _enforce_order(llrs: Floats, keys: Floats) -> Floats:
    """Lower each LLR to below those of the same row that have a higher key."""
    order = np.argsort(-keys, axis=1)
    gaps = _MIN_LLR_GAP * np.arange(llrs.shape[1])
    sorted_llrs = np.minimum.accumulate(np.take_along_axis(llrs, order, 1) + gaps, axis=1) - gaps
    return np.take_along_axis(sorted_llrs, np.argsort(order, axis=1), 1)


def _compute_moments(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted mean and standard deviation along axis 0. A constant gets 1."""
    mean = np.average(values, axis=0, weights=weights)
    std = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weights))
    return mean, np.where(std > 1e-9, std, 1.0)
