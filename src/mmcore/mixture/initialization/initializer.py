"""Initial parameters, from the hard assignment of a subsample to k-means centroids."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Floats, Indices
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import (
    accumulate_hard_statistics,
    compute_log_likelihood,
    score_rows,
)
from mmcore.mixture.initialization.kmeans import (
    compute_random_centroids,
    compute_vq_centroids,
    run_bisecting_kmeans,
)
from mmcore.mixture.initialization.scaling import ScaledSubsample, generate_scalings
from mmcore.mixture.initialization.subsample import LazySubsample, Subsample, draw_subsample
from mmcore.mixture.m_step.update import MStep
from mmcore.mixture.parameters import MixtureParameters, as_matrices
from mmcore.mixture.statistics import SufficientStatistics

INIT_METHODS = ("vq", "kmeans", "k-means++", "random", "random_from_data")


@dataclass(frozen=True)
class Initializer:
    """Computes the initializations of one fit. It subsamples the dataset on first use."""

    dataset: Dataset
    lazy_subsample: LazySubsample  # for the feature scales and the variance floor
    m_step: MStep
    n_components: int
    ignored_features: Indices | None = None  # by k-means
    error_quantile: float = 0.5  # of the error variances; a tenth of it bounds initial variances
    max_sample_size: int = 2**31

    @cached_property
    def kmeans_subsample(self) -> Subsample:
        """The subsample on which k-means runs."""
        # A bounded fraction of the rows, so that initialization costs about one EM iteration.
        k, d = self.n_components, self.dataset.n_features
        sample_size = max(self.dataset.summary.effective_row_count // 16, min(4096, 2**17 // d))
        sample_size = max(int(min(sample_size, 2**21 // d, max(2**14, 256 * k))), 32 * k, 1024)
        subsample = self.lazy_subsample.scale_subsample
        sample_size = min(sample_size, self.max_sample_size)
        if not subsample.has_all_rows and sample_size != self.lazy_subsample.sample_size:
            subsample = draw_subsample(self.dataset, sample_size)
        if subsample.unobserved_features:
            raise ValueError(
                f"features {list(subsample.unobserved_features)} are missing from all or nearly "
                "all rows: remove them, or pass weights_init, means_init and covariances_init"
            )
        return subsample

    @cached_property
    def scalings(self) -> list[ScaledSubsample]:
        """The candidate scalings of `kmeans_subsample`."""
        robust_scales = self.lazy_subsample.scale_subsample.estimate_robust_scales()
        return list(
            generate_scalings(
                self.kmeans_subsample, robust_scales, self.n_components, self.ignored_features
            )
        )

    def initialize_by_vq(self) -> MixtureParameters:
        """Return the deterministic "vq" initialization."""
        return self._select_best_initialization(
            lambda scaled: compute_vq_centroids(scaled, self.n_components)
        )

    def initialize_by_bisection(self) -> MixtureParameters:
        """Return the clusters of bisecting k-means alone, on the first scaling."""
        scaled = self.scalings[0]
        centroids, _ = run_bisecting_kmeans(scaled.points, scaled.weights, self.n_components)
        return self.estimate_cluster_parameters(scaled, centroids)

    def initialize_randomly(self, method: str, rng: np.random.Generator) -> MixtureParameters:
        """Return an initialization by one of the other `INIT_METHODS`."""
        return self._select_best_initialization(
            lambda scaled: compute_random_centroids(scaled, method, self.n_components, rng)
        )

    def initialize_from_means(self, means: Floats) -> MixtureParameters:
        """Return `means`, with the weights and covariances of the points nearest to each."""
        clusters = self._select_best_initialization(lambda scaled: scaled.scale_points(means))
        weights = np.maximum(clusters.weights, 0.01 / len(means))  # EM can't raise a weight of 0
        return MixtureParameters(weights / weights.sum(), means, clusters.covariances)

    def resplit_overlapping_pair(self, parameters: MixtureParameters) -> MixtureParameters | None:
        """Return an initialization that bisects the closest two components, if they overlap."""
        means, variances = parameters.means, parameters.variances
        squared_distances = np.array(
            [
                np.sum((means - mean) ** 2 / (variances + variance), axis=1)
                for mean, variance in zip(means, variances, strict=True)
            ]
        )
        np.fill_diagonal(squared_distances, np.inf)
        if squared_distances.min() > 2 or self.lazy_subsample.scale_subsample.unobserved_features:
            return None
        overlapping_pair = list(divmod(int(squared_distances.argmin()), len(means)))
        (labels,) = score_rows(self.kmeans_subsample.dataset, parameters, "labels")
        is_member = np.isin(labels, overlapping_pair)

        def compute_centroids(scaled: ScaledSubsample) -> Floats:
            centroids = scaled.scale_points(means)
            points, weights = scaled.points[is_member], scaled.weights[is_member]
            centroids[overlapping_pair] = run_bisecting_kmeans(points, weights, 2)[0]
            return centroids

        return self._select_best_initialization(compute_centroids) if is_member.any() else None

    def _select_best_initialization(
        self, compute_centroids: Callable[[ScaledSubsample], Floats]
    ) -> MixtureParameters:
        """Cluster each scaling, and return the parameters that maximize the likelihood."""
        candidates = [
            self.estimate_cluster_parameters(scaled, compute_centroids(scaled))
            for scaled in self.scalings
        ]
        if len(candidates) == 1:
            return candidates[0]
        dataset = self.kmeans_subsample.dataset
        log_likelihoods = np.array([compute_log_likelihood(dataset, each) for each in candidates])
        tolerance = (
            1e-6 * self.kmeans_subsample.weights.sum()
        )  # so that rounding error breaks no tie
        return candidates[np.argmax(log_likelihoods > log_likelihoods.max() - tolerance)]

    @cached_property
    def initial_m_step(self) -> MStep:
        """The M step for hard clusters, whose floor is at least a tenth of the errors."""
        # EM needs very many iterations to raise a variance that starts far below the errors.
        floor = np.maximum(
            self.lazy_subsample.compute_variance_floor(),
            0.1 * self.lazy_subsample.scale_subsample.compute_error_quantiles(self.error_quantile),
        )
        return MStep(self.m_step.covariance_type, lambda: floor, reg_covar=self.m_step.reg_covar)

    def estimate_cluster_parameters(
        self, scaled: ScaledSubsample, centroids: Floats
    ) -> MixtureParameters:
        """Return each centroid's cluster as a component. Any further components are empty."""
        m_step, k, scales = self.initial_m_step, self.n_components, scaled.scales
        if len(centroids) < k:
            centroids = np.pad(centroids, [(0, k - len(centroids)), (0, 0)], "edge")
        is_full = m_step.covariance_type in ("full", "tied")
        _, counts, first_order, second_order = accumulate_hard_statistics(
            scaled.dataset, centroids, full_moments=is_full
        )
        second_order = second_order * (scales[:, None] * scales if is_full else scales**2)
        statistics = SufficientStatistics(0, counts, first_order * scales, second_order)
        fallback_variances = np.repeat(100 * scales[None] ** 2, k, axis=0)  # for empty clusters
        if m_step.covariance_type == "spherical":
            fallback_variances[:] = fallback_variances.mean()
        covariances = as_matrices(fallback_variances) if is_full else fallback_variances
        current = MixtureParameters(counts, scaled.origin + centroids * scales, covariances)
        return m_step.update(current, statistics).parameters
