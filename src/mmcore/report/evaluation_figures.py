"""The figures of an evaluation."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mmcore._types import Floats
from mmcore.report.decisions import NO_ANSWER, format_subject
from mmcore.report.figures import COLORS, MUTED_COLOR, TEXT_COLOR, add_legend_above, format_label
from mmcore.studies.evaluation import AUDIO_WEIGHTS, Evaluation
from mmcore.studies.open_set import OpenSetMetrics

SYSTEM_LABELS = {"audio": "Voice", "image": "Face", "fused": "Fused"}
MAX_LABELED_SUBJECTS = 48  # More names than this don't fit along an axis.
_SYSTEM_COLORS = dict(zip(SYSTEM_LABELS, COLORS, strict=False))
# The fused curve often coincides with another, so it is wider and drawn beneath them.
_LINE_STYLES: dict[str, dict[str, Any]] = {
    key: {"color": color, "linewidth": 1.2, "markersize": 3}
    for key, color in _SYSTEM_COLORS.items()
}
_LINE_STYLES["fused"].update(linewidth=3.2, markersize=6, zorder=1.9)
_DET_TICKS = (0.001, 0.01, 0.05, 0.2, 0.5, 0.8)
_OPEN_SET_TICKS = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


def plot_accuracy_by_weight(evaluation: Evaluation, figure: Figure) -> None:
    """Plot the fused accuracy against the audio weight."""
    axes = figure.subplots()
    axes.plot(
        AUDIO_WEIGHTS,
        evaluation.accuracy_by_weight,
        "o-",
        color=_SYSTEM_COLORS["fused"],
        label="Fused",
        zorder=3,
    )
    for key in evaluation.baselines:
        accuracy = evaluation.systems[key].accuracy.value
        axes.axhline(
            accuracy, color=_SYSTEM_COLORS[key], linestyle="--", label=f"{SYSTEM_LABELS[key]} alone"
        )
    weight_origin = (
        "Best on the test set" if evaluation.is_weight_tuned_on_test else "From the calibration"
    )
    axes.plot(
        evaluation.audio_weight,
        evaluation.systems["fused"].accuracy.value,
        "o",
        color=TEXT_COLOR,
        fillstyle="none",
        markersize=11,
        label=f"{weight_origin}: w = {evaluation.audio_weight:.2g}",
        clip_on=False,
        zorder=4,
    )
    axes.set(xticks=AUDIO_WEIGHTS, xlabel="Audio weight w (0 is the face alone, 1 the voice alone)")
    _format_accuracy_axis(axes, "Accuracy", axes.dataLim.ymin)
    add_legend_above(axes)


def plot_subject_accuracy(evaluation: Evaluation, figure: Figure) -> None:
    """Plot each subject's accuracy as bars or, for a large gallery, as sorted curves."""
    axes = figure.subplots()
    subjects = list(evaluation.systems["fused"].accuracy_by_subject)
    keys = list_reported_systems(evaluation)
    width, is_large_gallery = 0.8 / len(keys), len(evaluation.subjects) > MAX_LABELED_SUBJECTS
    for index, key in enumerate(keys):
        accuracies, color = evaluation.systems[key].accuracy_by_subject, _SYSTEM_COLORS[key]
        if is_large_gallery:
            edges = np.arange(len(accuracies) + 1)
            values = sorted(accuracies.values())
            axes.stairs(
                values,
                edges,
                baseline=None,
                color=color,
                label=SYSTEM_LABELS[key],
                linewidth=_LINE_STYLES[key]["linewidth"],
                zorder=_LINE_STYLES[key].get("zorder", 2),
            )
        else:
            positions = np.arange(len(subjects)) - 0.4 + (index + 0.5) * width
            values = [accuracies.get(subject, np.nan) for subject in subjects]
            axes.bar(positions, values, width, color=color, label=SYSTEM_LABELS[key])
    if is_large_gallery:
        axes.set_xlabel("People, from the hardest to the easiest for each system")
    else:
        _set_name_ticks(axes, subjects)
        axes.set_xlim(-0.6, len(subjects) - 0.4)
        axes.grid(visible=False, axis="x")
    _format_accuracy_axis(axes, "Accuracy", 0)
    add_legend_above(axes)


