"""Reading recordings, and the sound of videos, as one channel."""

import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import soxr
from numpy.typing import DTypeLike

from mmcore._types import Array, Floats
from mmcore.media.audio_decoders import AudioDecoder

MAX_HOURS = 4
MAX_SAMPLES = 2**29
# A channel is inverted if its correlation with the strongest one is below this.
_INVERTED_CORRELATION = -0.5
_MIN_CORRELATION_LENGTH = 1024
_MIN_BLOCK_LENGTH = 2**15


def read_audio(
    path: str | os.PathLike[str],
    *,
    max_sample_rate: int | None = None,
    dtype: DTypeLike = np.float64,
) -> tuple[Array, int]:
    """Read a recording, or the sound of a video, as one channel.

    The file is decoded in blocks, so the memory needed is that of the result: for one hour,
    1.4 GB at 48 kHz in float64, and 230 MB at 16 kHz in float32.

    Parameters
    ----------
    path : str or path-like
        A local file: WAV, FLAC, Ogg, MP3, M4A, AAC, AMR, MP4, MOV, WebM and others. It may hold at
        most 4 hours and give at most 2**29 samples, which is 186 minutes at 48 kHz.
    max_sample_rate : int, optional
        In Hz. A recording at a higher rate is resampled to this one while it is decoded.
    dtype : {numpy.float64, numpy.float32}
        The type of the samples.

    Returns
    -------
    samples : ndarray of shape (n_samples,)
        The mean of the channels, with full scale at -1 and 1. A channel of inverted polarity is
        corrected first.
    rate : int
        Samples per second. Streams joined end to end are resampled to the rate of the first.

    Raises
    ------
    OSError
        If the file cannot be opened.
    ValueError
        If it is empty, damaged, too long or in an unsupported format, has no audio stream, or
        holds NaN or infinity.

    Warns
    -----
    UserWarning
        If the file is truncated or partly damaged. The part that remains is returned.
    """
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    if max_sample_rate is not None and not (max_sample_rate >= 1 and max_sample_rate % 1 == 0):
        raise ValueError(f"max_sample_rate must be a positive integer, not {max_sample_rate}")
    decoder, downmixer = AudioDecoder(path), _Downmixer()
    samples, rate = _decode_mono(decoder, downmixer, max_sample_rate, dtype)
    # Polarity is a property of the whole recording, so correcting it takes a second pass.
    if downmixer.update_polarities():
        del samples
        samples, rate = _decode_mono(AudioDecoder(path), downmixer, max_sample_rate, dtype)
    seconds = len(samples) / rate
    if decoder.is_truncated:
        warnings.warn(
            f"{path}: the file is truncated; using its first {seconds:.2f} s", stacklevel=2
        )
    elif decoder.damaged_packet_count:
        warnings.warn(
            f"{path}: the file is damaged or truncated; using the {seconds:.2f} s that decode",
            stacklevel=2,
        )
    return samples, rate


def downmix_channels(channels: Floats) -> Floats:
    """Return the mean of the channels, after correcting those of inverted polarity.

    Parameters
    ----------
    channels : ndarray of shape (n_samples, n_channels)
        Finite floating-point samples.

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    downmixer = _Downmixer()
    samples = downmixer.mix_block(channels)
    return downmixer.mix_block(channels) if downmixer.update_polarities() else samples


class _Downmixer:
    """Averages channels, and gathers the moments that show their polarity, per channel count."""

    def __init__(self) -> None:
        self._moments: dict[int, tuple[int, Floats, Floats]] = {}
        self._polarities: dict[int, Floats] = {}

    def mix_block(self, block: Floats) -> Floats:
        channel_count = block.shape[1]
        if channel_count == 1:
            return block[:, 0]
        channels = np.array(block.T, dtype=np.float64, order="C")
        length, sums, products = self._moments.get(channel_count, (0, 0.0, 0.0))
        self._moments[channel_count] = (
            length + len(block),
            sums + channels.sum(axis=1),
            products + np.einsum("in,jn->ij", channels, channels),
        )
        if channel_count in self._polarities:
            channels *= self._polarities[channel_count][:, None]
        return np.asarray(channels.mean(axis=0))

    def update_polarities(self) -> bool:
        """Set the polarities from the blocks so far. Return whether any channel is inverted."""
        for channel_count, (length, sums, products) in self._moments.items():
            if length < _MIN_CORRELATION_LENGTH:
                continue
            scatter = products - np.outer(sums, sums) / length
            norms = np.sqrt(scatter.diagonal().clip(min=0))
            strongest = norms.argmax()
            is_inverted = scatter[strongest] < _INVERTED_CORRELATION * norms * norms[strongest]
            if is_inverted.any():
                self._polarities[channel_count] = np.where(is_inverted == is_inverted[0], 1.0, -1.0)
        return bool(self._polarities)


def _decode_mono(
    decoder: AudioDecoder, downmixer: _Downmixer, max_sample_rate: int | None, dtype: DTypeLike
) -> tuple[Array, int]:
    # A bytearray grows by reallocation, whereas concatenating blocks would double the peak.
    output, output_rate, sample_count = bytearray(), 0, 0
    for (rate, _), run in groupby(decoder.iterate_blocks(), lambda x: (x[1], x[0].shape[1])):
        output_rate = output_rate or int(min(rate, max_sample_rate or rate))
        blocks = _merge_finite_blocks((block for block, _ in run), decoder.path)
        for samples in _resample_blocks(map(downmixer.mix_block, blocks), rate, output_rate):
            sample_count += len(samples)
            seconds = max(decoder.stated_seconds, sample_count / output_rate)
            _check_duration(decoder.path, seconds, output_rate)
            output += samples.astype(dtype, copy=False).tobytes()
    if not output:
        cause = "decodable samples" if decoder.damaged_packet_count else "samples"
        raise ValueError(f"{decoder.path}: the recording holds no {cause}")
    return np.frombuffer(output, dtype), output_rate


def _merge_finite_blocks(blocks: Iterable[Floats], path: object) -> Iterator[Floats]:
    """Join short codec frames, so that the later steps have little overhead, and check them."""
    iterator = iter(blocks)
    for first in iterator:
        pending, length = [first], len(first)
        while length < _MIN_BLOCK_LENGTH and (block := next(iterator, None)) is not None:
            pending.append(block)
            length += len(block)
        merged = np.concatenate(pending)
        if not np.isfinite(merged).all():
            raise ValueError(f"{path}: the recording holds NaN or infinite samples")
        yield merged


def _resample_blocks(blocks: Iterable[Floats], rate: int, output_rate: int) -> Iterator[Floats]:
    if rate == output_rate:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, output_rate, 1, dtype="float64")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0), last=True)


def _check_duration(path: object, seconds: float, rate: int) -> None:
    limit = min(MAX_HOURS * 3600, MAX_SAMPLES / rate)
    if seconds > limit:
        raise ValueError(
            f"{path}: {seconds / 60:.0f} minutes of audio is over the limit of "
            f"{limit / 60:.0f} minutes at {rate} Hz"
        )
