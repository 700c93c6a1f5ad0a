"""Decoding of recordings that are whole files or segments of files."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmcore._types import Array
from mmcore.datasets.records import AudioSegment, FilePath
from mmcore.media.audio import read_audio

# Kaldi's extract-segments accepts the same overshoot, in seconds.
_MAX_OVERSHOOT = 0.5
_DECODE_LOCK = threading.Lock()


def read_recording(source: FilePath | AudioSegment, **options: Any) -> tuple[Array, int]:
    """Return the mono samples and the rate of a file or a segment. `options` go to `read_audio`.

    Consecutive segments of one file decode it once.
    """
    if not isinstance(source, AudioSegment):
        return read_audio(source, **options)
    status = source.path.stat()
    with _DECODE_LOCK:  # Otherwise each thread that misses the cache would decode the whole file.
        samples, rate = _read_cached_audio(
            source.path.absolute(), (status.st_mtime_ns, status.st_size), **options
        )
    duration = len(samples) / rate
    if source.start >= duration or duration + _MAX_OVERSHOOT < source.end < float("inf"):
        raise ValueError(f"{source}: the segment is past the end of the file, at {duration:.2f} s")
    start_index, end_index = round(source.start * rate), round(min(source.end, duration) * rate)
    return samples[start_index:end_index].copy(), rate


@lru_cache(maxsize=2)
def _read_cached_audio(path: Path, version: tuple[int, int], **options: Any) -> tuple[Array, int]:
    """Call `read_audio`. `version` is only part of the cache key."""
    return read_audio(path, **options)
