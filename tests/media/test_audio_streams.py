"""Compressed, streamed, joined and inverted audio, and what FFmpeg may open."""

import io
import os
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
from media_files import Pipe, write_audio
from numpy.testing import assert_allclose, assert_array_equal

from mmcore.media.audio import downmix_channels, read_audio
from mmcore.media.container import probe_streams
from mmcore.media.video import read_video_frames

pytestmark = pytest.mark.filterwarnings("error")
RATE = 16000


def generate_tone(seconds, rate=RATE, frequency=440):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(int(seconds * rate)) / rate)


def generate_noise(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape)


def find_peak_frequency(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def encode_with_soundfile(samples, rate, container, subtype=None, **options):
    output = io.BytesIO()
    soundfile.write(output, samples, rate, subtype, format=container, **options)
    return output.getvalue()


@pytest.mark.parametrize("container", sorted(set(soundfile.available_formats()) - {"RAW"}))
def test_everything_that_soundfile_writes_gives_its_samples(tmp_path, container):
    checked_count = 0
    for subtype in soundfile.available_subtypes(container):
        for channel_count in 1, 2:
            path = tmp_path / f"{subtype}-{channel_count}"
            try:
                noise = generate_noise(8000, channel_count)
                soundfile.write(path, noise, 8000, subtype, format=container)
                channels, expected_rate = soundfile.read(path, always_2d=True)
            except soundfile.LibsndfileError:
                continue
            if len(channels):
                samples, rate = read_audio(path)
                assert rate == expected_rate
                tolerance = 1e-5 if container == "MP3" else 0
                assert_allclose(samples, channels.mean(axis=1), rtol=0, atol=tolerance)
                checked_count += 1
    assert checked_count


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.m4a", "aac"),
        ("a.m4a", "alac"),
        ("a.aac", "aac"),
        ("a.3gp", "aac"),
        ("a.mov", "pcm_s16le"),
        ("a.webm", "libopus"),
        ("a.mka", "flac"),
        ("a.oga", "flac"),
        ("a.wma", "wmav2"),
        ("a.ac3", "ac3"),
    ],
)
@pytest.mark.parametrize("channel_count", [1, 2])
def test_phone_and_browser_formats_are_read(tmp_path, name, codec, channel_count):
    tone = generate_tone(2, 48000)
    write_audio(tmp_path / name, np.squeeze([tone] * channel_count).T, 48000, codec)
    samples, rate = read_audio((tmp_path / name).rename(tmp_path / "misnamed.wav"))
    assert len(samples) / rate == pytest.approx(2, abs=0.1)
    assert find_peak_frequency(samples, rate) == pytest.approx(440, abs=1)
    assert samples.std() == pytest.approx(tone.std(), rel=0.05)


@pytest.mark.parametrize(
    ("signature", "frame", "expected_rate"),
    [(b"#!AMR\n", b"\x3c" + bytes(31), 8000), (b"#!AMR-WB\n", b"\x14" + bytes(32), 16000)],
)
def test_amr_gives_20_ms_a_frame(tmp_path, signature, frame, expected_rate):
    (tmp_path / "a.amr").write_bytes(signature + frame * 50)
    samples, rate = read_audio(tmp_path / "a.amr")
    assert len(samples) == rate == expected_rate


@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
@pytest.mark.parametrize("step", [1, -1])
def test_an_mp3_without_a_xing_frame_is_whole(tmp_path, mode, step):
    signal = np.r_[generate_noise(44100), np.zeros(5 * 44100)][::step]
    content = encode_with_soundfile(signal, 44100, "MP3", bitrate_mode=mode, compression_level=0.5)
    content = content[content.index(b"\xff\xfb", 4) :]
    assert b"Xing" not in content[:200]
    assert b"Info" not in content[:200]
    (tmp_path / "a.mp3").write_bytes(content)
    assert len(read_audio(tmp_path / "a.mp3")[0]) / 44100 == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("flac", "flac"), ("wav", "pcm_s16le"), ("webm", "libopus"), ("mp3", "libmp3lame")],
)
def test_a_file_written_to_a_pipe_is_whole(tmp_path, container, codec):
    write_audio(pipe := Pipe(), generate_tone(3), RATE, codec, container)
    (tmp_path / "piped").write_bytes(pipe.content)
    samples, rate = read_audio(tmp_path / "piped")
    assert len(samples) / rate == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize(
    ("container", "offsets"), [("FLAC", [22]), ("WAV", [40]), ("WAV", [4, 40])]
)
def test_a_stated_length_of_zero_gives_all_the_samples(tmp_path, container, offsets):
    content = bytearray(encode_with_soundfile(generate_noise(RATE), RATE, container))
    expected, _ = soundfile.read(io.BytesIO(content))
    for offset in offsets:
        content[offset : offset + 4] = bytes(4)
    (tmp_path / "streamed").write_bytes(content)
    assert_array_equal(read_audio(tmp_path / "streamed")[0], expected)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("ogg", "libopus"), ("mp3", "libmp3lame"), ("adts", "aac"), ("OGG", None), ("MP3", None)],
)
@pytest.mark.parametrize(("second_rate", "channel_count"), [(RATE, 1), (48000, 2)])
@pytest.mark.parametrize("durations", [(1, 4), (4, 1)])
def test_joined_streams_are_all_read(
    tmp_path, container, codec, second_rate, channel_count, durations
):
    def encode(samples, rate):
        if codec is None:
            return encode_with_soundfile(samples, rate, container)
        write_audio(output := io.BytesIO(), samples, rate, codec, container)
        return output.getvalue()

    second = np.squeeze([generate_tone(durations[1], second_rate, 700)] * channel_count).T
    content = encode(generate_tone(durations[0]), RATE) + encode(second, second_rate)
    (tmp_path / "joined").write_bytes(content)
    samples, rate = read_audio(tmp_path / "joined")
    assert len(samples) / rate == pytest.approx(5, abs=0.25)
    assert find_peak_frequency(samples[:rate], rate) == pytest.approx(440, abs=2)
    assert find_peak_frequency(samples[-rate:], rate) == pytest.approx(700, abs=2)


