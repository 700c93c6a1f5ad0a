"""The progress display of a fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def display_progress(
    verbose: int, verbose_interval: int, n_updates: int | None
) -> Iterator[Callable[[int, float], None]]:
    """Yield a callback for each update's number and mean log-likelihood.

    `n_updates` is the total of the progress bar, or None if it is not known in advance.
    """
    if not verbose:
        yield lambda _iteration, _mean_log_likelihood: None
        return
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    with Progress("{task.description}", BarColumn(), TimeElapsedColumn()) as progress:
        task = progress.add_task("starting", total=n_updates)

        def report_update(iteration: int, mean_log_likelihood: float) -> None:
            description = f"update {iteration}: mean log-likelihood {mean_log_likelihood:.6f}"
            progress.update(task, completed=iteration, description=description)
            if verbose > 1 and iteration % verbose_interval == 0:
                progress.console.print(description, highlight=False)

        yield report_update
        progress.update(task, total=progress.tasks[0].completed)
