"""The report of the synthetic study."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mmcore.metrics import Estimate
from mmcore.mixture.plot import plot_mixture
from mmcore.report.blocks import Block, Heading, Plot, Report, Table
from mmcore.report.figures import COLORS, TEXT_COLOR
from mmcore.studies.synthetic import (
    DECODING_METHODS,
    N_CLASSES,
    N_COMPONENTS,
    N_TEST_SEQUENCES,
    N_TRAIN_SAMPLES,
    SEQUENCE_LENGTH,
    TRAINING_METHODS,
    ConditionResult,
    SyntheticStudy,
)

_METHOD_PAIRS = list(product(TRAINING_METHODS, DECODING_METHODS))
_TRAINING_LABELS = {"clean": "Clean", "noisy": "Noisy", "uncertainty": "Uncertainty"}
_ABBREVIATIONS = {
    "clean": "clean",
    "noisy": "noisy",
    "conventional": "conv.",
    "uncertainty": "unc.",
}
_TRAINING_COLORS = dict(zip(TRAINING_METHODS, (COLORS[2], COLORS[1], COLORS[0]), strict=True))
_CONDITION_COLUMNS = {"Spread, dB": "g", "Ratio, dB": "g"}
_INTERVAL_COLUMNS = ("95% from", "95% to")


def build_synthetic_report(study: SyntheticStudy) -> Report:
    """Build the report of `study`."""
    conditions = study.conditions
    example = min(conditions, key=lambda condition: (-condition.spread_db, abs(condition.ratio_db)))
    blocks: list[Block] = [
        f"Each of {N_CLASSES} classes is a random mixture of {N_COMPONENTS} Gaussians in "
        f"two dimensions, with {N_TRAIN_SAMPLES} training rows and {N_TEST_SEQUENCES} test "
        f"sequences of {SEQUENCE_LENGTH} rows. Gaussian noise of known variance is added to "
        "every row. The ratio is the features' variance over the noise's mean variance, and the "
        "spread is the standard deviation of the rows' noise variances.",
        "Models are trained conventionally on the clean rows, which real work doesn't have; "
        "conventionally on the noisy rows; or on the noisy rows with their uncertainty. Each then "
        "decodes the noisy test sequences conventionally (conv.) or with their uncertainty (unc.). "
        + _describe_condition(example),
        Table(
            "accuracy",
            f"Mean accuracy by training and decoding. Guessing scores {1 / N_CLASSES:.1%}.",
            _CONDITION_COLUMNS
            | {
                f"{_ABBREVIATIONS[training]} + {_ABBREVIATIONS[decoding]}".capitalize(): ".1%"
                for training, decoding in _METHOD_PAIRS
            },
            [
                [
                    condition.spread_db,
                    condition.ratio_db,
                    *(condition.accuracy[method].value for method in _METHOD_PAIRS),
                ]
                for condition in conditions
            ],
            highlighted_row=conditions.index(example),
        ),
        Plot(
            "accuracy",
            "Accuracy against the ratio, with 95% intervals over the draws. Solid lines are "
            "uncertainty decoding, and dashed lines conventional decoding.",
            partial(_plot_accuracy, conditions),
            height=2.7,
        ),
        Table(
            "accuracy_intervals",
            "Accuracy with its interval.",
            _CONDITION_COLUMNS
            | {"Training": "", "Decoding": ""}
            | dict.fromkeys(["Accuracy", *_INTERVAL_COLUMNS], ".1%"),
            [
                [condition.spread_db, condition.ratio_db, *method, *condition.accuracy[method]]
                for condition in conditions
                for method in _METHOD_PAIRS
            ],
            max_rows=0,
        ),
        Heading("Distance from the true models"),
        Plot(
            "ellipses",
            f"The first draw at a ratio of {example.ratio_db:g} dB and a spread of "
            f"{example.spread_db:g} dB, with one class to a row: the training rows, the true "
            "components as dashed two-sigma ellipses, and the fitted ones in colour.",
            partial(_plot_ellipses, example),
            height=4.7,
        ),
        Table(
            "distance",
            "The mean sliced Wasserstein distance from fitted to true models, by training, and "
            "half the width of its 95% interval. The features' standard deviation is about 1.",
            _CONDITION_COLUMNS
            | {
                f"{_TRAINING_LABELS[training]}{suffix}": ".3f"
                for training in TRAINING_METHODS
                for suffix in ("", " ±")
            },
            [
                [condition.spread_db, condition.ratio_db]
                + [
                    cell
                    for estimate in condition.distance.values()
                    for cell in (estimate.value, estimate.high - estimate.value)
                ]
                for condition in conditions
            ],
            highlighted_row=conditions.index(example),
        ),
        "Every fit uses the default settings and is kept. Warnings from the fits, such as that a "
        f"component was floored or left empty: {study.n_warnings}.",
    ]
    return Report(
        "Learning from uncertain data",
        f"A synthetic study after Ozerov, Lagrange and Vincent (2012), "
        f"over {study.n_replicates} draws.",
        blocks,
        {
            "draws": study.n_replicates,
            "warnings": study.n_warnings,
            "conditions": [_serialize_condition(condition) for condition in conditions],
        },
    )


def _describe_condition(condition: ConditionResult) -> str:
    accuracy = {method: estimate.value for method, estimate in condition.accuracy.items()}
    return (
        f"At a ratio of {condition.ratio_db:g} dB and a spread of {condition.spread_db:g} dB, "
        f"ignoring the uncertainty scores {accuracy['noisy', 'conventional']:.1%}, using it to "
        f"decode scores {accuracy['noisy', 'uncertainty']:.1%}, and using it to train as well "
        f"scores {accuracy['uncertainty', 'uncertainty']:.1%}."
    )


def _serialize_condition(condition: ConditionResult) -> dict[str, Any]:
    return {
        "ratio_db": condition.ratio_db,
        "spread_db": condition.spread_db,
        "accuracy": {
            training: {
                decoding: condition.accuracy[training, decoding] for decoding in DECODING_METHODS
            }
            for training in TRAINING_METHODS
        },
        "distance": condition.distance,
    }


def _plot_accuracy(conditions: Sequence[ConditionResult], figure: Figure) -> None:
    spreads = sorted({condition.spread_db for condition in conditions})
    panels = figure.subplots(ncols=len(spreads), sharey=True, squeeze=False)[0]
    for axes, spread_db in zip(panels, spreads, strict=True):
        panel_conditions = [
            condition for condition in conditions if condition.spread_db == spread_db
        ]
        ratios = [condition.ratio_db for condition in panel_conditions]
        for method in _METHOD_PAIRS:
            _plot_accuracy_curve(
                axes,
                ratios,
                [condition.accuracy[method] for condition in panel_conditions],
                *method,
            )
        axes.set(
            title=f"Spread {spread_db:g} dB", xlabel="Feature-to-noise ratio, dB", xticks=ratios
        )
    panels[0].set_ylabel("Accuracy")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)


def _plot_accuracy_curve(
    axes: Axes, ratios: Sequence[float], estimates: Sequence[Estimate], training: str, decoding: str
) -> None:
    mean, low, high = np.transpose(estimates)
    color, is_solid = _TRAINING_COLORS[training], decoding == "uncertainty"
    name = f"{_TRAINING_LABELS[training]} training" if is_solid else None
    axes.plot(ratios, mean, "o-" if is_solid else "--", color=color, label=name, markersize=3)
    axes.fill_between(ratios, low, high, color=color, alpha=0.12, linewidth=0)


def _plot_ellipses(condition: ConditionResult, figure: Figure) -> None:
    panels = figure.subplots(N_CLASSES, len(TRAINING_METHODS), sharex=True, sharey=True)
    for (row, column), axes in np.ndenumerate(panels):
        training = TRAINING_METHODS[column]
        with rc_context({"lines.linestyle": "--"}):
            plot_mixture(condition.models["true"][row], ax=axes, color=TEXT_COLOR)
        for line in axes.lines:
            line.set(linewidth=0.7, zorder=3)
        plot_mixture(
            condition.models[training][row],
            condition.train_samples[training][row],
            ax=axes,
            color=_TRAINING_COLORS[training],
        )
        axes.set(xlim=(-5, 5), ylim=(-3.8, 3.8))
        axes.grid(visible=False)
        if row == 0:
            axes.set_title(f"{_TRAINING_LABELS[training]} training")
