"""The time that importing mmcore adds to importing NumPy."""

import subprocess
import sys
from functools import partial

BASELINE = "import numpy"
STATEMENTS = ["import numpy, mmcore", "from mmcore import GaussianMixture"]


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], check=True, capture_output=True).stdout


def test_import_time(time_functions, record_measurement):
    functions = {statement: partial(run_python, statement) for statement in [BASELINE, *STATEMENTS]}
    seconds, _ = time_functions(functions)
    for statement in STATEMENTS:
        overhead = seconds[statement] - seconds[BASELINE]
        record_measurement(f"`{statement}`, beyond `{BASELINE}`", overhead, "s", at_most=0.1)
    fitted_mean = run_python(f"{STATEMENTS[1]}; print(GaussianMixture().fit([[1], [3]]).means_)")
    assert fitted_mean.strip() == b"[[2.]]"
