"""The neural recipe, on small generated networks and on callables."""

import pickle
import shutil
import sys
import threading
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest
from onnx_models import (
    SQUARE_SIZE,
    write_face_network,
    write_square_detector,
    write_voice_network,
)
from PIL import Image
from scipy.io import wavfile
from synthetic_speech import RATE, generate_noise, generate_syllables

from mmcore import Recognizer, Sample, load, save
from mmcore.backends.pretrained.source import EncoderSource
from mmcore.backends.pretrained.store import MODELS, compute_sha256
from mmcore.cli import main
from mmcore.features.augmentation import apply_telephone
from mmcore.recognizer import external_calibration, recipes
from mmcore.recognizer.shipped import load_shipped_background

SUBJECT_COUNT = 12


def generate_face(subject, index):
    """Return a square whose 4 x 4 colours identify `subject`."""
    colors = np.random.default_rng(subject).uniform(40, 215, (4, 4, 3))
    colors += np.random.default_rng([subject, index, 1]).normal(0, 8, colors.shape)
    return np.kron(colors, np.ones((SQUARE_SIZE // 4,) * 2 + (1,))).clip(1, 255).astype(np.uint8)


def generate_photograph(*subjects, index=0):
    image = np.zeros((160, 32 + 160 * len(subjects), 3), np.uint8)
    for position, subject in enumerate(subjects):
        left = 32 + 160 * position
        image[32 : 32 + SQUARE_SIZE, left : left + SQUARE_SIZE] = generate_face(subject, index)
    return image


def generate_voice(subject, index):
    """Return bursts of noise whose spectral envelope identifies `subject`."""
    spectrum = np.fft.rfft(generate_noise(RATE, seed=[subject, index]))
    knots = np.random.default_rng(subject).normal(0, 1, 50)
    mels = np.log1p(np.arange(len(spectrum)) / 700)
    spectrum *= np.exp(np.interp(mels, np.linspace(0, mels[-1], len(knots)), knots))
    bursts = np.fft.irfft(spectrum) * (np.arange(RATE) % 8000 < 4000)
    return bursts + generate_noise(RATE, seed=[subject, index, 1]) / 100, RATE


def create_corpus(subjects, *, has_voices=False, has_faces=True):
    return {
        f"s{subject:02}": [
            Sample(
                generate_voice(subject, index) if has_voices else None,
                generate_photograph(subject, index=index) if has_faces else None,
            )
            for index in range(2)
        ]
        for subject in subjects
    }


def encode_colors(image, face):
    left, top, right, bottom = map(int, face.box)
    return image[top + 12 : bottom : 24, left + 12 : right : 24].ravel()[:48] - 128.0


def encode_spectrum(samples, sample_rate):
    bands = np.array_split(np.abs(np.fft.rfft(samples, sample_rate)), 64)
    levels = np.log([band.mean() for band in bands])
    return levels - levels.mean()


@pytest.fixture(scope="module", autouse=True)
def model_directory(tmp_path_factory):
    """Stand-ins for YuNet and SFace. There is no voice model, and a download would raise."""
    directory = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMCORE_MODELS", str(directory))
        patch.setitem(sys.modules, "huggingface_hub", None)
        operating_point = external_calibration.OPERATING_POINTS[MODELS["sface"].sha256]
        for name, write_model in ("yunet", write_square_detector), ("sface", write_face_network):
            sha256 = compute_sha256(write_model(directory / MODELS[name].filename))
            patch.setitem(MODELS, name, replace(MODELS[name], sha256=sha256))
        patch.setitem(external_calibration.OPERATING_POINTS, sha256, operating_point)
        yield directory


@pytest.fixture(scope="module")
def voice_path(tmp_path_factory):
    return write_voice_network(tmp_path_factory.mktemp("encoders") / "voice.onnx")


@pytest.fixture(scope="module")
def recognizer(voice_path):
    corpus = create_corpus(range(SUBJECT_COUNT), has_voices=True)
    with warnings.catch_warnings(action="error"):
        return Recognizer("neural", voice_encoder=voice_path, face_encoder=encode_colors).fit(
            corpus
        )


def test_own_encoders_are_calibrated_from_the_gallery(recognizer):
    for probe in {"audio": generate_voice(3, 9)}, {"image": generate_photograph(3, index=9)}:
        assert recognizer.identify(**probe).name == "s03"
    result = recognizer.identify(generate_voice(3, 9), generate_photograph(3, index=9))
    assert result.probability > 0.9
    out_of_set = [Sample(generate_voice(s, 0), generate_photograph(s)) for s in range(50, 60)]
    assert [result.name for result in recognizer.score(out_of_set).identifications()] == [None] * 10


def test_each_face_and_missing_content_are_reported(recognizer):
    results = recognizer.identify_faces(generate_photograph(5, 70, 2, index=9))
    assert [r.name for r in sorted(results, key=lambda r: r.box)] == ["s05", None, "s02"]
    assert recognizer.identify(image=np.zeros((200, 200, 3), np.uint8)).no_face
    assert recognizer.identify(audio=(np.zeros(RATE), RATE)).no_speech


def test_the_default_face_model_serves_one_subject_without_the_voice_model():
    recognizer = Recognizer("neural").fit(create_corpus([0]))
    assert recognizer.calibration_warning_ is None
    assert recognizer.identify(image=generate_photograph(0, index=9)).name == "s00"
    assert recognizer.identify(image=generate_photograph(1)).name is None
    with pytest.raises(FileNotFoundError, match=MODELS["campplus"].filename):
        recognizer.add_subject("s00", Sample(generate_voice(0, 0)))


@pytest.mark.parametrize("subject_count", [1, 2, 5])
def test_too_little_data_is_reported_and_gives_no_confident_answer(subject_count):
    recognizer = Recognizer("neural", voice_encoder=encode_spectrum, face_encoder=encode_colors)
    with pytest.warns(UserWarning, match=f"at least 12 subjects .* there are {subject_count}"):
        recognizer.fit(create_corpus(range(subject_count), has_voices=True))
    for subject in 0, 50:
        result = recognizer.identify(
            generate_voice(subject, 9), generate_photograph(subject, index=9)
        )
        assert result.probability < 0.9
    images = [generate_photograph(0, index=index) for index in range(10, 16)]
    voices = [generate_voice(0, index) for index in range(10, 16)]
    assert recognizer.identify(voices, images).probability < 0.9
    assert recognizer.verify("s00", image=generate_photograph(0, index=9)) > 0


def test_a_background_calibrates_a_small_gallery(tmp_path):
    recognizer = Recognizer("neural", face_encoder=encode_colors)
    others = create_corpus(range(20, 20 + SUBJECT_COUNT))
    save(recognizer.train_background(others), tmp_path / "background.npz")
    for background in others, tmp_path / "background.npz":
        recognizer.fit(create_corpus([0]), background)
        assert recognizer.calibration_warning_ is None
        assert recognizer.identify(image=generate_photograph(0, index=9)).probability > 0.9
        assert recognizer.identify(image=generate_photograph(1)).name is None
    for other in Recognizer("neural"), Recognizer():
        with pytest.raises(ValueError, match="encoder"):
            other.fit(create_corpus([0]), tmp_path / "background.npz")


def test_fit_embeds_each_file_once_and_never_calls_a_callable_concurrently(monkeypatch):
    lock, boxes = threading.Lock(), []

    def encode_alone(image, face):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        boxes.append(face.box)
        embedding = encode_colors(image, face)
        image[:] = 0
        lock.release()
        return embedding

    Recognizer("neural", face_encoder=encode_alone).fit(create_corpus(range(SUBJECT_COUNT)))
    assert len(boxes) == 2 * SUBJECT_COUNT + 2  # Two calls identify the callable.


def test_a_saved_model_needs_its_callable_and_refuses_other_encoders(recognizer, tmp_path):
    save(recognizer, path := tmp_path / "model.npz")
    probes = [Sample(generate_voice(1, 9), generate_photograph(1, index=9))]
    loaded = load(path, face_encoder=lambda image, face: list(3 * encode_colors(image, face)))
    for copy in loaded, pickle.loads(pickle.dumps(recognizer)):
        np.testing.assert_allclose(copy.score(probes).llr, recognizer.score(probes).llr, atol=1e-4)
    with pytest.raises(ValueError, match=r"encode_colors.*face_encoder="):
        load(path)
    with pytest.raises(ValueError, match="is a different one"):
        load(path, face_encoder=lambda image, face: encode_colors(image, face)[::-1])
    other_voice_path = write_voice_network(tmp_path / "other.onnx", seed=1)
    with pytest.raises(ValueError, match="is a different one"):
        load(path, face_encoder=encode_colors, voice_encoder=other_voice_path)


@pytest.mark.filterwarnings("ignore:.*not calibrated")
def test_a_moved_or_replaced_onnx_file_is_noticed(tmp_path, model_directory):
    face_path = write_face_network(tmp_path / "face.onnx", seed=2)
    recognizer = Recognizer("neural", face_encoder=face_path).fit(create_corpus([0, 1]))
    save(recognizer, path := tmp_path / "model.npz")
    moved_path = shutil.move(face_path, tmp_path / "moved.onnx")
    with pytest.raises(FileNotFoundError, match=r"face\.onnx is missing"):
        load(path)
    shutil.copy(moved_path, model_directory / "face.onnx")
    assert load(path).people_ == recognizer.people_
    write_face_network(face_path, seed=3)
    with pytest.raises(ValueError, match="is not the face encoder"):
        load(path)
    save(load(path, face_encoder=moved_path), path)
    assert load(path).verify("s00", image=generate_photograph(0, index=9)) > 0


def test_a_gallery_can_be_edited_and_can_gain_a_modality():
    recognizer = Recognizer("neural", voice_encoder=encode_spectrum).fit(create_corpus([0, 1]))
    recognizer.add_subject("new", Sample(image=generate_photograph(7))).remove_subject("s01")
    assert recognizer.identify(image=generate_photograph(7, index=9)).name == "new"
    with pytest.warns(UserWarning, match="not calibrated"):
        recognizer.add_subject("new", Sample(generate_voice(7, 0)))
    assert recognizer.verify("new", generate_voice(7, 9)) > 0


def test_trials_need_no_gallery():
    images = [
        Sample(image=generate_photograph(subject, index=i)) for subject, i in np.ndindex(2, 2)
    ]
    target, nontarget = Recognizer("neural").compare(images, images, [[0, 1], [0, 2]])
    assert target > 2
    assert nontarget < -2


@pytest.mark.filterwarnings("ignore:.*not calibrated")
def test_another_network_under_the_default_name_gets_no_shipped_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("MMCORE_MODELS", str(tmp_path))
    write_voice_network(tmp_path / MODELS["campplus"].filename)
    corpus = create_corpus([0, 1], has_voices=True, has_faces=False)
    assert "not calibrated" in Recognizer("neural").fit(corpus).calibration_warning_


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "not None"),
        ("text", "must return numbers"),
        (np.ones((3, 4)), r"not the shape \(3, 4\)"),
        ([1, np.nan], "finite, nonzero"),
        (np.zeros(4), "finite, nonzero"),
    ],
)
def test_an_invalid_embedding_is_refused(result, message):
    with pytest.raises(ValueError, match=message):
        Recognizer("neural", face_encoder=lambda image, face: result).fit(create_corpus([0]))


