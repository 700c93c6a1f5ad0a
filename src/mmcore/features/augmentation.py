"""Random distortions of speech: rooms, microphones, noise, codecs and band limits."""

import numpy as np

from mmcore._types import Floats
from mmcore.features.signals import add_noise, resample

_CROP_PROBABILITY = 0.35
_ROOM_PROBABILITY = 0.45
_NOISE_PROBABILITY = 0.5
# Of a telephone, a low-pass filter, a transform codec, and none of them.
_TRANSMISSION_PROBABILITIES = (0.3, 0.1, 0.15, 0.45)

_MIN_DURATION = 0.5  # seconds
_SNR_RANGE = (-5.0, 25.0)  # dB
_REVERBERATION_TIME_RANGE = (0.15, 0.9)  # seconds, for a decay of 60 dB
_DIRECT_TO_REVERBERANT_RANGE = (-8.0, 12.0)  # dB
_MAX_EQUALIZER_STD = 0.4  # nats of amplitude
_LOW_PASS_RANGE = (3600.0, 7000.0)  # Hz
_CODEC_STEP_RANGE = (-25.0, -10.0)  # dB, relative to a frame's root mean square coefficient
_TELEPHONE_RATE = 8000.0
_TELEPHONE_EDGE_RANGES = ((200.0, 3200.0), (350.0, 3600.0))  # Hz: the lower bounds, then the upper
_ENVELOPE_KNOT_COUNT = 32


def augment_audio(samples: Floats, rate: float, rng: np.random.Generator) -> Floats:
    """Return mono `samples` at `rate` Hz through a random channel, sometimes cropped.

    The channel depends only on the state of `rng`, so equal states give recordings one channel.
    """
    if not samples.any():
        return samples
    is_cropped, has_room, has_noise = rng.random(3) < (
        _CROP_PROBABILITY,
        _ROOM_PROBABILITY,
        _NOISE_PROBABILITY,
    )
    transmission = rng.choice(len(_TRANSMISSION_PROBABILITIES), p=_TRANSMISSION_PROBABILITIES)
    if is_cropped:
        samples = crop_audio(samples, rate, rng)
    samples = apply_microphone(samples, rate, rng)
    if has_room:
        samples = add_reverberation(samples, rate, rng)
    if has_noise:
        samples = add_noise(samples, generate_noise(rate, rng), rng.uniform(*_SNR_RANGE))
    if transmission == 0:
        return apply_telephone(samples, rate, *rng.uniform(*_TELEPHONE_EDGE_RANGES))
    if transmission == 1:
        reduced_rate = min(2 * round(rng.uniform(*_LOW_PASS_RANGE), -2), rate)
        return resample(resample(samples, rate, reduced_rate), reduced_rate, rate)
    if transmission == 2:
        return apply_transform_codec(samples, rate, rng.uniform(*_CODEC_STEP_RANGE))
    return samples


def crop_audio(samples: Floats, rate: float, rng: np.random.Generator) -> Floats:
    """Return an excerpt whose duration is log-uniform from half a second to the whole."""
    min_length = min(len(samples), _MIN_DURATION * rate)
    length = round(min_length * (len(samples) / min_length) ** rng.random())
    start = int(rng.random() * (len(samples) - length + 1))
    return samples[start : start + length]


def apply_microphone(samples: Floats, rate: float, rng: np.random.Generator) -> Floats:
    """Apply a random frequency response that is smooth on a mel-like scale."""
    from scipy.signal import oaconvolve  # Slow to import, and needed only for training.

    length = 2 * round(0.008 * rate)
    positions = np.log1p(np.fft.rfftfreq(length, 1 / rate) / 300) / np.log1p(8000 / 300)
    orders = np.arange(1, 13)
    coefficients = rng.normal(0, rng.uniform(0, _MAX_EQUALIZER_STD), len(orders)) / orders**0.8
    gains = np.exp(np.cos(np.pi * np.outer(positions, orders)) @ coefficients)
    response = np.fft.fftshift(np.fft.irfft(gains)) * np.hanning(length + 1)[:-1]
    return np.asarray(oaconvolve(samples, response, "same"))


def add_reverberation(samples: Floats, rate: float, rng: np.random.Generator) -> Floats:
    """Convolve with a direct path, a few early reflections, and exponentially decaying noise."""
    from scipy.signal import oaconvolve

    reverberation_time = rng.uniform(*_REVERBERATION_TIME_RANGE)
    times = np.arange(int(reverberation_time * rate)) / rate
    response = rng.standard_normal(len(times)) * 10 ** (-3 * times / reverberation_time)
    response[times < rng.uniform(0.002, 0.015)] = 0
    response *= 10 ** (-rng.uniform(*_DIRECT_TO_REVERBERANT_RANGE) / 20) / np.linalg.norm(response)
    response[(rng.uniform(0.001, 0.025, 4) * rate).astype(int)] += rng.normal(0, 0.25, 4)
    response[0] = 1
    return np.asarray(oaconvolve(samples, response)[: len(samples)])


def generate_noise(rate: float, rng: np.random.Generator) -> Floats:
    """Return 4 to 8 seconds of noise with a random spectral slope and amplitude envelope."""
    length = 2 ** int(np.log2(8 * rate))
    magnitudes = (np.fft.rfftfreq(length, 1 / rate) + 100) ** -rng.uniform(0, 1.2)
    noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * magnitudes)
    log_gains = rng.normal(0, rng.uniform(0, 0.7), _ENVELOPE_KNOT_COUNT)
    positions = np.linspace(0, _ENVELOPE_KNOT_COUNT - 1, length)
    noise *= np.exp(np.interp(positions, np.arange(_ENVELOPE_KNOT_COUNT), log_gains))
    return noise


def apply_telephone(
    samples: Floats, rate: float, low_frequency: float = 300.0, high_frequency: float = 3400.0
) -> Floats:
    """Band-pass at 8 kHz, quantize to 8-bit mu-law, and return to `rate`. The peak becomes 0.5."""
    from scipy.signal import butter, sosfilt

    sections = butter(
        6, (low_frequency, high_frequency), "bandpass", fs=_TELEPHONE_RATE, output="sos"
    )
    filtered = sosfilt(sections, resample(samples, rate, _TELEPHONE_RATE))
    magnitudes = 0.5 * np.abs(filtered) / (np.abs(filtered).max() or 1)
    codes = np.round(127 * np.log1p(255 * magnitudes) / np.log(256))
    decoded = np.sign(filtered) * np.expm1(codes / 127 * np.log(256)) / 255
    return resample(decoded, _TELEPHONE_RATE, rate)


def apply_transform_codec(samples: Floats, rate: float, step: float) -> Floats:
    """Quantize short-time spectra in steps of `step` dB relative to each frame's level.

    As in MP3 or AAC at a low bit rate, weak components drop out and strong ones gain noise.
    """
    hop = round(0.016 * rate)
    window = np.sin(np.pi * (np.arange(2 * hop) + 0.5) / (2 * hop))
    blocks = np.pad(samples, (hop, hop + -len(samples) % hop)).reshape(-1, hop)
    spectra = np.fft.rfft(np.hstack([blocks[:-1], blocks[1:]]) * window)
    levels = np.sqrt(np.mean(np.abs(spectra) ** 2, axis=1, keepdims=True))
    steps = np.where(levels > 0, levels, 1) * 10 ** (step / 20)
    frames = np.fft.irfft(np.round(spectra / steps) * steps) * window
    return np.asarray((frames[:-1, hop:] + frames[1:, :hop]).ravel()[: len(samples)])
