"""Cutting a recording into the windows that a speaker network takes."""

from dataclasses import dataclass

import numpy as np

from mmcore._lazy_import import import_on_call
from mmcore._types import Array
from mmcore.features.noise import detect_speech

maximum_filter1d = import_on_call("scipy.ndimage", "maximum_filter1d")

_VAD_HOP_DURATION = 0.01  # seconds


@dataclass(frozen=True)
class SpeechWindower:
    """Drops long pauses, and splits the rest into windows of equal length.

    Attributes
    ----------
    speech_margin : float
        Seconds that are kept on each side of speech, since noise hides its quiet parts.
    max_window_duration : float
        In seconds. It bounds the network's memory.
    max_window_count : int
        A longer recording is represented by this many windows, spread evenly over it.
    """

    speech_margin: float = 0.5
    max_window_duration: float = 10.0
    max_window_count: int = 12

    def extract_windows(self, samples: Array, sample_rate: float) -> list[Array]:
        """Return float32 windows of mono `samples`, or none if they hold no speech."""
        is_speech = detect_speech(samples, sample_rate, hop_duration=_VAD_HOP_DURATION)
        if not is_speech.any():
            return []
        is_kept = maximum_filter1d(is_speech, 2 * round(self.speech_margin / _VAD_HOP_DURATION) + 1)
        hop_length = round(_VAD_HOP_DURATION * sample_rate)
        frame_indices = np.flatnonzero(is_kept)
        count = int(np.ceil(len(frame_indices) * _VAD_HOP_DURATION / self.max_window_duration))
        groups = np.array_split(frame_indices, count)
        selection = np.linspace(0, count - 1, min(count, self.max_window_count)).round().astype(int)
        windows = []
        for index in selection:
            indices = (hop_length * groups[index][:, None] + np.arange(hop_length)).ravel()
            if groups[index][-1] == len(is_kept) - 1:  # The last frame is longer than its hop.
                indices = np.append(indices, np.arange(indices[-1] + 1, len(samples)))
            windows.append(samples[indices[indices < len(samples)]].astype(np.float32))
        return windows
