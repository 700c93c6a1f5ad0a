"""Components for groups of outliers, which become clusters if the other rows can spare them."""

from dataclasses import replace

import numpy as np

from mmcore._types import Indices
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.subsets import take_rows
from mmcore.mixture.initialization.subsample import draw_subsample
from mmcore.mixture.m_step.prior import compute_reference_covariance
from mmcore.mixture.parameters import MixtureParameters, as_matrices
from mmcore.mixture.search import moves, outliers
from mmcore.mixture.settings import SETTINGS


def propose_outlier_components(
    dataset: Dataset, outlier_indices: Indices, parameters: MixtureParameters
) -> tuple[MixtureParameters, Indices] | None:
    """Return components for groups of the outliers and the indices of their rows, or None.

    A group is either as compact as the components of `parameters`, or all the outliers if they
    are more than `outliers.get_max_fraction` of the rows. `dataset` includes the outliers, and the
    returned weights are fractions of its rows.
    """
    summary, counts = dataset.summary, np.ones(len(outlier_indices))
    if summary.has_integer_weights and dataset.weights is not None:
        counts = np.asarray(dataset.weights[outlier_indices], np.float64)
    n_rows, min_rows = summary.effective_row_count, SETTINGS.min_compact_rows - 0.5
    if counts.sum() < min_rows:
        return None
    points = draw_subsample(take_rows(dataset, outlier_indices, None), len(counts)).points
    if counts.sum() > outliers.get_max_fraction(n_rows) * n_rows + 1e-9:
        mean = np.average(points, 0, counts)[None]
        variances = np.average((points - mean) ** 2, 0, counts)[None]
        covariances = as_matrices(variances) if parameters.is_full else variances
        covariances = covariances + compute_reference_covariance(parameters)
        return MixtureParameters(counts.sum()[None] / n_rows, mean, covariances), outlier_indices

    is_clustered = outliers.find_clustered_points(points, counts, parameters, min_rows)
    points, fractions = points[is_clustered], counts[is_clustered] / n_rows
    components = moves.seed_components(parameters, points, fractions, min_rows / n_rows)
    if components is None:
        return None
    normalized = replace(components, weights=components.weights / components.weights.sum())
    members = Dataset(points, n_threads=1).validate_values()
    distances, _ = outliers.compute_distances(members, normalized)
    is_member = distances < outliers.get_far_distance(dataset.n_features)
    return components, outlier_indices[is_clustered][is_member]
