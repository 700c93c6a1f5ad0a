"""Safe open-set decisions from the scores of a format 1 recognizer.

Format 1 compares a subject only with the others in its file. That ranks well, but it shows that a
probe is of an enrolled subject at all only if those others are many, and are like that subject.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.features.face.hog import normalize_length
from mmcore.recognizer.format_1 import Format1FaceScorer, Format1VoiceScorer
from mmcore.scoring.cosine import compute_class_means

# With fewer subjects, calibration had no out-of-set probe; and with fewer than the second, few.
_MIN_COHORT_SIZE, _MIN_CONFIDENT_COHORT_SIZE = 3, 8
# In nats. A small cohort's in-set LLR is too high by the first number over the cohort's size, and
# is bounded by the second, which gives a probability below 0.9.
_LLR_EXCESS, _SMALL_COHORT_BOUND = 1.5, 2.0
# Faces are from another camera than their cohort if their squared distance from its mean is this
# many times its own: for all enrolled subjects against a background, and for one against the rest.
_FOREIGN_GALLERY_RATIO, _FOREIGN_SUBJECT_RATIO = 1.07, 1.15


@dataclass(frozen=True, eq=False)
class Format1LlrLimiter:
    """Shifts the fused LLRs of format 1 subjects by one amount per probe, so rankings stay.

    Attributes
    ----------
    columns : ndarray of int, of shape (n_format_1_subjects,)
    cohort_size : int
        The subjects, enrolled or background, on which the scorers were trained and normalize.
    has_foreign_face : ndarray of bool, of shape (n_format_1_subjects,)
        Whether the subject's images are unlike the cohort's. Any face from that camera matches.
    """

    columns: Indices
    cohort_size: int
    has_foreign_face: Array

    @classmethod
    def from_scorers(
        cls, scorers: Sequence[Format1VoiceScorer | Format1FaceScorer], columns: Indices
    ) -> Self:
        """Measure the cohort of a file's scorers, whose subjects are at `columns`."""
        size = min(min(s.template_count, s.calibrator.n_calibration_subjects) for s in scorers)
        is_foreign = np.zeros(len(columns), bool)
        for scorer in scorers:
            if isinstance(scorer, Format1FaceScorer):
                is_foreign = _find_foreign_faces(scorer)
        return cls(columns, size, is_foreign)

    def __call__(self, llrs: Floats, has_face: Array) -> Floats:
        """Return corrected `llrs`, (n_probes, n_subjects). `has_face` has shape (n_probes,)."""
        selected = llrs[:, self.columns]
        with np.errstate(invalid="ignore"):
            in_set = np.logaddexp.reduce(selected, axis=1) - np.log(len(self.columns))
        corrected = in_set.copy()
        if self.cohort_size < _MIN_COHORT_SIZE:
            corrected[:] = 0
        elif self.cohort_size < _MIN_CONFIDENT_COHORT_SIZE:
            corrected -= _LLR_EXCESS / self.cohort_size
            corrected = corrected.clip(-_SMALL_COHORT_BOUND, _SMALL_COHORT_BOUND)
        is_foreign = has_face & self.has_foreign_face[selected.argmax(axis=1)]
        corrected[is_foreign] = corrected[is_foreign].clip(max=0)
        limited = llrs.copy()
        limited[:, self.columns] += (corrected - in_set)[:, None]
        return limited

    def describe_limit(self) -> str | None:
        """Return a warning if the cohort allows no confident answer for some subject."""
        if self.cohort_size < _MIN_CONFIDENT_COHORT_SIZE:
            cause = f"only {self.cohort_size} subjects"
        elif self.has_foreign_face.any():
            cause = "faces from different cameras"
        else:
            return None
        return (
            f"this format 1 model was calibrated on {cause}, so it may rank a subject first and "
            "still answer unknown: enroll the subjects again from their files"
        )


def _find_foreign_faces(scorer: Format1FaceScorer) -> Array:
    """Return whether each subject's template is an outlier of its cohort, (n_subjects,)."""
    means = normalize_length(compute_class_means(scorer.faces.vectors, scorer.faces.labels))
    indices = scorer.calibrator.gallery_indices
    has_face = indices >= 0
    background = np.delete(means, indices[has_face], axis=0)
    if (count := len(background)) >= 2:
        center = background.mean(axis=0)
        enrolled_variance = np.mean((means[indices[has_face]] - center) ** 2) / (1 + 1 / count)
        background_variance = np.mean((background - center) ** 2) / (1 - 1 / count)
        is_foreign = enrolled_variance > _FOREIGN_GALLERY_RATIO * background_variance
        return np.asarray(has_face & is_foreign)
    distances = np.sum((means - means.mean(axis=0)) ** 2, axis=1)
    is_outlier = distances > _FOREIGN_SUBJECT_RATIO * np.median(distances)
    return np.asarray(has_face & is_outlier[indices])
