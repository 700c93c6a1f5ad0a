"""The report of the speaker study."""

from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from mmcore.datasets.noisy_speech import parse_snr
from mmcore.report.blocks import Block, Cell, Plot, Report, Table
from mmcore.studies.speakers import CASES, SpeakerStudy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS_PER_ROW = 4
_MARKERS = "os^D"


def build_speaker_report(study: SpeakerStudy) -> Report:
    """Build the report of `study`: the accuracy of the four cases as a plot and as a table."""
    case_numbers = range(1, len(CASES) + 1)
    pairs: list[tuple[Cell, ...]] = [
        (train, test, int(study.utterance_counts[column]), *study.accuracy[row, column].tolist())
        for (row, train), (column, test) in product(
            enumerate(study.train_conditions), enumerate(study.test_conditions)
        )
    ]
    keys = ["train", "test", "trials", *(f"case{number}" for number in case_numbers)]
    results: dict[str, Any] = {
        "speakers": study.speakers,
        "components": study.n_components,
        "updates": study.n_iterations,
        "frame_share": study.frame_fraction,
        "cases": CASES,
        "pairs": [dict(zip(keys, pair, strict=True)) for pair in pairs],
    }
    blocks: list[Block] = [
        "Case 1 trains and decodes on the noisy features, and case 2 on the enhanced features. "
        "Case 3 trains as case 2 does, and adds each frame's error covariance to the model's when "
        "it decodes. Case 4 uses the error covariances in training as well. A condition such as "
        "m6dB is an SNR of \N{MINUS SIGN}6 dB, and multi pools the training conditions. "
        "Without uncertainty in training, case 4 equals case 3 and hides its curve.",
        Plot(
            "accuracy_by_snr",
            "Accuracy against the SNR of the test speech, for each training condition.",
            partial(_plot_accuracy_by_snr, study),
            height=0.8 + 2.1 * _count_panel_rows(study),
        ),
        Table(
            "accuracy",
            "Accuracy for each pair of a training and a test condition.",
            {"Train": "", "Test": "", "Trials": "d"}
            | {f"Case {number}": ".1%" for number in case_numbers},
            pairs,
        ),
    ]
    subtitle = (
        f"{len(study.speakers)} speakers, each a mixture of {study.n_components} diagonal "
        f"Gaussians after {study.n_iterations} updates"
    )
    return Report("Speakers in noise", subtitle, blocks, results)


def _count_panel_rows(study: SpeakerStudy) -> int:
    return -(-len(study.train_conditions) // _PANELS_PER_ROW)


def _plot_accuracy_by_snr(study: SpeakerStudy, figure: "Figure") -> None:
    """Plot one panel per training condition, with the clean test condition on the right."""
    snrs = np.array([parse_snr(name) for name in study.test_conditions])
    is_noisy = np.isfinite(snrs)
    snr_order = np.argsort(snrs)[: is_noisy.sum()]
    sorted_snrs = snrs[snr_order] if is_noisy.any() else np.zeros(1)
    positions = np.where(is_noisy, snrs, sorted_snrs[-1] + max(np.ptp(sorted_snrs) / 3, 1))
    tick_labels = [
        f"{snr:g}".replace("-", "\N{MINUS SIGN}").replace("inf", "clean") for snr in snrs
    ]

    n_columns = min(len(study.train_conditions), _PANELS_PER_ROW)
    for index, (train, accuracy) in enumerate(
        zip(study.train_conditions, 100 * study.accuracy, strict=True)
    ):
        axes = figure.add_subplot(_count_panel_rows(study), n_columns, index + 1)
        for case, (name, marker) in enumerate(zip(CASES, _MARKERS, strict=True)):
            line_style: dict[str, Any] = {"color": f"C{case}", "marker": marker}
            # An empty, unclipped line would extend the layout's bounding box to the origin.
            line_style |= {"clip_on": False, "in_layout": False}
            axes.plot(
                positions[snr_order],
                accuracy[snr_order, case],
                label=f"{case + 1}: {name}",
                **line_style,
            )
            axes.plot(positions[~is_noisy], accuracy[~is_noisy, case], **line_style)
        axes.set(title=f"Trained on {train}", ylim=(0, 100))
        axes.set_xticks(positions, tick_labels)
        if index % n_columns:
            axes.tick_params(labelleft=False)
        else:
            axes.set_ylabel("Accuracy (%)")
    figure.supxlabel("SNR of the test speech (dB)", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
