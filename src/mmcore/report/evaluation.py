"""The report of an evaluation: its text, tables and figures."""

from collections.abc import Iterator
from functools import partial
from itertools import compress

from mmcore.report import evaluation_figures
from mmcore.report.blocks import Block, Cell, Heading, Plot, Report, Table, format_count
from mmcore.report.evaluation_decisions import build_open_set_section, build_verification_section
from mmcore.report.evaluation_figures import (
    MAX_LABELED_SUBJECTS,
    SYSTEM_LABELS,
    list_reported_systems,
)
from mmcore.report.evaluation_results import (
    build_probe_table,
    count_out_of_set_probes,
    serialize_evaluation,
)
from mmcore.report.figures import format_label
from mmcore.report.methods import METHOD_DESCRIPTIONS
from mmcore.studies.evaluation import AUDIO_WEIGHTS, Evaluation

_MAX_TABLE_SUBJECTS = 20  # the rows that the PDF shows for a large gallery
_BASELINE_LABELS = {"audio": "Baseline: nearest cepstra", "image": "Baseline: nearest pixels"}


def build_evaluation_report(evaluation: Evaluation, provenance: str) -> Report:
    """Build the report of `evaluation`. `provenance` is a sentence on the origin of the data."""
    section_builders = (
        _build_summary_section,
        _build_weight_section,
        _build_subject_section,
        _build_subject_weight_table,
        build_verification_section,
        build_open_set_section,
        _build_methods_section,
    )
    modalities = " and ".join(SYSTEM_LABELS[key].lower() for key in evaluation.baselines)
    return Report(
        title=f"Identification by {modalities}",
        subtitle=f"The {evaluation.recipe} recipe. {provenance}",
        blocks=[
            *(block for build in section_builders for block in build(evaluation)),
            build_probe_table(evaluation),
        ],
        results=serialize_evaluation(evaluation),
    )


def _build_summary_section(evaluation: Evaluation) -> Iterator[Block]:
    systems, train_corpus = evaluation.systems, evaluation.train_corpus
    fused, keys = systems["fused"], list_reported_systems(evaluation)
    records = {
        "recording": train_corpus.recordings,
        "image": train_corpus.images,
        "video": train_corpus.videos,
    }
    file_counts = [format_count(len(files), noun) for noun, files in records.items() if files]
    yield (
        f"{format_count(len(evaluation.subjects), 'person', 'people')} enrolled with "
        f"{_join_phrases(file_counts)}. "
        f"The right person ranked first in {fused.accuracy.value:.1%} of "
        f"{format_count(fused.probe_count, 'trial')}{_describe_pairing(evaluation)}, "
        "where guessing would score "
        f"{1 / len(evaluation.subjects):.1%}. {' '.join(_describe_comparisons(evaluation))}"
    )
    names = {**SYSTEM_LABELS, "fused": f"Fused, w = {evaluation.audio_weight:.2g}"}
    estimates = [(names[key], key, systems[key].accuracy) for key in keys]
    estimates += [(_BASELINE_LABELS[key], key, each) for key, each in evaluation.baselines.items()]
    file_count = len(set(_list_test_files(evaluation)))
    rows: list[list[Cell]] = [
        [
            name,
            systems[key].probe_count,
            *estimate,
            file_count if key == "fused" else systems[key].distinct_count,
        ]
        for name, key, estimate in estimates
    ]
    yield Table(
        "accuracy",
        "Identification accuracy. The 95% intervals resample people, so they are rough when "
        "there are few, and are at least as wide as a binomial (Wilson) interval.",
        {
            "System": "",
            "Trials": ",d",
            "Accuracy": ".1%",
            "95% from": ".1%",
            "95% to": ".1%",
            "Files": ",d",
        },
        rows,
        highlighted_row=len(keys) - 1,
    )
    if notes := " ".join(_describe_special_cases(evaluation)):
        yield notes


