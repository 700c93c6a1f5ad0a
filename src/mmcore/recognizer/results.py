"""The results that a recognizer returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from mmcore._types import Array, Floats
from mmcore.fusion import combine, fuse, posteriors
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.pooling import compute_conflict_probability, pool_llrs

Box: TypeAlias = tuple[float, float, float, float]


@dataclass(frozen=True)
class Identification:
    """The decision for one probe.

    Attributes
    ----------
    name : str or None
        None if no subject is probable enough, for a conflict, and for a probe with no scores.
    probability : float
        The posterior of that decision: a name, out-of-set or conflict. 0 with no scores.
    ranking : tuple of (name, probability)
        All enrolled subjects, in descending order of score. Empty for a probe with no scores.
    no_speech, no_face : bool
        Whether the given recordings held no speech, and whether the given images held no face. The
        other modality then decides alone, if there is one.
    conflict : bool
        Whether the probe shows more than one subject.
    """

    name: str | None
    probability: float
    ranking: tuple[tuple[str, float], ...]
    no_speech: bool
    no_face: bool = False
    conflict: bool = False


@dataclass(frozen=True, kw_only=True)
class FaceIdentification(Identification):
    """The decision for one face, whose `box` is (left, top, right, bottom) in pixels."""

    box: Box


@dataclass(frozen=True, kw_only=True)
class SegmentIdentification(Identification):
    """The decision for one speaker's turn.

    Attributes
    ----------
    start, end : float
        In seconds from the start of the recording.
    speaker_index : int
        Equal for the turns of one speaker, enrolled or not. It counts from 0 in order of time.
    """

    start: float
    end: float
    speaker_index: int


class FileCounts(NamedTuple):
    """The files of one subject that an enrollment used, by kind, and the number it skipped."""

    recordings: int = 0
    images: int = 0
    videos: int = 0
    skipped: int = 0

    @property
    def used(self) -> int:
        """The number of files that were enrolled."""
        return self.recordings + self.images + self.videos


class SubjectSummary(NamedTuple):
    """What a model holds of one subject. A video counts in each modality that it gave.

    A count is None where a classic or a format 1 model does not record it.
    """

    voice_samples: int | None = 0
    face_samples: int | None = 0
    sessions: int | None = 0


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of a batch of probes against all enrolled subjects.

    Attributes
    ----------
    people : tuple of str
        The subject of each column.
    audio, image : ndarray of shape (n_probes, n_subjects)
        Log scores: higher is more similar. A row is NaN if the modality is absent or unusable.
    no_speech, no_face : ndarray of bool, of shape (n_probes,)
    weight : float
        The audio's fusion weight in the decisions.
    calibrated : bool
        Whether `audio` and `image` are log-likelihood ratios, as in all recipes but the classic.
    conflict_probability : ndarray of shape (n_probes,)
        The posterior that a probe shows more than one subject.
    config : RecognizerConfig
    limit_llrs : callable or None
        Corrects the fused ratios of the subjects of a format 1 model, which are overconfident.
    """

    people: tuple[str, ...]
    audio: Floats
    image: Floats
    no_speech: Array
    weight: float
    calibrated: bool
    no_face: Array
    conflict_probability: Floats
    config: RecognizerConfig = field(default_factory=RecognizerConfig, repr=False)
    limit_llrs: Callable[[Floats, Array], Floats] | None = field(default=None, repr=False)

    @property
    def conflict(self) -> Array:
        """Whether each probe shows more than one subject, (n_probes,)."""
        return self.conflict_probability > 0.5

    @property
    def llr(self) -> Floats | None:
        """The fused natural-log likelihood ratios, or None if the scores are not calibrated.

        None is positive for a conflict, which is evidence against every single subject.
        """
        if not self.calibrated:
            return None
        if not self.people:
            return self.audio
        llrs = combine(self.audio, self.image)
        if self.limit_llrs:
            llrs = self.limit_llrs(llrs, ~np.isnan(self.image[:, 0]))
        llrs[self.conflict] -= llrs[self.conflict].max(axis=1, keepdims=True, initial=0.0)
        return llrs

    def fused(self, weight: float) -> Floats:
        """Fuse the modalities with an audio `weight` from 0 to 1.

        Calibrated scores already include the trained weight, which is divided out first, so that
        weight gives the sum of the ratios. A probe with one modality has that modality's ranking
        at every weight.
        """
        if self.calibrated and 0 < self.weight < 1:
            return fuse(self.audio / self.weight, self.image / (1 - self.weight), weight)
        return fuse(self.audio, self.image, weight)

    def pooled(self, groups: Sequence[Sequence[int]] | None = None) -> "Scores":
        """Pool each group of rows into one probe, and test it for a conflict. The default is all.

        Within a modality, ratios add up to less than their sum, since one subject's files are not
        independent. Scores that are not calibrated are averaged.
        """
        groups = [range(len(self.audio))] if groups is None else groups
        audio, image = np.full((2, len(groups), len(self.people)), np.nan)
        no_speech, no_face = np.zeros((2, len(groups)), bool)
        conflict_probability = np.zeros(len(groups))
        correlation = self.config.file_correlation if self.calibrated else 1.0
        for index, rows in enumerate(map(list, groups)):
            voices, faces = map(self._select_scored, (self.audio[rows], self.image[rows]))
            for pooled_scores, scores in (audio, voices), (image, faces):
                if len(scores):
                    pooled_scores[index] = pool_llrs(scores, correlation)
            no_speech[index] = self.no_speech[rows].any() and not len(voices)
            no_face[index] = self.no_face[rows].any() and not len(faces)
            if self.calibrated:
                llrs = np.vstack([voices, faces])
                is_voice = np.arange(len(llrs)) < len(voices)
                between_files = compute_conflict_probability(
                    self.limit_llrs(llrs, ~is_voice) if self.limit_llrs else llrs,
                    is_voice,
                    correlation,
                    self.config.conflict_prior,
                )
                within_files = self.conflict_probability[rows]
                conflict_probability[index] = within_files.max(initial=between_files)
        return replace(
            self,
            audio=audio,
            image=image,
            no_speech=no_speech,
            no_face=no_face,
            conflict_probability=conflict_probability,
        )

    def identifications(self, *, stranger_prior: float = 0.5) -> list[Identification]:
        """Return the decision for each probe. A name needs a posterior of 0.8.

        Parameters
        ----------
        stranger_prior : float
            The prior probability that a probe's subject is not enrolled. With 0, or with scores
            that are not calibrated, the top-ranked subject is named unless there is a conflict.
        """
        if (scores := self.llr) is None:
            scores, stranger_prior = self.fused(self.weight), 0.0
        probabilities = posteriors(scores, stranger_prior=stranger_prior) if self.people else scores
        threshold = self.config.min_name_probability if stranger_prior else 0.0
        rows = zip(range(len(scores)), scores, probabilities, strict=True)
        return [self._identify_row(*row, threshold) for row in rows]

    def _identify_row(
        self, index: int, scores: Floats, probabilities: Floats, threshold: float
    ) -> Identification:
        flags = bool(self.no_speech[index]), bool(self.no_face[index])
        if not self.people:
            return Identification(None, float(not any(flags)), (), *flags)
        if np.isnan(scores).any():
            return Identification(None, 0.0, (), *flags)
        conflict_probability = float(self.conflict_probability[index])
        if is_conflict := bool(self.conflict[index]):
            probabilities = probabilities * (1 - conflict_probability)
        order = np.argsort(-scores, kind="stable")
        names = map(self.people.__getitem__, order.tolist())
        ranking = tuple(zip(names, probabilities[order].tolist(), strict=True))
        if is_conflict:
            return Identification(None, conflict_probability, ranking, *flags, conflict=True)
        if ranking[0][1] < threshold:
            # Two enrolled subjects' LLRs cancel, which must not give an out-of-set posterior of 1.
            probability = max(1 - float(probabilities.sum()), 0.0) * (1 - conflict_probability)
            return Identification(None, probability, ranking, *flags)
        return Identification(*ranking[0], ranking, *flags)

    def _select_scored(self, rows: Floats) -> Floats:
        """Drop NaN rows, and repeated ratios: a copy of a file adds no evidence."""
        keys = [row.tobytes() for row in rows] if self.calibrated else range(len(rows))
        rows = rows[list({key: index for index, key in enumerate(keys)}.values())]
        return rows[~np.isnan(rows[:, 0])] if self.people else rows[:0]
