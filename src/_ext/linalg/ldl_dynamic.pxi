# The routines of ldl.pxd for a size known only at run time. Each dispatches on `first_block_size`
# and is not inlined: inlined together, they would spill registers.

from linalg.ldl cimport (
    BLOCK_SIZE, factorize, get_first_block_size, invert_transposed, solve_transposed, subtract_gram
)


cdef void factorize_dynamic(
    const vec* error_covariances,
    const double* covariance,
    const vec* observed_mask,
    vec* lower,
    vec* panel,
    Py_ssize_t size,
) noexcept nogil:
    if get_first_block_size(size) == 1:
        factorize(error_covariances, covariance, observed_mask, lower, panel, size, 1)
    elif get_first_block_size(size) == 2:
        factorize(error_covariances, covariance, observed_mask, lower, panel, size, 2)
    elif get_first_block_size(size) < BLOCK_SIZE:
        factorize(error_covariances, covariance, observed_mask, lower, panel, size, 3)
    else:
        factorize(error_covariances, covariance, observed_mask, lower, panel, size, BLOCK_SIZE)


cdef void invert_dynamic(vec* lower, vec* solution, Py_ssize_t size) noexcept nogil:
    if get_first_block_size(size) == 1:
        invert_transposed(lower, solution, size, 1)
    elif get_first_block_size(size) == 2:
        invert_transposed(lower, solution, size, 2)
    elif get_first_block_size(size) < BLOCK_SIZE:
        invert_transposed(lower, solution, size, 3)
    else:
        invert_transposed(lower, solution, size, BLOCK_SIZE)


cdef void solve_dynamic(
    vec* lower, vec* solution, Py_ssize_t n_rows, Py_ssize_t size
) noexcept nogil:
    if get_first_block_size(size) == 1:
        solve_transposed(lower, solution, n_rows, size, 1)
    elif get_first_block_size(size) == 2:
        solve_transposed(lower, solution, n_rows, size, 2)
    elif get_first_block_size(size) < BLOCK_SIZE:
        solve_transposed(lower, solution, n_rows, size, 3)
    else:
        solve_transposed(lower, solution, n_rows, size, BLOCK_SIZE)


cdef void subtract_gram_dynamic(
    vec* accumulators,
    vec* solution,
    const vec* scales,
    vec* panel,
    Py_ssize_t n_rows,
    Py_ssize_t size,
    bint is_upper,
) noexcept nogil:
    if get_first_block_size(size) == 1:
        subtract_gram(accumulators, solution, scales, panel, n_rows, size, 1, is_upper)
    elif get_first_block_size(size) == 2:
        subtract_gram(accumulators, solution, scales, panel, n_rows, size, 2, is_upper)
    elif get_first_block_size(size) < BLOCK_SIZE:
        subtract_gram(accumulators, solution, scales, panel, n_rows, size, 3, is_upper)
    else:
        subtract_gram(accumulators, solution, scales, panel, n_rows, size, BLOCK_SIZE, is_upper)
