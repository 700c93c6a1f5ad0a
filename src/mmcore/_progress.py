"""Progress reporting for long jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

ProgressCallback: TypeAlias = Callable[[int, int], None]


@dataclass
class ProgressCounter:
    """Counts steps of work, and passes the completed and total counts to `callback`."""

    callback: ProgressCallback | None
    total: int
    completed: int = 0

    def advance(self, step_count: int = 1) -> None:
        """Report `step_count` more steps as completed."""
        self.completed += step_count
        if self.callback:
            self.callback(self.completed, self.total)
