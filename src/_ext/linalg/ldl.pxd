"""Batched factorization T = L D L', one symmetric matrix per lane, and products with inv(T).

A matrix is `size` x `size`, and only its lower triangle is used. It is bordered: its last row is
a residual r, so the last pivot is -r' inv(T) r, and a triangular solve also yields inv(T) r.
Storage is column-major, so an inner loop needs two pointers and constant offsets.

The algorithms use BLOCK_SIZE x BLOCK_SIZE register blocks, after a first block of
`first_block_size` rows. Pass that as a compile-time constant, and `size` too if it is small.
"""

from libc.math cimport NAN

from common.simd cimport N_REGISTERS, select_less, splat, split_exponent, vec, vmin

cdef enum:
    BLOCK_SIZE = 3 + (N_REGISTERS >> 5)

ctypedef vec[4][4] RegisterBlock


# 1 / det T = mantissa * 2^exponent. The mantissa is NaN unless T is positive definite.
cdef struct InverseDeterminant:
    vec mantissa
    vec exponent


# Consecutive rows of a matrix: element (i, column) is `data[column * stride + i]`.
cdef struct Panel:
    vec* data
    Py_ssize_t stride


cdef inline Py_ssize_t get_first_block_size(Py_ssize_t size) noexcept nogil:
    """Return the value in [1, BLOCK_SIZE] that is congruent to `size` modulo BLOCK_SIZE."""
    return (size - 1) % BLOCK_SIZE + 1


cdef inline void subtract_products(
    RegisterBlock block,
    Panel left,
    Panel right,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t block_rows,
    Py_ssize_t block_columns,
    bint lower_only,
) noexcept nogil:
    """Compute block -= left right', over columns `start` to `stop` of both panels."""
    cdef Py_ssize_t column, i, j
    cdef vec[4] right_values
    for column in range(start, stop):
        for j in range(block_columns):
            right_values[j] = right.data[column * right.stride + j]
        for i in range(block_rows):
            for j in range(i + 1 if lower_only else block_columns):
                block[i][j] -= left.data[column * left.stride + i] * right_values[j]


cdef inline void substitute_block(
    RegisterBlock block,
    Panel rows,
    vec* lower,
    Py_ssize_t size,
    Py_ssize_t start,
    Py_ssize_t first_column,
    Py_ssize_t block_rows,
    Py_ssize_t block_columns,
) noexcept nogil:
    """Solve X L' = B for the columns from `first_column`, given those of X from `start`.

    `block` contains that block of B on entry and that of X on exit. X is also stored in `rows`.
    """
    cdef Py_ssize_t i, j, trailing
    cdef vec* target = rows.data + first_column * rows.stride
    cdef const vec* multipliers = lower + first_column * (size + 1)
    subtract_products(
        block,
        rows,
        Panel(lower + first_column, size),
        start,
        first_column,
        block_rows,
        block_columns,
        False,
    )
    for j in range(block_columns):
        for trailing in range(j + 1, block_columns):
            for i in range(block_rows):
                block[i][trailing] -= block[i][j] * multipliers[trailing]
        for i in range(block_rows):
            target[i] = block[i][j]
        multipliers += size
        target += rows.stride


cdef inline void load_block_sum(
    RegisterBlock block,
    const vec* error_covariances,
    const double* covariance,
    Py_ssize_t size,
    Py_ssize_t block_rows,
    Py_ssize_t block_columns,
    bint lower_only,
) noexcept nogil:
    """Compute block = error_covariances + covariance."""
    cdef Py_ssize_t i, j
    for j in range(block_columns):
        for i in range(j if lower_only else 0, block_rows):
            block[i][j] = error_covariances[j * size + i] + splat(covariance[j * size + i])


cdef inline void factorize_off_diagonal_block(
    const vec* error_covariances,
    const double* covariance,
    vec* lower,
    vec* panel,
    Py_ssize_t size,
    Py_ssize_t first_row,
    Py_ssize_t first_column,
    Py_ssize_t block_columns,
) noexcept nogil:
    """Compute a block of L below the diagonal. `panel` receives the same rows of L D."""
    cdef Py_ssize_t i, j, block_offset = first_column * size + first_row
    cdef vec inverse
    cdef RegisterBlock block
    load_block_sum(
        block,
        error_covariances + block_offset,
        covariance + block_offset,
        size,
        BLOCK_SIZE,
        block_columns,
        False,
    )
    substitute_block(
        block, Panel(panel, BLOCK_SIZE), lower, size, 0, first_column, BLOCK_SIZE, block_columns
    )
    for j in range(block_columns):
        inverse = lower[(first_column + j) * (size + 1)]
        for i in range(BLOCK_SIZE):
            lower[block_offset + j * size + i] = block[i][j] * inverse


