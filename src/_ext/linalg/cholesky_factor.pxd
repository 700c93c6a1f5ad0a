"""The Cholesky factorization of one covariance matrix."""

from libc.math cimport INFINITY, NAN, fabs, log, sqrt

from common.simd cimport dot, real


cdef inline bint is_symmetric(const real* matrix, real* std, Py_ssize_t size) noexcept nogil:
    """Return whether `matrix` is symmetric up to float32 rounding. `std` is workspace."""
    cdef Py_ssize_t row, column
    cdef bint symmetric = True
    cdef double asymmetry
    for row in range(size):
        std[row] = sqrt(matrix[row * size + row])
        for column in range(row):
            asymmetry = fabs(matrix[row * size + column] - matrix[column * size + row])
            symmetric &= asymmetry <= 1e-5 * std[row] * std[column]
    return symmetric


cdef inline double factorize_cholesky(
    const real* matrix, real* lower, Py_ssize_t size
) noexcept nogil:
    """Store the factor in `lower`, with reciprocals on its diagonal.

    Return the log determinant, or NaN if `matrix` is not symmetric positive definite.
    """
    cdef Py_ssize_t row, column
    cdef double pivot, scale, log_determinant = 0
    cdef real* pivot_row
    if not is_symmetric(matrix, lower, size):
        return NAN
    for column in range(size):
        pivot_row = lower + column * size
        pivot = matrix[column * size + column] - dot(pivot_row, pivot_row, column)
        if not 0 < pivot < INFINITY:
            return NAN
        log_determinant += log(pivot)
        scale = 1 / sqrt(pivot)
        pivot_row[column] = scale
        for row in range(column + 1, size):
            lower[row * size + column] = (
                scale * (matrix[row * size + column] - dot(lower + row * size, pivot_row, column))
            )
    return log_determinant
