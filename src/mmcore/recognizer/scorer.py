"""The scores of files against a gallery: of whole probes, of each face and of each turn."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmcore._caching import cached_property
from mmcore._parallel import map_in_threads, use_serial_blas
from mmcore._progress import ProgressCallback, ProgressCounter
from mmcore._types import Floats
from mmcore.backends.pretrained.fused_voice import FusedVoiceEncoder
from mmcore.backends.protocol import Waveform
from mmcore.media.formats import get_media_kind
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.format_1 import Format1FaceScorer
from mmcore.recognizer.gallery import Gallery
from mmcore.recognizer.inputs import Source, is_path
from mmcore.recognizer.pooling import compute_conflict_probability
from mmcore.recognizer.results import (
    FaceIdentification,
    Identification,
    Scores,
    SegmentIdentification,
)
from mmcore.recognizer.segmentation import (
    MAX_TURN_PAUSE,
    Diarizer,
    SpeakerWindow,
    group_turns,
    join_intervals,
)
from mmcore.recognizer.shipped import load_shipped_background
from mmcore.recognizer.sources import MODALITIES, FaceView, Modality, Photograph, SourceReader

_MAX_TURN_WINDOWS = 6  # Enough to check a turn against its cluster.


class SourceScores(NamedTuple):
    """One row of `Scores`. A modality's scores are None if it is absent or unusable."""

    voice: Floats | None = None
    face: Floats | None = None
    no_speech: bool = False
    no_face: bool = False
    conflict_probability: float = 0.0


def create_reader(gallery: Gallery, config: RecognizerConfig) -> SourceReader:
    """Return the reader for a gallery's back ends."""
    if not gallery.is_calibrated:
        return SourceReader(config, max_sample_rate=None, detector=None)
    scorers = gallery.voice, gallery.face
    return SourceReader.from_encoders(
        config, *(s and s.background.backend.encoder for s in scorers)
    )


