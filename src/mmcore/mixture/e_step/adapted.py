"""Scoring of several mixtures at once, which is faster where they share their covariances."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mmcore import _native
from mmcore._types import Array, Floats
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import score_sequences
from mmcore.mixture.e_step.kernels import (
    TILE_ROW_MULTIPLE,
    EStepOptions,
    check_exact_inputs,
    create_arguments,
    pad_to_multiple,
)
from mmcore.mixture.parameters import MixtureParameters

MIN_MIXTURES = 4
MAX_MIXTURES = 64  # in one kernel call
MIN_ROWS = 128  # fewer do not amortize the computation of the gradients
MIN_FEATURES = 8  # with fewer, the exponentials dominate, and those are not shared
MAX_RADIUS = 100.0  # in standard deviations; a score's rounding error grows with its square
BATCH_ROWS = 2**15


def score_mixtures(
    dataset: Dataset, mixtures: Sequence[MixtureParameters], start_indices: Array
) -> Floats:
    """Return the (n_sequences, n_mixtures) log-likelihoods of a validated dataset."""
    n_batches = -(-len(mixtures) // MAX_MIXTURES)
    scores = np.empty((len(start_indices), len(mixtures)))
    for indices in np.array_split(np.arange(len(mixtures)), n_batches):
        batch = [mixtures[index] for index in indices]
        batch_scores = None
        if _can_share_whitening(dataset, batch):
            batch_scores = _score_adapted_mixtures(dataset, batch, start_indices)
        if batch_scores is None:
            batch_scores = np.column_stack(
                [score_sequences(dataset, mixture, start_indices) for mixture in batch]
            )
        scores[:, indices] = batch_scores
    return scores


def _can_share_whitening(dataset: Dataset, mixtures: Sequence[MixtureParameters]) -> bool:
    return (
        dataset.is_exact
        and len(mixtures) >= MIN_MIXTURES
        and len(dataset) >= MIN_ROWS
        and dataset.n_features >= MIN_FEATURES
        and all(
            np.array_equal(other.covariances, mixtures[0].covariances) for other in mixtures[1:]
        )
    )


@np.errstate(all="ignore")
def _score_adapted_mixtures(
    dataset: Dataset, mixtures: Sequence[MixtureParameters], start_indices: Array
) -> Floats | None:
    """Return the scores, or None if the means are too far apart or a score is not finite."""
    lane_count = _native.adapted.LANE_COUNT
    means = pad_to_multiple(np.array([mixture.means for mixture in mixtures]), lane_count)
    weights = pad_to_multiple(np.array([mixture.weights for mixture in mixtures]), lane_count)
    centers = replace(mixtures[0], weights=np.ones(weights.shape[1]), means=means.mean(axis=0))
    inverse_factors = centers.inverse_cholesky[0]
    means -= centers.means
    shifts = np.ascontiguousarray(means.transpose(1, 2, 0))  # (k, d, n_mixtures)
    if centers.is_full:
        with _native.limit_blas_threads(max(shifts.shape[1:])):
            whitened = inverse_factors @ shifts
            gradients = inverse_factors.mT @ whitened
        squared_norms = np.einsum("kds,kds->ks", whitened, whitened)
    else:
        gradients = shifts * inverse_factors[:, :, None] ** 2
        squared_norms = np.einsum("kds,kds->ks", gradients, shifts)
    radii = np.sqrt(squared_norms.max(axis=1))
    if not radii.max() <= MAX_RADIUS:
        return None
    # The kernel subtracts these, so a weight of 0 needs a finite logarithm.
    constants = np.ascontiguousarray(np.maximum(np.log(weights.T), -1e300) - squared_norms / 2)
    score_chunk = partial(_score_chunk, centers, gradients, constants, radii)
    scores = np.zeros((len(start_indices), len(means)))
    for start in range(0, len(dataset), BATCH_ROWS):
        batch = Dataset(dataset.values[start : start + BATCH_ROWS], n_threads=dataset.n_threads)
        (log_densities,) = batch.map_rows(score_chunk, [((len(means),), np.float64)])
        first = np.searchsorted(start_indices, start, "right") - 1
        stop = np.searchsorted(start_indices, start + len(batch))
        batch_starts = np.maximum(start_indices[first:stop] - start, 0)
        scores[first:stop] += np.add.reduceat(log_densities, batch_starts)
    return scores[:, : len(mixtures)] if np.isfinite(scores).all() else None


def _score_chunk(
    centers: MixtureParameters, gradients: Floats, constants: Floats, radii: Floats, chunk: Dataset
) -> list[Array]:
    """Return the log density of each row under each mixture."""
    options = EStepOptions()
    check_exact_inputs(chunk, centers, options)
    k, d, n_mixtures = gradients.shape
    inverse_factors, log_determinants = centers.inverse_cholesky
    row_stride = -(-d // _native.adapted.LANE_COUNT) * _native.adapted.LANE_COUNT
    arguments = create_arguments(
        chunk, centers, options, row_stride, gradients.size, TILE_ROW_MULTIPLE, log_determinants
    )._replace(block_rows=2 * TILE_ROW_MULTIPLE)
    log_densities = np.empty((len(chunk), n_mixtures))
    _native.adapted.score_rows(
        options,
        arguments,
        centers.means,
        inverse_factors.reshape(k, d, -1),
        gradients,
        constants,
        radii,
        log_densities,
    )
    return [log_densities]
