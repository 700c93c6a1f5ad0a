"""Simulated galleries and probes of held-out subjects, for calibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.backends.embedding import EmbeddingBackend, EmbeddingModel
from mmcore.backends.templates import Embedding
from mmcore.recognizer.background import compute_score_set
from mmcore.scoring.calibration import LabeledScoreSet


class SampleIndex(NamedTuple):
    """The origin of each training sample. Every field has shape (n_samples,).

    Attributes
    ----------
    domains, subjects, sessions : ndarray of int
        A domain is a corpus, and a subject belongs to one domain.
    records : ndarray of int
        A file and its augmented copies share a value.
    copies : ndarray of int
        0 for a file itself, and from 1 for its augmented copies.
    """

    domains: Indices
    subjects: Indices
    sessions: Indices
    records: Indices
    copies: Indices

    def select_samples(self, selection: Array) -> "SampleIndex":
        """Return the index of the samples at `selection`, a mask or an array of indices."""
        return SampleIndex(*(values[selection] for values in self))


@dataclass(frozen=True)
class TrialSimulator:
    """Draws galleries from the subjects of one domain, so that non-targets share their device.

    Attributes
    ----------
    gallery_sizes : tuple of int
        One gallery of each size is drawn per round. A repeated size has more weight.
    round_count : int
    max_probes : int
        Per gallery, of enrolled subjects and again of out-of-set ones.
    multi_session_probability : float
        How often a subject with three or more sessions is enrolled from several.
    augmented_enrollment_probability : float
        How often a gallery is enrolled from augmented copies.
    nontarget_weight : float
        The total weight of non-target trials over that of target trials.
    """

    gallery_sizes: tuple[int, ...] = (1, 1, 1, 1, 2, 3, 7, 15)
    round_count: int = 12
    max_probes: int = 40
    multi_session_probability: float = 0.25
    augmented_enrollment_probability: float = 0.3
    nontarget_weight: float = 8.0

    def simulate_trials(
        self,
        backend: EmbeddingBackend,
        model: EmbeddingModel,
        embeddings: Sequence[Embedding],
        index: SampleIndex,
        target_count: float,
        rng: np.random.Generator,
    ) -> list[LabeledScoreSet]:
        """Return scored trials whose targets weigh `target_count`. One subject gives none."""
        subjects = np.unique(index.subjects)
        if len(subjects) < 2:
            return []
        sizes = np.minimum(self.gallery_sizes * self.round_count, len(subjects) - 1)
        labeled_sets = []
        for size in sizes.tolist():
            enrolled = rng.choice(subjects, size, replace=False)
            copy = 0
            if index.copies.any() and rng.random() < self.augmented_enrollment_probability:
                copy = int(rng.integers(index.copies.max())) + 1
            splits = [self._split_samples(index, s, copy, rng) for s in enrolled.tolist()]
            templates = [
                backend.enroll_subject(
                    model,
                    [embeddings[row] for row in rows.tolist()],
                    [str(session) for session in index.sessions[rows]],
                )
                for rows, _ in splits
            ]
            in_set = rng.permutation(np.concatenate([rows for _, rows in splits]))
            out_of_set = rng.permutation(np.flatnonzero(~np.isin(index.subjects, enrolled)))
            rows = np.append(in_set[: self.max_probes], out_of_set[: self.max_probes])
            gallery = backend.build_gallery(model, templates)
            probes = [embeddings[row] for row in rows.tolist()]
            is_target = index.subjects[rows, None] == enrolled
            # An enrolled impostor raises its own cohort statistics, so it is too easy to reject.
            is_nontarget = ~is_target.any(axis=1, keepdims=True) & ~is_target
            weight = target_count / len(sizes)
            labeled_sets.append(
                LabeledScoreSet(
                    compute_score_set(backend, model, gallery, probes),
                    _distribute_weight(is_target, weight),
                    _distribute_weight(is_nontarget, weight * self.nontarget_weight),
                )
            )
        return labeled_sets

    def _split_samples(
        self, index: SampleIndex, subject: int, copy: int, rng: np.random.Generator
    ) -> tuple[Indices, Indices]:
        """Return a subject's enrollment rows, and probe rows, from other sessions if any exist."""
        rows = np.flatnonzero(index.subjects == subject)
        sessions = rng.permutation(np.unique(index.sessions[rows]))
        session_count = 1
        if len(sessions) > 2 and rng.random() < self.multi_session_probability:
            session_count = int(rng.integers(2, len(sessions)))
        is_enrolled = np.isin(index.sessions[rows], sessions[:session_count])
        records = rng.permutation(np.unique(index.records[rows[is_enrolled]]))
        max_count = max(len(records) - (len(sessions) == 1), 1)
        records = records[: rng.integers(1, max_count + 1, 2).max()]
        if len(sessions) == 1:
            is_enrolled = np.isin(index.records[rows], records)
        enrollment_rows = []
        for record in records.tolist():
            record_rows = rows[index.records[rows] == record]
            enrollment_rows.append(record_rows[np.argmax(index.copies[record_rows] == copy)])
        return np.array(enrollment_rows), rows[~is_enrolled]


def _distribute_weight(mask: Array, total: float) -> Floats:
    return np.asarray(mask * (total / max(int(mask.sum()), 1)))
