"""The stopping criterion that EM uses when no `tol` is given."""

import math
from typing import NamedTuple, Protocol


class StoppingCriterion(Protocol):
    """The interface of a stopping criterion for `run_em`."""

    def has_converged(self, lower_bounds: list[float]) -> bool:
        """Return whether EM should stop, given each iteration's objective per row."""


class ConvergenceCriterion(NamedTuple):
    """Convergence by the extrapolated remaining gain in mean log-likelihood per row."""

    max_remaining_gain: float
    window_size: int  # the number of iterations over which a gain is measured
    max_rate: float  # the cap on the estimated ratio of consecutive windows' gains
    min_increasing_gain: float  # gains that increase and exceed this rule out convergence

    def has_converged(self, lower_bounds: list[float]) -> bool:
        """Return whether EM should stop, given each iteration's mean log-likelihood."""
        return self.estimate_remaining_gain(lower_bounds) < self.max_remaining_gain

    def estimate_remaining_gain(self, lower_bounds: list[float]) -> float:
        """Return the sum of the geometric series that starts with the last window's gain."""
        window = self.window_size
        if len(lower_bounds) <= window:
            return math.inf
        gain = abs(lower_bounds[-1] - lower_bounds[-1 - window])
        previous_gain = 0.0
        if len(lower_bounds) > 2 * window:
            previous_gain = abs(lower_bounds[-1 - window] - lower_bounds[-1 - 2 * window])
        half_window_gain = abs(lower_bounds[-1] - lower_bounds[-1 - window // 2])
        is_increasing = gain > previous_gain or 2 * half_window_gain > gain
        if is_increasing and half_window_gain > self.min_increasing_gain:
            return math.inf
        rate = gain / previous_gain if gain < self.max_rate * previous_gain else self.max_rate
        return gain / (1 - rate)


EXACT_CRITERION = ConvergenceCriterion(
    max_remaining_gain=1e-3, window_size=1, max_rate=0.6, min_increasing_gain=math.inf
)
# Errors flatten the likelihood, so that a small gain is still a large change in the parameters.
UNCERTAIN_CRITERION = ConvergenceCriterion(
    max_remaining_gain=1e-5, window_size=6, max_rate=0.9, min_increasing_gain=1e-10
)
