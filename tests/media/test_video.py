import os
from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import Pipe, add_audio, encode_audio, write_video
from numpy.testing import assert_allclose

from mmcore.media.audio import read_audio
from mmcore.media.container import probe_streams
from mmcore.media.formats import get_media_kind
from mmcore.media.video import read_video_frames

pytestmark = pytest.mark.filterwarnings("error")
TONE = 0.5 * np.sin(np.arange(48000) / 10)
QUADRANTS = np.kron([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [90, 90, 90]]], np.ones((32, 48, 1)))


def generate_fade(frame_count):
    return [np.full((48, 64, 3), level, np.uint8) for level in np.linspace(0, 250, frame_count)]


def get_corners(pixels):
    return pixels[[4, -5]][:, [4, -5]].astype(int)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mov", "mpeg4"), ("a.webm", "libvpx"), ("a.mkv", "libx264")],
)
def test_a_video_gives_its_sound_and_evenly_spaced_frames(tmp_path, name, codec):
    write_video(tmp_path / name, generate_fade(40), codec=codec, samples=TONE)
    assert probe_streams(tmp_path / name) == (True, True)
    samples, rate = read_audio(tmp_path / name)
    assert len(samples) / rate == pytest.approx(1, abs=0.05)
    frames = read_video_frames(tmp_path / name, max_frame_count=4)
    assert_allclose([frame.time for frame in frames], [0.5, 1.5, 2.5, 3.5], atol=0.15)
    assert_allclose([frame.pixels.mean() for frame in frames], [32, 96, 160, 224], atol=12)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "piped.webm"])
def test_a_long_video_is_sampled_throughout(tmp_path, name):
    if name == "piped.webm":
        write_video(pipe := Pipe(), generate_fade(300), codec="libvpx", fps=5, format="webm")
        (tmp_path / name).write_bytes(pipe.content)
    else:
        write_video(tmp_path / name, generate_fade(300), fps=5)
    frames = read_video_frames(tmp_path / name, max_frame_count=3)
    assert_allclose([frame.pixels.mean() for frame in frames], [42, 125, 208], atol=15)


@pytest.mark.parametrize(("frame_count", "expected"), [(1, 1), (3, 3), (200, 8)])
def test_one_key_frame_is_enough(tmp_path, frame_count, expected):
    write_video(tmp_path / "a.mp4", generate_fade(frame_count), gop_size=1000)
    assert min(expected, 2) <= len(read_video_frames(tmp_path / "a.mp4")) <= expected
    assert len(read_video_frames(tmp_path / "a.mp4", max_frame_count=1)) == 1


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    write_video(tmp_path / "a.mp4", [QUADRANTS.astype(np.uint8)], configure=configure)
    (frame,) = read_video_frames(tmp_path / "a.mp4")
    expected = np.rot90(QUADRANTS, degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert frame.pixels.shape == expected.shape
    assert_allclose(get_corners(frame.pixels), get_corners(expected), atol=12)


def test_frames_get_square_pixels_within_max_side(tmp_path):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write_video(tmp_path / "a.mp4", generate_fade(1), configure=configure)
    (frame,) = read_video_frames(tmp_path / "a.mp4", max_side=64)
    assert (frame.pixels.shape, frame.scale) == ((24, 64, 3), 0.5)


def test_a_silent_video_has_no_audio_stream(tmp_path):
    write_video(tmp_path / "a.mp4", generate_fade(2))
    assert probe_streams(tmp_path / "a.mp4") == (False, True)
    with pytest.raises(ValueError, match=r"a\.mp4: .*no audio stream"):
        read_audio(tmp_path / "a.mp4")


def test_cover_art_is_not_a_picture(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        audio, cover = add_audio(container, "aac", 48000), container.add_stream("png")
        context = cover.codec_context
        context.width, context.height, context.pix_fmt = 64, 48, "rgb24"
        cover.disposition = av.stream.Disposition.attached_pic
        container.mux(cover.encode(av.VideoFrame.from_ndarray(generate_fade(1)[0], "rgb24")))
        encode_audio(container, audio, TONE)
    with av.open(tmp_path / "a.mp4") as container:
        assert container.streams.video
    assert probe_streams(tmp_path / "a.mp4") == (True, False)
    assert read_video_frames(tmp_path / "a.mp4") == []
    assert len(read_audio(tmp_path / "a.mp4")[0]) >= len(TONE)


def test_an_unfinished_recording_is_named(tmp_path):
    write_video(tmp_path / "a.mp4", generate_fade(40))
    os.truncate(tmp_path / "a.mp4", (tmp_path / "a.mp4").stat().st_size // 2)
    with pytest.raises(ValueError, match=r"a\.mp4: .*unfinished"):
        read_video_frames(tmp_path / "a.mp4")


def test_suffixes_give_the_kind_in_any_case():
    names = ["a.M4A", "a.b.HEIC", "a.Mov", "a.txt", "wav"]
    assert [get_media_kind(name) for name in names] == ["audio", "image", "video", None, None]
