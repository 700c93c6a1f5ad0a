"""Training and decoding with and without uncertainty, on data whose true models are known."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import stdtrit

from mmcore._progress import ProgressCallback
from mmcore._types import Floats
from mmcore.metrics import Estimate
from mmcore.mixture import GaussianMixture
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.e_step.accumulate import score_sequences

N_CLASSES = 3
N_COMPONENTS = 4
N_TRAIN_SAMPLES = 300  # per class
N_TEST_SEQUENCES = 100  # per class
SEQUENCE_LENGTH = 10
# Conventional training on clean and on noisy samples, and uncertainty training on noisy ones.
TRAINING_METHODS = ("clean", "noisy", "uncertainty")
DECODING_METHODS = ("conventional", "uncertainty")

_PROJECTION_ANGLES = np.linspace(0, np.pi, 16, endpoint=False)
_PROJECTION_DIRECTIONS = np.array([np.cos(_PROJECTION_ANGLES), np.sin(_PROJECTION_ANGLES)])
_N_DISTANCE_SAMPLES = 2000


@dataclass(frozen=True)
class ConditionResult:
    """The result of one noise condition, as means and intervals over the replicates.

    Attributes
    ----------
    ratio_db : float
        The ratio of the feature variance to the mean noise variance.
    spread_db : float
        The standard deviation of the per-sample noise variances.
    accuracy : dict
        By training method and decoding method.
    distance : dict
        By training method: the sliced Wasserstein distance from the fitted to the true models.
    train_samples, models : dict
        By training method: the first replicate's training samples and mixture of each class.
        `models` also has the key "true".
    """

    ratio_db: float
    spread_db: float
    accuracy: dict[tuple[str, str], Estimate]
    distance: dict[str, Estimate]
    train_samples: dict[str, Floats]
    models: dict[str, list[GaussianMixture]]


@dataclass(frozen=True)
class SyntheticStudy:
    """The result of `run_synthetic_study`. `n_warnings` counts the warnings of all fits."""

    n_replicates: int
    n_warnings: int
    conditions: list[ConditionResult]


def run_synthetic_study(
    *,
    ratios_db: Sequence[float] = (-20, -10, 0, 10, 20),
    spreads_db: Sequence[float] = (0, 4, 8),
    n_replicates: int = 10,
    progress: ProgressCallback | None = None,
) -> SyntheticStudy:
    """Classify sequences from three 2-D mixtures under heteroscedastic noise.

    Each replicate has its own true models, samples and noise, from fixed seeds. Every condition
    scales the same noise, so the comparisons between conditions and methods are paired.

    Parameters
    ----------
    ratios_db, spreads_db : sequence of float
        As in `ConditionResult`. Every pair is a condition.
    n_replicates : int
        At least 2.
    progress : callable, optional
        Called with the completed and the total step counts.

    Returns
    -------
    SyntheticStudy
    """
    if n_replicates < 2:
        raise ValueError(
            f"n_replicates must be at least 2 for a confidence interval, got {n_replicates}"
        )
    grid = list(product(spreads_db, ratios_db))
    conditions = []
    # A component that collapses in heavy noise is part of the result, not a fault to act on.
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        replicates = [_SimulatedDataset(seed) for seed in range(n_replicates)]
        for spread_db, ratio_db in grid:
            conditions.append(_evaluate_condition(replicates, ratio_db, spread_db))
            if progress:
                progress(len(conditions), len(grid))
    return SyntheticStudy(n_replicates, len(caught_warnings), conditions)


class _SimulatedDataset:
    """One replicate: the true models, clean samples from them, and the fits to those samples."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng([seed, 0])
        self.noise_seed = [seed, 1]
        self.true_models = [_create_random_mixture(self.rng) for _ in range(N_CLASSES)]
        self.train_samples = np.array(
            [self.draw_samples(model, N_TRAIN_SAMPLES) for model in self.true_models]
        )
        self.test_samples = np.array(
            [
                self.draw_samples(model, N_TEST_SEQUENCES * SEQUENCE_LENGTH)
                for model in self.true_models
            ]
        )
        self.clean_models = [
            GaussianMixture(N_COMPONENTS).fit(samples) for samples in self.train_samples
        ]
        self.true_quantiles = [self.compute_quantiles(model) for model in self.true_models]

    def draw_samples(self, model: GaussianMixture, n_samples: int) -> Floats:
        """Return `n_samples` shuffled samples of `model`."""
        model.set_params(random_state=int(self.rng.integers(2**31)))
        return self.rng.permutation(model.sample(n_samples)[0])

    def compute_quantiles(self, model: GaussianMixture) -> Floats:
        """Return the empirical quantiles of `model` along each projection direction."""
        samples = model.set_params(random_state=0).sample(_N_DISTANCE_SAMPLES)[0]
        return np.sort(samples @ _PROJECTION_DIRECTIONS, axis=0)

    def compute_distance(self, models: Sequence[GaussianMixture]) -> float:
        """Return the sliced 2-Wasserstein distance to the true models, averaged over classes."""
        differences = (
            np.array([self.compute_quantiles(model) for model in models]) - self.true_quantiles
        )
        return float(np.sqrt(np.mean(differences**2, axis=(1, 2))).mean())


