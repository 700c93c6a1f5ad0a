"""Wrappers of the compiled E-step kernels: argument checks, blocking and accumulator layout."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mmcore import _native
from mmcore._types import Array, Floats, Indices
from mmcore.mixture.buffers import check_buffer
from mmcore.mixture.data.dataset import Dataset, OutputSpec, broadcast_rows
from mmcore.mixture.parameters import MixtureParameters, as_matrices, get_diagonals
from mmcore.mixture.statistics import SufficientStatistics, recenter_statistics

# A responsibility below this fraction of its component's weight is pruned from the moments. The
# pruned total is then about this fraction of the component's count.
PRUNING_THRESHOLDS: dict[type, float] = {np.float64: 1e-12, np.float32: 1e-7}
MIN_FLOAT32_PRODUCTS = 3e6  # below this many products, float32 saves less than its checks cost
RECOMPUTE_RATIO = 4  # at most one in this many components is recomputed after a float32 step
MAX_RECOMPUTE_ROWS = 2**19  # bounds the per-row outputs that this needs
TILE_ROW_MULTIPLE = 96  # a whole number of micropanels on every CPU target
TILE_BYTES = 2**19  # half of an L2 cache

_EMPTY = np.empty(0)


@dataclass(slots=True)
class EStepOptions:
    """The sums that a kernel accumulates, and the per-row output buffers that it fills."""

    compute_moments: bool = False
    full_moments: bool = False  # second moments are (k, d, d), not (k, d)
    include_outer_products: bool = True  # if False, an uncertain kernel's second sum omits a a'
    hard_assignment: bool = False  # the most probable component gets responsibility 1
    log_densities: Floats | None = None
    responsibilities: Floats | None = None
    labels: Indices | None = None
    posterior_means: Floats | None = None
    posterior_covariances: Floats | None = None


class KernelArguments(NamedTuple):
    """The arguments that all E-step kernels take besides `EStepOptions`."""

    values: Array
    sample_weight: Array | None
    error_covariance: Array | None
    projection: Array | None
    mixture_weights: Floats
    log_determinants: Floats | None
    responsibility_threshold: float
    accumulators: Floats
    row_stride: int
    n_features: int
    block_rows: int
    n_threads: int


@lru_cache(maxsize=64)
def get_output_specs(n_components: int, n_features: int) -> dict[str, OutputSpec]:
    """Return the shape and dtype of one row of each output buffer of `EStepOptions`."""
    return {
        "log_densities": ((), np.float64),
        "responsibilities": ((n_components,), np.float64),
        "labels": ((), np.intp),
        "posterior_means": ((n_features,), np.float64),
        "posterior_covariances": ((n_features, n_features), np.float64),
    }


def check_kernel_inputs(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions, *, is_projected: bool
) -> None:
    """Raise ValueError unless every buffer matches `parameters` in shape, dtype and layout.

    The kernels don't check bounds, so each wrapper calls this first. `is_projected` is whether
    the kernel applies `dataset.projection`.
    """
    n_rows, n_observed = dataset.check_buffers()
    means, covariances = parameters.means, parameters.covariances
    shape = means.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"means must have shape (n_components, n_features), not {shape}")
    k, d = shape
    check_buffer(parameters.weights, "weights", (k,))
    check_buffer(means, "means", shape)
    check_buffer(covariances, "covariances", (k, d, d) if covariances.ndim == 3 else shape)
    n_features = dataset.n_features if is_projected else n_observed
    if n_features != d:
        name = "projection" if is_projected else "X"
        raise ValueError(f"{name} has {n_features} features, but the means have {d}")
    if (
        options.log_densities is None
        and options.responsibilities is None
        and options.labels is None
        and options.posterior_means is None
        and options.posterior_covariances is None
    ):
        return
    for name, (row_shape, dtype) in get_output_specs(k, d).items():
        if (output := getattr(options, name)) is not None:
            check_buffer(output, name, (n_rows, *row_shape), np.dtype(dtype))
            if not output.flags.writeable:
                raise ValueError(f"{name} must be writeable")
    has_posteriors = options.posterior_means is not None
    if has_posteriors != (options.posterior_covariances is not None):
        raise ValueError("posterior_means and posterior_covariances must be requested together")
    if has_posteriors and options.compute_moments:  # the kernel uses one workspace for both
        raise ValueError("posterior_means can't be combined with compute_moments")


def run_exact_e_step(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> SufficientStatistics:
    """Run the kernel for exact rows, which ignores errors and sums moments about the means.

    The log-likelihood is not finite if any value is missing or infinite.
    """
    check_exact_inputs(dataset, parameters, options)
    if (
        dataset.values.itemsize == 4
        and dataset.weights is None
        and len(dataset) * parameters.covariances.size > MIN_FLOAT32_PRODUCTS
        and _is_float32_accurate(parameters)
    ):
        statistics = _run_float32_e_step(dataset, parameters, options)
        if statistics is not None:
            return statistics
    return _call_exact_kernel(dataset, parameters, options, np.float64)


def run_incomplete_e_step(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> SufficientStatistics:
    """Run the exact kernel on validated rows with missing values, for full covariances.

    The sums are the expected moments about the means. Their rounding error is proportional to
    `compute_variance_inflation`.
    """
    check_exact_inputs(dataset, parameters, options)
    d = parameters.means.shape[1]
    if not parameters.is_full or d < 2 or options.compute_moments > options.full_moments:
        raise ValueError("covariances and moments must be matrices of at least 2 features")
    lane_count = _native.exact.LANE_COUNT
    stacked = np.concatenate([parameters.compute_precisions(), parameters.means[:, None]], axis=1)
    groups = pad_to_multiple(stacked, lane_count).reshape(-1, lane_count, (d + 1) * d)
    return _call_exact_kernel(
        dataset, parameters, options, np.float64, np.ascontiguousarray(groups.mT)
    )


def compute_variance_inflation(parameters: MixtureParameters) -> float:
    """Return the largest ratio of a feature's variance to its variance given the others."""
    with np.errstate(over="ignore"):
        return float((parameters.variances * _compute_precision_diagonals(parameters)).max())


