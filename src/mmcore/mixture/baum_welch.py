"""Baum-Welch statistics: the public form of a mixture's sufficient statistics."""

from dataclasses import dataclass

import numpy as np

from mmcore._types import Floats
from mmcore.mixture.statistics import SufficientStatistics, recenter_statistics


@dataclass(frozen=True, eq=False)
class BaumWelchStatistics:
    """Sums over rows, weighted by each component's responsibility. Use ``+`` or `sum` to add them.

    With errors or missing values, they are the expected sums of the noise-free rows.

    Attributes
    ----------
    counts : ndarray of shape (n_components,)
    first_order : ndarray of shape (n_components, n_features)
        The sum of the rows.
    second_order : ndarray
        The sum of the rows' outer products, (n_components, n_features, n_features), for "full" and
        "tied" covariances. Otherwise the sum of their squares, (n_components, n_features).
    log_likelihood : float
        The total over the rows.
    """

    counts: Floats
    first_order: Floats
    second_order: Floats
    log_likelihood: float

    @classmethod
    def from_centered(
        cls, statistics: SufficientStatistics, means: Floats
    ) -> "BaumWelchStatistics":
        """Return the statistics about zero, from those about `means`."""
        log_likelihood, counts, first_order, second_order = recenter_statistics(statistics, -means)
        return cls(np.array(counts), first_order, second_order, log_likelihood)

    def __add__(self, other: "BaumWelchStatistics") -> "BaumWelchStatistics":
        if not isinstance(other, BaumWelchStatistics):
            return NotImplemented
        if self.second_order.shape != other.second_order.shape:
            raise ValueError(
                "statistics of different mixtures cannot be added: second_order has the shapes "
                f"{self.second_order.shape} and {other.second_order.shape}"
            )
        return BaumWelchStatistics(
            self.counts + other.counts,
            self.first_order + other.first_order,
            self.second_order + other.second_order,
            self.log_likelihood + other.log_likelihood,
        )

    def __radd__(self, other: int) -> "BaumWelchStatistics":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # sum starts at 0