def _create_random_mixture(rng: np.random.Generator) -> GaussianMixture:
    factors = rng.normal(0, 0.3, (N_COMPONENTS, 2, 2))
    return GaussianMixture.from_parameters(
        rng.dirichlet(np.full(N_COMPONENTS, 10)),
        rng.normal(size=(N_COMPONENTS, 2)),
        factors @ factors.mT + 0.02 * np.eye(2),
    )


def _evaluate_condition(
    replicates: Sequence[_SimulatedDataset], ratio_db: float, spread_db: float
) -> ConditionResult:
    accuracy: dict[tuple[str, str], list[float]] = {
        method: [] for method in product(TRAINING_METHODS, DECODING_METHODS)
    }
    distance: dict[str, list[float]] = {training: [] for training in TRAINING_METHODS}
    # Reversed, so that the first replicate's samples and models remain as the example.
    for replicate in reversed(replicates):
        rng = np.random.default_rng(replicate.noise_seed)
        mean_variance = replicate.test_samples.var(axis=(0, 1)).mean() / 10 ** (ratio_db / 10)
        noisy_train, train_variances = _add_noise(
            replicate.train_samples, mean_variance, spread_db, rng
        )
        noisy_test, test_variances = _add_noise(
            replicate.test_samples.reshape(-1, 2), mean_variance, spread_db, rng
        )
        models = {
            "clean": replicate.clean_models,
            "noisy": [GaussianMixture(N_COMPONENTS).fit(samples) for samples in noisy_train],
            "uncertainty": [
                GaussianMixture(N_COMPONENTS).fit(samples, error_covariance=variances)
                for samples, variances in zip(noisy_train, train_variances, strict=True)
            ],
        }
        datasets = [
            create_dataset(noisy_test, variances).validate_values()
            for variances in (None, test_variances)
        ]
        for training, class_models in models.items():
            distance[training].append(replicate.compute_distance(class_models))
            for decoding, dataset in zip(DECODING_METHODS, datasets, strict=True):
                accuracy[training, decoding].append(_compute_accuracy(class_models, dataset))
    return ConditionResult(
        ratio_db=ratio_db,
        spread_db=spread_db,
        accuracy={method: _estimate_mean(values, 1) for method, values in accuracy.items()},
        distance={
            training: _estimate_mean(values, np.inf) for training, values in distance.items()
        },
        train_samples={
            "clean": replicate.train_samples,
            "noisy": noisy_train,
            "uncertainty": noisy_train,
        },
        models={"true": replicate.true_models, **models},
    )


def _add_noise(
    samples: Floats, mean_variance: float, spread_db: float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Add Gaussian noise of log-normal variance. Return the noisy samples and the variances."""
    sigma = spread_db * np.log(10) / 10
    relative_variances = rng.lognormal(-(sigma**2) / 2, sigma, (*samples.shape[:-1], 1))
    variances = mean_variance * relative_variances.repeat(2, -1)
    return rng.normal(samples, np.sqrt(variances)), variances


def _compute_accuracy(models: Sequence[GaussianMixture], dataset: Dataset) -> float:
    """Classify the test sequences of `dataset`, which are ordered by class."""
    start_indices = np.arange(0, len(dataset), SEQUENCE_LENGTH)
    scores = [score_sequences(dataset, model._get_parameters(), start_indices) for model in models]
    labels = np.repeat(np.arange(N_CLASSES), N_TEST_SEQUENCES)
    return float(np.mean(np.argmax(scores, axis=0) == labels))


def _estimate_mean(values: Sequence[float], upper_bound: float) -> Estimate:
    """Return the mean and its 95% Student's t interval, clipped to [0, `upper_bound`]."""
    mean, count = float(np.mean(values)), len(values)
    half_width = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(count))
    return Estimate(mean, max(mean - half_width, 0), min(mean + half_width, upper_bound))
