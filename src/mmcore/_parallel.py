"""An ordered map over threads, for jobs that spend their time in NumPy and in decoders."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from mmcore._native import get_thread_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_PENDING_ITEMS_PER_THREAD = 4


def create_fork_safe_lock() -> threading.Lock:
    """Return a lock that a forked child never inherits in the locked state. Create few of them."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


class _SharedBlasLimit:
    """BLAS has one thread count per process, so the last of overlapping users restores it."""

    def __init__(self) -> None:
        self._lock, self._user_count = create_fork_safe_lock(), 0
        self._limiter: Any = None

    @contextmanager
    def hold_limit(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                self._limiter = _get_controller("blas").limit(limits=1)
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._limiter.restore_original_limits()


# A context manager and decorator. BLAS rounds differently on different numbers of threads.
use_serial_blas = _SharedBlasLimit().hold_limit


@cache
def _get_controller(user_api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=user_api)


def map_in_threads(
    function: Callable[[_Item], _Result],
    items: Sequence[_Item],
    on_result: Callable[[], None] = lambda: None,
    is_large: Callable[[_Item], bool] = lambda item: False,
) -> list[_Result]:
    """Return ``function(item)`` for each item, in order, using all cores.

    BLAS runs on one thread meanwhile, so that no result depends on the thread count. Of several
    errors, that of the earliest item is raised.

    Parameters
    ----------
    function : callable
    items : sequence
    on_result : callable, optional
        Called on the caller's thread after each item.
    is_large : callable, optional
        Selects items to run on the caller's thread: one at a time, and interruptible by Ctrl-C.
    """
    thread_count = min(get_thread_count(), len(items))
    results: list[_Result] = []
    pending: deque[tuple[_Item, Future[_Result] | None]] = deque()

    def collect_results(max_pending_count: int) -> None:
        while len(pending) > max_pending_count:
            item, future = pending.popleft()
            results.append(function(item) if future is None else future.result())
            on_result()

    # OpenMP's thread count is per thread, so each worker sets its own.
    pool = ThreadPoolExecutor(
        max(thread_count, 1), initializer=lambda: _get_controller("openmp").limit(limits=1)
    )
    with use_serial_blas():
        try:
            for item in items:
                is_serial = thread_count == 1 or is_large(item)
                pending.append((item, None if is_serial else pool.submit(function, item)))
                collect_results(_PENDING_ITEMS_PER_THREAD * (thread_count - 1))
            collect_results(0)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return results
