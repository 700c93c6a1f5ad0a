"""Training and adaptation of backgrounds, with calibration on held-out subjects and corpora."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mmcore._progress import ProgressCounter
from mmcore._types import Array, Floats
from mmcore.backends.embedding import EmbeddingBackend, EmbeddingModel, create_embedding
from mmcore.datasets.records import MediaRecord
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.trials import SampleIndex, TrialSimulator
from mmcore.scoring.calibration import LabeledScoreSet, LlrCalibrator
from mmcore.scoring.projection import (
    MIN_SUBJECTS_PER_STATISTIC,
    EmbeddingProjection,
    train_nuisance_basis,
)

Corpora = Sequence[Sequence[MediaRecord[Any]]]


class TrainingSet(NamedTuple):
    """The features of all usable samples and their augmented copies, with their origins."""

    features: list[Any]
    sample_index: SampleIndex


@dataclass(frozen=True)
class BackgroundTrainer:
    """Trains one modality's background. Each corpus is one domain, such as a device.

    Attributes
    ----------
    backend : EmbeddingBackend
    augmented_copy_count : int
        Per record.
    fold_count : int
        Each fold holds out this fraction of every corpus's subjects.
    min_subjects : int
        With fewer subjects that have two samples, LLRs are bounded by `max_uncalibrated_llr`.
    max_uncalibrated_llr : float
        In nats. Two modalities at this bound give a probability below 0.9.
    trials_per_subject, max_weighted_subjects : int
        A corpus weighs as this many independent target trials per subject, up to that many.
    unseen_domain_weight : float
        The weight of a corpus that is held out whole, relative to its folds of held-out subjects.
    outlier_decay : float or None
    min_outlier_probability : float
    max_resemblance : float or None
        As in `LlrCalibrator`.
    projection_ridge : float
        The `ridge` of `EmbeddingProjection`.
    simulator : TrialSimulator
    seed : int
    """

    backend: EmbeddingBackend
    augmented_copy_count: int = 1
    fold_count: int = 2
    min_subjects: int = 12
    max_uncalibrated_llr: float = 1.0
    trials_per_subject: int = 8
    max_weighted_subjects: int = 12
    unseen_domain_weight: float = 2.0
    outlier_decay: float | None = 0.6
    min_outlier_probability: float = 0.0
    max_resemblance: float | None = None
    projection_ridge: float = 0.0
    simulator: TrialSimulator = field(default_factory=TrialSimulator)
    seed: int = 0

    def extract_training_set(
        self,
        corpora: Corpora,
        load_media: Callable[[Any], Any],
        progress: ProgressCounter | None = None,
        copy_counts: Sequence[int] | None = None,
    ) -> TrainingSet:
        """Read each record once, and advance `progress` by one step for it.

        `load_media` maps a record's source to the encoder's media, or to None to skip it.
        `copy_counts` replaces `augmented_copy_count` for each corpus.
        """
        features, origins = [], []
        subjects: dict[tuple[int, str], int] = {}
        sessions: dict[str | None, int] = {}
        records = [(domain, record) for domain, corpus in enumerate(corpora) for record in corpus]
        for record_index, (domain, record) in enumerate(records):
            copy_count = self.augmented_copy_count if copy_counts is None else copy_counts[domain]
            # Every second copy is distorted alike throughout a corpus, as by one more device.
            seeds = [(copy, domain, record_index * (copy % 2)) for copy in range(1, copy_count + 1)]
            for copy, item in self._extract_copies(load_media(record.source), seeds):
                subject = subjects.setdefault((domain, record.subject), len(subjects))
                session = sessions.setdefault(record.session, len(sessions))
                features.append(item)
                origins.append((domain, subject, session, record_index, copy))
            if progress:
                progress.advance()
        return TrainingSet(features, SampleIndex(*np.array(origins, np.intp).reshape(-1, 5).T))

    def train_background(
        self, training_set: TrainingSet, encoder_parameters: Any = None
    ) -> ModalityBackground:
        """Train the encoder, the projection and the calibrator.

        Given `encoder_parameters`, the encoder is not trained, and every sample is encoded once.
        """
        features, index = training_set
        if len(np.unique(index.subjects)) < 2:
            raise ValueError(f"training requires at least 2 subjects. {self._describe_minimum()}")
        quality = np.array([self.backend.measure_quality(item) for item in features])
        rng = np.random.default_rng(self.seed)
        all_rows = np.ones(len(features), bool)
        parameters, vectors = self._encode_samples(training_set, all_rows, encoder_parameters)
        labeled_sets = []
        for is_held_out in self._iterate_folds(index):
            fold_parameters, fold_vectors = parameters, vectors
            if encoder_parameters is None and parameters is not None:
                fold_parameters, fold_vectors = self._encode_samples(training_set, ~is_held_out)
            projection = self._fit_projection(fold_vectors, index, ~is_held_out)
            model = EmbeddingModel(fold_parameters, projection)
            labeled_sets += self._simulate_trials(
                model, fold_vectors, quality, index, is_held_out, rng
            )
        model = EmbeddingModel(parameters, self._fit_projection(vectors, index, all_rows))
        calibrator = replace(
            LlrCalibrator.fit(labeled_sets),
            max_resemblance=self.max_resemblance,
            outlier_decay=self.outlier_decay,
            min_outlier_probability=self.min_outlier_probability,
        )
        if (subject_count := _count_repeated_subjects(index)) >= self.min_subjects:
            return ModalityBackground(self.backend, model, calibrator)
        warning = (
            f"only {subject_count} subjects have two usable samples, so no answer is confident. "
            f"{self._describe_minimum()}"
        )
        calibrator = replace(calibrator, max_llr=self.max_uncalibrated_llr)
        return ModalityBackground(self.backend, model, calibrator, warning)

    def adapt_background(
        self, base: ModalityBackground, training_set: TrainingSet
    ) -> ModalityBackground:
        """Add the corpora's domains to `base`, whose encoder and calibration stay as they are.

        Samples from those domains lose their shared offset, and others score as they did.
        """
        features, index = training_set
        parameters = base.model.encoder_parameters
        projection = base.model.projection
        if features:
            vectors = [self.backend.encode_features(parameters, item) for item in features]
            projection = projection.add_domains(
                _stack_vectors(vectors), index.subjects, index.domains
            )
        if len(projection.domain_offsets) == len(base.model.projection.domain_offsets):
            warning = (
                f"the background corpus has no effect: it requires {MIN_SUBJECTS_PER_STATISTIC} or "
                "more subjects with usable samples"
            )
            return replace(base, warning=warning)
        return replace(base, model=EmbeddingModel(parameters, projection))

    def _describe_minimum(self) -> str:
        return (
            f"Calibration requires at least {self.min_subjects} subjects with two samples each, "
            "preferably from different sessions"
        )

    def _extract_copies(
        self, media: Any, seeds: Sequence[tuple[int, ...]]
    ) -> Iterator[tuple[int, Any]]:
        """Yield the number and the features of `media` (0) and of each usable augmented copy."""
        if media is None or (features := self.backend.extract_features(media)) is None:
            return
        yield 0, features
        for copy, seed in enumerate(seeds, 1):
            rng = np.random.default_rng([self.seed, *seed])
            features = self.backend.extract_features(self.backend.encoder.augment_media(media, rng))
            if features is not None:
                yield copy, features

    def _iterate_folds(self, index: SampleIndex) -> Iterator[Array]:
        """Yield masks of held-out samples: subjects of every corpus, and then each corpus whole."""
        subject_count = len(np.unique(index.subjects))
        if subject_count < 2 * self.fold_count:
            yield np.ones(len(index.subjects), bool)
            return
        for fold in range(self.fold_count):
            yield index.subjects % self.fold_count == fold
        if len(domains := np.unique(index.domains)) > 1:
            yield from (index.domains == domain for domain in domains)

    def _encode_samples(
        self, training_set: TrainingSet, is_training: Array, parameters: Any = None
    ) -> tuple[Any, list[Array]]:
        """Train the encoder on some samples unless `parameters` is given, and encode all."""
        features, index = training_set
        if parameters is None:
            rows = np.flatnonzero(is_training if is_training.any() else ~is_training)
            labels = np.unique(index.subjects[rows], return_inverse=True)[1]
            training_features = [features[row] for row in rows.tolist()]
            parameters = self.backend.encoder.train_parameters(training_features, labels)
        return parameters, [self.backend.encode_features(parameters, item) for item in features]

    def _fit_projection(
        self, vectors: list[Array], index: SampleIndex, is_training: Array
    ) -> EmbeddingProjection:
        if not is_training.any():
            return EmbeddingProjection.create_identity(vectors[0].shape[-1])
        samples, index = _stack_vectors(vectors)[is_training], index.select_samples(is_training)
        # A record's own row precedes its augmented copies.
        originals = samples[np.searchsorted(index.records, index.records)]
        differences = (samples - originals)[index.copies > 0]
        nuisance_basis = train_nuisance_basis(differences, self.backend.nuisance_rank)
        max_rank, ridge = self.backend.max_cohort_rank, self.projection_ridge
        return EmbeddingProjection.fit(
            samples, index.subjects, index.domains, max_rank, nuisance_basis, ridge
        )

    def _simulate_trials(
        self,
        model: EmbeddingModel,
        vectors: list[Array],
        quality: Floats,
        index: SampleIndex,
        is_held_out: Array,
        rng: np.random.Generator,
    ) -> list[LabeledScoreSet]:
        """Return trials within each domain of the held-out samples."""
        labeled_sets = []
        for domain in np.unique(index.domains[is_held_out]):
            is_in_domain = index.domains == domain
            subject_count = _count_repeated_subjects(index.select_samples(is_in_domain))
            if not subject_count and _count_repeated_subjects(index):
                continue  # Its non-target trials would have no target trials to balance them.
            rows = np.flatnonzero(is_held_out & is_in_domain)
            embeddings = [
                create_embedding(model.projection, vectors[row], quality[row])
                for row in rows.tolist()
            ]
            target_count = self.trials_per_subject * np.clip(
                subject_count, 1, self.max_weighted_subjects
            )
            held_out_fraction = len(rows) / is_in_domain.sum()
            target_count *= (
                held_out_fraction if held_out_fraction < 1 else self.unseen_domain_weight
            )
            labeled_sets += self.simulator.simulate_trials(
                self.backend, model, embeddings, index.select_samples(rows), target_count, rng
            )
        return labeled_sets


class ModalityCorpora(NamedTuple):
    """What `train_modality` needs of one modality.

    Attributes
    ----------
    corpora : sequence of sequences of MediaRecord
    load_media : callable
        From a record's source to the encoder's media, or to None to skip the record.
    start : ModalityBackground or EmbeddingBackend
        A background to adapt, such as the shipped one, or a back end to train from nothing.
    """

    corpora: Corpora
    load_media: Callable[[Any], Any]
    start: ModalityBackground | EmbeddingBackend


def train_modality(
    modality: ModalityCorpora, progress: ProgressCounter | None = None
) -> ModalityBackground | None:
    """Adapt or train one modality's background, and advance `progress` by one step per record."""
    corpora, load_media, start = modality
    if not any(corpora):
        return start if isinstance(start, ModalityBackground) else None
    if isinstance(start, ModalityBackground):
        trainer = BackgroundTrainer(start.backend, augmented_copy_count=0)
        training_set = trainer.extract_training_set(corpora, load_media, progress)
        return trainer.adapt_background(start, training_set)
    trainer = BackgroundTrainer(start)
    return trainer.train_background(trainer.extract_training_set(corpora, load_media, progress))


def _stack_vectors(vectors: list[Array]) -> Array:
    """Return each sample's first view, averaged over its parts, (n_samples, n_features)."""
    return np.array([item[:, 0].mean(axis=0) for item in vectors])


def _count_repeated_subjects(index: SampleIndex) -> int:
    """Count the subjects that have two or more records."""
    return int((np.bincount(index.subjects[index.copies == 0]) >= 2).sum())
