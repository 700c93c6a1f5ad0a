"""Selection of the E-step kernel for a dataset, and its execution on one chunk."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from mmcore import _native
from mmcore._types import Array
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.kernels import (
    EStepOptions,
    compute_variance_inflation,
    run_elementwise_e_step,
    run_exact_e_step,
    run_incomplete_e_step,
    run_uncertain_e_step,
)
from mmcore.mixture.e_step.moments import convert_gradient_sums, deconvolve_moments
from mmcore.mixture.parameters import MixtureParameters, as_matrices, symmetrize_covariances
from mmcore.mixture.statistics import SufficientStatistics

# The limits within which missing values are handled with the precision matrices.
MIN_PRECISION_FEATURES = 5
MAX_MISSING_FRACTION = 0.45
MAX_VARIANCE_INFLATION = 1e6  # leaves about ten significant digits


class NonFiniteDensityError(ValueError):
    """A row has no finite density."""


class EStepKernel(NamedTuple):
    """A kernel wrapper with the arguments that it takes besides a chunk."""

    run: Callable[[Dataset, MixtureParameters, EStepOptions], SufficientStatistics]
    parameters: MixtureParameters
    options: EStepOptions
    # Converts the total over all chunks to moments of the latent rows. None if it already is.
    convert_sums: Callable[[SufficientStatistics], SufficientStatistics] | None = None


def select_kernel(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> EStepKernel:
    """Return the fastest kernel that computes `options` for a validated dataset."""
    needs_posteriors = options.posterior_means is not None
    if dataset.is_exact and not needs_posteriors:
        return EStepKernel(run_exact_e_step, parameters, options)

    errors, summary = dataset.errors, dataset.summary
    needs_general_kernel = needs_posteriors or dataset.projection is not None
    if not needs_general_kernel and options.include_outer_products:
        # Complete rows that share one error covariance are exact rows of a convolved mixture.
        if errors is not None and len(errors) == 1 < len(dataset) and not summary.n_missing:
            convolved = _convolve_parameters(parameters, errors)
            if options.compute_moments:
                options = EStepOptions(compute_moments=True, full_moments=convolved.is_full)
            deconvolve = partial(deconvolve_moments, parameters, convolved)
            return EStepKernel(run_exact_e_step, convolved, options, deconvolve)
        if errors is None and _should_use_precisions(dataset, parameters, options):
            return EStepKernel(run_incomplete_e_step, parameters, options)
        # Complete rows cost far less than incomplete ones, which repays copying if they are many.
        if (
            errors is None
            and options.compute_moments
            and parameters.is_full
            and parameters.covariances.size >= 100
            and 2 * summary.n_missing < summary.n_rows
        ):
            return EStepKernel(_run_split_e_step, parameters, options)

    has_matrices = parameters.is_full or (errors is not None and errors.shape[2] > 1)
    is_diagonal = not (needs_general_kernel or has_matrices or options.full_moments)
    run = run_elementwise_e_step if is_diagonal else run_uncertain_e_step
    return EStepKernel(run, parameters, options, partial(convert_gradient_sums, parameters))


def run_kernel(
    kernel: EStepKernel, parameters: MixtureParameters, chunk: Dataset
) -> SufficientStatistics:
    """Run the `kernel` that was selected for `parameters` on a validated chunk.

    Raises `NonFiniteDensityError`, with the row's index, if the log-likelihood is not finite.
    """
    sums = kernel.run(chunk, kernel.parameters, kernel.options)
    if math.isfinite(sums.log_likelihood):
        return sums
    log_densities = np.empty(len(chunk))
    kernel = select_kernel(chunk, parameters, EStepOptions(log_densities=log_densities))
    kernel.run(chunk, kernel.parameters, kernel.options)
    raise NonFiniteDensityError(
        f"row {chunk.row_offset + np.argmin(np.isfinite(log_densities))} has no finite density: "
        "its values are too large to square, or its errors and projection give it a singular "
        "covariance"
    )


def _should_use_precisions(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> bool:
    """Return whether `run_incomplete_e_step` is accurate, and faster than the general kernel."""
    k, d = parameters.means.shape
    if not parameters.is_full or d < MIN_PRECISION_FEATURES:
        return False
    if options.compute_moments and not options.full_moments:
        return False
    lane_utilization = k / (k + -k % _native.exact.LANE_COUNT)  # its lanes hold components
    missing_fraction = dataset.summary.n_missing / (dataset.summary.n_rows * d)
    return (
        missing_fraction < MAX_MISSING_FRACTION * math.sqrt(lane_utilization)
        and compute_variance_inflation(parameters) < MAX_VARIANCE_INFLATION
    )


def _run_split_e_step(
    chunk: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> SufficientStatistics:
    """Return moments from the exact kernel on complete rows and the general one on the rest."""

    def accumulate_subset(subset: Dataset) -> SufficientStatistics:
        if subset.is_exact:
            return run_exact_e_step(subset, parameters, options)
        sums = run_uncertain_e_step(subset, parameters, options)
        return (
            convert_gradient_sums(parameters, sums) if math.isfinite(sums.log_likelihood) else sums
        )

    return reduce(operator.add, map(accumulate_subset, chunk.split_complete_rows()))


def _convolve_parameters(parameters: MixtureParameters, errors: Array) -> MixtureParameters:
    """Return the mixture of the observed rows, given shared `errors` (1, d, d) or (1, d, 1)."""
    covariances = parameters.covariances
    errors = np.array(errors[:, :, 0] if errors.shape[2] == 1 else errors, np.float64)
    errors = symmetrize_covariances(errors)
    if errors.ndim != covariances.ndim:
        covariances, errors = as_matrices(covariances), as_matrices(errors)
    return replace(parameters, covariances=covariances + errors)
