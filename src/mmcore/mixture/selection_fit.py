"""EM for a sample that a selection function has thinned."""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np

from mmcore._estimator import ConvergenceWarning, get_sklearn_compatible_class
from mmcore.mixture.em.convergence import UNCERTAIN_CRITERION
from mmcore.mixture.em.loop import EMResult, run_em
from mmcore.mixture.m_step.update import MStep, MStepResult
from mmcore.mixture.parameters import MixtureParameters, NotPositiveDefiniteError
from mmcore.mixture.problem import FitProblem
from mmcore.mixture.selection_function import SelectionFunction, SelectionModel
from mmcore.mixture.statistics import SufficientStatistics

MIN_OBSERVED_FRACTION = 0.02  # relative to the largest selection probability
MAX_REMAINING_GAIN = 0.02  # in total log-likelihood, where one standard error costs 0.5


@dataclass
class SelectionMStep:
    """An M step on the statistics of the population. It keeps two results of the last update."""

    base: MStep
    model: SelectionModel
    log_likelihood: float = -math.inf  # given selection
    observed_fraction: float = 1.0

    def update(self, current: MixtureParameters, statistics: SufficientStatistics) -> MStepResult:
        """Update from the observed rows' `statistics`. `log_prior` includes the log of 1 / Z."""
        corrected, self.observed_fraction = self.model.correct_statistics(current, statistics)
        self.log_likelihood = corrected.log_likelihood
        result = self.base.update(
            current, corrected._replace(counts=np.maximum(corrected.counts, 0))
        )
        correction = corrected.log_likelihood - statistics.log_likelihood
        return result._replace(log_prior=result.log_prior + correction)

    def constrain(self, proposed: MixtureParameters, current: MixtureParameters) -> MStepResult:
        """Apply the constraints of the base M step."""
        return self.base.constrain(proposed, current)


def fit_population(
    problem: FitProblem,
    selection: SelectionFunction,
    proposal: MixtureParameters,
    starts: list[MixtureParameters],
    *,
    tol: float | None,
    max_iter: int,
) -> tuple[EMResult, float]:
    """Return the best fit of the population from `starts`, and the fraction that is observed.

    `proposal` is a fit that ignores selection. The other arguments are as for `run_em`.
    """
    model = SelectionModel.create(problem.dataset, selection, proposal)
    if problem.objective.covariance_prior == "auto":
        # A prior of one row's log Z keeps a component from drifting out of the selected region.
        n_rows = max(problem.dataset.summary.effective_row_count, 2)
        group_weights = model.region.group_weights * (1 - 1 / n_rows)
        model = replace(model, region=model.region._replace(group_weights=group_weights))
    m_step = SelectionMStep(problem.m_step, model)

    # Truncation flattens the likelihood, so the remaining gain is bounded in total, not per row.
    max_gain = MAX_REMAINING_GAIN / problem.dataset.summary.effective_row_count
    criterion = UNCERTAIN_CRITERION._replace(
        max_remaining_gain=max_gain, min_increasing_gain=max_gain / 100
    )

    def run_from(start: MixtureParameters) -> tuple[EMResult, float]:
        history: list[float] = []
        result = run_em(
            problem.dataset,
            start,
            m_step,
            tol=tol,
            max_iter=max_iter,
            callback=lambda _iteration, _bound: history.append(m_step.log_likelihood),
            criterion=criterion,
            accelerate=tol != 0,
        )
        return result._replace(history=history), m_step.observed_fraction

    try:
        best, observed_fraction = max(map(run_from, starts), key=lambda result: result[0].objective)
    except NotPositiveDefiniteError as error:
        raise ValueError(f"the fit with selection collapsed: {error}") from None
    if observed_fraction < MIN_OBSERVED_FRACTION * model.max_probability:
        message = (
            f"selection leaves only {observed_fraction:.2g} of the fitted population, so most of "
            "it is extrapolated: do rows pile up at an edge of the selected region?"
        )
        warnings.warn(message, get_sklearn_compatible_class(ConvergenceWarning), stacklevel=3)
    return best, observed_fraction
