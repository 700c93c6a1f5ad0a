"""Input validation in one pass: counts missing values and finds the first invalid row."""

from libc.float cimport DBL_MAX, DBL_MIN
from libc.math cimport NAN

from common.parallel cimport run_blocks
from common.simd cimport (
    LANES,
    ceil_div,
    get_lane,
    load_float32,
    mask_less,
    prefetch,
    reduce_sum,
    select_less,
    splat,
    vec,
    vmax,
)
from common.strided_array cimport (
    ROW_PREFETCH_BYTES, StridedArray, gather_rows, init_strided_array, prefetch_rows
)
from linalg.ldl cimport compute_inverse_determinant
from mixture.e_step.context cimport EStepContext, get_data_pointer, load_sample_weights
from mixture.e_step.observed cimport (
    apply_mask, has_full_errors, load_bordered_errors, load_observed
)

include "linalg/ldl_dynamic.pxi"

# The relative tolerance of the symmetry and semi-definiteness checks. It admits float32 rounding.
cdef double TOLERANCE = 1e-5

ERROR_MESSAGES = (
    None,
    "error_covariance is not positive semi-definite",
    "error_covariance is not symmetric",
    "error_covariance contains NaN or an infinite covariance",
    "error_covariance contains a negative variance",
    "projection contains NaN or an infinite value",
    "X contains an infinite value",
)

cdef enum:
    INDEFINITE = 1
    ASYMMETRIC
    ERROR_NOT_FINITE
    NEGATIVE_VARIANCE
    PROJECTION_NOT_FINITE
    INFINITE_VALUE


cdef struct ValidationContext:
    EStepContext e_step
    const double* zeros
    Py_ssize_t* first_errors  # (n_blocks, 2): the first invalid row and its ERROR_MESSAGES index


cdef inline vec flag_less(vec a, vec b, int code, vec error_code) noexcept nogil:
    """Return `error_code`, raised to at least `code` in the lanes where a < b."""
    return vmax(error_code, select_less(a, b, splat(code), splat(0)))


cdef inline vec flag_not_finite(vec x, int code, vec error_code) noexcept nogil:
    return vmax(error_code, select_less(x * splat(0), splat(1), splat(0), splat(code)))


cdef vec validate_error_matrices(
    const ValidationContext* ctx, Py_ssize_t first_row, vec* scratch
) noexcept nogil:
    """Return per-lane codes for non-finite, asymmetric or indefinite error covariances."""
    cdef Py_ssize_t i, j, size = ctx.e_step.rows.shape[1] + 1
    cdef vec* error_covariances = scratch
    cdef vec* lower = error_covariances + size * size
    cdef vec* observed_mask = lower + size * size
    cdef vec asymmetry, squared_tolerance, error_code = splat(0)
    load_bordered_errors(&ctx.e_step, first_row, error_covariances, observed_mask, size)
    for i in range(size - 1):
        for j in range(i):
            asymmetry = apply_mask(
                gather_rows(&ctx.e_step.error_covariances, first_row, j, i),
                observed_mask[i] * observed_mask[j],
            )
            asymmetry -= error_covariances[j * size + i]
            squared_tolerance = (
                splat(TOLERANCE * TOLERANCE)
                * error_covariances[i * (size + 1)]
                * error_covariances[j * (size + 1)]
            )
            error_code = flag_not_finite(asymmetry, ERROR_NOT_FINITE, error_code)
            error_code = flag_less(squared_tolerance, asymmetry * asymmetry, ASYMMETRIC, error_code)
        error_covariances[i * (size + 1)] = (
            error_covariances[i * (size + 1)] * splat(1 + TOLERANCE) + splat(DBL_MIN)
        )
        error_covariances[i * size + size - 1] = splat(0)
    factorize_dynamic(
        error_covariances, ctx.zeros, observed_mask, lower, observed_mask + size, size
    )
    return flag_not_finite(
        compute_inverse_determinant(lower, observed_mask, size).mantissa, INDEFINITE, error_code
    )


cdef inline double sum_fourth_powers(vec squares) noexcept nogil:
    return reduce_sum(squares * squares)