def _join_phrases(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _list_test_files(evaluation: Evaluation) -> list[object]:
    """List the files of the enrolled subjects' probes, once for each probe that uses them."""
    probes = compress(evaluation.probes, evaluation.labels >= 0)
    return [file for probe in probes for file in (probe.audio, probe.image, probe.video) if file]


def _describe_pairing(evaluation: Evaluation) -> str:
    """Return a parenthesis with the true sample sizes if probes share files, or else ""."""
    files = _list_test_files(evaluation)
    if len(set(files)) == len(files):
        return ""
    nouns = {"audio": "recording", "image": "image"}
    counts = [
        format_count(evaluation.systems[key].distinct_count, nouns[key])
        for key in evaluation.baselines
    ]
    return f" (pairings of {_join_phrases(counts)})"


def _describe_comparisons(evaluation: Evaluation) -> Iterator[str]:
    accuracy = {key: system.accuracy.value for key, system in evaluation.systems.items()}
    if len(evaluation.baselines) > 1:
        yield (
            f"With an audio weight of {evaluation.audio_weight:.2g}, the fusion is "
            f"{_describe_difference(accuracy['fused'], accuracy['audio'])} the voice alone and "
            f"{_describe_difference(accuracy['fused'], accuracy['image'])} the face alone."
        )
    pixels = "the pixels of aligned faces" if evaluation.is_baseline_aligned else "raw pixels"
    baseline_features = {"audio": "cepstra stretched to one length", "image": pixels}
    differences = [
        f"{_describe_difference(accuracy['fused'], estimate.value)} "
        f"the nearest neighbour on {baseline_features[key]}"
        for key, estimate in evaluation.baselines.items()
    ]
    yield f"That result is {', and '.join(differences)}."


def _describe_difference(value: float, reference: float) -> str:
    points = round(100 * (value - reference), 1)
    return f"{abs(points)} points {'above' if points > 0 else 'below'}" if points else "level with"


def _describe_special_cases(evaluation: Evaluation) -> Iterator[str]:
    probe_counts = {system.probe_count for system in evaluation.systems.values()}
    if len(evaluation.baselines) > 1 and len(probe_counts) > 1:
        yield "Some trials have one modality. Their fused answer is that modality's."
    if paths := evaluation.no_speech_paths:
        yield (
            f"No speech was found in {format_count(len(paths), 'clip')}. Such a clip "
            "is an error of the voice, and leaves its trial to the face if there is one."
        )
    if paths := evaluation.no_face_paths:
        yield f"No face was found in {format_count(len(paths), 'file')}: an error of the face."
    if subjects := evaluation.out_of_set_subjects:
        probe_count = count_out_of_set_probes(evaluation)
        yield (
            f"The test set also has {format_count(probe_count, 'trial')} of "
            f"{format_count(len(subjects), 'person', 'people')} absent from training "
            f"({', '.join(subjects[:5])}{', and others' if len(subjects) > 5 else ''}). They are "
            "left out of the accuracies, and count as false claims in verification."
        )
    if evaluation.calibration_warning:
        yield f"A warning from training: {evaluation.calibration_warning}"


def _build_weight_section(evaluation: Evaluation) -> Iterator[Block]:
    if len(evaluation.baselines) < 2:
        return
    yield Heading("The weight of the voice against the face")
    weight, highlighted_row = evaluation.audio_weight, None
    if evaluation.is_weight_tuned_on_test:
        highlighted_row = AUDIO_WEIGHTS.index(weight)
        yield (
            f"The best weight is {weight:g}; of equals, the nearest to 0.5 is taken. "
            "The classic recipe picks it on the test set, so the fused accuracy is optimistic."
        )
    else:
        yield (
            f"The weight {weight:.2g} follows from the calibration, which was fixed before "
            "any trial was seen. The sweep shows what other weights would have scored."
        )
    caption = "Fused accuracy at each audio weight."
    yield Plot(
        "sweep",
        caption,
        partial(evaluation_figures.plot_accuracy_by_weight, evaluation),
        height=2.3,
    )
    yield Table(
        "sweep",
        caption,
        {"Weight": ".1f", "Accuracy": ".1%"},
        list(zip(AUDIO_WEIGHTS, evaluation.accuracy_by_weight, strict=True)),
        highlighted_row=highlighted_row,
    )


def _build_subject_section(evaluation: Evaluation) -> Iterator[Block]:
    subjects, systems = evaluation.subjects, evaluation.systems
    keys = list_reported_systems(evaluation)
    accuracies = systems["fused"].accuracy_by_subject
    subjects_by_accuracy = sorted(accuracies, key=lambda subject: accuracies[subject])
    worst_subject = subjects_by_accuracy[0]
    error_free_count = sum(accuracy == 1 for accuracy in accuracies.values())
    yield Heading("Person by person")
    if error_free_count == len(accuracies):
        yield "Everyone was identified in every one of their trials."
    else:
        yield (
            "People identified in every one of their trials: "
            f"{error_free_count} of {len(accuracies)}. "
            f"The lowest accuracy is {accuracies[worst_subject]:.1%}, for {worst_subject}."
        )

    is_large_gallery = len(subjects) > MAX_LABELED_SUBJECTS
    label_length = 0 if is_large_gallery else max(len(format_label(name)) for name in subjects)
    label_height = 0.075 * label_length  # inches
    caption = "Accuracy per person"
    caption += f", fused at w = {evaluation.audio_weight:.2g}." if len(keys) > 1 else "."
    yield Plot(
        "per_person",
        caption,
        partial(evaluation_figures.plot_subject_accuracy, evaluation),
        height=2.1 + label_height,
    )
    if is_large_gallery:
        caption += f" These are the {_MAX_TABLE_SUBJECTS} hardest; per_person.csv has everyone."
    row_sums = evaluation.confusion_matrix.sum(axis=1).tolist()
    probe_counts = dict(zip(subjects, row_sums, strict=True))
    yield Table(
        "per_person",
        caption,
        {"Person": "", "Trials": ",d", **{SYSTEM_LABELS[key]: ".1%" for key in keys}},
        [
            [
                subject,
                probe_counts[subject],
                *(systems[key].accuracy_by_subject.get(subject) for key in keys),
            ]
            for subject in (subjects_by_accuracy if is_large_gallery else accuracies)
        ],
        max_rows=_MAX_TABLE_SUBJECTS if is_large_gallery else None,
    )
    yield Plot(
        "confusion",
        "The confusion matrix: trials by their true person and the best-scoring one."
        + (" People are numbered by name, and errors are red." if is_large_gallery else ""),
        partial(evaluation_figures.plot_confusion_matrix, evaluation),
        height=4 if is_large_gallery else min(2 + 0.1 * len(subjects) + label_height, 6.5),
    )
    yield Plot(
        "cmc",
        "The cumulative match characteristic: how often the right person is among the best few.",
        partial(evaluation_figures.plot_cmc, evaluation),
        height=2.1,
    )


def _build_subject_weight_table(evaluation: Evaluation) -> Iterator[Block]:
    if len(evaluation.baselines) < 2:
        return
    rows: list[list[Cell]] = [
        [name, *row] for name, row in evaluation.subject_accuracy_by_weight.items()
    ]
    caption, max_rows = "Fused accuracy per person at each audio weight.", None
    if len(evaluation.subjects) > MAX_LABELED_SUBJECTS:
        accuracies = evaluation.systems["fused"].accuracy_by_subject
        rows.sort(key=lambda row: accuracies[str(row[0])])
        caption += f" These are the {_MAX_TABLE_SUBJECTS} hardest; the CSV file has everyone."
        max_rows = _MAX_TABLE_SUBJECTS
    columns = {"Person": "", **{f"{weight:.1f}": ".0%" for weight in AUDIO_WEIGHTS}}
    yield Table("per_person_sweep", caption, columns, rows, max_rows=max_rows)


def _build_methods_section(evaluation: Evaluation) -> Iterator[Block]:
    yield Heading("The methods")
    for key in list_reported_systems(evaluation):
        yield METHOD_DESCRIPTIONS[evaluation.recipe][key]
        if key == "image":
            yield from _build_eigenface_plot(evaluation)


def _build_eigenface_plot(evaluation: Evaluation) -> Iterator[Block]:
    if evaluation.eigenfaces is not None:
        caption = "The leading eigenfaces: the main ways in which training images differ. "
        if evaluation.n_components is None:
            caption += "They describe the data; this recipe does not use them."
        else:
            caption += f"The recipe keeps {format_count(evaluation.n_components, 'component')}."
        yield Plot(
            "eigenfaces",
            caption,
            partial(evaluation_figures.plot_eigenfaces, evaluation.eigenfaces),
            0.95,
        )