def plot_confusion_matrix(evaluation: Evaluation, figure: Figure) -> None:
    """Plot the fused predictions against the true subjects."""
    axes = figure.subplots()
    counts, column_labels = (
        evaluation.confusion_matrix,
        [*map(format_subject, evaluation.subjects), NO_ANSWER],
    )
    if not counts[:, -1].any():
        counts, column_labels = counts[:, :-1], column_labels[:-1]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    rows, columns = np.nonzero(counts)
    if len(counts) > MAX_LABELED_SUBJECTS:  # Cells would be too small to see.
        colors = np.where(rows == columns, COLORS[0], COLORS[3])
        axes.scatter(
            columns + 1, rows + 1, s=2 + 8 * fractions[rows, columns], c=colors, linewidths=0
        )
        axes.set(aspect="equal", xlim=(0, len(column_labels) + 1), ylim=(len(counts) + 1, 0))
    else:
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        font_size = min(9, 210 / len(counts))
        axes.set_yticks(range(len(counts)), map(format_label, column_labels[: len(counts)]))
        _set_name_ticks(axes, column_labels, max_characters=45)
        axes.tick_params(length=0, labelsize=min(8, font_size + 0.5))
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
            color = "white" if fractions[row, column] > 0.55 else TEXT_COLOR
            text = str(counts[row, column])
            axes.text(column, row, text, color=color, size=font_size, ha="center", va="center")
    axes.set(xlabel="Answer", ylabel="True person")
    axes.grid(visible=False)
    axes.spines[:].set_visible(True)


def plot_cmc(evaluation: Evaluation, figure: Figure) -> None:
    """Plot the cumulative match characteristic over the first 20 ranks."""
    axes = figure.subplots()
    for key in list_reported_systems(evaluation):
        curve = evaluation.systems[key].cmc[:20]
        axes.plot(
            np.arange(len(curve)) + 1, curve, "o-", label=SYSTEM_LABELS[key], **_LINE_STYLES[key]
        )
    axes.xaxis.set_major_locator(MaxNLocator(nbins=20, integer=True))
    axes.set(xlabel="Rank", xlim=(0.7, len(curve) + 0.3))
    _format_accuracy_axis(axes, "Person found by this rank", axes.dataLim.ymin)
    add_legend_above(axes)


def plot_det(evaluation: Evaluation, figure: Figure) -> None:
    """Plot the detection error trade-off on normal-deviate axes."""
    axes = figure.subplots()
    endpoints = _compute_normal_deviates(np.array([0.0, 1.0]))
    axes.plot(endpoints, endpoints, color=MUTED_COLOR, linewidth=0.6, linestyle=":")
    for key in list_reported_systems(evaluation):
        system = evaluation.systems[key]
        if system.det and system.verification:
            eer = system.verification.eer.value
            text = f"{SYSTEM_LABELS[key]}, EER {eer:.1%}"
            axes.plot(*_interpolate_det_curve(*system.det), label=text, **_LINE_STYLES[key])
            axes.plot(*_compute_normal_deviates(np.array([eer, eer])), "o", **_LINE_STYLES[key])
    ticks, tick_labels = (
        _compute_normal_deviates(np.array(_DET_TICKS)),
        [f"{100 * tick:g}%" for tick in _DET_TICKS],
    )
    axes.set_xticks(ticks, tick_labels)
    axes.set_yticks(ticks, tick_labels)
    limits = endpoints[0] - 0.08, ticks[-1] + 0.1
    axes.set(xlim=limits, ylim=limits, aspect="equal")
    axes.set(xlabel="False claims accepted", ylabel="True claims rejected")
    axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1))