cdef inline void factorize_diagonal_block(
    const vec* error_covariances,
    const double* covariance,
    const vec* observed_mask,
    vec* lower,
    vec* panel,
    Py_ssize_t size,
    Py_ssize_t first_row,
    Py_ssize_t block_size,
) noexcept nogil:
    """Compute a diagonal block. `lower` stores each pivot as its reciprocal, except the last."""
    cdef Py_ssize_t i, j, trailing, block_offset = first_row * (size + 1)
    cdef vec inverse, multiplier
    cdef RegisterBlock block
    load_block_sum(
        block,
        error_covariances + block_offset,
        covariance + block_offset,
        size,
        block_size,
        block_size,
        True,
    )
    subtract_products(
        block,
        Panel(panel, BLOCK_SIZE),
        Panel(lower + first_row, size),
        0,
        first_row,
        block_size,
        block_size,
        True,
    )
    for j in range(block_size):
        if j == block_size - 1 and first_row + block_size == size:
            lower[size * size - 1] = block[j][j]
            break
        # A reciprocal pivot of 0 removes a missing feature from all subsequent updates.
        inverse = select_less(
            splat(0), observed_mask[first_row + j], splat(1) / block[j][j], splat(0)
        )
        lower[block_offset + j * (size + 1)] = inverse
        for i in range(j + 1, block_size):
            multiplier = block[i][j] * inverse
            lower[block_offset + j * size + i] = multiplier
            for trailing in range(i, block_size):
                block[trailing][i] -= block[trailing][j] * multiplier


