"""From labeled files to a gallery, including the choice of a face in group photographs."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from mmcore._parallel import map_in_threads
from mmcore._progress import ProgressCounter
from mmcore._types import Floats
from mmcore.backends.cepstral_gmm import CepstralGmmBackend
from mmcore.backends.eigenface_knn import EigenfaceKnnBackend
from mmcore.backends.templates import Embedding, Template, pool_embeddings
from mmcore.datasets.files import format_listing
from mmcore.datasets.sampling import select_spaced_indices
from mmcore.recognizer.classic import CepstralGmmScorer, EigenfaceKnnScorer
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.enrolled_files import EnrolledFiles
from mmcore.recognizer.gallery import Gallery, JointScorers
from mmcore.recognizer.hints import has_inconsistent_samples, suggest_neural_recipe
from mmcore.recognizer.inputs import Record, Source, load_image
from mmcore.recognizer.results import FileCounts
from mmcore.recognizer.scorer import create_reader
from mmcore.recognizer.sources import MODALITIES, SourceReader

_CONTENT_NAMES = {"audio": "speech", "image": "face", "video": "speech and no face"}
# The other files in which the faces of a group photograph are sought, which bounds the cost.
_MAX_REFERENCE_FILES = 12
# The probability that a subject's file shows no detected face that matches theirs.
_MISS_PROBABILITY = 0.2


class FaceCandidate(NamedTuple):
    """A face that may be the subject's."""

    embedding: Embedding
    prominence: float = 1.0
    is_main: bool = True


class SourceEmbeddings(NamedTuple):
    """The speech of one file, if any, and its faces, most prominent first."""

    voice: Embedding | None
    faces: list[FaceCandidate]


def embed_source(gallery: Gallery, reader: SourceReader, source: Source) -> SourceEmbeddings:
    """Embed each modality of `source` that `gallery` has a background for."""
    voice, faces = None, []
    if gallery.voice and source.has_modality("voice"):
        waveform = reader.read_speech(source)
        voice = None if waveform is None else gallery.voice.represent_media(waveform)
    if gallery.face and source.has_modality("face"):
        for view in reader.read_face_views(source):
            if (embedding := gallery.face.represent_media(view)) is not None:
                faces.append(FaceCandidate(embedding, view.prominence, view.is_main))
        if source.kind == "video" and faces:
            faces = [FaceCandidate(pool_embeddings([face.embedding for face in faces]))]
    return SourceEmbeddings(voice, faces)


class EnrollmentLog:
    """Counts each subject's files, and warns about those that are skipped."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.used_records: list[Record] = []
        self.has_repeated_files = False

    def add_record(self, record: Record, is_used: bool, cause: str | None = None) -> None:
        """Count a file. The default `cause` of skipping it is that it has no usable content."""
        kind = record.source.kind
        self._counts[record.subject][kind if is_used else "skipped"] += 1
        if is_used:
            self.used_records.append(record)
        else:
            name = record.source.label if record.source.is_file else f"an array of {record.subject}"
            cause = cause or f"it holds no {_CONTENT_NAMES[kind]}"
            warnings.warn(f"{name}: skipped, because {cause}", stacklevel=2)

    def skip_repeated_files(self, records: Sequence[Record], files: EnrolledFiles) -> list[Record]:
        """Return the new ones of one subject's `records`, and count the others as skipped."""
        is_new = files.select_new_records(records)
        if labels := [r.source.label for r, new in zip(records, is_new, strict=True) if not new]:
            self.has_repeated_files = True
            self._counts[records[0].subject]["skipped"] += len(labels)
            warnings.warn(
                f"{format_listing(labels)}: skipped, because already enrolled", stacklevel=3
            )
        return list(compress(records, is_new))

    def summarize_files(self) -> dict[str, FileCounts]:
        """Return the counts by subject, sorted."""
        keys = "audio", "image", "video", "skipped"
        return {
            name: FileCounts(*(self._counts[name][key] for key in keys))
            for name in sorted(self._counts)
        }


