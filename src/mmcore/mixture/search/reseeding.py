"""An M step that replaces each starved component by half of a heavy one."""

import numpy as np

from mmcore._types import Indices
from mmcore.mixture.m_step.prior import compute_reference_covariance
from mmcore.mixture.m_step.update import MStepProtocol, MStepResult
from mmcore.mixture.parameters import MixtureParameters, get_diagonals
from mmcore.mixture.search import moves
from mmcore.mixture.search.outliers import compute_isolation, get_far_distance
from mmcore.mixture.statistics import SufficientStatistics


class ReseedingMStep:
    """Wraps an M step for one run of EM. A budget of replacements guarantees convergence."""

    def __init__(
        self, m_step: MStepProtocol, min_weight: float, budget: int, min_isolation: float = 2
    ) -> None:
        self._min_isolation = min_isolation  # of a light component that is kept, in far distances
        self._m_step, self._min_weight, self._budget = m_step, min_weight, budget

    def update(self, current: MixtureParameters, statistics: SufficientStatistics) -> MStepResult:
        """Return the wrapped update, with the components below the minimum weight replaced."""
        result = self._m_step.update(current, statistics)
        reseeded = self.reseed_components(result.parameters)
        return result if reseeded is result.parameters else result._replace(parameters=reseeded)

    def reseed_components(self, parameters: MixtureParameters) -> MixtureParameters:
        """Return `parameters` with the components below the minimum weight replaced."""
        if not self._budget or parameters.weights.min() >= self._min_weight:
            return parameters
        starved = self._select_starved(parameters)[: self._budget]
        parents = (-parameters.weights.round(12)).argsort(kind="stable")[: len(starved)]
        parents = parents[parameters.weights[parents] > 3 * self._min_weight]
        if not len(parents):
            return parameters
        self._budget -= len(parents)
        reseeded = _replace_by_splits(parameters, starved[: len(parents)], parents)
        return self.constrain(reseeded, parameters).parameters

    def constrain(self, proposed: MixtureParameters, current: MixtureParameters) -> MStepResult:
        """Apply the wrapped constraints."""
        return self._m_step.constrain(proposed, current)

    def _select_starved(self, parameters: MixtureParameters) -> Indices:
        """Return the light components, except isolated ones, whose rows no other could explain."""
        is_light = parameters.weights < self._min_weight
        distances = compute_isolation(parameters, is_light)
        is_near = distances < self._min_isolation * get_far_distance(parameters.means.shape[1])
        is_empty = parameters.weights[is_light] < 0.05 * self._min_weight
        return np.flatnonzero(is_light)[is_near | is_empty]


def _replace_by_splits(
    parameters: MixtureParameters, starved: Indices, parents: Indices
) -> MixtureParameters:
    """Split each parent along its relatively widest feature, and give a child to each starved."""
    k, n_splits = len(parameters.weights), len(parents)
    heavy = moves.take_components(parameters, parents)
    variances = heavy.variances
    ratios = variances / get_diagonals(compute_reference_covariance(parameters)[None])
    rows, features = np.arange(n_splits), ratios.round(6).argmax(axis=1)
    offsets = np.zeros(heavy.means.shape)
    offsets[rows, features] = variances[rows, features]
    if heavy.is_full:
        offsets = heavy.covariances[rows, features]
    offsets *= 1.2 / np.sqrt(variances[rows, features])[:, None]
    children = moves.split_components(heavy, offsets, np.full(n_splits, 0.5))
    children.weights[:] *= parameters.weights[parents].sum()
    indices = np.arange(k)
    indices[np.concatenate([parents, starved])] = k + np.arange(2 * n_splits)
    return moves.take_components(moves.concatenate_components(parameters, children), indices)
