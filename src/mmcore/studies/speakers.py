"""Speaker identification in noise, with and without the uncertainty of enhanced features."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from mmcore._progress import ProgressCallback, ProgressCounter
from mmcore._types import Floats, Indices
from mmcore.datasets.noisy_speech import (
    MULTI_CONDITION,
    SpeakerCorpus,
    ToolboxUtterance,
    normalize_condition,
)
from mmcore.mixture import GaussianMixture
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.e_step.accumulate import score_sequences

CASES = (
    "noisy features",
    "enhanced features",
    "uncertainty decoding",
    "uncertainty training and decoding",
)
# reg_covar as a fraction of the median feature variance. Without it, uncertainty training collapses
# a component whose whole variance the errors explain.
_RELATIVE_REG_COVAR = 0.03


@dataclass(frozen=True)
class SpeakerStudy:
    """The result of `run_speaker_study`.

    Attributes
    ----------
    speakers, train_conditions, test_conditions : tuple of str
    n_components, n_iterations : int
    frame_fraction : float
    utterance_counts : ndarray of shape (n_test_conditions,)
    accuracy : ndarray of shape (n_train_conditions, n_test_conditions, 4)
        The fraction of the utterances identified correctly in each of the four `CASES`.
    """

    speakers: tuple[str, ...]
    train_conditions: tuple[str, ...]
    test_conditions: tuple[str, ...]
    n_components: int
    n_iterations: int
    frame_fraction: float
    utterance_counts: Indices
    accuracy: Floats


class _FrameBatch(NamedTuple):
    """The concatenated frames of several utterances, and the start index of each utterance."""

    features: Floats
    error_covariances: Floats | None
    start_indices: Indices


def run_speaker_study(
    corpus: SpeakerCorpus,
    *,
    train: Sequence[str] | None = None,
    test: Sequence[str] | None = None,
    speakers: Sequence[str] | None = None,
    n_components: int = 16,
    n_iterations: int = 30,
    frame_fraction: float = 0.6,
    progress: ProgressCallback | None = None,
) -> SpeakerStudy:
    """Measure the accuracy of the four cases for every pair of a training and a test condition.

    Each model is trained once, and only one speaker's features are in memory at a time.

    Parameters
    ----------
    corpus : NoisySpeechCorpus or ToolboxFeatureCorpus
    train, test : sequence of str, optional
        Conditions such as ``"clean"``, ``"9dB"`` and ``"m6dB"``; by default all those of `corpus`.
        `train` also takes ``"multi"``, which pools all the training conditions of `corpus`.
    speakers : sequence of str, optional
        The speakers to identify; by default all.
    n_components : int
        The number of diagonal Gaussians in each speaker's mixture.
    n_iterations : int
        The number of EM iterations after the VQ initialization.
    frame_fraction : float
        The fraction of each utterance's frames to use, highest energy first. Use 1 for speech
        whose pauses are already removed.
    progress : callable, optional
        Called with the completed and the total step counts.

    Returns
    -------
    SpeakerStudy
    """
    if not 0 < frame_fraction <= 1:
        raise ValueError(f"frame_fraction must be above 0 and at most 1, got {frame_fraction}")
    train_pools = _resolve_train_pools(corpus, train)
    test = _deduplicate(map(normalize_condition, test or corpus.list_conditions("test")))
    pooled_conditions = _deduplicate(name for pool in train_pools.values() for name in pool)
    speakers = _select_speakers(corpus, pooled_conditions, test, speakers)

    counter = ProgressCounter(progress, len(speakers) * len(train_pools) * (1 + len(test)))
    counter.advance(0)

    models: dict[str, list[list[GaussianMixture]]] = {name: [] for name in train_pools}
    for speaker in speakers:
        utterances_by_condition = {
            name: list(corpus.load_utterances("train", name, speaker)) for name in pooled_conditions
        }
        for name, pool in train_pools.items():
            utterances = [each for condition in pool for each in utterances_by_condition[condition]]
            batches = _create_case_batches(utterances, frame_fraction)
            try:
                models[name].append(_train_case_models(batches, n_components, n_iterations))
            except ValueError as error:
                raise ValueError(f"training {speaker} on {name}: {error}") from error
            counter.advance()

    utterance_counts = np.zeros(len(test), np.intp)
    correct_counts = np.zeros((len(train_pools), len(test), len(CASES)))
    for (test_index, condition), (label, speaker) in product(enumerate(test), enumerate(speakers)):
        utterances = list(corpus.load_utterances("test", condition, speaker))
        utterance_counts[test_index] += len(utterances)
        batches = _create_case_batches(utterances, frame_fraction) if utterances else []
        for train_index, name in enumerate(train_pools):
            if batches:
                predictions = _predict_speakers(models[name], batches)
                correct_counts[train_index, test_index] += (predictions == label).sum(axis=1)
            counter.advance()
    return SpeakerStudy(
        speakers=speakers,
        train_conditions=tuple(train_pools),
        test_conditions=test,
        n_components=n_components,
        n_iterations=n_iterations,
        frame_fraction=frame_fraction,
        utterance_counts=utterance_counts,
        accuracy=correct_counts / utterance_counts[:, None],
    )


def _resolve_train_pools(
    corpus: SpeakerCorpus, requested: Sequence[str] | None
) -> dict[str, list[str]]:
    """Map each requested training condition to the conditions of `corpus` that it pools."""
    if not requested:
        available = corpus.list_conditions("train")
        requested = [*available, MULTI_CONDITION] if len(available) > 1 else available
    names = (name if name == MULTI_CONDITION else normalize_condition(name) for name in requested)
    return {
        name: corpus.list_conditions("train") if name == MULTI_CONDITION else [name]
        for name in names
    }


def _deduplicate(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _select_speakers(
    corpus: SpeakerCorpus,
    train_conditions: Sequence[str],
    test_conditions: Sequence[str],
    requested: Sequence[str] | None,
) -> tuple[str, ...]:
    """Return the sorted speakers, and check before training that every condition has their data."""
    train_speakers = {name: set(corpus.list_speakers("train", name)) for name in train_conditions}
    test_speakers = {name: set(corpus.list_speakers("test", name)) for name in test_conditions}
    speakers = set(requested or set().union(*train_speakers.values(), *test_speakers.values()))
    for condition, available in train_speakers.items():
        if missing := speakers - available:
            raise ValueError(
                f"speaker {min(missing)} has no training data in condition {condition}, "
                f"whose speakers range from {min(available)} to {max(available)}"
            )
    for condition, available in test_speakers.items():
        if not speakers & available:
            raise ValueError(f"no selected speaker has test data in condition {condition}")
    if len(speakers) < 2:
        raise ValueError(f"the study needs at least 2 speakers, got {len(speakers)}")
    return tuple(sorted(speakers))


def _create_case_batches(
    utterances: Sequence[ToolboxUtterance], frame_fraction: float
) -> list[_FrameBatch]:
    """Return the frames that each of the four `CASES` decodes."""
    mix, ssep, ssep_uncrt, covariances = zip(*utterances, strict=True)
    noisy = _create_batch(mix, frame_fraction)
    enhanced = _create_batch(ssep, frame_fraction)
    uncertain = _create_batch(ssep_uncrt, frame_fraction, covariances)
    return [noisy, enhanced, uncertain, uncertain]


def _create_batch(
    features: Sequence[Floats], frame_fraction: float, covariances: Sequence[Floats] = ()
) -> _FrameBatch:
    """Concatenate the frames of highest energy (c0) of each utterance, and drop c0."""
    masks = [
        mfccs[:, 0] >= np.sort(mfccs[:, 0])[-math.ceil(frame_fraction * len(mfccs))]
        for mfccs in features
    ]
    frames = [mfccs[mask, 1:] for mfccs, mask in zip(features, masks, strict=True)]
    errors = [matrices[mask, 1:, 1:] for matrices, mask in zip(covariances, masks, strict=False)]
    return _FrameBatch(
        features=np.concatenate(frames),
        error_covariances=np.concatenate(errors) if errors else None,
        start_indices=np.cumsum([0, *map(len, frames[:-1])]),
    )


def _train_case_models(
    batches: Sequence[_FrameBatch], n_components: int, n_iterations: int
) -> list[GaussianMixture]:
    """Fit one speaker's mixture for each of the four `CASES`. Cases with equal data share one."""

    def fit_mixture(features: Floats, error_covariances: Floats | None = None) -> GaussianMixture:
        reg_covar = _RELATIVE_REG_COVAR * np.median(features.var(axis=0))
        mixture = GaussianMixture(
            n_components, covariance_type="diag", max_iter=n_iterations, tol=0, reg_covar=reg_covar
        )
        return mixture.fit(features, error_covariance=error_covariances)

    noisy, enhanced, uncertain, _ = batches
    models = [fit_mixture(noisy.features)]
    for previous, batch in pairwise([noisy, enhanced, uncertain]):
        is_unchanged = np.array_equal(batch.features, previous.features)
        models.append(models[-1] if is_unchanged else fit_mixture(batch.features))
    if np.any(uncertain.error_covariances):
        return [*models, fit_mixture(uncertain.features, uncertain.error_covariances)]
    return [*models, models[-1]]


def _predict_speakers(
    models: Sequence[Sequence[GaussianMixture]], batches: Sequence[_FrameBatch]
) -> Indices:
    """Return the index of the maximum-likelihood speaker, of shape (n_cases, n_utterances)."""
    log_likelihoods = np.empty((len(models), len(batches), len(batches[0].start_indices)))
    datasets = [
        create_dataset(batch.features, batch.error_covariances).validate_values()
        for batch in batches
    ]
    for case_models, scores in zip(models, log_likelihoods, strict=True):
        for case, (model, batch) in enumerate(zip(case_models, batches, strict=True)):
            if case and model is case_models[case - 1] and batch is batches[case - 1]:
                scores[case] = scores[case - 1]
            else:
                parameters = model._get_parameters()
                scores[case] = score_sequences(datasets[case], parameters, batch.start_indices)
    predictions: Indices = log_likelihoods.argmax(axis=0)
    return predictions
