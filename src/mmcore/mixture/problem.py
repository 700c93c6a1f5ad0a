"""The objective of one fit, and the subsamples from which it and the starts are derived."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats, Indices
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.subsets import take_rows
from mmcore.mixture.initialization.initializer import Initializer
from mmcore.mixture.initialization.subsample import LazySubsample, Subsample
from mmcore.mixture.m_step.discrete import (
    DiscreteFeatures,
    find_discrete_features,
    find_unrelated_features,
)
from mmcore.mixture.m_step.floors import compute_error_floor, compute_resolution_floor
from mmcore.mixture.m_step.prior import CovariancePrior
from mmcore.mixture.m_step.regularized import RegularizedMStep, add_floors
from mmcore.mixture.m_step.update import FixedMasks, MStep
from mmcore.mixture.parameters import get_diagonals
from mmcore.mixture.settings import SETTINGS


class Objective(NamedTuple):
    """The validated hyperparameters that define what a fit maximizes."""

    n_components: int
    covariance_type: str
    reg_covar: float | None = None  # None for the numerical floor
    # In rows. None is maximum likelihood, and "auto" adds the automatic floors to the prior.
    covariance_prior: float | str | None = "auto"
    variance_floor: Floats | None = None  # (d,)
    fixed: FixedMasks | None = None
    may_share_features: bool = True
    keeps_start: bool = False  # whether the components have identities, from initial values
    adds_reg_covar_once: bool = True  # with errors, to the optimum and not to every update


@dataclass(frozen=True)
class FitProblem:
    """A validated dataset with an objective. Everything else is derived on first use."""

    dataset: Dataset
    objective: Objective
    lazy_subsample: LazySubsample

    @classmethod
    def create(cls, dataset: Dataset, objective: Objective) -> "FitProblem":
        """Return the problem of a validated dataset."""
        return cls(dataset, objective, LazySubsample(dataset, objective.n_components))

    @cached_property
    def row_weight(self) -> float:
        """The sample weight that counts as one row."""
        summary = self.dataset.summary
        return summary.total_weight / summary.effective_row_count

    @property
    def deferred_reg_covar(self) -> float:
        """The variance to add after EM, because with errors it would accumulate over updates."""
        is_deferred = self.objective.adds_reg_covar_once and self.dataset.summary.has_errors
        return (self.objective.reg_covar or 0) if is_deferred else 0

    @cached_property
    def m_step(self) -> MStep:
        """The M step for `dataset`."""
        m_step = self.unit_m_step
        if m_step.prior is None or self.row_weight == 1:
            return m_step
        pseudo_count = m_step.prior.pseudo_count * self.row_weight
        return replace(m_step, prior=m_step.prior._replace(pseudo_count=pseudo_count))

    @cached_property
    def unit_m_step(self) -> RegularizedMStep:
        """The M step for a sample whose weights count rows."""
        objective, lazy_subsample = self.objective, self.lazy_subsample
        floors = self._compute_floors() if objective.covariance_prior == "auto" else []
        if objective.variance_floor is not None:
            floors = [
                _raise_diagonal(add_floors(floors, is_full=self._is_full), objective.variance_floor)
            ]
        has_floor = objective.reg_covar is None or self.deferred_reg_covar > 0
        return RegularizedMStep(
            objective.covariance_type,
            lazy_subsample.compute_variance_floor if has_floor else None,
            lazy_subsample.compute_variance_floor_upper_bound() if has_floor else None,
            0 if has_floor else objective.reg_covar or 0,
            objective.fixed,
            self._create_prior(),
            add_floors(floors, is_full=self._is_full),
            self.shared_features,
        )

    @cached_property
    def initializer(self) -> Initializer:
        """The source of starts."""
        return Initializer(
            self.dataset,
            self.lazy_subsample,
            self.m_step,
            self.objective.n_components,
            self.shared_features,
            error_quantile=0.5 if self.objective.covariance_prior is None else 0.1,
        )

    @cached_property
    def discrete_features(self) -> DiscreteFeatures | None:
        """The discrete features, if there are any."""
        subsample = self.lazy_subsample.scale_subsample
        return find_discrete_features(subsample, self.count_rows(subsample))

    @cached_property
    def shared_features(self) -> Indices | None:
        """The categorical features that have one distribution in all components."""
        objective, k = self.objective, self.objective.n_components
        may_share = objective.may_share_features and objective.covariance_prior == "auto"
        if not may_share or k == 1 or objective.covariance_type == "spherical":
            return None
        subsample, is_shared = self.lazy_subsample.scale_subsample, self.is_rarely_varying
        if (discrete := self.discrete_features) is not None:
            weights = self.count_rows(subsample)
            is_shared = is_shared | find_unrelated_features(
                subsample.points, weights, discrete.is_categorical, k
            )
        return (
            np.flatnonzero(is_shared) if 0 < np.count_nonzero(is_shared) < len(is_shared) else None
        )

    @cached_property
    def is_rarely_varying(self) -> Array:
        """A mask (d,) of the features that are constant in the subsample, unless it is all rows."""
        subsample = self.lazy_subsample.scale_subsample
        mask: Array = (subsample.unique_values[1] == 1) & (not subsample.has_all_rows)
        return mask

    @cached_property
    def has_few_distinct_rows(self) -> bool:
        """Whether the subsample has fewer distinct rows than there are components."""
        subsample, k = self.lazy_subsample.scale_subsample, self.objective.n_components
        return subsample.unique_values[1].max() < k and len(np.unique(subsample.points, axis=0)) < k

    def count_rows(self, subsample: Subsample) -> Floats:
        """Return the weights of a subsample in units of rows."""
        return subsample.weights / self.row_weight if subsample.has_all_rows else subsample.weights

    def create_sample(self, subsample: Subsample) -> Dataset:
        """Return a subsample's rows with their whole errors, and weights that count rows."""
        counts = self.count_rows(subsample)
        weights = counts if np.count_nonzero(counts != 1) else None
        if not self.dataset.is_exact:
            return take_rows(self.dataset, subsample.row_indices, weights)
        summary = replace(self.dataset.summary, n_rows=len(counts), total_weight=counts.sum())
        return Dataset(subsample.points, None, None, weights, self.dataset.n_threads, 0, summary)

    @property
    def _is_full(self) -> bool:
        return self.objective.covariance_type in ("full", "tied")

    def _create_prior(self) -> CovariancePrior | None:
        objective = self.objective
        pseudo_count = objective.covariance_prior
        # With one covariance, the reference is that covariance and the prior has no effect.
        if not pseudo_count or objective.n_components == 1 or objective.covariance_type == "tied":
            return None
        if isinstance(pseudo_count, str):
            n_coupled = self.dataset.n_features if self._is_full else 1
            pseudo_count = SETTINGS.prior_base_count + SETTINGS.prior_count_per_feature * n_coupled
        return CovariancePrior(pseudo_count, SETTINGS.prior_max_ratio)

    def _compute_floors(self) -> list[Floats]:
        """Return the floors from the resolution of discrete features, the row count and errors."""
        subsample, summary = self.lazy_subsample.scale_subsample, self.dataset.summary
        points, weights, floors = subsample.points, subsample.weights, []
        is_single_gaussian = self.objective.n_components == 1 and self.dataset.is_exact
        if not is_single_gaussian and (discrete := self.discrete_features) is not None:
            resolutions = discrete.resolutions.copy()
            if self.shared_features is not None:
                resolutions[self.shared_features] = 0
            if resolutions.any():
                floors.append(
                    compute_resolution_floor(points, weights, resolutions, is_full=self._is_full)
                )
        k = self.objective.n_components
        if self._is_full and k > 1 and summary.effective_row_count - k < points.shape[1]:
            # Even the pooled covariance is singular, and so is the prior's reference.
            scales = subsample.estimate_robust_scales() * (subsample.unique_values[1] > 1)
            floors.append(SETTINGS.singular_floor_factor * scales**2)
        if summary.has_errors:
            sample = self.create_sample(subsample)
            if sample.errors is not None:
                floors.append(compute_error_floor(sample, points, summary.effective_row_count, k))
        if self.objective.covariance_type == "spherical":
            floors = [np.full(len(floor), np.min(get_diagonals(floor[None]))) for floor in floors]
        return floors


def _raise_diagonal(floor: Floats | None, variances: Floats) -> Floats:
    """Return a floor that is at least both `floor` and the diagonal matrix of `variances`."""
    if floor is None:
        return variances
    return np.maximum(floor, variances) if floor.ndim == 1 else floor + np.diag(variances)
