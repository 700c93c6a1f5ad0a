"""Batched inverse Cholesky factorization of covariance matrices.

LAPACK is avoided because its threads busy-wait after a call and compete with the next E step.
"""

from libc.string cimport memset

from common.parallel cimport run_blocks
from common.simd cimport axpy, ceil_div, real
from linalg.cholesky_factor cimport factorize_cholesky


cdef struct CholeskyContext:
    const real* covariances
    real* inverse_cholesky
    double* log_determinants
    Py_ssize_t n_matrices
    Py_ssize_t n_features
    Py_ssize_t matrices_per_block


cdef void invert_lower(const real* lower, real* inverse, Py_ssize_t size) noexcept nogil:
    """Compute the zero-initialized `inverse` by forward substitution."""
    cdef Py_ssize_t row, column
    cdef double scale
    for row in range(size):
        scale = lower[row * size + row]
        for column in range(row):
            axpy(
                inverse + row * size,
                -scale * lower[row * size + column],
                inverse + column * size,
                column + 1,
            )
        inverse[row * size + row] = scale


cdef void process_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* _accumulators
) noexcept nogil:
    cdef const CholeskyContext* ctx = <const CholeskyContext*>user_data
    cdef Py_ssize_t index, size = ctx.n_features, matrix_size = size * size
    for index in range(
        block * ctx.matrices_per_block, min((block + 1) * ctx.matrices_per_block, ctx.n_matrices)
    ):
        memset(ctx.inverse_cholesky + index * matrix_size, 0, matrix_size * sizeof(real))
        ctx.log_determinants[index] = factorize_cholesky(
            ctx.covariances + index * matrix_size, <real*>scratch, size
        )
        if ctx.log_determinants[index] == ctx.log_determinants[index]:
            invert_lower(<real*>scratch, ctx.inverse_cholesky + index * matrix_size, size)


def compute_inverse_cholesky(
    const real[:, :, ::1] covariances,
    real[:, :, ::1] inverse_cholesky,
    double[::1] log_determinants,
    int n_threads,
):
    """For each covariance S, compute the lower-triangular W with W S W' = I, and log det S.

    The log determinant is NaN if S is not symmetric positive definite.
    """
    cdef CholeskyContext ctx
    ctx.covariances = &covariances[0, 0, 0]
    ctx.inverse_cholesky = &inverse_cholesky[0, 0, 0]
    ctx.log_determinants = &log_determinants[0]
    ctx.n_matrices = covariances.shape[0]
    ctx.n_features = covariances.shape[1]
    cdef Py_ssize_t matrix_size = ctx.n_features * ctx.n_features
    ctx.matrices_per_block = ceil_div(4000, matrix_size)
    cdef Py_ssize_t n_blocks = ceil_div(ctx.n_matrices, ctx.matrices_per_block)
    run_blocks(process_block, &ctx, n_blocks, matrix_size * sizeof(real), NULL, 0, n_threads)
