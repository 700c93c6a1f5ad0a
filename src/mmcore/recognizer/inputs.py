"""Validation and loading of a recognizer's arguments: corpora, recordings, images and videos."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats
from mmcore._validation import as_numeric_array, check_finite
from mmcore.backends.protocol import Waveform
from mmcore.datasets.corpus import Corpus, read_corpus, read_subject_files
from mmcore.datasets.names import compute_name_key
from mmcore.datasets.records import (
    AudioInput,
    AudioSegment,
    FilePath,
    ImageInput,
    MediaRecord,
    Probe,
    Sample,
)
from mmcore.datasets.segments import read_recording
from mmcore.features.fbank import MIN_SAMPLE_RATE
from mmcore.features.signals import check_signal
from mmcore.media.audio import downmix_channels
from mmcore.media.formats import MediaKind, get_media_kind
from mmcore.media.image import read_image

CorpusInput: TypeAlias = FilePath | Corpus | Mapping[str, Iterable[Sample]]
SamplesInput: TypeAlias = "FilePath | AudioSegment | Sample | Probe | Iterable[SamplesInput]"

SAMPLE_RATE_RANGE = (MIN_SAMPLE_RATE, 768_000)
_MAX_CHANNELS = 8
_LARGE_FILE_BYTES = 2**25
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def is_path(source: object) -> TypeGuard[FilePath]:
    """Return whether `source` is a file system path."""
    return isinstance(source, str | os.PathLike)


class Source(NamedTuple):
    """A file or an array, and the kind of media that it holds."""

    kind: MediaKind
    value: Any

    @property
    def is_file(self) -> bool:
        """Whether this is a path or a segment of a file."""
        return is_path(self.value) or isinstance(self.value, AudioSegment)

    @property
    def key(self) -> object:
        """Equal for sources that are the same path, segment or array object."""
        if is_path(self.value):
            return self.kind, os.fspath(self.value)
        return self.kind, self.value if self.is_file else id(self.value)

    @property
    def label(self) -> str:
        """The path, or the kind of an array."""
        return str(self.value) if self.is_file else self.kind

    def has_modality(self, modality: str) -> bool:
        """Return whether this kind of media can hold a "voice" or a "face"."""
        return self.kind in ("video", "audio" if modality == "voice" else "image")

    def is_large(self) -> bool:
        """Return whether this is a file that may take much memory and time to decode."""
        if not is_path(self.value) or not (path := Path(self.value)).is_file():
            return False
        return path.stat().st_size > _LARGE_FILE_BYTES


Record: TypeAlias = MediaRecord[Source]


def list_records(corpus: CorpusInput, name: str) -> list[Record]:
    """Return the files and arrays of the argument `name`, without reading them."""
    if is_path(corpus):
        corpus = read_corpus(corpus)
    if isinstance(corpus, Corpus):
        groups: dict[MediaKind, Any] = {
            "audio": corpus.recordings,
            "image": corpus.images,
            "video": corpus.videos,
        }
        return [
            MediaRecord(subject, session, Source(kind, value))
            for kind, records in groups.items()
            for subject, session, value in records
        ]
    requirement = f"{name} must be a directory, a Corpus, or a dict from names to lists of Sample"
    if not isinstance(corpus, Mapping) or not all(isinstance(key, str) for key in corpus):
        raise ValueError(requirement)
    records = []
    for subject in sorted(corpus):
        samples = list(corpus[subject])
        if not all(isinstance(sample, Sample) for sample in samples):
            raise ValueError(f"{requirement}, but the value for {subject!r} is not such a list")
        records += list_subject_records(subject, samples)
    return records


def list_subject_records(subject: str, samples: SamplesInput) -> list[Record]:
    """Return the records of one subject's `samples`, of which there must be at least one."""
    records = [MediaRecord(subject, *pair) for pair in _iterate_sources(samples)]
    if not records:
        raise ValueError(f"{subject} has no recording, image or video")
    return records


def find_name(name: str, subjects: Sequence[str]) -> str | None:
    """Return the subject that is `name` in any Unicode normal form, or None."""
    if not isinstance(name, str):
        raise ValueError(f"name must be a string, not {name!r}")
    if name in subjects:
        return name
    normalized = unicodedata.normalize("NFC", name)
    return next((s for s in subjects if unicodedata.normalize("NFC", s) == normalized), None)


def resolve_new_name(name: str, subjects: Sequence[str]) -> str:
    """Return the name to enroll under. Refuse a respelling, which would split one subject."""
    if (enrolled := find_name(name, subjects)) is not None:
        return enrolled
    if not name.strip():
        raise ValueError(f"name must not be blank, but is {name!r}")
    key = compute_name_key(name)
    if similar := [subject for subject in subjects if compute_name_key(subject) == key]:
        raise ValueError(
            f"{name!r} is a respelling of the enrolled {similar[0]!r}: use that name to add "
            "samples, or a more distinct one for another subject"
        )
    return unicodedata.normalize("NFC", name)


def list_sources(samples: SamplesInput) -> list[Source]:
    """Return the sources of a `Sample`, of a file whose suffix gives its kind, or of several."""
    return [source for _, source in _iterate_sources(samples)]


