import numpy as np
import pytest
from scipy.signal import lfilter

from mmcore import load, save
from mmcore.backends.gmm_ubm.encoder import SupervectorEncoder, _split_segments
from mmcore.features.augmentation import add_reverberation, apply_telephone
from mmcore.features.fbank import Segment
from mmcore.features.signals import resample
from mmcore.recognizer import background as background_module

RATE = 16_000
ENCODER = SupervectorEncoder()
SHIPPED_PATH = background_module.__file__.replace("background.py", "backgrounds/robust-voice.npz")
VOWEL_FORMANTS = np.array(
    [[730, 1090, 2440], [270, 2290, 3010], [300, 870, 2240], [530, 1840, 2480]]
)


@pytest.fixture(scope="module")
def background():
    return load(SHIPPED_PATH)


def synthesize_vowels(seed, duration=4, pitch=120.0, formant_scale=1.0):
    """Return vowels of 0.3 s between pauses of 0.2 s, from a pulse train and three resonators."""
    rng = np.random.default_rng(seed)
    pieces = []
    for _ in range(2 * duration):
        phases = np.arange(4800) * pitch * rng.uniform(0.93, 1.07) / RATE
        vowel = np.diff(np.floor(phases), prepend=0) + rng.normal(0, 0.003, 4800)
        for frequency in formant_scale * rng.choice(VOWEL_FORMANTS):
            vowel = lfilter([1], [1, -1.94 * np.cos(2 * np.pi * frequency / RATE), 0.94], vowel)
        vowel = lfilter([1], [1, -0.9], np.diff(vowel, prepend=0))
        pieces += [0.1 * vowel / vowel.std(), np.zeros(3200)]
    samples = np.concatenate(pieces)
    return samples + rng.normal(0, 1e-3, len(samples))


def test_band_limits_distinguish_telephone_from_narrowband_and_wideband():
    samples = synthesize_vowels(0)
    telephone = apply_telephone(samples, RATE)
    assert ENCODER.extract_features((samples, RATE)).band_limits == (0, 7600)
    low, high = ENCODER.extract_features((resample(samples, RATE, 8000), 8000)).band_limits
    assert low == 0
    assert 3400 < high < 4000
    for waveform in (telephone, RATE), (resample(telephone, RATE, 8000), 8000):
        assert ENCODER.extract_features(waveform).band_limits == (300, 3400)


def test_each_distortion_lowers_its_quality_measure():
    rng = np.random.default_rng(0)
    samples = synthesize_vowels(0)
    distorted = [
        samples + rng.normal(0, 0.05, len(samples)),
        samples[:RATE],
        apply_telephone(samples, RATE),
        add_reverberation(samples, RATE, rng),
    ]
    clean = ENCODER.measure_quality(ENCODER.extract_features((samples, RATE)))
    for index, item in enumerate(distorted):
        quality = ENCODER.measure_quality(ENCODER.extract_features((item, RATE)))
        assert quality[index] < clean[index] - 0.2


def test_the_same_voice_scores_highest_at_any_level_rate_and_bandwidth(background):
    voices = [(120.0, 1.0), (150.0, 1.08), (210.0, 1.17)]
    templates = [
        background.enroll_subject([background.represent_media((synthesize_vowels(0, 6, *v), RATE))])
        for v in voices
    ]
    gallery = background.build_gallery(templates)
    for index, voice in enumerate(voices):
        samples = synthesize_vowels(1, 4, *voice)
        waveforms = [(samples, RATE), (samples / 100, RATE), (apply_telephone(samples, RATE), RATE)]
        waveforms += [(resample(samples, RATE, rate), rate) for rate in (6000, 8000, 44_100)]
        llrs = background.compute_llrs(gallery, [*map(background.represent_media, waveforms)])
        assert (llrs.argmax(axis=1) == index).all()
        np.testing.assert_allclose(llrs[0], llrs[1], atol=0.01)


def test_long_speech_is_encoded_in_parts_that_each_resemble_the_whole(background):
    features = ENCODER.extract_features((synthesize_vowels(0, 60), RATE))
    parts = background.backend.encode_features(background.model.encoder_parameters, features)[:, 0]
    assert len(parts) == 3
    assert (parts @ parts.T).min() > 0.7


@pytest.mark.parametrize("counts", [[5, 5, 1600], [1600, 5, 5], [5, 1600, 5, 5], [9] * 7])
def test_parts_are_consecutive_and_never_empty(counts):
    segments = [Segment(np.empty((count, 0)), np.ones(count, bool)) for count in counts]
    groups = _split_segments(segments, 3)
    assert len(groups) == 3
    assert all(groups)
    assert [id(segment) for group in groups for segment in group] == [*map(id, segments)]


@pytest.mark.parametrize("samples", [np.zeros(RATE), np.ones(1), np.sin(np.arange(RATE))])
def test_audio_without_speech_has_no_embedding(background, samples):
    assert background.represent_media((samples, RATE)) is None


def test_a_saved_background_gives_the_same_embedding(background, tmp_path):
    save(background, tmp_path / "background.npz")
    waveform = synthesize_vowels(0), RATE
    actual = load(tmp_path / "background.npz").represent_media(waveform)
    np.testing.assert_equal(vars(actual), vars(background.represent_media(waveform)))


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        ("calibrator", "score_std", 0.0, "score_std"),
        ("calibrator", "threshold", np.zeros(3), "threshold"),
        ("model", "encoder_parameters", (), "malformed"),
        ("backend", "encoder", None, "not an encoder"),
    ],
)
def test_an_inconsistent_background_is_refused(owner, name, value, message, tmp_path):
    edited = load(SHIPPED_PATH)
    object.__setattr__(getattr(edited, owner), name, value)
    save(edited, tmp_path / "edited.npz")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "edited.npz")