def test_invalid_encoders_are_refused(voice_path, model_directory, tmp_path):
    (text_path := tmp_path / "text.onnx").write_text("not a network")
    face_path = model_directory / MODELS["sface"].filename
    for modality, encoder, message in [
        ("face", "campplus", "must be 'sface'"),
        ("face", 3, "must be 'sface'"),
        ("voice", tmp_path, "existing ONNX file"),
        ("voice", text_path, "not an ONNX model"),
        ("voice", face_path, "not a voice encoder"),
        ("face", voice_path, "not a face encoder"),
    ]:
        with pytest.raises(ValueError, match=message):
            EncoderSource.from_argument(encoder, modality)


def test_both_axis_orders_give_one_embedding(voice_path, model_directory, tmp_path):
    face_path = model_directory / MODELS["sface"].filename
    for modality, path, transposed_path in [
        ("voice", voice_path, write_voice_network(tmp_path / "a", has_bands_first=True)),
        ("face", face_path, write_face_network(tmp_path / "b", has_channels_last=True)),
    ]:
        first, second = (EncoderSource.from_argument(p, modality) for p in (path, transposed_path))
        np.testing.assert_allclose(first.fingerprint, second.fingerprint, atol=1e-5)


def test_commands(recognizer, voice_path, tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["mmcore", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        output = capsys.readouterr()
        return caught.value.code, output.out + output.err

    for subject, index in np.ndindex(2, 2):
        (directory := tmp_path / "corpus" / f"s{subject}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_photograph(subject, index=index)).save(directory / f"{index}.png")
        wavfile.write(directory / f"{index}.wav", RATE, generate_voice(subject, index)[0])
    path = tmp_path / "model.npz"
    enroll = "enroll", tmp_path / "corpus", "--out", path, "--recipe", "neural"
    status, output = run_command(*enroll)
    assert (status, len(output.splitlines())) == (1, 1)
    assert MODELS["campplus"].url in output
    assert run_command(*enroll, "--voice-encoder", voice_path)[0] == 0
    status, output = run_command("identify", path, directory / "0.png")
    assert status == 0
    assert output.startswith("s1")
    # Subjects can be listed and removed without the encoders.
    save(recognizer, path)
    assert run_command("remove", path, "s03")[0] == 0
    assert "11 people" in run_command("list", path)[1]
    assert len(load(path, face_encoder=encode_colors).people_) == 11


def test_the_shipped_voice_background_runs_on_a_network_with_its_fingerprint(tmp_path, monkeypatch):
    path = write_voice_network(tmp_path / "voice.onnx", feature_count=192)
    shipped = load_shipped_background("neural", "voice")
    encoder = replace(shipped.backend.encoder, source=EncoderSource.from_argument(path, "voice"))
    stand_in = replace(shipped, backend=replace(shipped.backend, encoder=encoder))
    monkeypatch.setattr(recipes, "load_shipped_background", lambda name, modality: stand_in)
    samples = generate_syllables(2)
    recognizer = Recognizer("neural", voice_encoder=path).fit(create_corpus([0]))
    recognizer.add_subject("a", [Sample((samples, RATE), generate_photograph(1))])
    assert recognizer.calibration_warning_ is None
    save(recognizer, tmp_path / "model.npz")
    for probe in samples, apply_telephone(samples, RATE):
        llr = recognizer.verify("a", (probe, RATE))
        assert llr > recognizer.verify("a", generate_voice(0, 0))
        assert load(tmp_path / "model.npz").verify("a", (probe, RATE)) == llr
