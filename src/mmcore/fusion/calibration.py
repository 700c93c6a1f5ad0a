"""Quality-dependent calibration of scores to log-likelihood ratios."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats
from mmcore._validation import as_finite_array, as_numeric_array
from mmcore.fusion.validation import as_score_matrix

# Means and standard deviations of the Gaussian priors on the coefficients. A priori, target scores
# lie 2 standard deviations above the impostor mean, which gives an LLR of 2 (z - 1).
_LOG_SLOPE_PRIOR_MEAN, _LOG_SLOPE_PRIOR_STD = np.log(2.0), 0.4
_THRESHOLD_PRIOR_MEAN, _THRESHOLD_PRIOR_STD = 1.0, 0.7


@dataclass(frozen=True, eq=False)
class Calibration:
    """A quality-dependent map from one system's scores to log-likelihood ratios (LLRs).

    The LLR is ``slope * (z - threshold)``, where z is the score standardized by the impostor
    distribution. The threshold and the logarithm of the slope are linear in the quality
    measures, so a low-quality probe gets LLRs near 0 and has little weight in `combine`.

    Attributes
    ----------
    centre, spread : float
        The mean and the standard deviation of the impostor scores.
    log_slope, threshold : ndarray of shape (1 + n_measures,)
        The value at the midpoint of `quality_range`, then the change from there to the maximum of
        each measure.
    quality_range : ndarray of shape (2, n_measures)
        The minimum and maximum of each measure in training. Quality is clipped to this range.
    """

    centre: float
    spread: float
    log_slope: Floats
    threshold: Floats
    quality_range: Floats

    @classmethod
    def fit(cls, scores: ArrayLike, truth: ArrayLike, *, quality: ArrayLike | None = None) -> Self:
        """Fit by MAP logistic regression. The prior limits overconfidence on small sets.

        Parameters
        ----------
        scores : array-like of shape (n_probes, n_subjects)
            Scores of held-out probes. NaN is ignored.
        truth : array-like of int, of shape (n_probes,)
            The column of each probe's true subject, or -1 for an out-of-set probe.
        quality : array-like of shape (n_probes,) or (n_probes, n_measures), optional
            Such as the signal-to-noise ratio in dB and the logarithm of the duration.

        Returns
        -------
        Calibration
        """
        values = as_score_matrix(scores, "scores")
        is_target = _create_target_mask(truth, values.shape)
        measures = _as_quality_matrix(quality, len(values))
        rows, columns = np.nonzero(~np.isnan(values))
        values, is_target = values[rows, columns], is_target[rows, columns]
        if is_target.all():
            raise ValueError("scores must hold at least one impostor score")
        mean, std = values[~is_target].mean(), values[~is_target].std()
        std = max(std, 0.01 * values.std()) or 1.0
        quality_range = np.array([measures[rows].min(axis=0), measures[rows].max(axis=0)])
        design = _build_design_matrix(measures, quality_range)[rows]
        log_slope, threshold = _fit_coefficients((values - mean) / std, is_target, design)
        return cls(float(mean), float(std), log_slope, threshold, quality_range)

    def llr(self, scores: ArrayLike, *, quality: ArrayLike | None = None) -> Floats:
        """Convert scores to natural-log likelihood ratios of target against impostor.

        Parameters
        ----------
        scores : array-like of shape (n_probes, n_subjects)
            NaN stays NaN.
        quality : array-like of shape (n_probes,) or (n_probes, n_measures), optional
            The same measures as in `fit`.

        Returns
        -------
        ndarray of shape (n_probes, n_subjects)
        """
        z = (as_score_matrix(scores, "scores") - self.centre) / self.spread
        design = _build_design_matrix(_as_quality_matrix(quality, len(z)), self.quality_range)
        return np.exp(design @ self.log_slope)[:, None] * (z - (design @ self.threshold)[:, None])

    def slope(self, quality: ArrayLike = ()) -> float:
        """Return the LLR increase per impostor standard deviation, at one probe's `quality`."""
        design = _build_design_matrix(
            _as_quality_matrix(np.reshape(quality, (1, -1)), 1), self.quality_range
        )
        return float(np.exp(design[0] @ self.log_slope))


def _fit_coefficients(z: Floats, is_target: Array, design: Floats) -> Floats:
    """Return the MAP coefficients of the log slope and the threshold, as two rows."""
    from scipy.optimize import minimize  # Slow to import, and needed only for fitting.

    prior_means = np.zeros((2, design.shape[1]))
    prior_means[:, 0] = _LOG_SLOPE_PRIOR_MEAN, _THRESHOLD_PRIOR_MEAN
    if not is_target.any():
        return prior_means
    prior_stds = np.array([[_LOG_SLOPE_PRIOR_STD], [_THRESHOLD_PRIOR_STD]])
    prior_log_odds = np.log(is_target.sum() / (~is_target).sum())
    signs = np.where(is_target, -1.0, 1.0)

    def compute_loss_and_gradient(standardized: Floats) -> tuple[float, Floats]:
        log_slope, threshold = (prior_means + prior_stds * standardized.reshape(2, -1)) @ design.T
        slope = np.exp(log_slope)
        llr = slope * (z - threshold)
        losses = np.logaddexp(0, signs * (llr + prior_log_odds))
        llr_gradients = -signs * np.expm1(-losses)
        gradient = prior_stds * (np.array([llr_gradients * llr, -llr_gradients * slope]) @ design)
        return float(
            losses.sum() + standardized @ standardized / 2
        ), gradient.ravel() + standardized

    bounds = [(-30.0, 30.0)] * prior_means.size
    result = minimize(
        compute_loss_and_gradient,
        np.zeros(prior_means.size),
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
    )
    return np.asarray(prior_means + prior_stds * result.x.reshape(2, -1))


def _build_design_matrix(measures: Floats, quality_range: Floats) -> Floats:
    """Return a column of ones, then each measure scaled so that its range is -1 to 1."""
    low, high = quality_range
    if measures.shape[1] != len(low):
        raise ValueError(
            f"quality must have {len(low)} measures as in fit, not {measures.shape[1]}"
        )
    scaled = (2 * measures.clip(low, high) - low - high) / np.where(high > low, high - low, 1)
    return np.column_stack([np.ones(len(measures)), scaled])


def _as_quality_matrix(quality: ArrayLike | None, n_probes: int) -> Floats:
    """Return `quality` as a finite matrix of shape (n_probes, n_measures)."""
    if quality is None:
        return np.empty((n_probes, 0))
    values = as_numeric_array(quality, "quality")
    return np.column_stack([as_finite_array(values, "quality", (n_probes, *values.shape[1:2]))])


def _create_target_mask(truth: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Return the boolean mask of the target scores in a score matrix of the given `shape`."""
    columns = as_finite_array(truth, "truth", shape[:1])
    if not np.isin(columns, np.arange(-1, shape[1])).all():
        raise ValueError(f"truth must hold columns from 0 to {shape[1] - 1}, or -1 for out-of-set")
    return np.asarray(columns[:, None] == np.arange(shape[1]))