@dataclass(frozen=True)
class Enroller:
    """Adds files to a gallery of templates."""

    gallery: Gallery
    config: RecognizerConfig

    def embed_records(
        self, records: Sequence[Record], progress: ProgressCounter
    ) -> list[SourceEmbeddings]:
        """Read and embed the files, on all cores. This depends on no template."""
        self._check_records(records)
        return self.embed_sources([record.source for record in records], progress)

    def embed_sources(
        self, sources: Sequence[Source], progress: ProgressCounter
    ) -> list[SourceEmbeddings]:
        """Embed the modalities that the gallery has a background for, and ignore any other."""
        reader = create_reader(self.gallery, self.config)
        return map_in_threads(
            lambda source: embed_source(self.gallery, reader, source),
            sources,
            progress.advance,
            Source.is_large,
        )

    def add_embeddings(
        self,
        records: Sequence[Record],
        embeddings: Sequence[SourceEmbeddings],
        log: EnrollmentLog,
        *,
        is_added: bool = False,
    ) -> Gallery:
        """Return the gallery with each record's embeddings added to its subject's templates.

        `is_added` marks the files as those of an edit.
        """
        scorers = {m: s for m in MODALITIES if (s := self.gallery.get_template_scorer(m))}
        templates = {modality: scorer.map_templates() for modality, scorer in scorers.items()}
        groups = defaultdict(list)
        for record, item in zip(records, embeddings, strict=True):
            groups[record.subject].append((record, item))
        for subject, group in groups.items():
            candidates = [item.faces for _, item in group]
            faces = self._select_faces(candidates, templates.get("face", {}).get(subject))
            samples: dict[str, list[tuple[Embedding, str | None]]] = defaultdict(list)
            for (record, item), face in zip(group, faces, strict=True):
                cause = f"it is unclear which of its {len(item.faces)} faces is {subject}"
                log.add_record(record, bool(item.voice or face), cause if item.faces else None)
                for modality, embedding in zip(MODALITIES, (item.voice, face), strict=True):
                    if embedding:
                        samples[modality].append((embedding, record.session))
            if not samples and not (log.has_repeated_files and subject in self.gallery.subjects):
                raise ValueError(
                    f"{subject} has no recording with speech and no image with a face to enroll"
                )
            for modality in scorers.keys() & samples.keys():
                vectors, sessions = zip(*samples[modality], strict=True)
                templates[modality][subject] = scorers[modality].background.enroll_subject(
                    vectors, sessions, templates[modality].get(subject)
                )
        edited: dict[str, Any] = {m: s.replace_templates(templates[m]) for m, s in scorers.items()}
        files = self.gallery.files.add_records(log.used_records, is_added=is_added)
        return replace(self.gallery, files=files, **edited)

    def _check_records(self, records: Sequence[Record]) -> None:
        format_1_subjects = set(self.gallery.joint.subjects if self.gallery.joint else ())
        modalities = [m for m in MODALITIES if self.gallery.get_template_scorer(m)]
        for subject, _, source in records:
            if subject in format_1_subjects:
                raise ValueError(
                    f"{subject} was enrolled in model format 1, whose templates cannot be "
                    "extended: remove that subject, and add them again with all their files"
                )
            if not any(map(source.has_modality, modalities)):
                raise ValueError(
                    f"{source.label}: the model has no calibration for this modality's encoder: "
                    "fit it with such files, or with a background that has them"
                )

    def _select_faces(
        self, files: Sequence[Sequence[FaceCandidate]], template: Template | None
    ) -> list[Embedding | None]:
        """Return the subject's face in each of their files, or None where that is unclear.

        Among several faces, it is the one that is both prominent and recurs in the other files.
        """
        selected: list[Embedding | None] = []
        for index, faces in enumerate(files):
            if len(faces) < 2:
                selected.append(faces[0].embedding if faces else None)
                continue
            others = [other for position, other in enumerate(files) if other and position != index]
            log_odds = _compute_log_priors(faces) + self._measure_recurrence(
                faces, others, template
            )
            second, best = np.argsort(log_odds)[-2:]
            is_clear = log_odds[best] - log_odds[second] >= self.config.min_recurrence_margin
            selected.append(faces[best].embedding if is_clear else None)
        return selected

    def _measure_recurrence(
        self,
        faces: Sequence[FaceCandidate],
        other_files: Sequence[Sequence[FaceCandidate]],
        template: Template | None,
    ) -> Floats:
        """Return each face's log evidence of being in `other_files` and `template`, (n_faces,)."""
        assert self.gallery.face
        background, probes = self.gallery.face.background, [face.embedding for face in faces]
        # Portraits are the best references, so they come first.
        portraits = [other for other in other_files if len(other) == 1]
        references = portraits or other_files
        match_llrs = []
        for index in select_spaced_indices(len(references), _MAX_REFERENCE_FILES).tolist():
            pair_llrs = [
                background.compare_embeddings(f.embedding, probes) for f in references[index]
            ]
            match_llrs.append(np.max(pair_llrs, axis=0) - np.log(len(pair_llrs)))
        if template:
            match_llrs.append(
                background.compute_llrs(background.build_gallery([template]), probes)[:, 0]
            )
        if not match_llrs:
            return np.zeros(len(faces))
        # Bounded, so that of two subjects who are in every file, the better match is not selected.
        bounded = np.clip(match_llrs, np.log(_MISS_PROBABILITY), self.config.max_recurrence_llr)
        return np.asarray(bounded.sum(axis=0) / np.sqrt(len(bounded)))


