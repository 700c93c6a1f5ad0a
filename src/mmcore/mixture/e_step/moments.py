"""Conversion of the sums over noisy rows to the expected moments of the latent rows.

With T = S + U and a = inv(T) (y - m), the *gradient sums* are of a and of a a' - inv(T).
"""

import numpy as np

from mmcore._native import limit_blas_threads
from mmcore._types import Floats
from mmcore.mixture.parameters import MixtureParameters, get_diagonals, symmetrize_covariances
from mmcore.mixture.statistics import SufficientStatistics


def convert_gradient_sums(
    parameters: MixtureParameters, gradient_sums: SufficientStatistics
) -> SufficientStatistics:
    """Return the expected moments of the latent rows about the means of `parameters`."""
    log_likelihood, counts, first_order, second_order = gradient_sums
    covariances = parameters.covariances
    correction = symmetrize_covariances(_compute_sandwich_products(covariances, second_order))
    return SufficientStatistics(
        log_likelihood,
        counts,
        _multiply_vectors(covariances, first_order),
        _scale_matrices(counts, covariances) + correction,
    )


def deconvolve_moments(
    parameters: MixtureParameters, convolved: MixtureParameters, moments: SufficientStatistics
) -> SufficientStatistics:
    """Return the latent rows' moments, from the observed rows' `moments` under `convolved`."""
    log_likelihood, counts, first_order, second_order = moments
    precisions = convolved.compute_precisions()
    first_order = _multiply_vectors(precisions, first_order)
    excess_scatter = second_order - _scale_matrices(counts, convolved.covariances)
    second_order = _compute_sandwich_products(precisions, excess_scatter)
    if not parameters.is_full:
        second_order = get_diagonals(second_order)
    gradient_sums = SufficientStatistics(log_likelihood, counts, first_order, second_order)
    return convert_gradient_sums(parameters, gradient_sums)


# Below, a stack of matrices is (k, d, d), or (k, d) if they are diagonal.


def _scale_matrices(scales: Floats, matrices: Floats) -> Floats:
    return matrices * (scales[:, None, None] if matrices.ndim == 3 else scales[:, None])


def _multiply_vectors(matrices: Floats, vectors: Floats) -> Floats:
    return np.vecdot(matrices, vectors[:, None]) if matrices.ndim == 3 else matrices * vectors


def _compute_sandwich_products(outer: Floats, inner: Floats) -> Floats:
    if outer.ndim == 2:
        return outer * inner * outer
    with limit_blas_threads(outer.shape[1]):
        return outer @ inner @ outer
