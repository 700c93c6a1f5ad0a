"""The total density of a mixture over the levels of discrete features.

Components that sit on single levels have a density that sums to more than 1 over the levels. That
gain grows with the row count, so an information criterion would always add such components.
"""

import math
from typing import NamedTuple

import numpy as np

from mmcore._types import Floats, Indices
from mmcore.mixture.parameters import MixtureParameters, get_diagonals
from mmcore.mixture.problem import FitProblem

STEP_OFFSETS = np.arange(-7, 8)  # enough for a standard deviation of up to one step


class Lattice(NamedTuple):
    """The discrete features that are not binary, with the step and the levels of each."""

    features: Indices  # (m,)
    resolutions: Floats  # (m,)
    levels: list[Floats]

    @classmethod
    def create(cls, problem: FitProblem) -> "Lattice | None":
        """Return the lattice of a problem, or None if no feature is on one."""
        if (discrete := problem.discrete_features) is None:
            return None
        values = problem.lazy_subsample.scale_subsample.dataset.values
        levels = {
            feature: np.unique(values[np.isfinite(values[:, feature]), feature])
            for feature in np.flatnonzero(discrete.resolutions)
        }
        if not (features := [feature for feature in levels if len(levels[feature]) > 2]):
            return None
        return cls(
            np.array(features), discrete.resolutions[features], [levels[f] for f in features]
        )

    def compute_rounding_variances(self, n_features: int) -> Floats:
        """Return the variances (d,) of a value within one step, which are 0 off the lattice."""
        variances = np.zeros(n_features)
        variances[self.features] = self.resolutions**2 / 12
        return variances

    def compute_log_mass(self, parameters: MixtureParameters) -> float:
        """Return the log of the density's sum over the lattice, times the volume of a cell.

        It uses each component's marginals, and is 0 if all are wider than one step.
        """
        stds = np.sqrt(get_diagonals(parameters.covariances)[:, self.features]) / self.resolutions
        log_masses = np.zeros(len(stds))
        for index in np.flatnonzero((stds < 1).any(axis=0)):
            means, std = parameters.means[:, self.features[index], None], stds[:, index, None]
            phases = abs(means - self.levels[index]).min(axis=1) / self.resolutions[index] % 1
            densities = np.exp(-0.5 * ((phases[:, None] + STEP_OFFSETS) / std) ** 2) / std
            log_masses += np.log(np.maximum(densities.sum(axis=1) / math.sqrt(math.tau), 1))
        log_weights = np.log(np.maximum(parameters.weights, math.ulp(0)))
        return float(np.logaddexp.reduce(log_weights + log_masses))