cdef inline void factorize(
    const vec* error_covariances,
    const double* covariance,
    const vec* observed_mask,
    vec* lower,
    vec* panel,
    Py_ssize_t size,
    Py_ssize_t first_block_size,
) noexcept nogil:
    """Factorize `error_covariances + covariance` over the observed features.

    `panel` is workspace for BLOCK_SIZE rows.
    """
    cdef Py_ssize_t row, column, first_row
    factorize_diagonal_block(
        error_covariances, covariance, observed_mask, lower, panel, size, 0, first_block_size
    )
    for row in range((size - first_block_size) // BLOCK_SIZE):
        first_row = first_block_size + row * BLOCK_SIZE
        factorize_off_diagonal_block(
            error_covariances, covariance, lower, panel, size, first_row, 0, first_block_size
        )
        for column in range(row):
            factorize_off_diagonal_block(
                error_covariances,
                covariance,
                lower,
                panel,
                size,
                first_row,
                first_block_size + column * BLOCK_SIZE,
                BLOCK_SIZE,
            )
        factorize_diagonal_block(
            error_covariances, covariance, observed_mask, lower, panel, size, first_row, BLOCK_SIZE
        )


cdef inline InverseDeterminant compute_inverse_determinant(
    const vec* lower, const vec* observed_mask, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec inverse, min_inverse = splat(1)
    cdef InverseDeterminant product = InverseDeterminant(splat(1), splat(0))
    for i in range(size - 1):
        inverse = lower[i * (size + 1)] + (splat(1) - observed_mask[i])
        min_inverse = vmin(min_inverse, inverse)
        product.mantissa = split_exponent(product.mantissa * inverse, &product.exponent)
    product.mantissa = select_less(splat(0), min_inverse, product.mantissa, splat(NAN))
    return product


cdef inline void invert_panel(
    vec* lower, vec* solution, Py_ssize_t size, Py_ssize_t first_row, Py_ssize_t block_rows
) noexcept nogil:
    """Compute the rows of inv(L)' from `first_row`, on and above the diagonal."""
    cdef Py_ssize_t i, j, column
    cdef Panel rows = Panel(solution + first_row, size)
    cdef RegisterBlock block
    for i in range(block_rows):
        for j in range(block_rows):
            block[i][j] = splat(i == j)
    substitute_block(block, rows, lower, size, first_row, first_row, block_rows, block_rows)
    for column in range((size - first_row - block_rows) // BLOCK_SIZE):
        for i in range(block_rows):
            for j in range(BLOCK_SIZE):
                block[i][j] = splat(0)
        substitute_block(
            block,
            rows,
            lower,
            size,
            first_row,
            first_row + block_rows + column * BLOCK_SIZE,
            block_rows,
            BLOCK_SIZE,
        )


cdef inline void invert_transposed(
    vec* lower, vec* solution, Py_ssize_t size, Py_ssize_t first_block_size
) noexcept nogil:
    """Compute solution = inv(L)', which is upper triangular."""
    cdef Py_ssize_t row
    invert_panel(lower, solution, size, 0, first_block_size)
    for row in range((size - first_block_size) // BLOCK_SIZE):
        invert_panel(lower, solution, size, first_block_size + row * BLOCK_SIZE, BLOCK_SIZE)


cdef inline void solve_block(
    vec* lower,
    Panel rows,
    Py_ssize_t size,
    Py_ssize_t first_column,
    Py_ssize_t block_rows,
    Py_ssize_t block_columns,
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef RegisterBlock block
    for j in range(block_columns):
        for i in range(block_rows):
            block[i][j] = rows.data[(first_column + j) * rows.stride + i]
    substitute_block(block, rows, lower, size, 0, first_column, block_rows, block_columns)


cdef inline void solve_panel(
    vec* lower, Panel rows, Py_ssize_t size, Py_ssize_t block_rows, Py_ssize_t first_block_size
) noexcept nogil:
    cdef Py_ssize_t column
    solve_block(lower, rows, size, 0, block_rows, first_block_size)
    for column in range((size - first_block_size) // BLOCK_SIZE):
        solve_block(
            lower, rows, size, first_block_size + column * BLOCK_SIZE, block_rows, BLOCK_SIZE
        )


cdef inline void solve_transposed(
    vec* lower, vec* solution, Py_ssize_t n_rows, Py_ssize_t size, Py_ssize_t first_block_size
) noexcept nogil:
    """Compute solution = solution inv(L)' in place.

    `n_rows` must be congruent to `first_block_size` modulo BLOCK_SIZE.
    """
    cdef Py_ssize_t row
    solve_panel(lower, Panel(solution, n_rows), size, first_block_size, first_block_size)
    for row in range((n_rows - first_block_size) // BLOCK_SIZE):
        solve_panel(
            lower,
            Panel(solution + first_block_size + row * BLOCK_SIZE, n_rows),
            size,
            BLOCK_SIZE,
            first_block_size,
        )


cdef inline void update_block(
    vec* accumulators,
    vec* panel,
    Panel right,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t block_rows,
    Py_ssize_t block_columns,
    bint lower_only,
) noexcept nogil:
    """Compute accumulators -= panel right'.

    `accumulators` is loaded last, so that its cache misses do not stall the products.
    """
    cdef Py_ssize_t i, j
    cdef RegisterBlock block
    for j in range(block_columns):
        for i in range(j if lower_only else 0, block_rows):
            block[i][j] = splat(-0.0)
    subtract_products(
        block, Panel(panel, BLOCK_SIZE), right, start, stop, block_rows, block_columns, lower_only
    )
    for j in range(block_columns):
        for i in range(j if lower_only else 0, block_rows):
            accumulators[j * right.stride + i] += block[i][j]


cdef inline void scale_panel(
    Panel rows,
    const vec* scales,
    vec* panel,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t block_rows,
) noexcept nogil:
    cdef Py_ssize_t i, column
    cdef vec scale
    for column in range(start, stop):
        scale = scales[column]
        for i in range(block_rows):
            panel[column * BLOCK_SIZE + i] = rows.data[column * rows.stride + i] * scale


cdef inline void subtract_gram(
    vec* accumulators,
    vec* solution,
    const vec* scales,
    vec* panel,
    Py_ssize_t n_rows,
    Py_ssize_t size,
    Py_ssize_t first_block_size,
    bint is_upper,
) noexcept nogil:
    """Compute the lower triangle of accumulators -= solution diag(scales) solution'.

    `is_upper` states that `solution` is upper triangular.
    """
    cdef Py_ssize_t row, column, first_row, first_column, start
    cdef Panel right, first_panel = Panel(solution, n_rows)
    scale_panel(first_panel, scales, panel, 0, size, first_block_size)
    update_block(
        accumulators, panel, first_panel, 0, size, first_block_size, first_block_size, True
    )
    for row in range((n_rows - first_block_size) // BLOCK_SIZE):
        first_row = first_block_size + row * BLOCK_SIZE
        start = first_row if is_upper else 0
        right = Panel(solution + first_row, n_rows)
        scale_panel(right, scales, panel, start, size, BLOCK_SIZE)
        update_block(
            accumulators + first_row * (n_rows + 1),
            panel,
            right,
            start,
            size,
            BLOCK_SIZE,
            BLOCK_SIZE,
            True,
        )
        update_block(
            accumulators + first_row,
            panel,
            first_panel,
            start,
            size,
            BLOCK_SIZE,
            first_block_size,
            False,
        )
        for column in range(row):
            first_column = first_block_size + column * BLOCK_SIZE
            right = Panel(solution + first_column, n_rows)
            update_block(
                accumulators + first_column * n_rows + first_row,
                panel,
                right,
                start,
                size,
                BLOCK_SIZE,
                BLOCK_SIZE,
                False,
            )