def check_face_consistency(
    gallery: Gallery, records: Sequence[Record], embeddings: Sequence[SourceEmbeddings]
) -> None:
    """Name the neural recipe if the photographs of one subject typically do not match."""
    groups: dict[str, list[Embedding]] = defaultdict(list)
    for record, item in zip(records, embeddings, strict=True):
        groups[record.subject] += [face.embedding for face in item.faces[:1] if face.is_main]
    if gallery.face and has_inconsistent_samples(gallery.face.background, list(groups.values())):
        material = "photographs that vary this much"
        suggest_neural_recipe(material, *filter(None, (gallery.voice, gallery.face)))


def _compute_log_priors(faces: Sequence[FaceCandidate]) -> Floats:
    """Return unnormalized log priors, proportional to the cube of the prominence."""
    return np.asarray(3 * np.log([face.prominence for face in faces]))


def fit_classic_gallery(
    records: Sequence[Record],
    config: RecognizerConfig,
    log: EnrollmentLog,
    progress: ProgressCounter,
) -> Gallery:
    """Train the classic scorers. Images are crops, and only the sound of a video is used."""
    reader = SourceReader(config, max_sample_rate=None, detector=None)
    voice_backend, face_backend = CepstralGmmBackend(), EigenfaceKnnBackend()

    def extract_features(source: Source) -> Any:
        if source.kind == "image":
            return face_backend.extract_features(load_image(source.value))
        waveform = reader.read_waveform(source)
        return None if waveform is None else voice_backend.extract_features(waveform)

    sources = [record.source for record in records]
    features = map_in_threads(extract_features, sources, progress.advance, Source.is_large)
    subjects = tuple(sorted({record.subject for record in records}))
    groups: dict[bool, dict[str, list[Any]]] = {}
    for record, item in zip(records, features, strict=True):
        log.add_record(record, item is not None)
        is_image = record.source.kind == "image"
        group = groups.setdefault(is_image, {name: [] for name in subjects})[record.subject]
        group += [] if item is None else [item]
    for is_image, content in (False, "recording with speech"), (True, "image with face"):
        if missing := [name for name, group in groups.get(is_image, {}).items() if not group]:
            raise ValueError(f"{missing[0]} has no {content}, which this recipe requires")
    voice = CepstralGmmScorer.fit(list(groups[False].values())) if False in groups else None
    face = EigenfaceKnnScorer.fit(list(groups[True].values())) if True in groups else None
    return Gallery(None, None, JointScorers(subjects, voice, face))
