"""A pool of worker processes that ends promptly on Ctrl-C or when its parent dies."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_worker_function: Callable[[Any], Any]


def map_in_processes(
    function: Callable[[_Item], _Result], items: Sequence[_Item], process_count: int
) -> Generator[tuple[int, _Result], None, None]:
    """Yield each item's index and result, in order of completion.

    `function` is pickled once for each process. With a `process_count` of 1 it runs in this one.
    Closing the generator terminates the processes.
    """
    if process_count == 1:
        yield from enumerate(map(function, items))
        return
    other_children = set(multiprocessing.active_children())
    # A fork is unsafe once OpenMP, FFmpeg or the progress bar has started a thread.
    context = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(process_count, context, _initialize_worker, (function,))
    try:
        with _prepare_worker_start():
            futures = {executor.submit(_run_task, items[i]): i for i in range(process_count)}
        futures |= {
            executor.submit(_run_task, items[i]): i for i in range(process_count, len(items))
        }
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BrokenProcessPool:
        raise OSError("a worker process died, perhaps out of memory; try --jobs 1") from None
    finally:
        for child in set(multiprocessing.active_children()) - other_children:
            child.terminate()
        executor.shutdown()


@contextmanager
def _prepare_worker_start() -> Iterator[None]:
    """Make the processes that start here single-threaded, and blind to the terminal's SIGINT."""
    environment = {name: os.environ.get(name) for name in _THREAD_VARIABLES}
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for name, value in environment.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(item: Any) -> Any:
    return _worker_function(item)
