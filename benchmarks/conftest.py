"""Fixtures that time mmcore and its peers, and the summary that is printed after the run."""

import time
from pathlib import Path

import pytest
from machine import measure_best_time
from results import Comparison, Measurement, format_report, write_report

RESULTS_BY_FILE = {}


def pytest_addoption(parser):
    parser.addoption("--results", help="output directory for results.md and speed.png")
    parser.addoption(
        "--check-only",
        action="store_true",
        help="run each implementation once, for the assertions only, and report no timings",
    )


def pytest_configure(config):
    if config.getoption("--check-only"):
        if config.getoption("--results"):
            raise pytest.UsageError("--results needs timings, which --check-only does not take")
        config.option.benchmark_disable = True


@pytest.fixture
def results(request):
    """The list of results of the requesting benchmark's file."""
    relative_path = request.path.relative_to(Path(__file__).parent).as_posix()
    return RESULTS_BY_FILE.setdefault(relative_path, [])


@pytest.fixture
def time_functions(request):
    """Time a dict of functions in alternation for `n_rounds` rounds.

    Returns two dicts with the same keys: each function's best time in seconds, and its last output.
    """

    def time_once(function):
        start = time.perf_counter()
        output = function()
        return time.perf_counter() - start, output

    check_only = request.config.getoption("--check-only")
    measure_time = time_once if check_only else measure_best_time

    def run(functions, n_rounds=3):
        seconds, outputs = dict.fromkeys(functions, float("inf")), {}
        for _ in range(1 if check_only else n_rounds):
            for name, function in functions.items():
                elapsed, outputs[name] = measure_time(function)
                seconds[name] = min(seconds[name], elapsed)
        return seconds, outputs

    return run


@pytest.fixture
def compare_speed(request, time_functions, results):
    """Time `run_mmcore` and each of `peers`, record the speed-ups, and return the outputs by name.

    `targets` maps a peer to its target speed-up. `time_scales` maps an implementation to the factor
    that converts its time to the time of one whole job. `flops` or `memory_traffic` (bytes) is the
    work of one job, from which the report computes the fraction of the machine's peak. Jobs of one
    `group` also get a geometric mean, whose `group_target` applies to the first peer.
    """

    def run(job, run_mmcore, peers, *, targets=None, time_scales=None, n_rounds=3, **details):
        seconds, outputs = time_functions({"mmcore": run_mmcore, **peers}, n_rounds)
        seconds = {name: (time_scales or {}).get(name, 1) * seconds[name] for name in seconds}
        if not request.config.getoption("--check-only"):
            benchmark = request.getfixturevalue("benchmark")
            benchmark.pedantic(run_mmcore, rounds=1)
            benchmark.extra_info[job] = seconds
        for peer in peers:
            target = (targets or {}).get(peer)
            results.append(
                Comparison(job, peer, seconds["mmcore"], seconds[peer], target, **details)
            )
        return outputs

    return run


@pytest.fixture
def record_measurement(results):
    """Record one value, with a target that is reported and not asserted."""

    def record(label, value, unit="", *, at_most=None, at_least=None):
        results.append(Measurement(label, value, unit, at_most, at_least))

    return record


def pytest_terminal_summary(terminalreporter, config):
    if RESULTS_BY_FILE and not config.getoption("--check-only"):
        terminalreporter.write_line(format_report(RESULTS_BY_FILE, include_targets=True))
        if output_directory := config.getoption("--results"):
            write_report(RESULTS_BY_FILE, output_directory)
