"""The kind of media that a file's suffix announces."""

import os
from pathlib import PurePath
from typing import Literal, TypeAlias

MediaKind: TypeAlias = Literal["audio", "image", "video"]

AUDIO_SUFFIXES = frozenset(
    {".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp3", ".nist", ".oga", ".ogg", ".opus"}
    | {".rf64", ".sph", ".w64", ".wav", ".wave"}
    | {".3ga", ".aac", ".ac3", ".amr", ".awb", ".m4a", ".m4b", ".mka", ".mp2", ".weba", ".wma"}
)
IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm"}
    | {".ppm", ".tif", ".tiff", ".webp"}
    | {".avif", ".heic", ".heif", ".hif"}
)
VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".3gpp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg"}
    | {".mpg", ".mts", ".ogv", ".webm", ".wmv"}
)


def get_media_kind(path: str | os.PathLike[str]) -> MediaKind | None:
    """Return the kind of media that the suffix of `path` announces, in any case, or None.

    The file is not opened. A "video" may hold only sound: `probe_streams` tells.
    """
    suffix = PurePath(path).suffix.lower()
    if suffix in AUDIO_SUFFIXES:
        return "audio"
    if suffix in IMAGE_SUFFIXES:
        return "image"
    return "video" if suffix in VIDEO_SUFFIXES else None
