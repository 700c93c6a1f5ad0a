"""Enroll one corpus, score the probes of another, and compute the metrics."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from mmcore import metrics
from mmcore._progress import ProgressCallback
from mmcore._types import Array, Floats, Indices
from mmcore.backends.pretrained.source import EncoderArgument
from mmcore.datasets.corpus import Corpus, read_corpus
from mmcore.datasets.files import format_listing, map_identical_files
from mmcore.datasets.names import compute_name_key
from mmcore.datasets.records import MediaRecord, Probe
from mmcore.media.container import probe_streams
from mmcore.media.formats import get_media_kind
from mmcore.media.image import read_image
from mmcore.metrics import Estimate
from mmcore.recognizer.recipes import RECIPES
from mmcore.recognizer.recognizer import Recognizer
from mmcore.recognizer.results import Identification
from mmcore.studies import baselines
from mmcore.studies.open_set import (
    DecisionRates,
    OpenSetMetrics,
    compute_decision_rates,
    compute_open_set_metrics,
)
from mmcore.studies.system_metrics import (
    SystemMetrics,
    average_by_subject,
    compute_system_metrics,
    predict_labels,
)

AUDIO_WEIGHTS = tuple(step / 10 for step in range(11))
_MAX_EIGENFACES = 8


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_recipe`.

    Attributes
    ----------
    calibrated : bool
        Whether the scores are log-likelihood ratios.
    subjects : tuple of str
        The enrolled subjects.
    probes : tuple of Probe
        All probes of the test corpus, out-of-set ones included.
    labels : ndarray of shape (n_probes,)
        The index of each probe's subject, or -1 out of set.
    decisions : list of Identification
        For each probe. An uncalibrated recipe's are at `audio_weight`.
    out_of_set_subjects : list of str
        The test subjects that are not enrolled.
    no_speech_paths, no_face_paths : list of str
        The test files in which no speech was detected, and those in which no face was.
    blank_image_paths : list of str
        The constant images among `no_face_paths`.
    audio_weight : float
        The weight of the audio scores in the fused system.
    accuracy_by_weight : list of float
        The fused accuracy at each of `AUDIO_WEIGHTS`.
    subject_accuracy_by_weight : dict
        The same for each subject, by name.
    systems, baselines : dict
        By "audio", "image" and, for `systems`, "fused". An absent modality has no entry.
    is_baseline_aligned : bool
        Whether the image baseline compares aligned faces, since the images are not crops.
    confusion_matrix : ndarray of shape (n_subjects, n_subjects + 1)
        Probe counts by true subject and fused prediction. The last column counts unscored probes.
    decision_rates, open_set
        None for uncalibrated scores, which have no rejection threshold.
    eigenfaces : ndarray of shape (n_images, height, width) or None
    n_components : int or None
        The number of eigenfaces that the recipe keeps, or None if it uses none.
    """

    recipe: str
    calibrated: bool
    train_corpus: Corpus
    subjects: tuple[str, ...]
    probes: tuple[Probe, ...]
    labels: Indices
    decisions: list[Identification]
    out_of_set_subjects: list[str]
    no_speech_paths: list[str]
    no_face_paths: list[str]
    blank_image_paths: list[str]
    audio_weight: float
    accuracy_by_weight: list[float]
    subject_accuracy_by_weight: dict[str, list[float]]
    systems: dict[str, SystemMetrics]
    baselines: dict[str, Estimate]
    is_baseline_aligned: bool
    confusion_matrix: Indices
    decision_rates: DecisionRates | None
    open_set: OpenSetMetrics | None
    calibration_warning: str | None
    eigenfaces: Floats | None
    n_components: int | None

    @property
    def is_weight_tuned_on_test(self) -> bool:
        """Whether `audio_weight` maximizes the test accuracy, for lack of a calibrated weight."""
        return not self.calibrated


