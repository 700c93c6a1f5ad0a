"""Sufficient statistics, log-likelihoods and per-row scores of a dataset."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mmcore._types import Array, Floats
from mmcore.mixture.data.dataset import Dataset, OutputSpec
from mmcore.mixture.e_step.dispatch import NonFiniteDensityError as NonFiniteDensityError
from mmcore.mixture.e_step.dispatch import run_kernel, select_kernel
from mmcore.mixture.e_step.kernels import EStepOptions, get_output_specs, run_exact_e_step
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.statistics import SufficientStatistics, compute_mean_derivatives

_FULL_MOMENTS = EStepOptions(compute_moments=True, full_moments=True)
_DIAGONAL_MOMENTS = EStepOptions(compute_moments=True)


def accumulate_statistics(dataset: Dataset, parameters: MixtureParameters) -> SufficientStatistics:
    """Return the expected moments of a validated dataset's latent rows, about the means."""
    options = _FULL_MOMENTS if parameters.is_full else _DIAGONAL_MOMENTS
    kernel = select_kernel(dataset, parameters, options)
    sums = dataset.map_reduce(partial(run_kernel, kernel, parameters))
    return sums if kernel.convert_sums is None else kernel.convert_sums(sums)


def accumulate_mean_derivatives(
    dataset: Dataset, parameters: MixtureParameters
) -> SufficientStatistics:
    """Return the sums of inv(T) (y - m) and of inv(T), where T = S + U, over a validated dataset.

    They are the gradient and the Fisher information of the log-likelihood in the means. The
    second is (k, d) if both the model and the errors are diagonal, and otherwise (k, d, d).
    """
    if dataset.is_exact:
        sums = _accumulate_sums(dataset, parameters, _DIAGONAL_MOMENTS)
        precisions = parameters.compute_precisions()
        derivatives = compute_mean_derivatives(sums.counts, sums.first_order, precisions)
        return derivatives._replace(log_likelihood=sums.log_likelihood)
    has_error_matrices = dataset.errors is not None and dataset.errors.shape[2] > 1
    options = EStepOptions(
        compute_moments=True,
        full_moments=parameters.is_full or has_error_matrices or dataset.projection is not None,
        include_outer_products=False,
    )
    sums = _accumulate_sums(dataset, parameters, options)
    return sums._replace(second_order=-sums.second_order)


def accumulate_hard_statistics(
    dataset: Dataset, centroids: Floats, *, full_moments: bool
) -> SufficientStatistics:
    """Return the moments of a validated, exact dataset about each row's nearest centroid."""
    parameters = MixtureParameters(np.ones(len(centroids)), centroids, np.ones(centroids.shape))
    options = EStepOptions(compute_moments=True, full_moments=full_moments, hard_assignment=True)
    return _accumulate_sums(dataset, parameters, options)


def compute_log_likelihood(dataset: Dataset, parameters: MixtureParameters) -> float:
    """Return the weighted sum of the rows' log densities."""
    return dataset.map_reduce(partial(_score_chunk, parameters, EStepOptions())).log_likelihood


def score_rows(dataset: Dataset, parameters: MixtureParameters, *outputs: str) -> Sequence[Array]:
    """Return the per-row outputs of `EStepOptions` that `outputs` names."""
    all_specs = get_output_specs(*parameters.means.shape)
    specs = {name: all_specs[name] for name in outputs}
    return dataset.map_rows(partial(_compute_outputs, parameters, specs), list(specs.values()))


def score_sequences(
    dataset: Dataset, parameters: MixtureParameters, start_indices: Array
) -> Floats:
    """Return the log-likelihood of each sequence of rows, which begins at its start index."""
    (log_densities,) = score_rows(dataset, parameters, "log_densities")
    return np.add.reduceat(log_densities, start_indices)


def _accumulate_sums(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> SufficientStatistics:
    """Return the selected kernel's sums, without conversion to moments."""
    kernel = select_kernel(dataset, parameters, options)
    return dataset.map_reduce(partial(run_kernel, kernel, parameters))


def _compute_outputs(
    parameters: MixtureParameters, specs: dict[str, OutputSpec], chunk: Dataset
) -> list[Array]:
    outputs: dict[str, Any] = {
        name: np.empty((len(chunk), *shape), dtype) for name, (shape, dtype) in specs.items()
    }
    _score_chunk(parameters, EStepOptions(**outputs), chunk)
    return list(outputs.values())


def _score_chunk(
    parameters: MixtureParameters, options: EStepOptions, chunk: Dataset
) -> SufficientStatistics:
    """Score a chunk, and validate it only if that is necessary."""
    may_be_exact = chunk.errors is None and chunk.projection is None
    if chunk.cached_summary is None and may_be_exact and options.posterior_means is None:
        # Most data is complete, and a missing or infinite value makes this result non-finite.
        sums = run_exact_e_step(chunk, parameters, options)
        if math.isfinite(sums.log_likelihood):
            return sums
    chunk = chunk.validate_values()
    return run_kernel(select_kernel(chunk, parameters, options), parameters, chunk)
