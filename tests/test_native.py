"""Threads, forks, signals and limits. Tests that change process state run in a subprocess."""

import os
import subprocess
import sys
import textwrap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracle import generate_problem
from threadpoolctl import threadpool_info, threadpool_limits

from mmcore import GaussianMixture, _native

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets CPU affinity")
PRELUDE = """
import os, signal, threading, time
import numpy as np
from mmcore import GaussianMixture, _native
X = np.random.default_rng(0).normal(size=(20_000, 8))
count_threads = lambda: len(os.listdir("/proc/self/task"))
"""


def run_script(code, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | variables
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


@linux_only
def test_fit_succeeds_in_forked_child():
    code = """
        expected = GaussianMixture(4, n_threads=2).fit(X).means_
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int((GaussianMixture(4, n_threads=2).fit(X).means_ != expected).any()))
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(code, KMP_INIT_AT_FORK="FALSE") == ["0"]  # as importing scikit-learn sets it


@linux_only
@pytest.mark.parametrize("n_threads", [1, 2])
def test_sigint_interrupts_kernel_and_preserves_parameters(n_threads):
    code = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rows = np.random.default_rng(0).normal(size=(3000, 60))
        model = GaussianMixture(16, max_iter=1, tol=0, warm_start=True, n_threads={n_threads})
        before = model.fit(rows).means_.copy()
        huge_input = np.broadcast_to(rows[0], (10**9, 60))
        for call in (model.score, model.fit):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                call(huge_input)
            except KeyboardInterrupt:
                print((model.means_ == before).all())
    """
    assert run_script(code) == ["True", "True"]


@linux_only
def test_thread_count_respects_limits():
    code = "before = count_threads(); GaussianMixture(4).fit(X); print(count_threads() - before)"
    assert run_script(code, OMP_NUM_THREADS="1") == ["0"]
    assert run_script("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);" + code) == ["0"]
    assert run_script("X = X[:200];" + code) == ["0"]
    expected = "2" if _native.has_openmp() else "0"
    assert run_script(code.replace("(4)", "(4, n_threads=3)")) == [expected]
    with threadpool_limits(1):
        assert _native.get_thread_count() == 1


@pytest.mark.parametrize(
    ("cgroup_text", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "100000 100000\n"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000\n"}, np.inf),
        (
            "4:memory:/x\n3:cpu,cpuacct:/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            0.5,
        ),
    ],
)
def test_thread_count_respects_cgroup_quota(tmp_path, monkeypatch, cgroup_text, files, quota):
    for name, text in (files | {"cgroup": cgroup_text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _native._read_cpu_quota(tmp_path, tmp_path / "cgroup") == quota
    monkeypatch.setattr(_native, "_read_cpu_quota", lambda: quota)
    assert 1 <= _native.get_thread_count() <= np.ceil(quota)


def test_concurrent_fits_restore_blas_thread_limit():
    X, before = generate_problem(300, 40, 2)[0], threadpool_info()
    X[:, 0] = X[:, 1]  # so that the floor needs LAPACK
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: GaussianMixture(2).fit(X).covariances_, range(8))
    assert_array_equal(others, [first] * 7)
    assert threadpool_info() == before


def test_concurrent_scoring_matches_serial_scoring():
    X = generate_problem(50_000, 8, 4)[0]
    model, parts = GaussianMixture(4).fit(X), np.split(X, 10)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(
            np.hstack(list(pool.map(model.score_samples, parts))), model.score_samples(X)
        )


def test_kernel_releases_gil():
    """This thread can observe partially written output only if the kernel releases the GIL."""
    from mmcore.mixture.data.dataset import Dataset
    from mmcore.mixture.e_step.kernels import EStepOptions, run_exact_e_step

    X = generate_problem(2000, 40, 8)[0]
    densities = np.zeros(400_000)
    rows = Dataset(np.broadcast_to(X[0], (len(densities), 40)), n_threads=1)
    arguments = (
        rows,
        GaussianMixture(8).fit(X)._get_parameters(),
        EStepOptions(log_densities=densities),
    )
    worker, partially_written = threading.Thread(target=run_exact_e_step, args=arguments), False
    worker.start()
    while worker.is_alive():
        partially_written |= bool(densities[0] != 0 and densities[-1] == 0)
    assert partially_written


@linux_only
def test_repeated_fits_leak_no_memory_or_threads():
    code = """
        for _ in range(2):
            for _ in range(500):
                model = GaussianMixture(2, max_iter=2, tol=0, n_threads=2)
                model.fit(X[:300], error_covariance=X[:300] ** 2)
            print(open("/proc/self/statm").read().split()[1], count_threads())
    """
    pages, threads, final_pages, final_threads = map(int, run_script(code))
    assert final_pages - pages < 100
    assert final_threads == threads


@pytest.mark.parametrize(("variables", "spin_count"), [({}, 2000), ({"GOMP_SPINCOUNT": "7"}, 7)])
def test_spin_count_defaults_to_short_wait(variables, spin_count):
    environment = os.environ | variables | {"OMP_DISPLAY_ENV": "VERBOSE"}
    command = [sys.executable, "-c", "import os, mmcore; print(os.environ.get('GOMP_SPINCOUNT'))"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert process.stdout.strip() == variables.get("GOMP_SPINCOUNT", "None")
    if "GOMP_SPINCOUNT" not in process.stderr:
        pytest.skip("this build doesn't use GNU OpenMP")
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in process.stderr


def test_environment_variable_selects_cpu_target():
    assert run_script("print(_native.get_cpu_target())", MMCORE_CPU="baseline") == ["baseline"]
    with pytest.raises(AssertionError, match="MMCORE_CPU is 'z80'"):
        run_script("GaussianMixture().fit(X)", MMCORE_CPU="z80")
