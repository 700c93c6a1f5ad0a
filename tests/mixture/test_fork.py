"""A child that is forked while another thread fits inherits no lock in the held state."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")

# A thread runs the process's first fit and pauses in the first function for which `sys.argv[1]`
# is a suffix of "module:function". The main thread forks during that pause, and the child fits.
SCRIPT = """
import os, signal, sys, threading, time
import numpy as np
from mmcore import GaussianMixture

X = np.random.default_rng(0).normal(size=(200, 30))
is_paused = threading.Event()

def fit_mixture():
    GaussianMixture(2, tol=0, max_iter=2).fit(X, error_covariance=0.01)

def pause_once(frame, event, argument):
    module = frame.f_globals.get("__name__")
    if frame.f_code.co_name == "exec_module":
        module = frame.f_locals["module"].__name__.split("_x86")[0].removesuffix("_baseline")
    if f"{module}:{frame.f_code.co_name}".endswith(sys.argv[1]):
        sys.setprofile(None)
        is_paused.set()
        time.sleep(0.3)

threading.setprofile(pause_once)
thread = threading.Thread(target=fit_mixture)
thread.start()
assert is_paused.wait(60), "the fit did not call " + sys.argv[1]
if (pid := os.fork()) == 0:
    signal.alarm(20)
    fit_mixture()
    os._exit(0)
thread.join()
assert os.waitpid(pid, 0)[1] == 0, "the child failed or timed out"
"""


@pytest.mark.parametrize(
    "function",
    [
        "parameters:inverse_cholesky",  # a cached property
        "threadpoolctl:restore_original_limits",  # the BLAS thread limit
        "threadpoolctl:<module>",  # lazy imports
        "_kernels.cholesky:exec_module",
    ],
)
def test_child_fits_after_fork_during_a_fit(function):
    subprocess.run([sys.executable, "-c", SCRIPT, function], check=True, timeout=120)
