"""Loads of observed values, their error covariances and missing-value masks, one row per lane."""

from libc.float cimport DBL_MAX

from common.simd cimport select_less, splat, vec
from common.strided_array cimport gather_rows, prefetch_rows
from mixture.e_step.context cimport EStepContext


cdef inline vec apply_mask(vec x, vec observed_mask) noexcept nogil:
    """Return `x` where `observed_mask` is 1, and 0 where it is 0, even if `x` is NaN there."""
    return select_less(splat(0), observed_mask, x, splat(0))


cdef inline vec load_observed(
    const EStepContext* e_step, Py_ssize_t first_row, Py_ssize_t feature, vec* value, vec* variance
) noexcept nogil:
    """Load a value and its error variance, both 0 if missing. Return the 0/1 observed mask."""
    cdef vec x = gather_rows(&e_step.rows, first_row, feature, 0)
    cdef vec error = splat(0)
    if e_step.error_covariances.data != NULL:
        error = gather_rows(
            &e_step.error_covariances, first_row, feature, feature if has_full_errors(e_step) else 0
        )
    cdef vec observed_mask = select_less(x * splat(0), splat(1), splat(1), splat(0))
    observed_mask = select_less(splat(DBL_MAX), error, splat(0), observed_mask)
    value[0] = apply_mask(x, observed_mask)
    variance[0] = apply_mask(error, observed_mask)
    return observed_mask


cdef inline bint has_full_errors(const EStepContext* e_step) noexcept nogil:
    return e_step.error_covariances.data != NULL and e_step.error_covariances.shape[2] > 1


cdef inline void load_bordered_errors(
    const EStepContext* e_step,
    Py_ssize_t first_row,
    vec* error_covariances,
    vec* observed_mask,
    Py_ssize_t size,
) noexcept nogil:
    """Load the column-major lower triangle of U into `error_covariances`, with -y as its last row.

    The last element of `observed_mask` receives the number of observed features.
    """
    cdef Py_ssize_t i, j
    cdef vec value, n_observed = splat(0)
    prefetch_rows(&e_step.rows, first_row)
    prefetch_rows(&e_step.error_covariances, first_row)
    for i in range(size - 1):
        observed_mask[i] = load_observed(
            e_step, first_row, i, &value, &error_covariances[i * (size + 1)]
        )
        error_covariances[i * size + size - 1] = -value
        n_observed += observed_mask[i]
        for j in range(i):
            if has_full_errors(e_step):
                value = gather_rows(&e_step.error_covariances, first_row, i, j)
            else:
                value = splat(0)
            error_covariances[j * size + i] = apply_mask(value, observed_mask[i] * observed_mask[j])
    error_covariances[size * size - 1] = splat(0)
    observed_mask[size - 1] = n_observed