def plot_open_set_curve(open_set: OpenSetMetrics, figure: Figure) -> None:
    """Plot the identification rate against the false-positive rate, with the default decision."""
    axes = figure.subplots()
    x, y = open_set.false_positive_rates, open_set.identification_rates
    axes.plot(x, y, color=_SYSTEM_COLORS["fused"], label="All thresholds", clip_on=False)
    point = x[open_set.default_index], y[open_set.default_index]
    label = f"Default: {point[1]:.1%} named rightly, {point[0]:.1%} of strangers named"
    axes.plot(*point, "o", color=TEXT_COLOR, label=label, clip_on=False, zorder=4)
    axes.set_xscale("symlog", linthresh=0.01, linscale=0.3)
    axes.set_xticks(_OPEN_SET_TICKS, [f"{tick:.0%}" for tick in _OPEN_SET_TICKS])
    axes.minorticks_off()
    axes.set(xlim=(0, 1), xlabel="Strangers given a name")
    _format_accuracy_axis(axes, "Enrolled people named rightly", 0)
    add_legend_above(axes)


def plot_reliability(open_set: OpenSetMetrics, figure: Figure) -> None:
    """Plot the accuracy of the decisions against their stated probability."""
    axes = figure.subplots()
    _, _, counts, probabilities, accuracies = np.transpose(open_set.reliability)
    left = min(0.5, np.floor(10 * probabilities.min()) / 10)
    axes.plot([0, 1], [0, 1], color=MUTED_COLOR, linewidth=0.8, linestyle=":", label="Calibrated")
    axes.plot(probabilities, accuracies, color=_SYSTEM_COLORS["fused"], linewidth=0.8)
    axes.scatter(
        probabilities,
        accuracies,
        s=8 + 80 * counts / counts.max(),
        color=_SYSTEM_COLORS["fused"],
        label="Decisions (the area follows their number)",
        clip_on=False,
        zorder=3,
    )
    axes.set(xlim=(left, 1), xlabel="Stated probability")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _format_accuracy_axis(axes, "Decisions that are correct", min(left, accuracies.min()))
    add_legend_above(axes)


def plot_eigenfaces(eigenfaces: Floats, figure: Figure) -> None:
    """Plot `eigenfaces`, of shape (n_images, height, width), in a row with zero as mid-gray."""
    axes = figure.add_axes((0, 0, 1, 1))
    figure.set_layout_engine("none")
    height, width = eigenfaces.shape[1:]
    for index, eigenface in enumerate(eigenfaces):
        left, max_magnitude = 1.06 * width * index, np.abs(eigenface).max()
        extent = (left, left + width, 0, height)
        axes.imshow(eigenface, cmap="gray", vmin=-max_magnitude, vmax=max_magnitude, extent=extent)
    axes.set(xlim=(0, left + width), ylim=(0, height))
    axes.set_axis_off()


def list_reported_systems(evaluation: Evaluation) -> list[str]:
    """List the keys of the systems to report: the fused one only if both modalities exist."""
    return list(evaluation.systems if len(evaluation.baselines) > 1 else evaluation.baselines)


def _format_accuracy_axis(axes: Axes, title: str, min_accuracy: float) -> None:
    bottom = max(0, np.floor(min_accuracy * 20 - 0.5) / 20)
    axes.set(ylabel=title, ylim=(bottom, 1 + 0.04 * (1 - bottom)))
    axes.yaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _set_name_ticks(axes: Axes, names: Sequence[str], max_characters: int = 90) -> None:
    """Label the x axis with `names`, rotated unless they fit in `max_characters`."""
    tick_labels = [format_label(name) for name in names]
    fits_horizontally = (max(map(len, tick_labels)) + 1) * len(tick_labels) <= max_characters
    axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=0 if fits_horizontally else 90)


def _interpolate_det_curve(false_alarm_rates: Floats, miss_rates: Floats) -> list[Floats]:
    """Subdivide the hull's edges, which are curved on normal-deviate axes."""
    vertices = miss_rates - false_alarm_rates
    fractions = (1 + np.tanh(np.linspace(-5, 5, 60))) / 2
    steps = vertices[:-1, None] + np.diff(vertices)[:, None] * fractions
    positions = np.union1d(steps, [0, *vertices])
    return [
        _compute_normal_deviates(np.interp(positions, vertices, rates))
        for rates in (false_alarm_rates, miss_rates)
    ]


def _compute_normal_deviates(rates: Floats) -> Floats:
    """Apply the probit function, clipped so that a rate of 0 lies on the edge of the plot."""
    return np.array([NormalDist().inv_cdf(rate) for rate in np.clip(rates, 4e-4, 1 - 4e-4)])
