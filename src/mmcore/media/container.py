"""Opening a media file with FFmpeg, which gets access to that file and nothing else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

# Self-contained formats only. Playlists, manifests, concat scripts and image sequences refer to
# other files. The MOV demuxer follows external references only if `enable_drefs` is set.
_DEMUXERS = (
    "aac,ac3,aiff,amr,asf,avi,caf,eac3,flac,flv,loas,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,"
    "w64,wav"
)


class MediaStreams(NamedTuple):
    """Whether a file has an audio stream, and a video stream other than cover art."""

    has_audio: bool
    has_video: bool


def read_header(path: str | os.PathLike[str]) -> bytes:
    """Return the first 1,024 bytes. Raise OSError for an unreadable file, ValueError if empty."""
    with Path(path).open("rb") as file:
        header = file.read(1024)
    if not header:
        raise ValueError(f"{path}: the file is empty")
    return header


@contextmanager
def open_container(
    path: str | os.PathLike[str], kind: str, byte_range: tuple[int, int] | None = None
) -> Iterator[InputContainer]:
    """Open a local file, or its bytes in `byte_range`, and turn FFmpeg's errors into ValueError.

    `kind` is "audio" or "video", for messages. A range that ends at 0 runs to the end of the file.
    """
    read_header(path)
    # The explicit protocol stops FFmpeg from reading a name such as "concat:a|b" as a URL.
    url, protocols = f"file:{Path(path).absolute()}", "file"
    if byte_range:
        url = f"subfile,,start,{byte_range[0]},end,{byte_range[1]},,:{url}"
        protocols = "file,subfile"
    options = {"protocol_whitelist": protocols, "format_whitelist": _DEMUXERS}
    try:
        container = av.open(url, "r", container_options=options)
    except av.FFmpegError:
        cause = "the format is not recognised, or the file is damaged or unfinished"
        raise ValueError(f"{path}: cannot read the {kind}: {cause}") from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise ValueError(f"{path}: cannot read the {kind}: {error.strerror}") from None


def find_video_stream(container: InputContainer) -> VideoStream | None:
    """Return the first video stream that is not cover art."""
    streams = container.streams.video
    return next((each for each in streams if not each.disposition & Disposition.attached_pic), None)


def probe_streams(path: str | os.PathLike[str]) -> MediaStreams:
    """Return which streams the header of a video file declares.

    Raises
    ------
    OSError
        If the file cannot be opened.
    ValueError
        If it is empty, damaged or in an unsupported format.
    """
    with open_container(path, "video") as container:
        return MediaStreams(bool(container.streams.audio), find_video_stream(container) is not None)
