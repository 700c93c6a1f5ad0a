"""Upright frames, spread over a video."""

import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from mmcore._types import Array
from mmcore.media.container import find_video_stream, open_container
from mmcore.media.image import MAX_PIXELS

# Frames at least this many seconds apart are found by seeking to key frames, not by decoding.
_MIN_SEEK_INTERVAL = 1.0


class Frame(NamedTuple):
    """One upright frame of a video.

    Attributes
    ----------
    pixels : uint8 ndarray of shape (height, width, 3)
    scale : float
        Its size over the displayed size.
    time : float
        Seconds from the start of the video stream.
    """

    pixels: Array
    scale: float
    time: float


def read_video_frames(
    path: str | os.PathLike[str], *, max_frame_count: int = 8, max_side: int = 1280
) -> list[Frame]:
    """Read RGB frames spread evenly over a video, rotated and stretched as a player shows them.

    A long video is sampled at key frames, so the time taken does not grow with its duration.

    Parameters
    ----------
    path : str or path-like
        A local MP4, MOV, WebM, Matroska, 3GP, AVI, MPEG, FLV, WMV or Ogg file.
    max_frame_count : int
        The most frames to return.
    max_side : int
        In pixels. Larger frames are reduced to it.

    Returns
    -------
    list of Frame
        In order of time. It is empty if the file has no video stream, or only cover art.

    Raises
    ------
    OSError
        If the file cannot be opened.
    ValueError
        If it is empty, damaged or in an unsupported format.

    Warns
    -----
    UserWarning
        If the video stream is partly damaged. The frames come from the rest.
    """
    if min(max_frame_count, max_side) < 1:
        raise ValueError(
            f"max_frame_count and max_side must be at least 1, not {max_frame_count} and {max_side}"
        )
    with open_container(path, "video") as container:
        if (stream := find_video_stream(container)) is None:
            return []
        if stream.codec_context is None:
            raise ValueError(f"{path}: cannot read the video: the codec is not supported")
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise ValueError(f"{path}: the frames are over the limit of {MAX_PIXELS:,} pixels")
        sampler, stream_index = _FrameSampler(container, stream, max_side), stream.index
        duration = sampler.measure_duration()
        span = min(duration, max_frame_count * _MIN_SEEK_INTERVAL)
        if duration > span:
            sampler.seek_key_frames(_space_times(duration, max_frame_count))
    frames, is_damaged = sampler.frames, sampler.is_damaged
    if 2 * len(frames) < max_frame_count:  # The video is short, or has few key frames.
        # Reopened, because seeking to the start is inexact in formats without an index.
        with open_container(path, "video") as container:
            stream = cast(VideoStream, container.streams[stream_index])
            sampler = _FrameSampler(container, stream, max_side)
            sampler.decode_frames(_space_times(span, max_frame_count - len(frames)))
        frames, is_damaged = frames | sampler.frames, is_damaged or sampler.is_damaged
    if not frames:
        raise ValueError(f"{path}: cannot read the video: no frame can be decoded")
    if is_damaged:
        warnings.warn(f"{path}: the video is damaged; using the frames that decode", stacklevel=2)
    return [frames[time] for time in sorted(frames)]


def _space_times(duration: float, count: int) -> list[float]:
    return [duration * (index + 0.5) / count for index in range(count)]


class _FrameSampler:
    """Collects frames of one stream, keyed by their time."""

    def __init__(self, container: InputContainer, stream: VideoStream, max_side: int) -> None:
        self.frames: dict[float, Frame] = {}
        self.is_damaged = False
        self._container, self._stream, self._max_side = container, stream, max_side
        self._time_base = float(stream.time_base or 1)
        self._start = stream.start_time or 0

    def measure_duration(self) -> float:
        if self._stream.duration:
            return self._stream.duration * self._time_base
        if self._container.duration:
            return self._container.duration / av.time_base
        # Browsers record WebM with no duration.
        end = max((packet.pts or 0 for packet in self._container.demux(self._stream)), default=0)
        return (end - self._start) * self._time_base

    def seek_key_frames(self, times: list[float]) -> None:
        for time in times:
            try:
                self._container.seek(self._start + int(time / self._time_base), stream=self._stream)
            except av.FFmpegError:
                continue  # The time is past the end of a truncated file.
            if (frame := next(self._iterate_frames(), None)) is not None:
                self._add_frame(frame)

    def decode_frames(self, times: list[float]) -> None:
        frame = None
        for frame in self._iterate_frames():
            if (current_time := self._get_time(frame)) >= times[0]:
                self._add_frame(frame)
                if not (times := [time for time in times if time > current_time]):
                    return
        if frame is not None:
            self._add_frame(frame)

    def _iterate_frames(self) -> Iterator[VideoFrame]:
        for packet in self._container.demux(self._stream):
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self.is_damaged = True

    def _get_time(self, frame: VideoFrame) -> float:
        timestamp = frame.dts if frame.pts is None else frame.pts
        return ((timestamp or self._start) - self._start) * self._time_base

    def _add_frame(self, frame: VideoFrame) -> None:
        display_width = frame.width * float(self._stream.sample_aspect_ratio or 1)
        scale = min(1.0, self._max_side / max(display_width, frame.height))
        width, height = (max(round(side * scale), 1) for side in (display_width, frame.height))
        pixels = frame.reformat(width, height, "rgb24", interpolation="AREA").to_ndarray()
        if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
            # The matrix maps (x, y) to (a * x + c * y, b * x + d * y).
            a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
            if abs(b) > abs(a):
                pixels, a, d = pixels.swapaxes(0, 1), c, b
            pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        time = self._get_time(frame)
        self.frames[time] = Frame(np.ascontiguousarray(pixels), scale, time)
