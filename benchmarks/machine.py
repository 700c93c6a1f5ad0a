"""Timing, the machine's measured peak rates, and a description of the environment."""

import platform
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distributions

import numpy as np

from mmcore import _native

SPIN_WAIT_SECONDS = 0.15  # BLAS and OpenMP threads busy-wait for about this long after a call.
PACKAGES = (
    "numpy scipy scikit-learn scikit-learn-intelex faiss-cpu pykdtree librosa astroML pygmmis dask"
)


def measure_best_time(function):
    """Call `function` repeatedly for at least 0.25 s. Return its best time and its last output."""
    time.sleep(SPIN_WAIT_SECONDS)
    times = []
    while sum(times) < 0.25:
        output = None  # Free the previous output, so that the call can reuse its memory.
        start = time.perf_counter()
        output = function()
        times.append(time.perf_counter() - start)
    return min(times), output


@cache
def measure_dgemm_rate():
    """Return the floating-point operations per second of a large float64 matrix product."""
    matrix = np.random.default_rng(0).normal(size=(2000, 2000))
    time.sleep(0.3)
    return 2 * 2000**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=7))


@cache
def measure_memory_bandwidth():
    """Return the bytes per second that all threads together read from main memory."""
    buffers = np.ones((_native.get_thread_count(), 2**25))
    time.sleep(0.3)
    with ThreadPoolExecutor(len(buffers)) as pool:
        times = timeit.repeat(lambda: list(pool.map(np.max, buffers)), number=1, repeat=7)
    return buffers.nbytes / min(times)


def describe_environment():
    installed = {package.name.replace("_", "-"): package.version for package in distributions()}
    versions = ", ".join(
        f"{name} {installed[name]}" for name in PACKAGES.split() if name in installed
    )
    return (
        f"Target {_native.get_cpu_target()}, {_native.get_thread_count()} threads; measured DGEMM "
        f"{measure_dgemm_rate() / 1e9:.0f} GFLOP/s and memory bandwidth "
        f"{measure_memory_bandwidth() / 1e9:.0f} GB/s. "
        f"Python {platform.python_version()}, {versions}."
    )