def pad_to_multiple(array: Floats, multiple: int) -> Floats:
    """Return `array` with its last row repeated until `multiple` divides its length."""
    return array.take(np.arange(-(-len(array) // multiple) * multiple), axis=0, mode="clip")


def run_uncertain_e_step(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> SufficientStatistics:
    """Run the general kernel, for validated rows with errors, missing values or a projection.

    With T = S + U and a = inv(T) (y - m), the sums are of a and of a a' - inv(T).
    """
    check_kernel_inputs(dataset, parameters, options, is_projected=dataset.projection is not None)
    (k, d), bordered_size = parameters.means.shape, dataset.values.shape[1] + 1
    bordered_covariances = np.zeros((k, d + 1, d + 1))
    bordered_covariances[:, :d, :d] = as_matrices(parameters.covariances)
    bordered_covariances[:, d, :d] = bordered_covariances[:, :d, d] = parameters.means
    row_cost = k * (max(bordered_size, d) ** 3 + 60)
    arguments = create_arguments(dataset, parameters, options, d, row_cost, 128)
    zeros = np.zeros((bordered_size, bordered_size))
    _native.uncertain.run_e_step(options, arguments, bordered_covariances, zeros)
    return _unpack_accumulators(arguments, options)


def run_elementwise_e_step(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> SufficientStatistics:
    """Compute the sums of `run_uncertain_e_step` where all matrices are diagonal."""
    check_kernel_inputs(dataset, parameters, options, is_projected=False)
    k, d = parameters.means.shape
    check_buffer(parameters.covariances, "covariances", (k, d))
    arguments = create_arguments(
        dataset, parameters, options, d, k * (8 * d + 40), TILE_ROW_MULTIPLE
    )
    _native.elementwise.run_e_step(options, arguments, parameters.means, parameters.covariances)
    return _unpack_accumulators(arguments, options)


def check_exact_inputs(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> None:
    """Apply `check_kernel_inputs`, and check the inverse Cholesky factors too."""
    check_kernel_inputs(dataset, parameters, options, is_projected=False)
    inverse_factors, log_determinants = parameters.inverse_cholesky
    check_buffer(inverse_factors, "inverse_factors", parameters.covariances.shape)
    check_buffer(log_determinants, "log_determinants", parameters.weights.shape)


def _call_exact_kernel(
    dataset: Dataset,
    parameters: MixtureParameters,
    options: EStepOptions,
    dtype: type,
    grouped_precisions: Floats | None = None,
) -> SufficientStatistics:
    kernel = _native.exact if dtype is np.float64 else _native.exact_float32
    means, (inverse_factors, log_determinants) = parameters.means, parameters.inverse_cholesky
    k, d = means.shape
    row_stride = -(-d // kernel.ROW_STRIDE_MULTIPLE) * kernel.ROW_STRIDE_MULTIPLE
    row_cost = (
        k * (30 + d * (d if inverse_factors.ndim == 3 or options.full_moments else 4)) + 8 * d
    )
    row_multiple = 4 * TILE_ROW_MULTIPLE
    arguments = create_arguments(
        dataset, parameters, options, row_stride, row_cost, row_multiple, log_determinants, dtype
    )
    tile_rows = _compute_tile_rows(k, d)
    if inverse_factors.ndim == 2:
        inverse_factors = inverse_factors[:, :, None]
    if grouped_precisions is not None:  # the workspace holds up to k * d values per row
        tile_rows = min(tile_rows, max(1, 2 * TILE_BYTES // (k * d)))
    if dtype is np.float64:
        kernel.run_e_step(
            options, arguments, tile_rows, means, inverse_factors, None, grouped_precisions
        )
        return _unpack_accumulators(arguments, options)

    rounded_means = means.astype(np.float32)
    rounding_errors = means - rounded_means
    if parameters.is_full:
        rounding_corrections = np.vecdot(inverse_factors, rounding_errors[:, None])
    else:
        rounding_corrections = inverse_factors[..., 0] * rounding_errors
    float32_arrays = (array.astype(np.float32) for array in (inverse_factors, rounding_corrections))
    kernel.run_e_step(options, arguments, 2 * tile_rows, rounded_means, *float32_arrays, None)
    statistics = _unpack_accumulators(arguments, options)
    if options.compute_moments:
        return recenter_statistics(statistics, rounding_errors)
    return statistics


def _compute_precision_diagonals(parameters: MixtureParameters) -> Floats:
    k, d = parameters.means.shape
    inverse_factors = parameters.inverse_cholesky[0].reshape(k, -1, d)
    diagonals: Floats = np.einsum("kij,kij->kj", inverse_factors, inverse_factors)
    return diagonals


def _is_float32_accurate(parameters: MixtureParameters) -> bool:
    """Return whether the model's range and conditioning leave float32 four significant digits."""
    variances = parameters.variances
    precisions = _compute_precision_diagonals(parameters)
    with np.errstate(over="ignore"):
        variances = np.maximum(variances, 1e-16 * parameters.means**2)
        is_in_range = variances.max() < 1e20 and precisions.max() < 1e20
        return bool(is_in_range and (variances * precisions).max() < 300)


def _run_float32_e_step(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions
) -> SufficientStatistics | None:
    """Return the float32 kernel's sums, or None if the whole step must be repeated in float64.

    Where a few components' moments suffer cancellation, only those are recomputed. A large mixture
    often has a component that holds a single row.
    """
    k, n_rows = len(parameters.weights), len(dataset)
    can_recompute = (
        options.compute_moments and k >= RECOMPUTE_RATIO and n_rows <= MAX_RECOMPUTE_ROWS
    )
    if can_recompute and options.hard_assignment and options.labels is None:
        options = replace(options, labels=np.empty(n_rows, np.intp))
    elif can_recompute and options.log_densities is None:
        options = replace(options, log_densities=np.empty(n_rows))
    statistics = _call_exact_kernel(dataset, parameters, options, np.float32)
    if not math.isfinite(statistics.log_likelihood):
        return None
    if not options.compute_moments or not len(components := _find_cancellation(statistics)):
        return statistics
    if not can_recompute or RECOMPUTE_RATIO * len(components) > k:
        return None
    recomputed = _recompute_components(dataset, parameters, options, components)
    # The counts differ if a far outlier's float32 log density is inaccurate.
    if not np.allclose(recomputed.counts, statistics.counts[components], rtol=1e-4, atol=1e-4):
        return None
    for sums, component_sums in zip(statistics[1:], recomputed[1:], strict=True):
        sums[components] = component_sums
    return statistics


@np.errstate(over="ignore", under="ignore")
def _recompute_components(
    dataset: Dataset, parameters: MixtureParameters, options: EStepOptions, components: Indices
) -> SufficientStatistics:
    """Return float64 moments of `components`, given the whole mixture's outputs in `options`."""
    subset = MixtureParameters(
        parameters.weights[components],
        parameters.means[components],
        parameters.covariances[components],
    )
    # Each row is weighted by the subset's total responsibility.
    if options.hard_assignment:
        assert options.labels is not None
        weights = np.isin(options.labels, components).astype(np.float64)
    else:
        assert options.log_densities is not None
        log_densities = np.empty(len(dataset))
        _call_exact_kernel(dataset, subset, EStepOptions(log_densities=log_densities), np.float64)
        weights = np.exp(log_densities - options.log_densities)
        weights[weights < PRUNING_THRESHOLDS[np.float64] * subset.weights.min()] = 0
    subset_options = EStepOptions(
        compute_moments=True,
        full_moments=options.full_moments,
        hard_assignment=options.hard_assignment,
    )
    return _call_exact_kernel(replace(dataset, weights=weights), subset, subset_options, np.float64)


def _find_cancellation(statistics: SufficientStatistics) -> Indices:
    """Return the components whose mean shift is so large that a variance suffers cancellation."""
    _, counts, first_order, second_order = statistics
    limits = 0.99 * counts[:, None] * get_diagonals(second_order)
    return np.flatnonzero((first_order * first_order > limits).any(axis=1))


@lru_cache(maxsize=64)
def _compute_tile_rows(n_components: int, n_features: int) -> int:
    """Return the number of float64 rows in a tile, whose workspace should fit in `TILE_BYTES`."""
    values_per_row = n_components + 2 * n_features
    max_multiple = 4 if values_per_row <= 16 else 2
    multiple = TILE_BYTES // (TILE_ROW_MULTIPLE * 8 * values_per_row)
    return TILE_ROW_MULTIPLE * max(1, min(multiple, max_multiple))


@lru_cache(maxsize=64)
def _compute_block_rows(n_rows: int, row_cost: int, row_multiple: int) -> int:
    """Return the number of rows in a parallel block, given `row_cost` multiplications per row.

    A block amortizes its scheduling overhead, is short enough for a prompt KeyboardInterrupt, and
    is otherwise small enough to give some hundreds of blocks. Its size is independent of the
    thread count, and so the result is too.
    """
    target_rows = max(
        400_000 // row_cost, min(n_rows // 512, 8192), min(n_rows // 128, 1536), row_multiple
    )
    block_rows = target_rows // row_multiple * row_multiple
    if block_rows * row_cost > 1e9:
        return max(10**9 // row_cost // (row_multiple // 4), 1) * (row_multiple // 4)
    return block_rows


def create_arguments(
    dataset: Dataset,
    parameters: MixtureParameters,
    options: EStepOptions,
    row_stride: int,
    row_cost: int,
    row_multiple: int,
    log_determinants: Floats | None = None,
    dtype: type = np.float64,
) -> KernelArguments:
    """Allocate the accumulators, and choose the block size and the thread count.

    The accumulators hold the log-likelihood and then, for each component, rows of `row_stride`
    elements: the count, the first moment and the second moment. Only the exact kernel takes
    `log_determinants`.
    """
    n_rows = len(dataset.values)
    k, d = parameters.means.shape
    n_moment_rows = 0
    if options.compute_moments:
        n_moment_rows = 2 + (row_stride if options.full_moments else 1)
    is_exact = log_determinants is not None
    return KernelArguments(
        dataset.values[:, :, None],
        None if dataset.weights is None else dataset.weights[:, None, None],
        None if is_exact else broadcast_rows(dataset.errors, n_rows),
        None if is_exact else broadcast_rows(dataset.projection, n_rows),
        parameters.weights,
        log_determinants,
        0 if options.responsibilities is not None else PRUNING_THRESHOLDS[dtype],
        np.zeros(1 + k * n_moment_rows * row_stride),
        row_stride,
        d,
        _compute_block_rows(n_rows, row_cost, row_multiple),
        _native.get_thread_count(dataset.n_threads) if n_rows * row_cost > 1e6 else 1,
    )


def _unpack_accumulators(arguments: KernelArguments, options: EStepOptions) -> SufficientStatistics:
    accumulators, d, row_stride = arguments.accumulators, arguments.n_features, arguments.row_stride
    log_likelihood = accumulators.item(0)
    if not options.compute_moments:
        return SufficientStatistics(log_likelihood, _EMPTY, _EMPTY, _EMPTY)
    k = len(arguments.mixture_weights)
    sums = accumulators[1:].reshape(k, -1, row_stride)
    if options.full_moments:
        second_order = sums.reshape(k, -1).take(_compute_symmetric_indices(d, row_stride), axis=1)
    else:
        second_order = sums[:, 2, :d]
    return SufficientStatistics(log_likelihood, sums[:, 0, 0], sums[:, 1, :d], second_order)


@lru_cache(maxsize=8)
def _compute_symmetric_indices(n_features: int, row_stride: int) -> Indices:
    """Return the flat indices that expand a component's lower-triangular second moment."""
    rows, columns = np.indices((n_features, n_features))
    return np.asarray((2 + np.maximum(rows, columns)) * row_stride + np.minimum(rows, columns))
