"""The sections of an evaluation's report on thresholded decisions."""

from collections.abc import Iterator
from functools import partial

from mmcore.metrics import TARGET_PRIOR
from mmcore.report import evaluation_figures
from mmcore.report.blocks import Block, Heading, Plot, Table
from mmcore.report.evaluation_figures import SYSTEM_LABELS, list_reported_systems
from mmcore.report.evaluation_results import get_verification_metrics
from mmcore.studies.evaluation import Evaluation
from mmcore.studies.open_set import OpenSetMetrics


def build_verification_section(evaluation: Evaluation) -> Iterator[Block]:
    """Yield the DET curves and the verification metrics, if there are impostor scores."""
    metrics_by_system = {
        key: system_metrics
        for key in list_reported_systems(evaluation)
        if (system_metrics := get_verification_metrics(evaluation, key))
    }
    if metrics_by_system:
        yield Heading("Verifying a claimed name")
        yield (
            "Here every trial claims every enrolled name, and a threshold accepts or rejects each "
            "claim. The equal error rate (EER) is where the two kinds of error meet, on the convex "
            "hull of the ROC curve. minDCF is the cost at the best threshold when "
            f"{TARGET_PRIOR:.0%} of claims are true. "
            + (
                "Cllr also judges whether the scores are calibrated likelihood ratios. For all "
                "three 0 is perfect, and ignoring the scores gives 0.5, 1 and 1."
                if evaluation.calibrated
                else "For both, 0 is perfect. A claim's score is its margin over the best other "
                "score. That is not a likelihood ratio, so there is no Cllr."
            )
        )
        caption = (
            "The detection error trade-off: the convex hull of the ROC curve, with a dot at each "
            "EER. Zero is on the edge."
        )
        yield Plot("det", caption, partial(evaluation_figures.plot_det, evaluation), height=2.3)
        titles = {"eer": "EER", "min_dcf": "minDCF", "cllr": "Cllr"}
        yield Table(
            "verification",
            "Verification measures, with 95% intervals that resample people.",
            {"System": "", "Measure": "", "Value": ".3f", "95% from": ".3f", "95% to": ".3f"},
            [
                [SYSTEM_LABELS[key], title, *estimate]
                for metric, title in titles.items()
                for key in metrics_by_system
                if (estimate := metrics_by_system[key][metric])
            ],
        )


def build_open_set_section(evaluation: Evaluation) -> Iterator[Block]:
    """Yield the decision rates, the open-set curve and the reliability diagram, if calibrated."""
    if not (rates := evaluation.decision_rates):
        return
    yield Heading("Open-set decisions")
    yield Table(
        "decisions",
        "The decisions of mmcore identify at its default prior. Unlike the accuracies above, "
        "these can give no name: “unknown” here includes a conflict, no speech and no face.",
        {"Trials of": "", "Outcome": "", "Share": ".1%"},
        [
            ("Enrolled people", "named rightly", rates.correct_identification),
            ("Enrolled people", "named wrongly", rates.misidentification),
            ("Enrolled people", "called unknown", rates.false_rejection),
            ("Strangers", "called unknown", rates.correct_rejection),
        ][: 4 if evaluation.out_of_set_subjects else 3],
    )
    if evaluation.open_set:
        yield from _build_open_set_plots(evaluation.open_set)


def _build_open_set_plots(open_set: OpenSetMetrics) -> Iterator[Block]:
    caption = (
        "The open-set curve, over the trials with speech or a face: how often an enrolled person "
        "gets the right name, against how often a stranger gets any, as the threshold varies."
    )
    if open_set.is_simulated:
        caption += (
            " The test set has no strangers, so each trial also counts as one against the gallery "
            "without its own person."
        )
    yield Plot("open_set", caption, partial(evaluation_figures.plot_open_set_curve, open_set), 2.3)
    yield Plot(
        "reliability",
        "The reliability diagram of the same decisions, with strangers weighted as half of all "
        "trials. A point below the diagonal is overconfident.",
        partial(evaluation_figures.plot_reliability, open_set),
        height=2.3,
    )
    yield Table(
        "reliability",
        "Decisions by their stated probability.",
        {"Above": ".0%", "Up to": ".0%", "Decisions": ",d", "Stated": ".1%", "Correct": ".1%"},
        open_set.reliability,
    )
