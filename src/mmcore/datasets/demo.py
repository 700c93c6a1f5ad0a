"""A small synthetic corpus: vowels from a source-filter model, and drawn faces."""

from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from mmcore._types import Floats

_SessionsBySplit = dict[str, tuple[str, ...]]

_SUBJECTS = ("Amber", "Birch", "Cedar", "Dune", "Elm", "Fern", "Grove", "Heath", "Ivy", "Juniper")
_SESSIONS: _SessionsBySplit = {"train": ("s1", "s2", "s3"), "test": ("s4", "s5", "s6")}
# Synthetic media are unlike the shipped background's, so other subjects supply their offset.
_BACKGROUND_SUBJECTS = tuple(f"Other{letter}" for letter in "ABCDEFGH")
_BACKGROUND_SESSIONS: _SessionsBySplit = {"background": ("s1",)}
_FILES_PER_SESSION = 2
# The between-session standard deviations of the latent factors; the between-subject one is 1.
_VOICE_SESSION_STD, _FACE_SESSION_STD = 0.25, 0.65

_SAMPLE_RATE = 16_000
# The first four formants of five vowels, in hertz.
_VOWEL_FORMANTS = np.array(
    [
        [730, 1090, 2440, 3400],
        [530, 1840, 2480, 3500],
        [300, 2200, 2950, 3600],
        [570, 840, 2410, 3300],
        [330, 900, 2240, 3300],
    ]
)
_IMAGE_SIZE = 64


def write_demo_corpus(output_directory: Path) -> None:
    """Write ``train``, ``test`` and ``background`` corpora of WAV and PNG files."""
    rng = np.random.default_rng(0)
    subject_sessions = dict.fromkeys(_SUBJECTS, _SESSIONS)
    subject_sessions |= dict.fromkeys(_BACKGROUND_SUBJECTS, _BACKGROUND_SESSIONS)
    for subject, sessions_by_split in subject_sessions.items():
        voice_factors, face_factors = rng.normal(size=7), rng.normal(size=12)
        for split, sessions in sessions_by_split.items():
            for session in sessions:
                session_directory = output_directory / split / subject / session
                session_directory.mkdir(parents=True)
                session_voice, session_face = (
                    rng.normal(voice_factors, _VOICE_SESSION_STD),
                    rng.normal(face_factors, _FACE_SESSION_STD),
                )
                for number in range(1, _FILES_PER_SESSION + 1):
                    soundfile.write(
                        session_directory / f"{number}.wav",
                        _synthesize_utterance(session_voice, rng),
                        _SAMPLE_RATE,
                    )
                    Image.fromarray(np.uint8(255 * _render_face(session_face, rng))).save(
                        session_directory / f"{number}.png"
                    )


def _synthesize_utterance(factors: Floats, rng: np.random.Generator) -> Floats:
    """Return the five vowels in random order, separated by pauses, with weak white noise."""
    pitch, log_formant_scale, spectral_tilt = (
        150 * np.exp(0.2 * factors[0]),
        0.05 * factors[1],
        1 + 0.15 * factors[2],
    )
    pause = np.zeros(_SAMPLE_RATE // 12)
    segments = [pause]
    for vowel in rng.permutation(_VOWEL_FORMANTS):
        formants = vowel * np.exp(log_formant_scale + 0.05 * factors[3:] + rng.normal(0, 0.02, 4))
        segments += [
            _synthesize_vowel(pitch * rng.lognormal(0, 0.08), formants, spectral_tilt, rng),
            pause,
        ]
    signal = np.concatenate(segments)
    return np.asarray(0.1 * signal + rng.normal(0, 0.002, len(signal)))


def _synthesize_vowel(
    pitch: float, formants: Floats, spectral_tilt: float, rng: np.random.Generator
) -> Floats:
    """Filter a pulse train of falling pitch through one resonator per formant."""
    n_samples = _SAMPLE_RATE // 5
    cycles = np.cumsum(pitch * np.linspace(1.06, 0.94, n_samples)) / _SAMPLE_RATE
    excitation = np.diff(np.floor(cycles), prepend=0) + rng.normal(0, 0.01, n_samples)
    frequencies = np.fft.rfftfreq(n_samples, 1 / _SAMPLE_RATE)
    ratio = frequencies[:, None] / formants
    response = np.prod(1 / (1 - ratio**2 + 0.1j * ratio), axis=1)
    spectrum = (
        np.fft.rfft(excitation - excitation.mean())
        * response
        * (1 + frequencies / 500) ** (1 - spectral_tilt)
    )
    waveform = np.fft.irfft(spectrum, n_samples) * np.sqrt(np.hanning(n_samples))
    return np.asarray(waveform / waveform.std())


def _render_face(factors: Floats, rng: np.random.Generator) -> Floats:
    """Render a face of anti-aliased ellipses, with a random shift, rotation and side lighting."""
    (
        width,
        height,
        hair_width,
        hair_shade,
        eye_spacing,
        eye_size,
        brow_height,
        brow_tilt,
        nose_size,
        mouth_width,
        mouth_height,
        eye_height,
    ) = factors
    axis = np.linspace(-1, 1, _IMAGE_SIZE)
    plane = axis + 1j * axis[:, None] + complex(*rng.normal(0, 0.025, 2))
    plane *= np.exp(1j * rng.normal(0, 0.04))
    x, y = np.abs(plane.real), plane.imag
    eye_x, eye_y = 0.3 + 0.03 * eye_spacing, -0.14 + 0.03 * eye_height
    brow_y = eye_y - 0.17 - 0.025 * brow_height + 0.15 * brow_tilt * (x - eye_x)
    image = np.full((_IMAGE_SIZE, _IMAGE_SIZE), 0.5)
    for center_x, center_y, radius_x, radius_y, gray_level in (
        (0, -0.2, 0.8 + 0.04 * hair_width, 0.78, 0.2 + 0.05 * hair_shade),  # hair
        (0, 0.12, 0.66 + 0.04 * width, 0.78 + 0.04 * height, 0.72),  # skin
        (eye_x, brow_y, 0.16, 0.035, 0.25),  # brows
        (eye_x, eye_y, 0.13 + 0.012 * eye_size, 0.07 + 0.008 * eye_size, 0.95),  # eyes
        (eye_x, eye_y, 0.055, 0.055, 0.1),  # pupils
        (0, 0.16, 0.08 + 0.012 * nose_size, 0.14 + 0.025 * nose_size, 0.58),  # nose
        (
            0,
            0.52 + 0.03 * mouth_height,
            0.24 + 0.035 * mouth_width,
            rng.uniform(0.04, 0.07),
            0.35,
        ),  # mouth
    ):
        distance = np.hypot((x - center_x) / radius_x, (y - center_y) / radius_y)
        alpha = np.clip(0.5 + (1 - distance) * min(radius_x, radius_y) * _IMAGE_SIZE / 2, 0, 1)
        image += alpha * (gray_level - image)
    illumination = 1 + rng.normal(0, 0.15) * axis
    return np.asarray(np.clip(image * illumination + rng.normal(0, 0.02, image.shape), 0, 1))
