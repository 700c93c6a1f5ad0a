"""The machine-readable results of an evaluation: results.json and trials.csv."""

from typing import Any

from mmcore.metrics import Estimate
from mmcore.report.blocks import Cell, Table
from mmcore.report.decisions import get_probability, get_status
from mmcore.report.evaluation_figures import SYSTEM_LABELS, list_reported_systems
from mmcore.studies.evaluation import AUDIO_WEIGHTS, Evaluation
from mmcore.studies.open_set import DecisionRates, OpenSetMetrics


def build_probe_table(evaluation: Evaluation) -> Table:
    """Return each probe's files, top-ranked subjects, scores and decision, as a CSV-only table."""
    probes, decisions, labels = evaluation.probes, evaluation.decisions, evaluation.labels.tolist()
    systems = {
        SYSTEM_LABELS[key]: evaluation.systems[key] for key in list_reported_systems(evaluation)
    }
    names = [*evaluation.subjects, None]
    expected_names = [names[label] for label in labels]
    columns: dict[str, list[Cell]] = {
        "Person": [probe.subject for probe in probes],
        "Recording": [str(probe.audio or "") for probe in probes],
        "Image": [str(probe.image or "") for probe in probes],
        **{title: [names[index] for index in s.predictions] for title, s in systems.items()},
        "Video": [str(probe.video or "") for probe in probes],
        "Enrolled": [label >= 0 for label in labels],
        "Decision": [get_status(decision) for decision in decisions],
        "Name": [decision.name for decision in decisions],
        "Probability": [get_probability(decision) for decision in decisions],
        "Correct": [d.name == name for d, name in zip(decisions, expected_names, strict=True)],
    }
    for title, system in systems.items():
        for kind, indices in (("top", system.predictions), ("target", labels)):
            columns[f"{title} {kind} score"] = [
                float(row[index]) if min(index, prediction) >= 0 else None
                for row, index, prediction in zip(
                    system.scores, indices, system.predictions, strict=True
                )
            ]
    rows = list(zip(*columns.values(), strict=True))
    return Table("trials", "Every trial.", dict.fromkeys(columns, ""), rows, max_rows=0)


def get_verification_metrics(evaluation: Evaluation, key: str) -> dict[str, Estimate | None] | None:
    """Return the verification metrics of system `key`, without Cllr if it is uncalibrated."""
    verification = evaluation.systems[key].verification
    if verification is None:
        return None
    return verification._asdict() | ({} if evaluation.calibrated else {"cllr": None})


def count_out_of_set_probes(evaluation: Evaluation) -> int:
    """Return the number of probes whose subject is not enrolled."""
    return len(evaluation.probes) - evaluation.systems["fused"].probe_count


def serialize_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    """Return the content of results.json."""
    systems, null_systems = evaluation.systems, dict.fromkeys(SYSTEM_LABELS)
    return {
        "recipe": evaluation.recipe,
        "trials": systems["fused"].probe_count,
        "test_files": {"audio": None, "image": None}
        | {key: systems[key].distinct_count for key in evaluation.baselines},
        "weight": evaluation.audio_weight,
        "accuracy": null_systems | {key: system.accuracy.value for key, system in systems.items()},
        "intervals": null_systems | {key: system.accuracy[1:] for key, system in systems.items()},
        "baselines": {"audio": None, "image": None}
        | {key: estimate.value for key, estimate in evaluation.baselines.items()},
        "sweep": [
            {"weight": weight, "accuracy": accuracy}
            for weight, accuracy in zip(AUDIO_WEIGHTS, evaluation.accuracy_by_weight, strict=True)
        ],
        "per_person": systems["fused"].accuracy_by_subject,
        "per_person_sweep": evaluation.subject_accuracy_by_weight,
        "pca_components": evaluation.n_components,
        "verification": null_systems
        | {key: get_verification_metrics(evaluation, key) for key in systems},
        "cmc": null_systems | {key: system.cmc for key, system in systems.items()},
        "decisions": _serialize_decision_rates(evaluation.decision_rates),
        "open_set": _serialize_open_set_metrics(evaluation.open_set),
        "strangers": {
            "people": evaluation.out_of_set_subjects,
            "trials": count_out_of_set_probes(evaluation),
        },
        "no_speech": evaluation.no_speech_paths,
        "no_face": evaluation.no_face_paths,
        "blank": evaluation.blank_image_paths,
        "people": evaluation.subjects,
        "confusion": evaluation.confusion_matrix,
    }


def _serialize_decision_rates(rates: DecisionRates | None) -> dict[str, float | None] | None:
    if rates is None:
        return None
    return {
        "enrolled_named_right": rates.correct_identification,
        "enrolled_named_wrong": rates.misidentification,
        "enrolled_unknown": rates.false_rejection,
        "strangers_unknown": rates.correct_rejection,
    }


def _serialize_open_set_metrics(open_set: OpenSetMetrics | None) -> dict[str, Any] | None:
    if open_set is None:
        return None
    return {
        "simulated": open_set.is_simulated,
        "false_positive": open_set.false_positive_rates,
        "identified": open_set.identification_rates,
        "thresholds": open_set.thresholds,
        "default_threshold": open_set.default_threshold,
        "reliability": [each._asdict() for each in open_set.reliability],
    }
