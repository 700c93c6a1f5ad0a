"""``partial_fit`` by stepwise EM (Cappé and Moulines, 2009), after a batch fit of the first rows.

Stepwise EM stays in the optimum in which it starts, so the first rows are buffered and refitted
with the full search whenever their number doubles. After that the parameters stand for all earlier
statistics, and each batch costs one E step. A batch that they don't explain, as in sorted data, is
refitted together with rows that are drawn from them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats, Indices
from mmcore.mixture.attributes import count_parameters
from mmcore.mixture.base import BaseMixture
from mmcore.mixture.data.dataset import Dataset, broadcast_rows
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.data.subsets import exclude_rows, take_rows
from mmcore.mixture.diagnostics import warn_about_outliers
from mmcore.mixture.e_step.accumulate import accumulate_statistics
from mmcore.mixture.initialization.user_parameters import PARAMETER_NAMES, parse_fixed_masks
from mmcore.mixture.m_step.regularized import RegularizedMStep
from mmcore.mixture.m_step.update import FixedMasks, blend_statistics
from mmcore.mixture.parameters import MixtureParameters, NotPositiveDefiniteError, as_matrices
from mmcore.mixture.problem import FitProblem, Objective
from mmcore.mixture.search.outliers import compute_distances, get_far_distance
from mmcore.mixture.settings import SETTINGS
from mmcore.mixture.statistics import SufficientStatistics

# The step is this times the batch's fraction of all rows so far. Above 1, it discounts statistics
# that were computed under early parameters. Batches that are not in random order get 1.
STEP_FACTOR = 2.0
BUFFER_ROWS_PER_PARAMETER, MIN_BUFFER_ROWS, MAX_BUFFER_VALUES = 32, 4096, 2**22
MIN_FLOOR_ROWS = 64  # fewer rows don't determine the automatic floors
OUTLIER_DISTANCE_FACTOR = 5.0  # times the distance beyond which a row is far
MIN_NOVEL_FRACTION, MIN_NOVEL_ROWS = 0.1, 8  # of far rows in a batch, for a refit
MAX_SURROGATE_COMPONENTS = 64
SURROGATE_ROWS = 4096  # that stand for all earlier rows in such a refit
MIN_DRIFT_DIVERGENCE = 0.2  # in nats, of a batch's component frequencies from the weights


@dataclass(frozen=True)
class _Stream:
    """The state between calls that is not in the fitted attributes, and is not saved."""

    buffer: tuple[Dataset, ...] | None = ()  # the first batches; None once they are enough
    n_used_rows: int = 0  # the size of the buffer when `m_step` was derived from it
    may_refit: bool = False  # whether the model has seen no rows before this stream
    is_ordered: bool = False  # whether a batch has differed from the rows before it
    m_step: RegularizedMStep | None = None
    means: Floats | None = None  # after the last call, to detect a fit or an assignment since


class StepwiseMixture(BaseMixture):
    """Adds `partial_fit` to a mixture that has the hyperparameters of `GaussianMixture`."""

    n_samples_seen_: float
    outlier_indices_: Indices
    _stream = _Stream()

    def partial_fit(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Update the mixture with one batch of rows. The arguments are `fit`'s.

        The batches should be in random order. The first needs `n_components` rows, unless the
        mixture is already fitted. On failure, the previous fit is unchanged.
        """
        self._check_parameters()
        batch = create_dataset(X, error_covariance, projection, sample_weight, self.n_threads)
        feature_name_source, stream = X if projection is None else None, _Stream(may_refit=True)
        if self.__sklearn_is_fitted__():
            self._check_warm_start(feature_name_source, batch.n_features)
            if "observed_fraction_" in vars(self):
                raise ValueError("partial_fit cannot continue a fit with selection")
            means = self._stream.means
            is_continued = means is not None and np.array_equal(means, self.means_)
            stream = self._stream if is_continued else _Stream()
        batch = batch.validate_values()
        stream, first_rows = self._buffer_batch(stream, batch)
        if first_rows is not None and stream.may_refit:
            self._refit(first_rows, feature_name_source)
            is_screened = len(self.outlier_indices_) > 0
            rows = exclude_rows(first_rows, self.outlier_indices_) if is_screened else first_rows
            stream = replace(stream, m_step=self._create_stepwise_m_step(rows))
        else:
            if first_rows is not None or stream.m_step is None:
                stream = replace(stream, m_step=self._create_stepwise_m_step(first_rows or batch))
            stream = self._update_stream(stream, batch)
        self._stream = replace(stream, means=self._get_parameters().means)
        return self

    def _check_parameters(self) -> None:
        raise NotImplementedError

    def _create_objective(
        self,
        n_features: int,
        fixed: FixedMasks | None,
        has_initial_values: bool,
        is_warm_start: bool,
    ) -> Objective:
        raise NotImplementedError

    def _buffer_batch(self, stream: _Stream, batch: Dataset) -> tuple[_Stream, Dataset | None]:
        """Add `batch` to the buffer, and return all its rows if they have doubled or fill it."""
        if stream.buffer is None:
            return stream, None
        d, n_observed = batch.n_features, batch.values.shape[1]
        n_parameters = count_parameters(self.n_components, d, self.covariance_type)
        row_size = d * (1 if batch.is_exact else d)
        capacity = min(BUFFER_ROWS_PER_PARAMETER * n_parameters, MAX_BUFFER_VALUES // row_size)
        capacity = max(capacity, MIN_BUFFER_ROWS)
        if not stream.buffer and len(batch) >= capacity:
            return replace(stream, buffer=None), batch
        if len(batch) * row_size > 4 * MAX_BUFFER_VALUES or any(
            (first.values.shape[1], first.projection is None)
            != (n_observed, batch.projection is None)
            for first in stream.buffer[:1]
        ):
            return replace(stream, buffer=None), None if stream.buffer else batch
        weights = None if batch.weights is None else np.array(batch.weights, np.float64)
        buffer = (*stream.buffer, take_rows(batch, np.arange(len(batch)), weights))
        n_rows = sum(map(len, buffer))
        if n_rows < min(2 * stream.n_used_rows, capacity):
            return replace(stream, buffer=buffer), None
        rows = _concatenate_datasets(buffer)
        return replace(
            stream, buffer=(rows,) if n_rows < capacity else None, n_used_rows=n_rows
        ), rows

    def _refit(self, rows: Dataset, feature_name_source: object) -> None:
        """Replace the fitted attributes by those of a new fit to `rows`."""
        errors = rows.errors
        if errors is not None and errors.shape[2] == 1:
            errors = errors[:, :, 0]
        model: Any = type(self)().set_params(**self.get_params())
        model.fit(
            rows.values,
            error_covariance=errors,
            projection=rows.projection,
            sample_weight=rows.weights,
        )
        if not self.__sklearn_is_fitted__():
            model._record_features(feature_name_source, rows.n_features)
        vars(self).update(vars(model))

    def _create_stepwise_m_step(self, rows: Dataset) -> RegularizedMStep:
        """Return the M step of a batch fit to `rows`, without a reference to them."""
        options: Any = self
        fixed, means = parse_fixed_masks(options, PARAMETER_NAMES), self._get_parameters().means
        objective = self._create_objective(
            rows.n_features, fixed, has_initial_values=True, is_warm_start=True
        )
        if len(rows) < MIN_FLOOR_ROWS:
            objective = objective._replace(
                reg_covar=objective.reg_covar or 0.0, covariance_prior=None
            )
        problem = FitProblem.create(rows, objective)
        if (shared := problem.shared_features) is not None and np.ptp(
            means[:, shared], axis=0
        ).any():
            problem = FitProblem.create(rows, objective._replace(may_share_features=False))
        m_step = problem.unit_m_step
        if m_step.get_variance_floor is None:
            return m_step
        return replace(m_step, get_variance_floor=partial(np.asarray, m_step.get_variance_floor()))

    def _update_stream(self, stream: _Stream, batch: Dataset) -> _Stream:
        """Make a stepwise update, or a refit if many rows of `batch` are far from the mixture."""
        current, options = self._get_parameters(), self.get_params()
        far_indices, distances = np.empty(0, np.intp), np.empty(0)
        if options["covariance_prior"] == "auto" and options["reg_covar"] == "auto":
            far_rows = np.array(batch.map_reduce(partial(_list_far_rows, current))).reshape(-1, 2)
            far_indices, distances = far_rows[:, 0].astype(np.intp), far_rows[:, 1]
        is_novel = len(far_indices) >= max(MIN_NOVEL_ROWS, MIN_NOVEL_FRACTION * len(batch))
        if is_novel and stream.may_refit and stream.buffer is None and self._can_search(batch):
            m_step = self._refit_with_surrogate(batch)
            return replace(stream, is_ordered=True, m_step=m_step)
        limit = OUTLIER_DISTANCE_FACTOR * get_far_distance(batch.n_features)
        outlier_indices = far_indices[distances > limit]
        max_count = min(max(1, SETTINGS.max_outlier_fraction * len(batch)), len(batch) - 1)
        if len(outlier_indices) > max_count:  # a new cluster
            outlier_indices = outlier_indices[:0]
        return self._update_stepwise(stream, batch, outlier_indices)

    def _can_search(self, batch: Dataset) -> bool:
        """Return whether a fit to `batch` and surrogate rows can move the components freely."""
        options = self.get_params()
        return (
            batch.projection is None
            and batch.values.size <= 4 * MAX_BUFFER_VALUES
            and self.n_components <= MAX_SURROGATE_COMPONENTS
            and all(options[name] is None for name in options if name.endswith("s_init"))
        )

    def _refit_with_surrogate(self, batch: Dataset) -> RegularizedMStep:
        """Refit to `batch` and to rows that stand for the earlier ones. Return the new M step."""
        current, had_errors = self._get_parameters(), self.fitted_with_errors_
        weights = None if batch.weights is None else np.array(batch.weights, np.float64)
        batch = take_rows(batch, np.arange(len(batch)), weights)
        surrogate = _draw_surrogate(current, self.n_samples_seen_)
        # A constant feature's variance is only a floor, which must not become scatter in the rows.
        levels = np.fmin.reduce(batch.values)
        is_constant = levels == np.fmax.reduce(batch.values)
        is_constant &= np.isclose(current.means, levels, rtol=1e-12, atol=0).all(axis=0)
        surrogate.values[:, is_constant] = levels[is_constant]
        rows = _concatenate_datasets((batch, surrogate))
        self._refit(rows, None)
        self.fitted_with_errors_ |= had_errors
        m_step = self._create_stepwise_m_step(exclude_rows(rows, self.outlier_indices_))
        self.outlier_indices_ = self.outlier_indices_[self.outlier_indices_ < len(batch)]
        return m_step

    def _update_stepwise(
        self, stream: _Stream, batch: Dataset, outlier_indices: Indices
    ) -> _Stream:
        current, m_step = self._get_parameters(), stream.m_step
        assert m_step is not None
        if len(outlier_indices):
            batch = exclude_rows(batch, outlier_indices)
        batch_weight = batch.summary.total_weight
        # A mixture without a count of its rows weighs as much as a full buffer.
        total_weight = vars(self).get("n_samples_seen_", MIN_BUFFER_ROWS) + batch_weight
        statistics = accumulate_statistics(batch, current)
        is_ordered = stream.is_ordered or _has_drifted(current, statistics, len(batch))
        step_factor = 1 if is_ordered else STEP_FACTOR
        try:
            updated = _step_parameters(current, statistics, m_step, total_weight, step_factor)
            _ = updated.inverse_cholesky
        except NotPositiveDefiniteError as error:
            raise ValueError(f"EM produced a singular covariance: {error}") from None
        warn_about_outliers(outlier_indices)
        names = vars(self).get("feature_names_in_")
        self._set_parameters(
            updated,
            self.covariance_type,
            None,
            with_errors=self.fitted_with_errors_ or batch.summary.has_errors,
            fixed_counts=[int(mask.sum()) for mask in m_step.fixed or ()],
        )
        if names is not None:
            self.feature_names_in_ = names
        self.n_samples_seen_, self.outlier_indices_ = total_weight, outlier_indices
        self.converged_, self.n_iter_ = False, 1
        self.log_likelihood_history_ = np.array([statistics.log_likelihood])
        self.lower_bounds_ = self.log_likelihood_history_ / batch_weight
        self.lower_bound_ = float(self.lower_bounds_[0])
        return replace(stream, is_ordered=is_ordered)


def _step_parameters(
    current: MixtureParameters,
    statistics: SufficientStatistics,
    m_step: RegularizedMStep,
    total_weight: float,
    step_factor: float,
) -> MixtureParameters:
    """Return the M step of a batch's statistics, averaged with those that `current` stands for."""
    batch_weight = float(statistics.counts.sum())
    step = step_factor * batch_weight / (total_weight + (step_factor - 1) * batch_weight)
    old_counts = (1 - step) * total_weight * current.weights
    averaged = blend_statistics(current, statistics, step * total_weight / batch_weight, old_counts)
    # `current` already includes the regularization, which would otherwise accumulate.
    prior = m_step.prior and m_step.prior._replace(pseudo_count=step * m_step.prior.pseudo_count)
    return replace(m_step, reg_covar=step * m_step.reg_covar, prior=prior).update(
        current, averaged
    )[0]


def _has_drifted(current: MixtureParameters, statistics: SufficientStatistics, n_rows: int) -> bool:
    """Return whether a batch's component frequencies are inconsistent with a random order."""
    frequencies = np.maximum(statistics.counts / statistics.counts.sum(), 1e-300)
    divergence = float(frequencies @ np.log(frequencies / np.maximum(current.weights, 1e-300)))
    return divergence > MIN_DRIFT_DIVERGENCE + (len(frequencies) + 16) / n_rows


def _draw_surrogate(parameters: MixtureParameters, total_weight: float) -> Dataset:
    """Return weighted rows that have each component's exact weight, mean and covariance."""
    (k, d), rng = parameters.means.shape, np.random.default_rng(0)
    n_pairs = max(SURROGATE_ROWS // (2 * k), d)
    normals = np.linalg.qr(rng.standard_normal((k, n_pairs, d))).Q * math.sqrt(n_pairs)
    offsets = normals @ np.linalg.cholesky(as_matrices(parameters.covariances)).mT
    values = parameters.means[:, None] + np.concatenate([offsets, -offsets], axis=1)
    weights = np.repeat(parameters.weights * total_weight / (2 * n_pairs), 2 * n_pairs)
    return Dataset(values.reshape(-1, d), weights=weights)


def _list_far_rows(parameters: MixtureParameters, chunk: Dataset) -> list[tuple[int, float]]:
    """Return the index and the Mahalanobis distance of each row that is far from `parameters`."""
    distances = compute_distances(chunk, parameters)[0]
    is_far = distances > get_far_distance(chunk.n_features)
    if chunk.weights is not None:
        is_far &= chunk.weights > 0
    return list(zip(chunk.row_offset + np.flatnonzero(is_far), distances[is_far], strict=True))


def _concatenate_datasets(parts: tuple[Dataset, ...]) -> Dataset:
    """Return the validated rows of in-memory datasets, whose errors may differ in form."""
    if len(parts) == 1:
        return parts[0]
    has_matrices = any(part.errors is not None and part.errors.shape[2] > 1 for part in parts)
    n_observed = parts[0].values.shape[1]

    def expand_errors(part: Dataset) -> Array | None:
        errors = np.zeros((1, n_observed, 1)) if part.errors is None else part.errors
        if has_matrices and errors.shape[2] == 1:
            errors = np.where(np.eye(n_observed, dtype=bool), errors, 0)
        return broadcast_rows(errors, len(part))

    arrays: dict[str, Any] = {"values": [part.values for part in parts]}
    if any(part.errors is not None for part in parts):
        arrays["errors"] = [expand_errors(part) for part in parts]
    if parts[0].projection is not None:
        arrays["projection"] = [broadcast_rows(part.projection, len(part)) for part in parts]
    if any(part.weights is not None for part in parts):
        arrays["weights"] = [np.ones(len(p)) if p.weights is None else p.weights for p in parts]
    joined: dict[str, Any] = {name: np.concatenate(items) for name, items in arrays.items()}
    return Dataset(**joined, n_threads=parts[0].n_threads).validate_values()
