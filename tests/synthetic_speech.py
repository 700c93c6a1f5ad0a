"""Speech-like signals whose voiced frames and pauses are known."""

import numpy as np

RATE = 16000


def generate_noise(n_samples, seed=0):
    return np.random.default_rng(seed).normal(0, 0.01, n_samples)


def generate_syllables(seconds=3):
    """Return a harmonic tone, on in the first half of each second, plus weak white noise."""
    time = np.arange(seconds * RATE) / RATE
    harmonics = sum(np.sin(2 * np.pi * 125 * k * time + k**2) / k for k in range(1, 60))
    return 0.1 * harmonics * (time % 1 < 0.5) + generate_noise(len(time), seed=1) / 100


def create_frame_masks(n_frames):
    """Return masks of the voiced frames and the pause frames, excluding transitions."""
    position = np.arange(n_frames) % 100
    return (position > 5) & (position < 42), (position > 55) & (position < 92)