def test_a_heavily_tagged_wav_warns_only_when_truncated(tmp_path):
    content = encode_with_soundfile(generate_noise(3 * RATE), RATE, "WAV")
    tags = b"INFO" + (b"ICMT" + (200).to_bytes(4, "little") + b"x" * 200) * 30
    body = content[8:36] + b"LIST" + len(tags).to_bytes(4, "little") + tags + content[36:]
    path = tmp_path / "tagged.wav"
    path.write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)
    assert len(read_audio(path)[0]) == 3 * RATE
    os.truncate(path, len(body) // 2)
    with pytest.warns(UserWarning, match="truncated"):
        read_audio(path)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.m4a", "aac", {"movflags": "faststart"}),
        ("a.webm", "libopus", {}),
        ("a.flac", "flac", {}),
    ],
)
def test_a_truncated_container_warns(tmp_path, name, codec, options):
    path = tmp_path / name
    write_audio(path, generate_noise(4 * RATE), RATE, codec, **options)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.warns(UserWarning, match="truncated"):
        samples, rate = read_audio(path)
    assert 1 < len(samples) / rate < 3


@pytest.mark.parametrize("polarities", [(1, -1), (1, -1, 1), (1, -1, -1, 1)])
def test_inverted_channels_give_the_mono_signal(tmp_path, polarities):
    signal = np.r_[np.zeros(5 * RATE), generate_noise(RATE)]
    channels = np.outer(signal, polarities)
    soundfile.write(tmp_path / "a.wav", channels, RATE, "DOUBLE")
    assert_allclose(read_audio(tmp_path / "a.wav")[0], signal)
    assert_allclose(downmix_channels(channels), signal)


def test_independent_silent_and_offset_channels_are_averaged():
    channels = np.c_[generate_noise(RATE, 2) + np.array([0.5, -0.5]), np.zeros(RATE)]
    assert_array_equal(downmix_channels(channels), channels.mean(axis=1))


def test_resampling_while_streaming_matches_soxr_in_the_memory_of_the_output(tmp_path):
    soundfile.write(tmp_path / "a.wav", generate_noise(60 * 48000, 2), 48000)
    tracemalloc.start()
    samples, rate = read_audio(tmp_path / "a.wav", max_sample_rate=RATE, dtype=np.float32)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rate, samples.dtype) == (RATE, np.float32)
    assert peak_bytes < samples.nbytes + 8e6
    assert_allclose(samples, soxr.resample(*read_audio(tmp_path / "a.wav"), RATE), atol=1e-6)
    assert read_audio(tmp_path / "a.wav", max_sample_rate=96000)[1] == 48000


@pytest.mark.parametrize("read", [read_audio, read_video_frames, probe_streams])
@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.aac\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.aac\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlists_are_not_followed(tmp_path, read, name, script):
    write_audio(tmp_path / "other.aac", generate_tone(1), RATE, "aac")
    (tmp_path / name).write_text(script)
    with pytest.raises(ValueError, match="not recognised"):
        read(tmp_path / name)


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids these names")
@pytest.mark.parametrize("name", ["concat:b.m4a|b.m4a", "file:b.m4a", "-", "%d,,:Zoë 声?.m4a"])
def test_a_name_is_never_a_url(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "b.m4a", generate_tone(1, frequency=700), RATE, "aac")
    write_audio(tmp_path / name, generate_tone(1), RATE, "aac", "mp4")
    assert find_peak_frequency(*read_audio(name)) == pytest.approx(440, abs=2)
