"""Benchmark results as Markdown tables and a chart."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import machine


@dataclass
class Comparison:
    """The times of mmcore and of one peer on one job."""

    job: str
    peer: str
    mmcore_seconds: float
    peer_seconds: float
    target: float | None
    group: str | None = None
    group_target: float | None = None
    flops: float | None = None
    memory_traffic: float | None = None

    @property
    def speedup(self):
        return self.peer_seconds / self.mmcore_seconds


@dataclass
class Measurement:
    """One value, with optional target bounds."""

    label: str
    value: float
    unit: str
    at_most: float | None
    at_least: float | None


def format_duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def format_peak_fraction(comparison):
    if comparison.flops:
        flop_rate = comparison.flops / comparison.mmcore_seconds
        return f"{flop_rate / machine.measure_dgemm_rate():.0%} of DGEMM"
    if comparison.memory_traffic:
        byte_rate = comparison.memory_traffic / comparison.mmcore_seconds
        return f"{byte_rate / machine.measure_memory_bandwidth():.0%} of bandwidth"
    return ""


def format_target_status(target, is_met):
    return target if is_met else f"{target} **missed**"


def format_speedup_cells(speedups, targets):
    """Return the speed-up cell and the target cell, from dicts by peer. The default target is 1."""
    speedup_texts, target_texts = [], []
    for peer, speedup in speedups.items():
        n_decimals = 2 if speedup < 1 else 1 if speedup < 20 else 0
        speedup_texts.append(f"{peer} {speedup:,.{n_decimals}f}x")
        target = targets.get(peer) or 1
        if speedup < 1 or target != 1:
            target_texts.append(format_target_status(f"{peer} {target:.3g}x", speedup >= target))
    return ", ".join(speedup_texts), ", ".join(target_texts)


def group_comparisons(comparisons, attribute):
    groups = {}
    for comparison in comparisons:
        if key := getattr(comparison, attribute):
            groups.setdefault(key, []).append(comparison)
    return groups


def generate_comparison_rows(comparisons):
    yield "job", "mmcore", "fraction of peak", "speed-up over", "target"
    yield "---", "--:", "--:", "---", "---"
    for job, runs in group_comparisons(comparisons, "job").items():
        speedups = {run.peer: run.speedup for run in runs}
        cells = format_speedup_cells(speedups, {run.peer: run.target for run in runs})
        yield job, format_duration(runs[0].mmcore_seconds), format_peak_fraction(runs[0]), *cells
    for group, runs in group_comparisons(comparisons, "group").items():
        speedups = {
            peer: statistics.geometric_mean(run.speedup for run in peer_runs)
            for peer, peer_runs in group_comparisons(runs, "peer").items()
        }
        cells = format_speedup_cells(speedups, {runs[0].peer: runs[0].group_target})
        yield f"**{group}, geometric mean**", "", "", *cells


def generate_measurement_rows(measurements):
    yield "quantity", "measured", "target"
    yield "---", "--:", "--:"
    for measurement in measurements:
        value, target = measurement.value, ""
        if (bound := measurement.at_most) is not None:
            target = format_target_status(f"at most {bound:g}", value <= bound)
        if (bound := measurement.at_least) is not None:
            target = format_target_status(f"at least {bound:g}", value >= bound)
        yield measurement.label, f"{value:.4g} {measurement.unit}", target


def format_report(results_by_file, *, include_targets):
    """Return a Markdown section for each file. The targets are the last column of each table."""
    row_generators = {Comparison: generate_comparison_rows, Measurement: generate_measurement_rows}
    sections = [machine.describe_environment()]
    for file_name, results in results_by_file.items():
        sections.append(f"## {file_name}")
        for result_type, generate_rows in row_generators.items():
            if selected := [result for result in results if isinstance(result, result_type)]:
                rows = (row if include_targets else row[:-1] for row in generate_rows(selected))
                sections.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(sections) + "\n"


def plot_speedups(comparisons, path):
    """Plot the speed-up over the fastest peer, for each job that has a target above 1."""
    from matplotlib.figure import Figure

    bars = [
        min(runs, key=lambda run: run.peer_seconds)
        for runs in group_comparisons(comparisons, "job").values()
        if any((run.target or 1) > 1 for run in runs)
    ]
    if not bars:
        return
    figure = Figure(figsize=(9, 1 + 0.25 * len(bars)), layout="constrained")
    axes = figure.subplots()
    widths = [bar.speedup - 1 for bar in bars]
    container = axes.barh([bar.job for bar in bars], widths, left=1, color="#2a6f97")
    axes.bar_label(container, [f"{bar.speedup:.1f}x {bar.peer}" for bar in bars], padding=3, size=8)
    axes.set(xscale="log", xlabel="speed-up over the fastest peer", ylim=(len(bars), -1))
    axes.set_xlim(right=6 * max(bar.speedup for bar in bars))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def write_report(results_by_file, output_directory):
    """Write the tables, without targets as in the manual, and the chart."""
    output_directory = Path(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    report = format_report(results_by_file, include_targets=False)
    (output_directory / "results.md").write_text(report, encoding="utf-8")
    results = [result for file_results in results_by_file.values() for result in file_results]
    comparisons = [result for result in results if isinstance(result, Comparison)]
    plot_speedups(comparisons, output_directory / "speed.png")