@dataclass(frozen=True)
class ProbeScorer:
    """A snapshot of a recognizer, so that a concurrent edit cannot mix two galleries."""

    gallery: Gallery
    config: RecognizerConfig
    weight: float

    @cached_property
    def _reader(self) -> SourceReader:
        return create_reader(self.gallery, self.config)

    @use_serial_blas()
    def score_probes(
        self, probes: Sequence[Sequence[Source]], progress: ProgressCallback | None = None
    ) -> Scores:
        """Return one row for each probe, reading each distinct source once."""
        probes = [[source for source in probe if self._is_enrolled(source)] for probe in probes]
        sources = {source.key: source for probe in probes for source in probe}
        counter = ProgressCounter(progress, len(sources))
        rows = map_in_threads(
            self._score_source, list(sources.values()), counter.advance, Source.is_large
        )
        indices = {key: index for index, key in enumerate(sources)}
        return self._stack_rows(rows).pooled([[indices[s.key] for s in probe] for probe in probes])

    @use_serial_blas()
    def score_probe(self, sources: Sequence[Source]) -> Scores:
        """Return one row. Raise ValueError if no source is of an enrolled modality."""
        if not sources:
            raise ValueError("audio, image or video is required")
        if not any(map(self._is_enrolled, sources)):
            self._check_enrolled("voice" if sources[0].kind == "audio" else "face")
        return self.score_probes([sources])

    @use_serial_blas()
    def identify_faces(self, image: Any, stranger_prior: float) -> list[FaceIdentification]:
        """Return a decision for each face, largest first."""
        self._check_enrolled("face")
        views = self._find_faces(image)
        views.sort(key=lambda view: -abs(view.face.pose[1]) if view.face else 0)
        scored = [(view.box, scores) for view, scores in self._score_views(views)]
        stacked = self._stack_rows([SourceScores(face=scores) for _, scores in scored])
        results = stacked.identifications(stranger_prior=stranger_prior)
        return [
            FaceIdentification(**vars(result), box=box)
            for result, (box, _) in zip(results, scored, strict=True)
        ]

    @use_serial_blas()
    def identify_segments(self, audio: Any, stranger_prior: float) -> list[SegmentIdentification]:
        """Return a decision for each speaker's turn, in order of time."""
        self._check_enrolled("voice")
        assert self.gallery.voice
        source = Source(
            "video" if is_path(audio) and get_media_kind(audio) == "video" else "audio", audio
        )
        if (waveform := self._reader.read_waveform(source)) is None:
            return []
        windows = Diarizer(self.gallery.voice.background, self.config).label_windows(waveform)
        cluster_llrs = self._score_speakers(waveform, windows, 0.0)
        cluster_names = self._decide_voices(list(cluster_llrs.values()), stranger_prior)
        names = {key: result.name for key, result in zip(cluster_llrs, cluster_names, strict=True)}
        turns = group_turns([window for window in windows if window.speaker in names])

        def score_turn(turn: list[SpeakerWindow]) -> Floats:
            # A cluster may hold a second speaker's turns, so each must support the cluster's name.
            llrs = cluster_llrs[turn[0].speaker]
            if names[turn[0].speaker] is None:
                return llrs
            own = self.gallery.score_media(
                "voice", join_intervals(waveform, turn, _MAX_TURN_WINDOWS)
            )
            return llrs if own is None else np.minimum(llrs, own + self.config.max_turn_gain)

        results = self._decide_voices(map_in_threads(score_turn, turns), stranger_prior)
        segments: list[SegmentIdentification] = []
        speaker_indices: dict[str | int, int] = {}
        for turn, result in zip(turns, results, strict=True):
            key = turn[0].speaker if result.name is None else result.name
            index = speaker_indices.setdefault(key, len(speaker_indices))
            start, end = turn[0].start, turn[-1].end
            last = segments[-1] if segments else None
            if last and last.speaker_index == index and start - last.end <= MAX_TURN_PAUSE:
                start = segments.pop().start  # Two clusters had the same name.
            segments.append(
                SegmentIdentification(**vars(result), start=start, end=end, speaker_index=index)
            )
        return segments

    def _decide_voices(self, rows: Sequence[Floats], stranger_prior: float) -> list[Identification]:
        scores = self._stack_rows([SourceScores(voice=row) for row in rows])
        return scores.identifications(stranger_prior=stranger_prior)

    def _check_enrolled(self, modality: Modality) -> None:
        if not self.gallery.list_scorers(modality):
            required = "image" if modality == "voice" else "audio"
            raise ValueError(f"{required} is required: no {modality}s were enrolled")

    def _is_enrolled(self, source: Source) -> bool:
        return any(source.has_modality(m) and self.gallery.list_scorers(m) for m in MODALITIES)

    def _score_source(self, source: Source) -> SourceScores:
        has_voice, has_face = (
            source.has_modality(m) and bool(self.gallery.list_scorers(m)) for m in MODALITIES
        )
        voice, face, voice_conflict, face_conflict = None, None, 0.0, 0.0
        if has_voice and (waveform := self._reader.read_speech(source)) is not None:
            voice = self.gallery.score_media("voice", waveform)
            voice_conflict = 0.0 if voice is None else self._test_for_second_speaker(waveform)
        if has_face and source.kind == "video":
            # Frames of one shot share their errors, so they add no evidence to their mean.
            rows = [scores for _, scores in self._score_views(self._reader.read_face_views(source))]
            face = np.mean(rows, axis=0) if rows else None
        elif has_face:
            face, face_conflict = self._score_photograph(source.value)
        no_speech, no_face = has_voice and voice is None, has_face and face is None
        return SourceScores(voice, face, no_speech, no_face, max(voice_conflict, face_conflict))

    def _find_faces(self, image: Any) -> list[FaceView]:
        photograph = Photograph(image)
        views = self._reader.find_faces(photograph)
        joint_scorer = self.gallery.joint and self.gallery.joint.face
        if not views and isinstance(joint_scorer, Format1FaceScorer):
            return [FaceView(photograph)] if joint_scorer.resembles_crop(photograph) else []
        return views

    def _score_views(self, views: Sequence[FaceView]) -> list[tuple[FaceView, Floats]]:
        rows = [self.gallery.score_media("face", view) for view in views]
        return [(view, row) for view, row in zip(views, rows, strict=True) if row is not None]

    def _score_photograph(self, image: Any) -> tuple[Floats | None, float]:
        """Return the most prominent face's scores, and the probability of a conflict.

        That is 1 if no face is the main one, and else the probability that another face is of
        another enrolled subject.
        """
        views = self._find_faces(image)
        is_ambiguous = not views or not views[0].is_main
        if not (scored := self._score_views(views[:1] if is_ambiguous else views)):
            return None, 0.0
        main_view, main_scores = scored[0]
        if not main_view.is_main:
            return main_scores, 1.0
        if len(scored) == 1 or not self.gallery.subjects:
            return main_scores, 0.0
        stacked = self._stack_rows([SourceScores(face=scores) for _, scores in scored])
        prior = 1 - self.config.enrolled_bystander_prior
        main_name = stacked.identifications()[0].name
        others = stacked.identifications(stranger_prior=prior)[1:]
        probabilities = [r.probability for r in others if r.name not in (None, main_name)]
        return main_scores, max(probabilities, default=0.0)

    def _test_for_second_speaker(self, waveform: Waveform) -> float:
        """Return the probability that a recording's speaker clusters are different subjects."""
        if not self.gallery.voice or not self.gallery.subjects:
            return 0.0
        config = self.config
        background = self.gallery.voice.background
        if isinstance(background.backend.encoder, FusedVoiceEncoder):
            # The network would take longer on the windows than on the recording, so it only
            # scores the clusters that the supervectors find.
            background = load_shipped_background("robust", "voice")
        diarizer = Diarizer(background, config)
        windows = diarizer.label_windows(waveform, config.max_conflict_windows)
        if len({window.speaker for window in windows}) < 2:
            return 0.0
        rows = list(self._score_speakers(waveform, windows, config.min_speaker_duration).values())
        llrs, is_voice = np.array(rows), np.ones(len(rows), bool)
        if rows and (limit_llrs := self.gallery.llr_limiter):
            llrs = limit_llrs(llrs, ~is_voice)
        return compute_conflict_probability(llrs, is_voice, 1.0, config.split_conflict_prior)

    def _score_speakers(
        self, waveform: Waveform, windows: Sequence[SpeakerWindow], min_duration: float
    ) -> dict[int, Floats]:
        """Return the scores of each speaker who has at least `min_duration` seconds of speech."""
        groups = defaultdict(list)
        for window in windows:
            groups[window.speaker].append(window)
        speakers = [
            speaker
            for speaker, group in groups.items()
            if sum(window.end - window.start for window in group) >= min_duration
        ]
        rows = map_in_threads(
            lambda speaker: self.gallery.score_media(
                "voice", join_intervals(waveform, groups[speaker])
            ),
            speakers,
        )
        return {key: row for key, row in zip(speakers, rows, strict=True) if row is not None}

    def _stack_rows(self, rows: Sequence[SourceScores]) -> Scores:
        gallery = self.gallery
        audio, image = np.full((2, len(rows), len(gallery.subjects)), np.nan)
        for index, row in enumerate(rows):
            for matrix, scores in (audio, row.voice), (image, row.face):
                if scores is not None:
                    matrix[index] = scores
        return Scores(
            gallery.subjects,
            audio,
            image,
            np.array([row.no_speech for row in rows], bool),
            self.weight,
            gallery.is_calibrated,
            np.array([row.no_face for row in rows], bool),
            np.array([row.conflict_probability for row in rows], float),
            self.config,
            gallery.llr_limiter,
        )
