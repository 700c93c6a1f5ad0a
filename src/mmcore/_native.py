"""CPU target dispatch and thread limits. The only module that imports compiled code.

Each kernel family is an attribute of this module, loaded for the current target on first use.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmcore._kernels import (
        adapted_baseline,
        cholesky_baseline,
        elementwise_baseline,
        exact_baseline,
        kmeans_baseline,
        m_step_baseline,
        neighbors_baseline,
        runtime,
        uncertain_baseline,
        validate_baseline,
    )
    from mmcore._kernels.neighbors_baseline import KDTree as KDTree

    adapted = adapted_baseline
    kmeans = kmeans_baseline
    elementwise = elementwise_baseline
    exact = exact_float32 = exact_baseline
    cholesky = cholesky_baseline
    m_step = m_step_baseline
    neighbors = neighbors_baseline
    validate = validate_baseline
    uncertain = uncertain_baseline

# OpenMP's idle threads busy-wait for milliseconds by default and compete with the next BLAS call,
# so a loop that alternates both is 20 times slower. The runtime reads these once, at startup.
_SPIN_WAIT_DEFAULTS = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "1"}


def _load_runtime() -> ModuleType:
    """Load OpenMP with a short spin wait, unless the user set one, and restore `os.environ`."""
    user_configured = any(name in os.environ for name in ("OMP_WAIT_POLICY", *_SPIN_WAIT_DEFAULTS))
    # Importing scikit-learn disables LLVM's fork handler, without which a child process deadlocks.
    settings = {"KMP_INIT_AT_FORK": "TRUE"} | ({} if user_configured else _SPIN_WAIT_DEFAULTS)
    saved_environment = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        module = import_module("mmcore._kernels.runtime")
        module.get_max_threads()
        return module
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(saved_environment)


if not TYPE_CHECKING:
    runtime = _load_runtime()

_forced_target = os.environ.get("MMCORE_CPU")
_MAX_SERIAL_BLAS_SIZE = 25
_blas_lock = threading.RLock()  # the BLAS limit is process-wide, and each caller restores it
import_lock = threading.RLock()  # held during lazy imports

# A forked child inherits libgomp's thread pool state but not its threads, and would deadlock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=runtime.release_threads)
    os.register_at_fork(after_in_child=lambda: globals().update(_blas_lock=threading.RLock()))
    # A child would also inherit the module lock of another thread's unfinished import.
    os.register_at_fork(
        before=import_lock.acquire,
        after_in_parent=import_lock.release,
        after_in_child=import_lock.release,
    )


def _get_module_name(family: str, target: str) -> str:
    return f"mmcore._kernels.{family}_{target.replace('-', '_')}"


@cache
def get_available_targets() -> tuple[str, ...]:
    """Return the CPU targets that are compiled and that this machine supports, slowest first."""
    supported = runtime.get_supported_targets()
    return tuple(target for target in supported if find_spec(_get_module_name("cholesky", target)))


def get_cpu_target() -> str:
    """Return the target in use: the fastest, unless ``MMCORE_CPU`` names another."""
    targets = get_available_targets()
    if _forced_target and _forced_target not in targets:
        raise ValueError(
            f"MMCORE_CPU is {_forced_target!r}, but this machine supports only {', '.join(targets)}"
        )
    return _forced_target or targets[-1]


def has_openmp() -> bool:
    """Return whether the kernels were compiled with OpenMP."""
    return runtime.has_openmp()


@cache
def _read_cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), cgroup_file: Path = Path("/proc/self/cgroup")
) -> float:
    """Return the process's cgroup (v1 or v2) quota in CPUs, or infinity if there is none."""
    quota = math.inf
    groups = cgroup_file.read_text().splitlines() if cgroup_file.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in groups):
        file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for directory in (root / controllers / level for level in (group, *group.parents)):
            try:
                contents = [(directory / name).read_text() for name in file_names]
            except OSError:
                continue
            limit, period = " ".join(contents).split()
            if limit not in ("max", "-1"):
                quota = min(quota, int(limit) / int(period))
    return quota


def get_thread_count(requested: int | None = None) -> int:
    """Return `requested`, or if None the minimum of the OpenMP, affinity and cgroup limits."""
    if requested is not None:
        if not isinstance(requested, Integral) or not 1 <= requested <= 1024:
            raise ValueError(f"n_threads must be None or from 1 to 1024, not {requested!r}")
        return int(requested)
    thread_count = runtime.get_max_threads()
    if hasattr(os, "sched_getaffinity"):
        thread_count = min(thread_count, len(os.sched_getaffinity(0)))
    return math.ceil(min(thread_count, _read_cpu_quota()))


@contextmanager
def limit_blas_threads(size: int) -> Iterator[None]:
    """Limit BLAS to one thread, if a matrix of order `size` could activate its thread pool.

    The pool would busy-wait for 0.1 s after the call and compete with the next kernel.
    """
    if size <= _MAX_SERIAL_BLAS_SIZE:
        yield
        return
    with _blas_lock, _get_blas_controller().limit(limits=1):
        yield


def limit_product_threads(n_multiplications: int) -> AbstractContextManager[None]:
    """Call `limit_blas_threads` for a matrix product of any shape."""
    return limit_blas_threads(int(n_multiplications ** (1 / 3)))


@cache
def _get_blas_controller() -> Any:
    with import_lock:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")


@cache
def _load_kernel_module(family: str, _cache_key: str | None) -> ModuleType:
    name = _get_module_name(family, get_cpu_target())
    if not find_spec(name):
        raise AttributeError(f"there is no kernel family named {family!r}")
    with import_lock:
        return import_module(name)


if not TYPE_CHECKING:

    def __getattr__(family):
        return _load_kernel_module(family, _forced_target)
