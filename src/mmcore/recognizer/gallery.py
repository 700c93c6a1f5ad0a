"""The enrolled subjects, with all that scores a probe against them. Every class is immutable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Floats, Indices
from mmcore.backends.templates import Embedding, Template, TemplateGallery
from mmcore.recognizer.background import Background, ModalityBackground
from mmcore.recognizer.classic import CepstralGmmScorer, EigenfaceKnnScorer
from mmcore.recognizer.enrolled_files import EnrolledFiles
from mmcore.recognizer.format_1 import Format1FaceScorer, Format1VoiceScorer
from mmcore.recognizer.format_1_limits import Format1LlrLimiter
from mmcore.recognizer.hints import describe_hard_probe, suggest_neural_recipe
from mmcore.recognizer.results import SubjectSummary
from mmcore.recognizer.sources import MODALITIES, FaceView, Modality


class Scorer(Protocol):
    """Scores one modality against some subjects."""

    def score_media(self, media: Any, /) -> Floats | None:
        """Return the scores, (n_subjects,), of a `Waveform` or a `FaceView`. None if unusable."""


@dataclass(frozen=True, eq=False)
class TemplateScorer:
    """One modality's background, and the templates of `subjects` (None if there are none)."""

    background: ModalityBackground
    subjects: tuple[str, ...] = ()
    templates: TemplateGallery | None = None

    def represent_media(self, media: Any) -> Embedding | None:
        """Return the embedding of a `Waveform` or a `FaceView`, or None if it is unusable."""
        encoder_input = media.encoder_input if isinstance(media, FaceView) else media
        return None if encoder_input is None else self.background.represent_media(encoder_input)

    def score_media(self, media: Any) -> Floats | None:
        """Return the LLRs, (n_subjects,), or None if `media` is unusable."""
        if (embedding := self.represent_media(media)) is None:
            return None
        if self.templates is None:
            return np.empty(0)
        if material := describe_hard_probe(self.background, embedding):
            suggest_neural_recipe(material, self)
        return np.asarray(self.background.compute_llrs(self.templates, [embedding])[0])

    def map_templates(self) -> dict[str, Template]:
        """Return each subject's template, in a new dict."""
        templates = self.templates.list_templates() if self.templates else []
        return dict(zip(self.subjects, templates, strict=True))

    def replace_templates(self, templates: Mapping[str, Template]) -> Self:
        """Return a copy that holds exactly `templates`."""
        subjects = tuple(sorted(templates))
        stacked = [templates[name] for name in subjects]
        gallery = self.background.build_gallery(stacked) if stacked else None
        return type(self)(self.background, subjects, gallery)

    def remove_subject(self, name: str) -> Self:
        """Return a copy without the template of `name`, if there is one."""
        if name not in self.subjects:
            return self
        templates = self.map_templates()
        del templates[name]
        return self.replace_templates(templates)


@dataclass(frozen=True, eq=False)
class JointScorers:
    """Scorers that were trained on their own `subjects`: the classic recipe's, or format 1's."""

    subjects: tuple[str, ...]
    voice: CepstralGmmScorer | Format1VoiceScorer | None
    face: EigenfaceKnnScorer | Format1FaceScorer | None

    @property
    def format_1_scorers(self) -> list[Format1VoiceScorer | Format1FaceScorer]:
        """The scorers, unless they are classic."""
        scorers = self.voice, self.face
        return [s for s in scorers if isinstance(s, Format1VoiceScorer | Format1FaceScorer)]

    def remove_subject(self, name: str) -> Self | None:
        """Return format 1 scorers without `name`, or None if that was the last subject."""
        index = self.subjects.index(name)
        scorers: dict[str, Any] = dict.fromkeys(MODALITIES)
        for modality in MODALITIES:
            scorer = getattr(self, modality)
            if scorer and (np.delete(scorer.calibrator.gallery_indices, index) >= 0).any():
                scorers[modality] = scorer.remove_subject(index)
        subjects = self.subjects[:index] + self.subjects[index + 1 :]
        return type(self)(subjects, **scorers) if any(scorers.values()) else None


