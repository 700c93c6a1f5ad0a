"""The corpora of the speaker study: recordings mixed with noise, and GMMUL toolbox MAT files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from mmcore._types import Floats
from mmcore.datasets.corpus import read_corpus
from mmcore.datasets.matlab import read_mat_features, read_uncertain_mat_features
from mmcore.datasets.records import AudioFile
from mmcore.datasets.segments import read_recording
from mmcore.features.cepstra import mfcc
from mmcore.features.signals import add_noise, resample
from mmcore.features.wiener import uncertain_mfcc
from mmcore.media.formats import AUDIO_SUFFIXES

CLEAN_CONDITION = "clean"
MULTI_CONDITION = "multi"
SPLITS = ("train", "test")

_STANDARD_CONDITIONS = (CLEAN_CONDITION, "m6dB", "m3dB", "0dB", "3dB", "6dB", "9dB")
_SNR_PATTERN = re.compile(r"([m-]?)(\d{1,2}(?:\.\d+)?)(?:dB)?", re.IGNORECASE)
_MAT_FILENAME_PATTERN = re.compile(r"(s[^_]+)_.+_mfcc\.mat", re.IGNORECASE)
_FEATURE_TYPES = ("mix", "ssep", "ssep_uncrt")
_MAX_SAMPLE_RATE = 16000
_HOP_DURATION = 0.02


class ToolboxUtterance(NamedTuple):
    """One utterance's MFCCs, of shape (n_frames, n_coefficients), under the toolbox's names.

    `mix` is noisy, and `ssep` and `ssep_uncrt` are enhanced by source separation. `covariances`
    holds the error covariance of each frame of `ssep_uncrt`.
    """

    mix: Floats
    ssep: Floats
    ssep_uncrt: Floats
    covariances: Floats


class SpeakerCorpus(Protocol):
    """Utterances by split ("train" or "test"), condition and speaker."""

    def list_conditions(self, split: str) -> list[str]:
        """List all conditions of `split`."""

    def list_speakers(self, split: str, condition: str) -> list[str]:
        """List the speakers of `condition`, or raise an error that names the missing path."""

    def load_utterances(
        self, split: str, condition: str, speaker: str
    ) -> Iterator[ToolboxUtterance]:
        """Yield a speaker's utterances."""


def parse_snr(condition: str) -> float:
    """Return the SNR of `condition` in dB, which is infinite for clean speech."""
    if condition.lower() == CLEAN_CONDITION:
        return np.inf
    match = _SNR_PATTERN.fullmatch(condition)
    if not match:
        raise ValueError(
            f"condition must be {CLEAN_CONDITION} or an SNR such as 3dB or m6dB, got {condition!r}"
        )
    return 0 - float(match[2]) if match[1] else float(match[2])


def normalize_condition(condition: str) -> str:
    """Return the toolbox's name of `condition`: ``-6`` becomes ``m6dB``."""
    snr = parse_snr(condition)
    return CLEAN_CONDITION if snr == np.inf else f"{snr:g}dB".replace("-", "m")


class NoisySpeechCorpus:
    """Two corpora of clean recordings, mixed on demand with the noise recordings of a directory.

    Noise files are assigned to recordings round-robin. The training split uses the first half of
    each noise file and the test split the second. A recording's noise segment depends only on its
    index and the condition, not on which speakers and conditions are selected.
    """

    def __init__(
        self,
        train: str | os.PathLike[str],
        test: str | os.PathLike[str],
        noise: str | os.PathLike[str],
    ) -> None:
        self._records = {
            split: read_corpus(directory).recordings
            for split, directory in zip(SPLITS, (train, test), strict=True)
        }
        for directory, records in zip((train, test), self._records.values(), strict=True):
            if not records:
                raise ValueError(f"{directory}: the directory contains no recordings")
        first_rate = read_recording(self._records["train"][0].source)[1]
        self._sample_rate = min(_MAX_SAMPLE_RATE, first_rate)
        self._noises = [
            (path, dict(zip(SPLITS, np.array_split(self._read_signal(path), 2), strict=True)))
            for path in _list_directory(Path(noise))
            if path.suffix.lower() in AUDIO_SUFFIXES
        ]
        if not self._noises:
            raise ValueError(f"{noise}: the directory contains no noise recordings")

    def list_conditions(self, split: str) -> list[str]:
        """List clean speech and -6 to 9 dB."""
        return list(_STANDARD_CONDITIONS)

    def list_speakers(self, split: str, condition: str) -> list[str]:
        """List the speakers that have a recording in `split`."""
        return sorted({record.subject for record in self._records[split]})

    def load_utterances(
        self, split: str, condition: str, speaker: str
    ) -> Iterator[ToolboxUtterance]:
        """Yield a speaker's features. Clean training speech bypasses the Wiener filter."""
        for signal in self.load_signals(split, condition, speaker):
            mix = mfcc(signal, self._sample_rate, hop_duration=_HOP_DURATION)
            if (split, condition) == ("train", CLEAN_CONDITION):
                yield ToolboxUtterance(mix, mix, mix, np.zeros((*mix.shape, mix.shape[1])))
            else:
                ssep, covariances = uncertain_mfcc(
                    signal, self._sample_rate, hop_duration=_HOP_DURATION
                )
                yield ToolboxUtterance(mix, ssep, ssep, covariances)

    def load_signals(self, split: str, condition: str, speaker: str) -> Iterator[Floats]:
        """Yield a speaker's waveforms, with noise added at the SNR of `condition`."""
        snr = parse_snr(condition)
        for index, record in enumerate(self._records[split]):
            if record.subject != speaker:
                continue
            signal = self._read_signal(record.source)
            if condition != CLEAN_CONDITION:
                path, noise_by_split = self._noises[index % len(self._noises)]
                rng = np.random.default_rng([index, *condition.encode()])
                start_index = int(rng.random() * len(noise_by_split[split]))
                try:
                    signal = add_noise(signal, noise_by_split[split], snr, start=start_index)
                except ValueError as error:
                    raise ValueError(f"{path}: {error}") from None
            yield signal

    def _read_signal(self, path: AudioFile) -> Floats:
        return resample(*read_recording(path), self._sample_rate)


