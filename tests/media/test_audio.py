import struct

import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

from mmcore.media.audio import read_audio

RATE = 16000


def tone(rate=RATE, frequency=440, seconds=1):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(seconds * rate) / rate)


@pytest.mark.parametrize(
    ("container", "subtype", "tolerance"),
    [
        ("WAV", "PCM_U8", 1e-2),
        ("WAV", "PCM_16", 1e-4),
        ("WAV", "PCM_24", 1e-6),
        ("WAV", "FLOAT", 1e-7),
        ("FLAC", "PCM_16", 1e-4),
        ("NIST", "PCM_16", 1e-4),
        ("OGG", "VORBIS", 2e-2),
        ("MP3", "MPEG_LAYER_III", 2e-2),
    ],
)
@pytest.mark.filterwarnings("error")
def test_every_format_gives_the_mean_of_its_channels(tmp_path, container, subtype, tolerance):
    path = tmp_path / "Zoë 声.WAV"
    left, right = tone(), tone(frequency=700)
    soundfile.write(path, np.c_[left, right], RATE, subtype, format=container)
    samples, rate = read_audio(path)
    assert rate == RATE
    assert np.std(samples - (left + right) / 2) < tolerance


@pytest.mark.filterwarnings("error", "ignore::scipy.io.wavfile.WavFileWarning")
def test_sample_files_match_scipy_or_are_refused_with_the_cause(data):
    paths = sorted((data / "formats/audio").iterdir())
    refused = [path for path in paths if path.stem.endswith(("36bit", "45bit", "53bit"))]
    assert len(refused) == 3
    for path in paths:
        if path in refused:
            with pytest.raises(ValueError, match=f"{path.name}.*codec is not supported"):
                read_audio(path)
            continue
        samples, rate = read_audio(path)
        if path.stem == "sin1k":
            expected = read_audio(path.with_suffix(".wav"))[0]
            assert np.std(samples - expected) < (0.02 if path.suffix == ".ogg" else 1e-4)
        elif path.suffix == ".sph":
            stored = np.frombuffer(path.read_bytes()[1024:], "<i2").reshape(-1, 2)
            np.testing.assert_array_equal(samples, stored.mean(axis=1) / 2**15)
        elif "ulaw" in path.name:
            codes = ~np.frombuffer(path.read_bytes().split(b"data")[1][4:13], "u1").astype(int)
            magnitude = (((codes & 15) * 8 + 132) << (codes >> 4 & 7)) - 132
            np.testing.assert_array_equal(samples * 2**15, np.where(codes & 128, -1, 1) * magnitude)
        else:
            expected_rate, stored = wavfile.read(path)
            scale = 1 if stored.dtype.kind == "f" else 2.0 ** (8 * stored.itemsize - 1)
            channels = stored.reshape(len(stored), -1) / scale - (stored.dtype.kind == "u")
            assert rate == expected_rate
            np.testing.assert_allclose(samples, channels.mean(axis=1), atol=1e-7)


@pytest.mark.parametrize("container", ["WAV", "AIFF", "AU", "W64", "RF64", "NIST", "OGG", "MP3"])
def test_a_truncated_file_is_named_and_what_remains_is_read(tmp_path, container):
    path = tmp_path / "cut"
    noise = np.random.default_rng(0).normal(0, 0.1, 3 * RATE)
    soundfile.write(path, noise, RATE, format=container)
    whole, _ = read_audio(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.warns(UserWarning, match="cut: the file is truncated"):
        samples, _ = read_audio(path)
    assert 0 < len(samples) < len(whole)
    np.testing.assert_allclose(samples, whole[: len(samples)], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_wav_written_to_a_pipe_is_whole(tmp_path):
    path = tmp_path / "piped.wav"
    soundfile.write(path, tone(), RATE)
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    path.write_bytes(content)
    assert len(read_audio(path)[0]) == RATE


def test_an_mp3_may_begin_with_padding(tmp_path):
    path = tmp_path / "padded.mp3"
    soundfile.write(path, tone(), RATE)
    expected, _ = read_audio(path)
    path.write_bytes(bytes(300) + path.read_bytes())
    np.testing.assert_array_equal(read_audio(path)[0], expected)


def test_bad_files_are_named_with_the_cause(tmp_path):
    (tmp_path / "empty.wav").touch()
    for name in "notes.wav", "notes.mp3":
        (tmp_path / name).write_text("not a recording")
    soundfile.write(tmp_path / "header.wav", np.zeros(0), RATE)
    soundfile.write(tmp_path / "nan.wav", [0, np.nan], RATE, "FLOAT")
    soundfile.write(tmp_path / "cut.flac", tone(), RATE)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:200])
    (tmp_path / "bare.raw").write_bytes(bytes(100))
    causes = {
        "notes.mp3": "not recognised",
        "bare.raw": "no sample rate",
        "empty.wav": "is empty",
        "notes.wav": "not recognised",
        "header.wav": "no samples",
        "nan.wav": "NaN",
        "cut.flac": "(cannot read|no (decodable )?samples)",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            read_audio(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="absent"):
        read_audio(tmp_path / "absent.wav")


def test_overlong_audio_is_refused_from_its_header(tmp_path):
    soundfile.write(tmp_path / "slow.wav", np.zeros(4 * 3600 + 60), 1)
    with pytest.raises(ValueError, match=r"slow\.wav: 241 minutes .* limit of 240"):
        read_audio(tmp_path / "slow.wav")

    path = tmp_path / "huge.flac"
    soundfile.write(path, np.zeros((100, 2)), 48000)
    content = bytearray(path.read_bytes())
    content[22:26] = struct.pack(">I", 2**29 + 1)
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"huge\.flac: .* limit of 186"):
        read_audio(path)
