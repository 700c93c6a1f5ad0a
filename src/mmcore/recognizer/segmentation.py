"""Speaker diarization: short windows of speech, clustered by their pairwise LLRs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mmcore._parallel import map_in_threads
from mmcore._types import Array, Floats, Indices
from mmcore.backends.protocol import Waveform
from mmcore.backends.templates import Embedding
from mmcore.datasets.sampling import select_spaced_indices
from mmcore.features.noise import detect_speech
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.config import RecognizerConfig

# A turn continues across pauses of up to this many seconds.
MAX_TURN_PAUSE = 1.0

_VAD_HOP_DURATION = 0.01  # seconds
_VAD_BLOCK_FRAMES = 3000
# Seconds of pause that an encoder gets on each side of speech, to estimate the noise.
_CONTEXT_DURATION = 0.15
# Memory is bounded by clustering this many windows at a time, with some of each earlier speaker's.
_BLOCK_WINDOWS = 200
_MAX_EXEMPLARS = 12
_MAX_REMEMBERED_SPEAKERS = 50


class SpeakerWindow(NamedTuple):
    """An interval of speech in seconds, and its speaker's cluster."""

    start: float
    end: float
    speaker: int


@dataclass(frozen=True)
class Diarizer:
    """Finds who speaks when, without a gallery."""

    background: ModalityBackground
    config: RecognizerConfig

    def label_windows(
        self, waveform: Waveform, max_count: int | None = None
    ) -> list[SpeakerWindow]:
        """Return the windows of speech in order of time, or `max_count` spread over them."""
        intervals = self.find_windows(waveform)
        if max_count is not None:
            intervals = intervals[select_spaced_indices(len(intervals), max_count)]
            if np.diff(intervals).sum() < 2 * self.config.min_speaker_duration:
                return []
        windows: list[SpeakerWindow] = []
        exemplars: dict[int, list[Embedding]] = {}
        for block in np.array_split(intervals, 1 + len(intervals) // _BLOCK_WINDOWS):
            represented = map_in_threads(
                lambda interval: self.background.represent_media(
                    join_intervals(waveform, [interval])
                ),
                block.tolist(),
            )
            embeddings = [embedding for embedding in represented if embedding is not None]
            if not embeddings:
                continue
            usable = block[[embedding is not None for embedding in represented]]
            clusters = self._cluster_windows(embeddings, usable)
            first_new = 1 + max((window.speaker for window in windows), default=-1)
            speakers = self._link_clusters(embeddings, clusters, exemplars, first_new)
            windows += map(SpeakerWindow, *usable.T.tolist(), speakers.tolist())
        return windows

    def find_windows(self, waveform: Waveform) -> Floats:
        """Split each run of speech into equal windows. Return their limits, (n_windows, 2)."""
        config, windows = self.config, []
        for start, end in _find_speech_runs(waveform, config.max_pause_duration):
            if end - start >= config.min_window_duration:
                count = max(round((end - start) / config.window_duration), 1)
                windows += list(pairwise(np.linspace(start, end, count + 1)))
        return np.reshape(windows, (-1, 2))

    def _cluster_windows(self, embeddings: Sequence[Embedding], intervals: Floats) -> Indices:
        """Cluster by average linkage, and then reassign the windows with a cost on each change."""
        llrs = self._compare_all(embeddings, embeddings)
        llrs = (llrs + llrs.T) / 2
        np.fill_diagonal(llrs, 0)
        memberships = _merge_clusters(llrs, self.config.same_speaker_llr)
        other_counts = memberships.sum(axis=0) - memberships
        # A window that is alone in its cluster has no other evidence than the threshold.
        emissions = np.where(
            other_counts > 0,
            llrs @ memberships / np.maximum(other_counts, 1),
            self.config.same_speaker_llr,
        )
        is_continuous = intervals[1:, 0] == intervals[:-1, 1]
        costs = self.config.speaker_change_cost * np.where(is_continuous, 1.0, 0.5)
        return _decode_best_path(emissions, costs)

    def _link_clusters(
        self,
        embeddings: Sequence[Embedding],
        clusters: Indices,
        exemplars: dict[int, list[Embedding]],
        first_new_speaker: int,
    ) -> Indices:
        """Return each window's speaker among the earlier ones or new ones. Update `exemplars`."""
        speakers, earlier = np.empty_like(clusters), dict(exemplars)
        for cluster in dict.fromkeys(clusters.tolist()):
            members = _select_exemplars(
                [embeddings[i] for i in np.flatnonzero(clusters == cluster).tolist()]
            )
            llrs = {key: self._compare_all(items, members).mean() for key, items in earlier.items()}
            speaker = max(llrs, key=llrs.__getitem__, default=-1)
            if speaker < 0 or llrs[speaker] <= self.config.same_speaker_llr:
                speaker, first_new_speaker = first_new_speaker, first_new_speaker + 1
            speakers[clusters == cluster] = speaker
            exemplars[speaker] = _select_exemplars(exemplars.pop(speaker, []) + members)
        for speaker in list(exemplars)[:-_MAX_REMEMBERED_SPEAKERS]:
            del exemplars[speaker]
        return speakers

    def _compare_all(self, first: Sequence[Embedding], second: Sequence[Embedding]) -> Floats:
        return np.array([self.background.compare_embeddings(item, second) for item in first])


def _select_exemplars(embeddings: list[Embedding]) -> list[Embedding]:
    return [embeddings[i] for i in select_spaced_indices(len(embeddings), _MAX_EXEMPLARS).tolist()]


def _find_speech_runs(waveform: Waveform, max_pause: float) -> Iterator[tuple[float, float]]:
    """Yield the limits in seconds of each run of speech, across pauses of up to `max_pause`."""
    samples, rate = waveform
    hop_length = round(_VAD_HOP_DURATION * rate)
    block_count = max(len(samples) // (_VAD_BLOCK_FRAMES * hop_length), 1)
    limits = np.linspace(0, len(samples), block_count + 1).astype(int)
    frame_starts = [
        start + hop_length * np.flatnonzero(detect_speech(samples[start:stop], rate))
        for start, stop in pairwise(limits)
    ]
    times = np.concatenate(frame_starts) / rate + _VAD_HOP_DURATION
    for run in np.split(times, 1 + np.flatnonzero(np.diff(times) > max_pause)):
        if len(run):
            yield float(run[0]), min(float(run[-1]) + _VAD_HOP_DURATION, len(samples) / rate)


def _merge_clusters(llrs: Floats, threshold: float) -> Array:
    """Return the memberships, (n_windows, n_clusters), after average-linkage clustering."""
    if len(llrs) == 1:
        return np.ones((1, 1))
    from scipy.cluster.hierarchy import fcluster, linkage  # Slow to import.

    ceiling = max(llrs.max(), threshold)
    tree = linkage(ceiling - llrs[np.triu_indices(len(llrs), 1)], "average")
    labels = fcluster(tree, ceiling - threshold, "distance")
    return np.asarray(labels[:, None] == np.unique(labels), dtype=float)


def _decode_best_path(emissions: Floats, change_costs: Floats) -> Indices:
    """Return the Viterbi path, given log scores (n_steps, n_states) and costs (n_steps - 1,)."""
    totals, predecessors = emissions[0], []
    for scores, cost in zip(emissions[1:], change_costs, strict=True):
        stays = totals >= totals.max() - cost
        predecessors.append(np.where(stays, np.arange(len(totals)), totals.argmax()))
        totals = np.maximum(totals, totals.max() - cost) + scores
    path = [totals.argmax()]
    for states in reversed(predecessors):
        path.append(states[path[-1]])
    return np.array(path[::-1], dtype=np.intp)


def group_turns(windows: Sequence[SpeakerWindow]) -> list[list[SpeakerWindow]]:
    """Split windows that are in order of time at each change of speaker and each long pause."""
    turns: list[list[SpeakerWindow]] = []
    for previous, window in pairwise([None, *windows]):
        assert window
        if (
            previous
            and previous.speaker == window.speaker
            and window.start - previous.end <= MAX_TURN_PAUSE
        ):
            turns[-1].append(window)
        else:
            turns.append([window])
    return turns


def join_intervals(
    waveform: Waveform, intervals: Sequence[Sequence[float]], max_count: int = 20
) -> Waveform:
    """Return the samples of up to `max_count` sorted intervals in seconds, with some context."""
    samples, rate = waveform
    pieces, previous_stop = [], 0
    for index in select_spaced_indices(len(intervals), max_count).tolist():
        start, end = intervals[index][:2]
        first = max(round((start - _CONTEXT_DURATION) * rate), previous_stop)
        previous_stop = round((end + _CONTEXT_DURATION) * rate)
        pieces.append(samples[first:previous_stop])
    return np.concatenate(pieces, dtype=np.float64), rate