def evaluate_recipe(
    train: str | os.PathLike[str],
    test: str | os.PathLike[str],
    *,
    recipe: str = "robust",
    voice_encoder: EncoderArgument | None = None,
    face_encoder: EncoderArgument | None = None,
    background: str | os.PathLike[str] | None = None,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Enroll the subjects of one corpus and identify the probes of another.

    Parameters
    ----------
    train, test : path
        Corpus directories.
    voice_encoder, face_encoder : optional
        As in `Recognizer`.
    recipe : str
        A calibrated recipe takes its audio weight from its calibration. An
        uncalibrated one (classic) takes the most accurate of `AUDIO_WEIGHTS` on the test probes.
    background : path, optional
        A corpus of other subjects or a background file, as in `Recognizer.fit`.
    progress : callable, optional
        Called with the completed and the total step counts.

    Returns
    -------
    Evaluation
    """
    recognizer = Recognizer(recipe, voice_encoder=voice_encoder, face_encoder=face_encoder)
    train_corpus, test_corpus = read_corpus(train), read_corpus(test, keep_renamed_copies=True)
    probes = _match_subject_names(test_corpus.probes, train_corpus.subjects)
    true_subjects = np.array([probe.subject for probe in probes])
    is_enrolled = np.isin(true_subjects, train_corpus.subjects)
    if not is_enrolled.any():
        raise ValueError(f"{test}: no subject is also in {train}; names must match in both corpora")
    train_records, sources = _split_modalities(
        train_corpus, probes, uses_video_faces=RECIPES[recipe] is not None
    )
    masks = {key: np.array([source is not None for source in sources[key]]) for key in sources}
    masks = {key: mask for key, mask in masks.items() if mask[is_enrolled].any()}
    if not masks:
        raise ValueError(f"{train} and {test}: one has only recordings, and the other only images")

    recognizer.fit(train_corpus, background=background, progress=_rescale_progress(progress, 0, 50))
    scores = recognizer.score(probes, progress=_rescale_progress(progress, 50, 80))
    subjects = recognizer.people_
    subject_indices = {subject: index for index, subject in enumerate(subjects)}
    labels = np.array([subject_indices.get(probe.subject, -1) for probe in probes])
    is_in_set = labels >= 0

    is_correct = [(predict_labels(scores.fused(w)) == labels)[is_in_set] for w in AUDIO_WEIGHTS]
    accuracy_by_weight = [float(row.mean()) for row in is_correct]
    subject_accuracies = [average_by_subject(row, true_subjects[is_in_set]) for row in is_correct]
    if (fused_scores := scores.llr) is None:
        scores = replace(scores, weight=_select_best_weight(accuracy_by_weight))
        fused_scores = scores.fused(scores.weight)
    score_matrices = {"audio": scores.audio, "image": scores.image, "fused": fused_scores}
    queries = {key: list(compress(sources[key], mask & is_in_set)) for key, mask in masks.items()}
    distinct_counts = {key: len(set(files)) for key, files in queries.items()}
    distinct_counts["fused"] = min(int(is_in_set.sum()), sum(distinct_counts.values()))
    systems = {
        key: compute_system_metrics(
            score_matrices[key],
            labels,
            true_subjects,
            mask,
            distinct_count=distinct_counts[key],
            calibrated=scores.calibrated,
        )
        for key, mask in {**masks, "fused": np.ones_like(is_in_set)}.items()
    }
    confusion_matrix = np.zeros((len(subjects), len(subjects) + 1), dtype=np.intp)
    np.add.at(confusion_matrix, (labels[is_in_set], systems["fused"].predictions[is_in_set]), 1)
    unscored_paths = {
        key: sorted(set(map(str, compress(sources[key], mask & (systems[key].predictions < 0)))))
        for key, mask in masks.items()
    }

    image_paths = [record.source for record in train_records["image"]]
    is_aligned = scores.calibrated and not baselines.are_face_crops(
        image_paths + queries.get("image", [])
    )
    readers = {key: _create_reader(key, train_records[key], is_aligned) for key in masks}
    eigenfaces = recognizer.eigenfaces()
    if eigenfaces is None and "image" in readers:
        eigenfaces = baselines.compute_eigenfaces(image_paths, readers["image"])
    decisions = scores.identifications()
    evaluation = Evaluation(
        recipe=recipe,
        calibrated=scores.calibrated,
        train_corpus=train_corpus,
        subjects=subjects,
        probes=probes,
        labels=labels,
        decisions=decisions,
        out_of_set_subjects=sorted(set(true_subjects.tolist()) - set(subjects)),
        no_speech_paths=unscored_paths.get("audio", []),
        no_face_paths=unscored_paths.get("image", []),
        blank_image_paths=[
            path
            for path in unscored_paths.get("image", [])
            if get_media_kind(path) == "image" and not np.ptp(read_image(path))
        ],
        audio_weight=scores.weight,
        accuracy_by_weight=accuracy_by_weight,
        subject_accuracy_by_weight={
            name: [row[name] for row in subject_accuracies] for name in subject_accuracies[0]
        },
        systems=systems,
        baselines={
            key: _evaluate_baseline(
                train_records[key], queries[key], true_subjects[mask & is_in_set], readers[key]
            )
            for key, mask in masks.items()
        },
        is_baseline_aligned=is_aligned,
        confusion_matrix=confusion_matrix,
        decision_rates=(
            compute_decision_rates(decisions, true_subjects, is_in_set)
            if scores.calibrated
            else None
        ),
        open_set=compute_open_set_metrics(fused_scores, labels, scores.config.min_name_probability)
        if scores.calibrated
        else None,
        calibration_warning=recognizer.calibration_warning_,
        eigenfaces=eigenfaces[:_MAX_EIGENFACES]
        if eigenfaces is not None and len(eigenfaces)
        else None,
        n_components=None if recognizer.pca_ is None else recognizer.pca_.n_components_,
    )
    _warn_about_probes(evaluation)
    if progress:
        progress(100, 100)
    return evaluation


def _match_subject_names(probes: Sequence[Probe], subjects: Sequence[str]) -> tuple[Probe, ...]:
    """Spell each probe's subject as in `subjects`, where they differ in case or in separators."""
    spellings, names = {compute_name_key(name): name for name in subjects}, set(subjects)
    return tuple(
        probe
        if probe.subject in names
        else probe._replace(subject=spellings.get(compute_name_key(probe.subject), probe.subject))
        for probe in probes
    )


def _split_modalities(
    train_corpus: Corpus, probes: Sequence[Probe], *, uses_video_faces: bool
) -> tuple[dict[str, list[MediaRecord[Any]]], dict[str, list[Any]]]:
    """Return the training records and each probe's file or None, by "audio" and "image".

    A video is a file of each modality for which it has a stream. A modality without training
    records has no entry in the second result.
    """
    get_streams = cache(probe_streams)

    def select_video(video: Path | None, key: str) -> Path | None:
        if video is None or (key == "image" and not uses_video_faces):
            return None
        streams = get_streams(video)
        return video if (streams.has_audio if key == "audio" else streams.has_video) else None

    records: dict[str, list[MediaRecord[Any]]] = {
        key: [*files, *(r for r in train_corpus.videos if select_video(r.source, key))]
        for key, files in (("audio", train_corpus.recordings), ("image", train_corpus.images))
    }
    sources = {
        key: [getattr(probe, key) or select_video(probe.video, key) for probe in probes]
        for key in records
        if records[key]
    }
    return records, sources


def _rescale_progress(
    progress: ProgressCallback | None, start: int, end: int
) -> ProgressCallback | None:
    """Return a callback that maps one stage's progress to the range `start` to `end` of 100."""
    if progress is None:
        return None
    return lambda completed, total: progress(
        start + (end - start) * completed // max(total, 1), 100
    )


def _select_best_weight(accuracies: Sequence[float]) -> float:
    """Return the most accurate of `AUDIO_WEIGHTS`. A tie goes to the weight nearest to 0.5."""
    middle_index = len(AUDIO_WEIGHTS) // 2
    best_index = max(
        range(len(AUDIO_WEIGHTS)), key=lambda index: (accuracies[index], -abs(index - middle_index))
    )
    return AUDIO_WEIGHTS[best_index]


def _create_reader(
    modality: str, records: Sequence[MediaRecord[Any]], is_aligned: bool
) -> baselines.FeatureReader:
    if modality == "audio":
        return baselines.create_cepstra_reader(records[0].source)
    if is_aligned:
        return baselines.create_face_reader()
    return baselines.create_pixel_reader(records[0].source)


def _evaluate_baseline(
    records: Sequence[MediaRecord[Any]],
    queries: Sequence[Any],
    true_subjects: Array,
    read_features: baselines.FeatureReader,
) -> Estimate:
    """Return the accuracy of the nearest neighbor among `records`."""
    predictions = baselines.predict_nearest_subjects(records, queries, read_features)
    is_correct = np.array(predictions, dtype=object) == true_subjects
    return metrics.accuracy(is_correct, true_subjects, n_distinct=len(set(queries)))


def _find_training_copies(corpus: Corpus, probes: Sequence[Probe]) -> list[Path]:
    """Return the files of `probes` whose content is that of a file of `corpus`."""
    train_sources = [record.source for record in corpus.recordings + corpus.images + corpus.videos]
    test_sources = [
        source for probe in probes for source in (probe.audio, probe.image, probe.video)
    ]
    train_paths, test_paths = (
        [source for source in sources if isinstance(source, Path)]
        for sources in (train_sources, test_sources)
    )
    originals = map_identical_files(train_paths + test_paths)
    train_originals = {originals[path] for path in train_paths}
    return sorted({path for path in test_paths if originals[path] in train_originals})


def _warn_about_probes(evaluation: Evaluation) -> None:
    """Warn about out-of-set subjects, unscored files and copies of training files."""
    copies = _find_training_copies(evaluation.train_corpus, evaluation.probes)
    for items, message in (
        (evaluation.out_of_set_subjects, "absent from training, so counted as out of set"),
        (evaluation.no_speech_paths, "no speech, so counted as an error of the voice"),
        (evaluation.no_face_paths, "no face, so counted as an error of the face"),
        (copies, "identical to a training file, so the results are optimistic"),
    ):
        if items:
            warnings.warn(f"{format_listing(items)}: {message}", stacklevel=3)