@dataclass(frozen=True, eq=False)
class Gallery:
    """All subjects. Each is either in `joint`, or in one or both of `voice` and `face`.

    Attributes
    ----------
    voice, face : TemplateScorer or None
        None in the classic recipe, and for a network or a user's encoder that has had no files.
    joint : JointScorers or None
    files : EnrolledFiles
        Those behind the templates of `voice` and `face`.
    """

    voice: TemplateScorer | None
    face: TemplateScorer | None
    joint: JointScorers | None = None
    files: EnrolledFiles = field(default_factory=EnrolledFiles)

    @classmethod
    def from_background(cls, background: Background, joint: JointScorers | None = None) -> Self:
        """Return a gallery with no templates."""
        voice, face = (
            TemplateScorer(part) if part else None for part in (background.voice, background.face)
        )
        return cls(voice, face, joint)

    def add_backgrounds(self, background: Background) -> Self:
        """Return this gallery with the parts of `background` for the modalities that it lacks."""
        if background.voice is None and background.face is None:
            return self
        new = self.from_background(background)
        return replace(self, voice=self.voice or new.voice, face=self.face or new.face)

    @cached_property
    def subjects(self) -> tuple[str, ...]:
        """The sorted names."""
        parts = self.voice, self.face, self.joint
        return tuple(sorted({name for part in parts if part for name in part.subjects}))

    @property
    def is_calibrated(self) -> bool:
        """Whether scores are log-likelihood ratios."""
        return self.joint is None or bool(self.joint.format_1_scorers)

    def get_template_scorer(self, modality: Modality) -> TemplateScorer | None:
        """Return `voice` or `face`."""
        return self.voice if modality == "voice" else self.face

    def list_scorers(self, modality: Modality) -> list[tuple[Scorer, Indices]]:
        """Return each scorer that has subjects, with their indices in `subjects`."""
        return self._scorers[modality]

    def get_first_scorer(self, modality: Modality) -> Scorer | None:
        """Return a scorer that has subjects, or None."""
        return next((s for s, columns in self.list_scorers(modality) if len(columns)), None)

    @cached_property
    def _scorers(self) -> dict[Modality, list[tuple[Scorer, Indices]]]:
        scorers: dict[Modality, list[tuple[Scorer, Indices]]] = {}
        for modality in MODALITIES:
            scorers[modality] = []
            if self.joint and (joint_scorer := getattr(self.joint, modality)):
                scorers[modality].append((joint_scorer, self._find_columns(self.joint.subjects)))
            # An empty gallery still reports a probe with no speech or no face.
            if (scorer := self.get_template_scorer(modality)) and (
                scorer.subjects or not self.subjects
            ):
                scorers[modality].append((scorer, self._find_columns(scorer.subjects)))
        return scorers

    def _find_columns(self, subjects: Sequence[str]) -> Indices:
        columns = {name: column for column, name in enumerate(self.subjects)}
        return np.array([columns[name] for name in subjects], dtype=np.intp)

    def score_media(self, modality: Modality, media: Any) -> Floats | None:
        """Return the scores, (n_subjects,), or None. A subject without `modality` gets 0."""
        scores, is_usable = np.zeros(len(self.subjects)), False
        for scorer, columns in self.list_scorers(modality):
            if (values := scorer.score_media(media)) is not None:
                scores[columns], is_usable = values, True
        return scores if is_usable else None

    @cached_property
    def llr_limiter(self) -> Format1LlrLimiter | None:
        """The correction for format 1 subjects, or None if there are none."""
        if not self.joint or not (scorers := self.joint.format_1_scorers):
            return None
        return Format1LlrLimiter.from_scorers(scorers, self._find_columns(self.joint.subjects))

    def compute_voice_weight(self) -> float:
        """Return the voice's fraction of the calibration slopes, or 0.5 if there are none."""
        scorers: list[Any] = [self.get_first_scorer(modality) for modality in MODALITIES]
        if not all(scorers):
            return float(scorers[1] is None)
        if not self.is_calibrated:
            return 0.5
        voice_slope, face_slope = (
            getattr(scorer, "background", scorer).calibrator.typical_slope for scorer in scorers
        )
        return float(voice_slope / (voice_slope + face_slope))

    def describe_calibration(self) -> str | None:
        """Return why answers are cautious, or None if they are not."""
        messages = [
            f"{modality}: {scorer.background.warning}"
            for modality in MODALITIES
            if (scorer := self.get_template_scorer(modality))
            and scorer.subjects
            and scorer.background.warning
        ]
        if self.llr_limiter and (message := self.llr_limiter.describe_limit()):
            messages.append(message)
        return "; ".join(messages) or None

    def remove_subject(self, name: str) -> Self:
        """Return a copy without any template of `name`."""
        if self.joint and name in self.joint.subjects:
            return replace(self, joint=self.joint.remove_subject(name))
        voice, face = (scorer and scorer.remove_subject(name) for scorer in (self.voice, self.face))
        return replace(self, voice=voice, face=face, files=self.files.remove_subject(name))

    def describe_subjects(self) -> dict[str, SubjectSummary]:
        """Return the stored counts of each subject, in the order of `subjects`."""
        voices, faces = (
            scorer.map_templates() if scorer else {} for scorer in (self.voice, self.face)
        )
        summaries = {}
        for name in voices.keys() | faces.keys():
            templates = voices.get(name), faces.get(name)
            sessions = {value for t in templates if t for value in t.session_hashes.tolist()}
            voice_count, face_count = (t.sample_count if t else 0 for t in templates)
            summaries[name] = SubjectSummary(voice_count, face_count, len(sessions))
        if self.joint:
            counts_by_modality = [_count_joint_samples(self.joint, name) for name in MODALITIES]
            for name, *counts in zip(self.joint.subjects, *counts_by_modality, strict=True):
                summaries[name] = SubjectSummary._make([*counts, None])
        return {name: summaries[name] for name in self.subjects}


def _count_joint_samples(joint: JointScorers, modality: Modality) -> list[int | None]:
    """Return each subject's count of samples, which is None where only its presence is stored."""
    match getattr(joint, modality):
        case EigenfaceKnnScorer(classifier=classifier):
            return list(
                np.bincount(classifier.row_classes_, minlength=len(joint.subjects)).tolist()
            )
        case Format1FaceScorer(faces=faces, calibrator=calibrator):
            return list(
                np.append(np.bincount(faces.labels), 0)[calibrator.gallery_indices].tolist()
            )
        case Format1VoiceScorer(calibrator=calibrator):
            return [None if index >= 0 else 0 for index in calibrator.gallery_indices]
        case scorer:
            return [None if scorer else 0] * len(joint.subjects)
