"""Audio files as streams of blocks.

libsndfile reads the uncompressed and telephony formats, several of which FFmpeg refuses or
misreads (big-endian WAV, G.721), and Ogg files of one stream. FFmpeg reads the rest, including
MP3 and FLAC, where libsndfile stops at a length that the header may omit or understate.
"""

import mmap
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal

import av
import numpy as np
import soundfile
from av.audio.frame import AudioFrame
from av.container import InputContainer

from mmcore._types import Array, Floats
from mmcore.media.container import open_container, read_header

_BLOCK_LENGTH = 2**16
_FFMPEG_SIGNATURES = (b"ID3", b"\xff", b"fLaC")
# libsndfile reads what there is of a truncated file, and says so only in its log.
_LOGGED_SIZE = re.compile(
    r"^ *(?:data|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)\)", re.M
)
_SPHERE_LENGTH = re.compile(rb"NIST_1A.*?sample_count -i (\d{1,18})", re.S)
# Recorders that write to a pipe cannot go back to the header, so they state a size above this.
_PLACEHOLDER_SIZE = 0x7F000000
# A page with the beginning-of-stream flag and a granule position of 0.
_OGG_FIRST_PAGE = re.compile(rb"OggS\x00\x02\x00{8}")
_OGG_HEADER_SIZE = 27
_MP3_PADDING = re.compile(rb"\x00{8,}(?=\xff)")
_XING_BYTE_COUNT = re.compile(rb"(?:Xing|Info)\x00{3}[\x03\x07\x0b\x0f].{4}(.{4})", re.S)
# Codec delay and padding make a whole file end this many seconds before its stated duration.
_DURATION_TOLERANCE = 0.25