class ToolboxFeatureCorpus:
    """MAT files at ``{train,test}/<condition>/{mix,ssep,ssep_uncrt}/s<speaker>_*_mfcc.mat``."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root)
        self._filename_cache: dict[Path, dict[str, list[str]]] = {}
        self._first_path_by_dimension: dict[int, Path] = {}

    def list_conditions(self, split: str) -> list[str]:
        """List the conditions that have a directory."""
        names = [
            path.name
            for path in _list_directory(self._root / split)
            if path.name == CLEAN_CONDITION or _SNR_PATTERN.fullmatch(path.name)
        ]
        if not names:
            raise ValueError(
                f"{self._root / split}: no subdirectory is named like clean, m6dB or 0dB"
            )
        return sorted(
            map(normalize_condition, names),
            key=lambda name: (name != CLEAN_CONDITION, parse_snr(name)),
        )

    def list_speakers(self, split: str, condition: str) -> list[str]:
        """List the speakers that occur in the filenames."""
        return sorted(self._index_filenames(self._root / split / condition))

    def load_utterances(
        self, split: str, condition: str, speaker: str
    ) -> Iterator[ToolboxUtterance]:
        """Read a speaker's files."""
        directory = self._root / split / condition
        for name in self._index_filenames(directory).get(speaker, []):
            mix_path, ssep_path, uncertain_path = paths = [
                directory / feature_type / name for feature_type in _FEATURE_TYPES
            ]
            utterance = ToolboxUtterance(
                read_mat_features(mix_path),
                read_mat_features(ssep_path),
                *read_uncertain_mat_features(uncertain_path),
            )
            for path, features in zip(paths, utterance, strict=False):
                self._check_dimension(path, features.shape[1])
            yield utterance

    def _index_filenames(self, directory: Path) -> dict[str, list[str]]:
        """Map each speaker of a condition to filenames, which every feature type must have."""
        if directory not in self._filename_cache:
            paths = {
                path
                for feature_type in _FEATURE_TYPES
                for path in _list_directory(directory / feature_type)
            }
            filenames_by_speaker = defaultdict(list)
            for name in sorted({path.name for path in paths if path.suffix.lower() == ".mat"}):
                for path in (directory / feature_type / name for feature_type in _FEATURE_TYPES):
                    if path not in paths:
                        raise FileNotFoundError(
                            f"{path}: no such file, though another feature type has it"
                        )
                if not (match := _MAT_FILENAME_PATTERN.fullmatch(name)):
                    raise ValueError(f"{path}: expected a name like s1_utterance_mfcc.mat")
                filenames_by_speaker[match[1]].append(name)
            if not filenames_by_speaker:
                raise ValueError(f"{directory}: the condition contains no MAT files")
            self._filename_cache[directory] = dict(filenames_by_speaker)
        return self._filename_cache[directory]

    def _check_dimension(self, path: Path, dimension: int) -> None:
        """Raise unless `dimension` is that of the first file that was read."""
        self._first_path_by_dimension.setdefault(dimension, path)
        expected_dimension, first_path = next(iter(self._first_path_by_dimension.items()))
        if dimension != expected_dimension:
            raise ValueError(
                f"{path}: mfcc has {dimension} rows, but {first_path} has {expected_dimension}"
            )


def _list_directory(directory: Path) -> Iterable[Path]:
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory}: no such directory")
    return sorted(path for path in directory.iterdir() if not path.name.startswith("."))
