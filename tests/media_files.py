"""Writers of the compressed audio and video files that tests read."""

import io

import av
import numpy as np


class Pipe(io.RawIOBase):
    """An output that cannot seek, so that a muxer cannot complete its header."""

    def __init__(self):
        self.content = b""

    def writable(self):
        return True

    def write(self, data):
        self.content += bytes(data)
        return len(data)


def add_audio(container, codec, rate, channel_count=1):
    stream = container.add_stream(codec, rate, layout=["mono", "stereo"][channel_count - 1])
    if codec == "wmav2":
        stream.codec_context.bit_rate = 64000
    return stream


def encode_audio(container, stream, samples):
    channels = np.ascontiguousarray(np.atleast_2d(samples.T), dtype=np.float32)
    frame = av.AudioFrame.from_ndarray(
        channels, format="fltp", layout=stream.codec_context.layout.name
    )
    frame.sample_rate, frame.pts = stream.codec_context.rate, 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode(None))


def write_audio(output, samples, rate, codec, container_format=None, **options):
    with av.open(output, "w", format=container_format, options=options) as container:
        encode_audio(container, add_audio(container, codec, rate, samples.ndim), samples)


def write_video(
    output, frames, *, codec="libx264", fps=10, gop_size=10, samples=None, configure=None, **options
):
    """Write RGB frames, and `samples` at 48 kHz. `configure` receives the video stream."""
    with av.open(output, "w", **options) as container:
        codec_options = {"sc_threshold": "0"} if codec == "libx264" else {}
        stream = container.add_stream(codec, fps, options=codec_options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.gop_size = gop_size
        if configure:
            configure(stream)
        if samples is not None:
            audio = add_audio(container, "libopus" if "vpx" in codec else "aac", 48000)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
        if samples is not None:
            encode_audio(container, audio, samples)
