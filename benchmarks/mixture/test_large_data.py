"""Memory use during a fit, a large memory-mapped file, and a Dask cluster."""

import subprocess
import sys
import time
from functools import partial
from unittest.mock import patch

import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, wait
from problems import (
    assert_parameters_close,
    create_mixture,
    generate_exact_problem,
    generate_uncertain_problem,
    get_parameters,
)

import mmcore
from mmcore.mixture.em import loop

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="reads /proc and the loopback interface's counter"
)

# Prints the anonymous resident memory before the fit, and its peak increase, in MB. Unlike
# tracemalloc, that includes the kernels' allocations.
MONITORED_FIT_SCRIPT = """
import re, sys, threading, time
import numpy as np
import mmcore

def read_anonymous_rss():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])

X, *errors = (np.load(path, mmap_mode="r") for path in sys.argv[2:])
model = mmcore.GaussianMixture(8, max_iter=5, tol=0, random_state=0)
thread = threading.Thread(target=lambda: model.fit(X, error_covariance=(errors or [None])[0]))
baseline = peak = read_anonymous_rss()
thread.start()
while thread.is_alive():
    peak = max(peak, read_anonymous_rss())
    time.sleep(0.001)
mmcore.save(model, sys.argv[1])
print(baseline / 1e6, (peak - baseline) / 1e6)
"""


def fit_in_subprocess(*input_paths):
    """Return the fitted model, the memory before the fit and its peak increase, both in MB."""
    model_path = input_paths[0].with_name("model.npz")
    command = [sys.executable, "-c", MONITORED_FIT_SCRIPT, model_path, *input_paths]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return mmcore.load(model_path), *map(float, output.split())


def assert_fit_quality(model, parameters, X, errors=None):
    """Require a likelihood near that of `parameters`, which are close to the generating ones."""
    baseline = mmcore.GaussianMixture.from_parameters(*parameters)
    actual, expected = (each.score(X, error_covariance=errors) for each in (model, baseline))
    assert model.n_iter_ == 5
    assert actual > expected - 0.05


def test_memory_is_independent_of_n_samples(record_measurement, tmp_path):
    paths, target = (tmp_path / "X.npy", tmp_path / "errors.npy"), None
    for n_samples in 300_000, 3_000_000:
        X, errors, parameters = generate_uncertain_problem(n_samples, 5, 8, "full")
        np.save(paths[0], X)
        np.save(paths[1], errors)
        model, _, increase = fit_in_subprocess(*paths)
        label = f"memory beyond the inputs, uncertain fit of {n_samples:,} x 5"
        record_measurement(label, increase, "MB", at_most=target)
        target = round(increase + 2, 1)
        assert_fit_quality(model, parameters, X, errors)


def test_six_gigabyte_memmap(record_measurement, tmp_path):
    path, n_blocks = tmp_path / "X.npy", 50
    block, parameters = generate_exact_problem(1_000_000, 15, 8, "full")
    X = np.lib.format.open_memmap(path, "w+", np.float64, (n_blocks * len(block), block.shape[1]))
    X.reshape(n_blocks, *block.shape)[:] = block
    X.flush()
    start = time.perf_counter()
    model, baseline, increase = fit_in_subprocess(path)
    elapsed = time.perf_counter() - start
    del X
    path.unlink()
    record_measurement("6 GB memory-mapped file: initialization and 5 updates", elapsed, "s")
    label = "6 GB memory-mapped file: peak anonymous memory"
    record_measurement(label, baseline + increase, "MB", at_most=300)
    assert_fit_quality(model, parameters, block)


def measure_update_traffic(model, X):
    """Fit `model`, and return the loopback traffic between consecutive E steps, in MB."""
    sent_megabytes, accumulate_statistics = [], loop.accumulate_statistics

    def record_and_accumulate(*args, **kwargs):
        sent_megabytes.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent / 1e6)
        return accumulate_statistics(*args, **kwargs)

    with patch.object(loop, "accumulate_statistics", record_and_accumulate):
        model.fit(X)
    return np.diff(sent_megabytes)


def test_dask_cluster(compare_speed, record_measurement):
    n, d, k, n_updates = 4_000_000, 20, 64, 5
    X, initial = generate_exact_problem(n, d, k, "full")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        chunks = np.split(X, 8)
        futures = client.scatter(chunks)
        blocks = [da.from_delayed(future, chunks[0].shape, X.dtype) for future in futures]
        wait(dask_array := da.concatenate(blocks).persist())
        models = compare_speed(
            f"EM update on 2 Dask workers, {n:,} x {d}, {k} full",
            partial(create_mixture(initial, n_updates).fit, dask_array),
            {"in memory": partial(create_mixture(initial, n_updates, n_threads=2).fit, X)},
            time_scales=dict.fromkeys(("mmcore", "in memory"), 1 / n_updates),
            targets={"in memory": 0.8},
            n_rounds=2,
        )
        traffic = measure_update_traffic(create_mixture(initial, 10), dask_array)
    record_measurement("Dask: network traffic of an update, median", np.median(traffic), "MB")
    record_measurement("Dask: network traffic of an update, maximum", traffic.max(), "MB")
    parameter_megabytes = sum(array.nbytes for array in initial) / 1e6
    record_measurement("Dask: size of the parameters", parameter_megabytes, "MB")
    assert_parameters_close(models["mmcore"], get_parameters(models["in memory"]), atol=1e-10)
