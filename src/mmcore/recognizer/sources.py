"""From files and arrays to what encoders take: bounded speech, and detected faces."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats
from mmcore.backends.protocol import Waveform
from mmcore.datasets.sampling import select_spaced_indices
from mmcore.features.face.detection import CascadeFaceDetector, Face, FaceDetector, load_rgb_image
from mmcore.features.face.tracking import FaceTracker
from mmcore.features.noise import detect_speech
from mmcore.media.container import probe_streams
from mmcore.media.image import RgbImage
from mmcore.media.video import read_video_frames
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.inputs import Source, load_audio, load_image

Modality: TypeAlias = Literal["voice", "face"]
MODALITIES: tuple[Modality, Modality] = "voice", "face"

_EXCERPT_DURATION = 10.0  # seconds
_MIN_EXCERPT_SPEECH_FRACTION = 0.3  # Of the speech in the excerpt that has the most.


@dataclass(frozen=True, eq=False)
class Photograph:
    """An image or a video frame, decoded on first use in the form that a back end takes."""

    source: Any

    @cached_property
    def rgb(self) -> RgbImage:
        """The uint8 pixels, which are reduced for a large file."""
        return load_rgb_image(self.source)

    @cached_property
    def gray(self) -> Floats:
        """The gray levels at full size."""
        return load_image(self.source)


class FaceView(NamedTuple):
    """One face of a photograph, in the coordinates of its `rgb` pixels.

    `face` is None if the whole image is taken as a crop. A face `is_main` if it is far more
    prominent than every other.
    """

    photograph: Photograph
    face: Face | None = None
    prominence: float = 1.0
    is_main: bool = True

    @property
    def encoder_input(self) -> tuple[Array, Face] | None:
        """The media of a face encoder: the whole uint8 RGB image, and the face."""
        return None if self.face is None else (self.photograph.rgb.pixels, self.face)

    @property
    def box(self) -> tuple[float, float, float, float]:
        """(left, top, right, bottom) in the pixels of the full-size image."""
        if self.face is None:
            height, width = self.photograph.gray.shape
            return 0.0, 0.0, float(width), float(height)
        return self.face.scale_coordinates(1 / self.photograph.rgb.scale).box


@dataclass(frozen=True)
class SourceReader:
    """Reads sources as a recognizer's back ends need them.

    Attributes
    ----------
    config : RecognizerConfig
    max_sample_rate : int or None
        The highest rate in Hz that the voice back end uses. With None, recordings stay whole.
    detector : FaceDetector or None
        With None, an image is a crop, and a video gives no face.
    """

    config: RecognizerConfig
    max_sample_rate: int | None
    detector: FaceDetector | None

    @classmethod
    def from_encoders(
        cls, config: RecognizerConfig, voice_encoder: object, face_encoder: object
    ) -> "SourceReader":
        """Follow the encoders' optional attributes `sample_rate` and `detector`."""
        rate = int(getattr(voice_encoder, "sample_rate", 16_000))
        return cls(config, rate, getattr(face_encoder, "detector", None) or CascadeFaceDetector())

    def read_waveform(self, source: Source) -> Waveform | None:
        """Return the whole of a recording or of a video's sound, or None if it has no sound."""
        if source.kind == "video" and not probe_streams(source.value).has_audio:
            return None
        return load_audio(source.value, self.max_sample_rate)

    def read_speech(self, source: Source) -> Waveform | None:
        """Return `read_waveform`, reduced to excerpts if it is long."""
        waveform = self.read_waveform(source)
        if waveform is None or self.max_sample_rate is None:
            return waveform
        samples, rate = waveform
        if len(samples) > self.config.max_speech_duration * rate:
            samples = _select_excerpts(samples, rate, self.config.max_speech_duration)
        return samples.astype(np.float64, copy=False), rate

    def find_faces(self, photograph: Photograph) -> list[FaceView]:
        """Return the faces of a photograph, most prominent first."""
        if self.detector is None:
            return [FaceView(photograph)]
        pixels = photograph.rgb.pixels
        faces = self.detector(pixels)
        prominences = np.array([self._compute_prominence(f, pixels.shape[1::-1]) for f in faces])
        is_comparable = self.config.main_face_ratio * prominences > prominences[:, None]
        is_main = is_comparable.sum(axis=1) == 1  # Each face is comparable to itself.
        return [
            FaceView(photograph, faces[index], prominences[index], is_main[index])
            for index in np.argsort(-prominences, kind="stable")
        ]

    def read_face_views(self, source: Source) -> list[FaceView]:
        """Return the faces of a photograph, or the best views of a video's dominant face."""
        if source.kind == "image":
            return self.find_faces(Photograph(source.value))
        if self.detector is None:
            return []
        frames = read_video_frames(source.value, max_frame_count=self.config.video_frame_count)
        pixels = [frame.pixels for frame in frames]
        views = FaceTracker().track_dominant_face(pixels, detector=self.detector)
        return [FaceView(Photograph(pixels[view.frame_index]), view.face) for view in views]

    def read_main_face(self, source: Source) -> tuple[Array, Face] | None:
        """Return the encoder input for a photograph's main face or a video's best view, if any."""
        views = self.read_face_views(source)
        return views[0].encoder_input if views and views[0].is_main else None

    def _compute_prominence(self, face: Face, image_size: tuple[int, ...]) -> float:
        corners = np.reshape(face.box, (2, 2))
        offset = (corners.mean(axis=0) / image_size - 0.5) / self.config.centrality_std
        return float(abs(face.pose[1]) * np.exp(-offset @ offset / 2))


def _select_excerpts(samples: Array, rate: float, duration: float) -> Array:
    """Join excerpts with speech, spread over the recording, of at most `duration` in all."""
    blocks = np.array_split(samples, int(np.ceil(len(samples) / rate / _EXCERPT_DURATION)))
    speech_fractions = np.array([detect_speech(block, rate).mean() for block in blocks])
    threshold = _MIN_EXCERPT_SPEECH_FRACTION * speech_fractions.max()
    indices = np.flatnonzero(speech_fractions >= threshold)
    max_count = max(int(duration / _EXCERPT_DURATION), 1)
    return np.concatenate(
        [blocks[i] for i in indices[select_spaced_indices(len(indices), max_count)]]
    )
