"""Labeled recordings, images and videos, as files or as arrays."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from numpy.typing import ArrayLike


@dataclass(frozen=True)
class AudioSegment:
    """The part of a recording from `start` to `end`, in seconds. `read_recording` decodes it.

    It is not path-like, so that no reader can take it for the whole file.
    """

    path: Path
    start: float
    end: float

    def __str__(self) -> str:
        return f"{self.path}[{self.start:g}:{self.end:g}]"


FilePath: TypeAlias = str | os.PathLike[str]
AudioFile: TypeAlias = Path | AudioSegment
AudioInput: TypeAlias = FilePath | AudioSegment | tuple[ArrayLike, float]
ImageInput: TypeAlias = FilePath | ArrayLike

_Source = TypeVar("_Source", covariant=True)


@dataclass(frozen=True)
class Sample:
    """A recording, an image, a video or several of these, of one subject.

    Attributes
    ----------
    audio : path or (samples, rate), optional
        Samples have shape (n_samples,) or (n_samples, n_channels), and the rate is in Hz.
    image : path or array-like, optional
        A photograph or a face crop of shape (height, width), or (height, width, 3) in RGB. Values
        run from 0 to 1, or over the range of an unsigned integer type.
    sitting : str, optional
        The name of the session. Samples from one day, room and device share a session.
    video : path, optional
        Its sound and its face are both used. Pass it by keyword.
    """

    audio: AudioInput | None = None
    image: ImageInput | None = None
    sitting: str | None = None
    video: FilePath | None = field(default=None, kw_only=True)

    def __iter__(self) -> Iterator[Any]:
        """Yield the positional fields, so that ``audio, image, sitting = sample`` works."""
        return iter((self.audio, self.image, self.sitting))

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed, as a named tuple does."""
        return replace(self, **changes)


class MediaRecord(NamedTuple, Generic[_Source]):
    """One recording, image or video, with its subject and its session (None if unknown)."""

    subject: str
    session: str | None
    source: _Source


class Probe(NamedTuple):
    """A labeled recording, image, pair of both, or video, to be identified as one unit."""

    subject: str
    session: str | None
    audio: AudioFile | None
    image: Path | None
    video: Path | None = None