def _iterate_sources(samples: SamplesInput) -> Iterator[tuple[str | None, Source]]:
    """Yield each source with its session."""
    if isinstance(samples, Sample | Probe):
        session = samples.sitting if isinstance(samples, Sample) else samples.session
        if session is not None and not isinstance(session, str):
            session = str(session)
        for source in list_probe_sources(samples.audio, samples.image, samples.video):
            yield session, source
    elif isinstance(samples, AudioSegment):
        yield None, Source("audio", samples)
    elif is_path(samples) and Path(samples).is_dir():
        for _, session, source in list_records(read_subject_files("", [Path(samples)]), "samples"):
            yield session, source
    elif isinstance(samples, str | os.PathLike):
        if (kind := get_media_kind(samples)) is None:
            raise ValueError(f"{samples}: the suffix is not that of a recording, image or video")
        yield None, Source(kind, samples)
    elif isinstance(samples, Iterable) and not isinstance(samples, np.ndarray | bytes | Mapping):
        for item in samples:
            yield from _iterate_sources(item)
    else:
        raise ValueError(f"a sample must be a Sample or a path, not a {type(samples).__name__}")


def list_probe_sources(audio: object, image: object, video: object) -> list[Source]:
    """Return the sources of three arguments, each of which is None, one source or a sequence."""
    videos = _check_sources(video, "video") if isinstance(video, list | tuple) else [video]
    if video is not None and not all(map(is_path, videos)):
        raise ValueError("video must be a path or a list of paths")
    return [
        *(Source("audio", value) for value in _list_audio_values(audio)),
        *(Source("image", value) for value in _list_image_values(image)),
        *(Source("video", value) for value in videos if value is not None),
    ]


def _list_audio_values(audio: object) -> list[Any]:
    """Return None, one recording, or a sequence of files and (samples, rate) pairs, as a list."""
    if isinstance(audio, list | tuple) and (
        any(Source("audio", item).is_file for item in audio)
        or all(isinstance(item, list | tuple) for item in audio)
    ):
        return _check_sources(audio, "audio")
    return [] if audio is None else [audio]


def _list_image_values(image: object) -> list[Any]:
    """Return None, one image, or a sequence of paths and image arrays, as a list.

    A sequence whose first item has the shape of a pixel row, (width,) or (width, 3), is one image.
    """
    if isinstance(image, list | tuple) and (
        not image or any(map(is_path, image)) or not _is_pixel_row(image[0])
    ):
        return _check_sources(image, "image")
    return [] if image is None else [image]


def _is_pixel_row(values: ArrayLike) -> bool:
    return as_numeric_array(values, "image").shape[1:] in ((), (3,))


def _check_sources(sources: Iterable[Any], name: str) -> list[Any]:
    for index, source in enumerate(sources):
        if source is None:
            raise ValueError(f"{name}[{index}] is None")
    return list(sources)


def load_audio(source: AudioInput, max_sample_rate: int | None = None) -> Waveform:
    """Return mono samples with full scale at 1, and their rate.

    With `max_sample_rate`, a file is decoded at no more than that rate, and as float32.
    """
    if isinstance(source, str | os.PathLike | AudioSegment):
        dtype = np.float64 if max_sample_rate is None else np.float32
        samples, rate = read_recording(source, max_sample_rate=max_sample_rate, dtype=dtype)
        return samples, _check_sample_rate(rate, str(source))
    if not isinstance(source, tuple | list) or len(source) != 2 or np.ndim(source[1]):
        raise ValueError("audio must be a path or a pair (samples, rate)")
    return _convert_to_mono(source[0]), _check_sample_rate(source[1], "audio")


def _check_sample_rate(rate: object, name: FilePath) -> float:
    low, high = SAMPLE_RATE_RANGE
    if not isinstance(rate, Real) or not low <= float(rate) <= high:
        raise ValueError(f"{name}: the rate must be from {low} to {high} Hz, not {rate}")
    return float(rate)


def _convert_to_mono(values: ArrayLike) -> Floats:
    samples = as_numeric_array(values, "audio")
    if samples.dtype.kind in "iu" and samples.itemsize <= 4:
        full_scale = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / full_scale - (samples.dtype.kind == "u")
    if samples.ndim == 2:
        if not 1 <= samples.shape[1] <= _MAX_CHANNELS:
            raise ValueError(f"audio must have shape (n_samples, n_channels), not {samples.shape}")
        check_finite(samples, "audio")
        samples = downmix_channels(samples.astype(np.float64, copy=False))
    return check_signal(samples, "audio").astype(np.float64, copy=False)


def load_image(source: ImageInput) -> Floats:
    """Return gray levels from 0 to 1, of shape (height, width)."""
    if isinstance(source, str | os.PathLike):
        return read_image(source)
    pixels: Array = as_numeric_array(source, "image")
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        shapes = "(height, width) or (height, width, 3)"
        raise ValueError(f"image must have shape {shapes}, not {pixels.shape}")
    check_finite(pixels, "image")
    if pixels.dtype.kind == "u":
        pixels = pixels / np.iinfo(pixels.dtype).max
    if pixels.min() < -1 or pixels.max() > 2:  # Noise or resampling may overshoot a little.
        raise ValueError("image must hold values from 0 to 1, or be of an unsigned integer type")
    gray = pixels @ _LUMA_WEIGHTS if pixels.ndim == 3 else pixels
    return np.asarray(gray, dtype=np.float64).clip(0, 1)