class AudioDecoder:
    """One pass over a file's audio.

    Attributes
    ----------
    stated_seconds : float
        The duration in the header, or 0 if there is none. It is set before the first block.
    is_truncated : bool
        Whether the file ends before its audio does. It is set after the last block.
    damaged_packet_count : int
        The packets that could not be decoded and were skipped.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self.stated_seconds = 0.0
        self.is_truncated = False
        self.damaged_packet_count = 0

    def iterate_blocks(self) -> Iterator[tuple[Floats, int]]:
        """Yield samples of shape (n_samples, n_channels), with full scale at 1, and their rate."""
        header = read_header(self.path)
        byte_ranges: list[tuple[int, int]] = []
        if header.startswith(b"OggS"):
            byte_ranges, self.is_truncated = _scan_ogg_chain(self.path)
        if len(byte_ranges) > 1:
            # Neither library follows a chain through a change of codec, rate or channel count.
            for byte_range in byte_ranges:
                yield from self._decode_with_ffmpeg(byte_range)
        elif (sound := self._open_with_libsndfile(header)) is not None:
            yield from self._decode_with_libsndfile(sound, header)
        else:
            # Behind zero padding, FFmpeg would miss the Xing frame that gives an MP3's delay.
            padding = _MP3_PADDING.match(header)
            yield from self._decode_with_ffmpeg((padding.end(), 0) if padding else None)

    def _open_with_libsndfile(self, header: bytes) -> soundfile.SoundFile | None:
        """Return the open file, or None if it is one for FFmpeg."""
        if Path(self.path).suffix.lower() == ".raw":
            raise ValueError(f"{self.path}: raw audio states no sample rate; save it as WAV")
        if header.startswith(_FFMPEG_SIGNATURES):
            return None
        path = Path(self.path).absolute()  # libsndfile reads "-" as standard input.
        try:
            sound = soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path))
        except soundfile.LibsndfileError:
            return None
        if sound.subtype.startswith("MPEG") or not 0 < sound.frames < 2**63 - 1:
            sound.close()
            return None
        return sound

    def _decode_with_libsndfile(
        self, sound: soundfile.SoundFile, header: bytes
    ) -> Iterator[tuple[Floats, int]]:
        with sound:
            self.stated_seconds = sound.frames / sound.samplerate
            sample_count = 0
            try:
                while len(block := sound.read(_BLOCK_LENGTH, always_2d=True)):
                    sample_count += len(block)
                    yield block, int(sound.samplerate)
            except soundfile.LibsndfileError as error:
                cause = error.error_string
                raise ValueError(f"{self.path}: cannot read the audio: {cause}") from None
            sphere = _SPHERE_LENGTH.match(header)
            sizes = [*_LOGGED_SIZE.findall(sound.extra_info), *_read_chunk_sizes(self.path, header)]
            self.is_truncated |= sample_count < (int(sphere[1]) if sphere else sound.frames) or any(
                int(actual) < int(stated) < _PLACEHOLDER_SIZE for stated, actual in sizes
            )

    def _decode_with_ffmpeg(
        self, byte_range: tuple[int, int] | None
    ) -> Iterator[tuple[Floats, int]]:
        with open_container(self.path, "audio", byte_range) as container:
            if not container.streams.audio:
                raise ValueError(f"{self.path}: the file has no audio stream")
            # Phones add spatial tracks that FFmpeg has no decoder for.
            streams = [each for each in container.streams.audio if each.codec_context is not None]
            if not streams:
                raise ValueError(f"{self.path}: cannot read the audio: the codec is not supported")
            stream = max(
                streams, key=lambda each: bool(each.disposition & each.disposition.default)
            )
            self.stated_seconds = _get_stated_seconds(self.path, container)
            end_seconds = 0.0
            # The stated duration is that of the longest stream, so every stream is demuxed.
            for packet in container.demux():
                if packet.pts is not None and packet.time_base:
                    packet_end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    end_seconds = max(end_seconds, packet_end)
                if packet.stream is not stream:
                    continue
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    # Joined files have tags between their frames.
                    self.damaged_packet_count += not re.search(rb"ID3|TAG", bytes(packet))
                    continue
                for frame in frames:
                    yield _convert_frame(frame), frame.sample_rate
            self.is_truncated |= end_seconds < self.stated_seconds - _DURATION_TOLERANCE


def _get_stated_seconds(path: str | os.PathLike[str], container: InputContainer) -> float:
    """Return the duration in the header, or 0 where FFmpeg only estimates it from the bit rate."""
    name = container.format.name.partition(",")[0]
    if name in ("mov", "matroska", "flac", "asf") or (name == "mp3" and _has_xing_frame(path)):
        return (container.duration or 0) / av.time_base
    return 0.0


def _has_xing_frame(path: str | os.PathLike[str]) -> bool:
    """Return whether an MP3 has a Xing frame that covers it all, and not just a first part."""
    with Path(path).open("rb") as file:
        if (tag := file.read(10)).startswith(b"ID3"):
            file.seek(
                sum(byte << 7 * (3 - index) for index, byte in enumerate(tag[6:])), os.SEEK_CUR
            )
        available_size = os.fstat(file.fileno()).st_size - file.tell()
        xing = _XING_BYTE_COUNT.search(file.read(1024))
    # FFmpeg ignores the frame if the file is over a sixteenth larger than it states.
    return xing is not None and available_size < 1.05 * int.from_bytes(xing[1], "big")


def _convert_frame(frame: AudioFrame) -> Floats:
    stored: Array
    if frame.format.name == "s64":  # `to_ndarray` lacks this format.
        value_count = frame.samples * frame.layout.nb_channels
        stored = np.frombuffer(bytes(frame.planes[0]), np.int64, value_count)
    else:
        stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    samples: Floats = stored.astype(np.float64)
    if stored.dtype.kind == "f":
        return samples
    return np.asarray(samples / 2.0 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u"))


def _scan_ogg_chain(path: str | os.PathLike[str]) -> tuple[list[tuple[int, int]], bool]:
    """Return the byte range of each link of an Ogg file, and whether the last one is truncated."""
    starts, previous_end = [], -1
    with (
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):

        def find_page_end(start: int) -> int:
            table_start = start + _OGG_HEADER_SIZE
            table_end = table_start + sum(data[table_start - 1 : table_start])
            return table_end + sum(data[table_start:table_end])

        for start in [match.start() for match in _OGG_FIRST_PAGE.finditer(data)]:
            if start != previous_end:  # Consecutive first pages open multiplexed streams.
                starts.append(start)
            previous_end = find_page_end(start)
        last_page = max(data.rfind(b"OggS\x00"), 0)
        is_whole = find_page_end(last_page) <= len(data) and data[last_page + 5] & 4
        return list(pairwise([*starts, len(data)])), not is_whole


def _read_chunk_sizes(path: str | os.PathLike[str], header: bytes) -> list[tuple[int, int]]:
    """Return the stated and the available size of a WAV or AIFF file's sample chunk, if any.

    libsndfile's log has them too, unless tags have filled it.
    """
    if not header.startswith((b"RIFF", b"RIFX", b"FORM")):
        return []
    byte_order: Literal["little", "big"] = "little" if header.startswith(b"RIFF") else "big"
    with Path(path).open("rb") as file:
        file.seek(12)
        while len(chunk_header := file.read(8)) == 8:
            size = int.from_bytes(chunk_header[4:], byte_order)
            if chunk_header[:4] in (b"data", b"SSND"):
                return [(size, os.fstat(file.fileno()).st_size - file.tell())]
            file.seek(size + size % 2, os.SEEK_CUR)
    return []