cdef double scan_contiguous_rows(
    const StridedArray* rows, Py_ssize_t first_row, Py_ssize_t stop_row
) noexcept nogil:
    """Fast path: return an upper bound on the fourth power of the largest magnitude.

    Return NaN unless the rows are contiguous and finite.
    """
    cdef Py_ssize_t v, index, item_size = 4 if rows.is_float32 else 8
    cdef Py_ssize_t count = (stop_row - first_row) * rows.shape[1]
    cdef const char* values = rows.data + first_row * rows.strides[0]
    cdef vec x, nan_detector = splat(0), max_square = splat(0)
    if rows.strides[0] != item_size * rows.shape[1] or rows.strides[1] != item_size:
        return NAN
    if count < LANES:
        return NAN
    for v in range(ceil_div(count, LANES)):
        index = min(v * LANES, count - LANES)
        prefetch(values + index * item_size + ROW_PREFETCH_BYTES)
        if rows.is_float32:
            x = load_float32(<const float*>values + index)
        else:
            x = (<const vec*>(<const double*>values + index))[0]
        nan_detector += x * splat(0)
        max_square = vmax(x * x, max_square)
    return sum_fourth_powers(max_square + nan_detector)


cdef void process_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* accumulators
) noexcept nogil:
    cdef const ValidationContext* ctx = <const ValidationContext*>user_data
    cdef const EStepContext* e_step = &ctx.e_step
    cdef Py_ssize_t i, j, first_row = block * e_step.block_rows
    cdef Py_ssize_t stop_row = min(first_row + e_step.block_rows, e_step.rows.shape[0])
    cdef vec x, value, variance, observed_mask, error_code, row_mask, n_missing = splat(0)
    cdef vec max_variance = splat(0), max_square = splat(0)
    if e_step.error_covariances.data == NULL and e_step.projection.data == NULL:
        accumulators[2] = scan_contiguous_rows(&e_step.rows, first_row, stop_row)
        if accumulators[2] >= 0:
            return
    while first_row < stop_row:
        prefetch_rows(&e_step.rows, first_row)
        prefetch_rows(&e_step.error_covariances, first_row)
        if has_full_errors(e_step):
            error_code = validate_error_matrices(ctx, first_row, <vec*>scratch)
        else:
            error_code = splat(0)
        row_mask = load_sample_weights(e_step, first_row, stop_row)
        for i in range(e_step.rows.shape[1]):
            x = gather_rows(&e_step.rows, first_row, i, 0)
            observed_mask = load_observed(e_step, first_row, i, &value, &variance)
            n_missing += row_mask * (splat(1) - observed_mask)
            max_variance = vmax(variance, max_variance)
            max_square = vmax(value * value, max_square)
            error_code = flag_less(splat(DBL_MAX), vmax(x, -x), INFINITE_VALUE, error_code)
            error_code = flag_less(variance, splat(0), NEGATIVE_VARIANCE, error_code)
            error_code = flag_not_finite(variance, ERROR_NOT_FINITE, error_code)
            for j in range(0 if e_step.projection.data == NULL else e_step.projection.shape[2]):
                value = apply_mask(gather_rows(&e_step.projection, first_row, i, j), observed_mask)
                error_code = flag_not_finite(value, PROJECTION_NOT_FINITE, error_code)
        if mask_less(splat(0), error_code):
            for i in range(LANES - 1, -1, -1):
                if get_lane(error_code, i) > 0:
                    ctx.first_errors[2 * block] = first_row + i
                    ctx.first_errors[2 * block + 1] = <Py_ssize_t>get_lane(error_code, i)
            return
        first_row += LANES
    accumulators[0] = reduce_sum(n_missing)
    accumulators[1] = mask_less(splat(0), max_variance) != 0
    accumulators[2] = sum_fourth_powers(max_square)


def validate_rows(
    rows,
    error_covariances,
    projection,
    zeros,
    Py_ssize_t block_rows,
    Py_ssize_t[:, ::1] first_errors,
    int n_threads,
):
    """Store each block's first error in `first_errors`.

    Return the number of missing values, whether any error variance is positive, and an upper bound
    on the fourth power of the largest magnitude.
    """
    cdef ValidationContext ctx
    cdef double[3] totals = [0, 0, 0]
    init_strided_array(&ctx.e_step.rows, rows)
    init_strided_array(&ctx.e_step.sample_weight, None)
    init_strided_array(&ctx.e_step.error_covariances, error_covariances)
    init_strided_array(&ctx.e_step.projection, projection)
    ctx.e_step.block_rows = block_rows
    ctx.zeros = get_data_pointer(zeros)
    ctx.first_errors = &first_errors[0, 0]
    cdef Py_ssize_t size = ctx.e_step.rows.shape[1] + 1
    cdef Py_ssize_t n_vectors = (
        (2 * size + 1 + BLOCK_SIZE) * size if has_full_errors(&ctx.e_step) else 0
    )
    cdef Py_ssize_t n_blocks = ceil_div(ctx.e_step.rows.shape[0], block_rows)
    run_blocks(process_block, &ctx, n_blocks, n_vectors * sizeof(vec), totals, 3, n_threads)
    return int(totals[0]), totals[1] > 0, totals[2]
