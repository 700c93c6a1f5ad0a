"""One component's count and centered moments, over the rows with nonzero responsibility.

Lanes hold features, so that each row with zero responsibility can be skipped.
"""

from libc.stdint cimport uint64_t

from common.simd cimport (
    LANES,
    accumulate_lanes,
    ceil_div,
    count_trailing_zeros,
    mask_less,
    popcount,
    real,
    reduce_sum,
    splat,
    vec,
    vsqrt,
)
from mixture.e_step.context cimport EStepContext

cdef enum:
    MAX_BATCH_ROWS = 96  # the maximum number of active rows in a batch
    MAX_MASK_WORDS = 12  # the maximum number of 64-row mask words in a batch
    MAX_BLOCK_VECTORS = 5  # vectors of features whose sums stay in registers
    OUTER_ROWS = 4  # the register block of a full second moment: rows ...
    OUTER_VECTORS = 3  # ... by vectors


# Consecutive padded rows. A row is active if its responsibility is nonzero.
cdef struct RowBatch:
    const vec* rows
    const real* resp  # square roots, for full moments
    uint64_t[MAX_MASK_WORDS] active_mask  # one bit per row
    Py_ssize_t n_words
    Py_ssize_t n_active


cdef inline void accumulate_vector_block(
    const RowBatch* batch,
    const vec* center,
    vec* scaled,
    Py_ssize_t stride,
    double* accumulators,
    Py_ssize_t row_stride,
    Py_ssize_t start,
    Py_ssize_t block_vectors,
    bint full,
) noexcept nogil:
    """Accumulate the first moment of `block_vectors` vectors of features from `start`.

    Unless `full`, also accumulate their diagonal second moment. If `full`, `scaled` receives the
    residuals multiplied by the square roots of the responsibilities.
    """
    cdef Py_ssize_t word, row, v
    cdef uint64_t active_mask
    cdef const vec* values
    cdef vec resp, residual, weighted
    cdef vec[MAX_BLOCK_VECTORS] first_moment, second_moment
    center += start
    scaled += start
    for v in range(block_vectors):
        first_moment[v] = splat(0)
        second_moment[v] = splat(0)
    for word in range(batch.n_words):
        active_mask = batch.active_mask[word]
        while active_mask:
            row = word * 64 + count_trailing_zeros(active_mask)
            active_mask &= active_mask - 1
            resp = splat(batch.resp[row])
            values = batch.rows + row * (row_stride // LANES) + start
            for v in range(block_vectors):
                residual = values[v] - center[v]
                weighted = resp * residual
                if full:
                    scaled[v] = weighted
                    first_moment[v] += resp * weighted
                else:
                    first_moment[v] += weighted
                    second_moment[v] += weighted * residual
            if full:
                scaled += stride
    for v in range(block_vectors):
        accumulate_lanes(accumulators + row_stride + (start + v) * LANES, first_moment[v])
        if not full:
            accumulate_lanes(accumulators + 2 * row_stride + (start + v) * LANES, second_moment[v])


cdef inline void accumulate_centered_rows(
    const RowBatch* batch,
    const vec* center,
    vec* scaled,
    Py_ssize_t stride,
    double* accumulators,
    Py_ssize_t row_stride,
    bint full,
) noexcept nogil:
    cdef Py_ssize_t block_vectors, start = 0, n_vectors = row_stride // LANES
    while start < n_vectors:
        block_vectors = n_vectors - start
        if MAX_BLOCK_VECTORS < block_vectors < 2 * MAX_BLOCK_VECTORS:
            block_vectors = ceil_div(block_vectors, 2)
        else:
            block_vectors = min(block_vectors, MAX_BLOCK_VECTORS)
        if block_vectors == 1:
            accumulate_vector_block(
                batch, center, scaled, stride, accumulators, row_stride, start, 1, full
            )
        elif block_vectors == 2:
            accumulate_vector_block(
                batch, center, scaled, stride, accumulators, row_stride, start, 2, full
            )
        elif block_vectors == 3:
            accumulate_vector_block(
                batch, center, scaled, stride, accumulators, row_stride, start, 3, full
            )
        elif block_vectors == 4:
            accumulate_vector_block(
                batch, center, scaled, stride, accumulators, row_stride, start, 4, full
            )
        else:
            accumulate_vector_block(
                batch,
                center,
                scaled,
                stride,
                accumulators,
                row_stride,
                start,
                MAX_BLOCK_VECTORS,
                full,
            )
        start += block_vectors


cdef inline void accumulate_outer_block(
    const real* left,
    const vec* right,
    Py_ssize_t stride,
    Py_ssize_t n_active,
    double* accumulators,
    Py_ssize_t row_stride,
    Py_ssize_t block_vectors,
) noexcept nogil:
    """Accumulate OUTER_ROWS x `block_vectors` vectors of the scaled residuals' outer products."""
    cdef Py_ssize_t row, i, v
    cdef vec[OUTER_ROWS][OUTER_VECTORS] block
    for i in range(OUTER_ROWS):
        for v in range(block_vectors):
            block[i][v] = splat(0)
    for row in range(n_active):
        for i in range(OUTER_ROWS):
            for v in range(block_vectors):
                block[i][v] += splat(left[row * stride * LANES + i]) * right[row * stride + v]
    for i in range(OUTER_ROWS):
        for v in range(block_vectors):
            accumulate_lanes(accumulators + i * row_stride + v * LANES, block[i][v])


cdef inline void accumulate_outer_products(
    const EStepContext* e_step,
    const vec* scaled,
    Py_ssize_t stride,
    Py_ssize_t n_active,
    double* second_moment,
) noexcept nogil:
    """Accumulate the register blocks that intersect the lower triangle."""
    cdef Py_ssize_t row_block, start, block_vectors, n_vectors, row_stride = e_step.row_stride
    cdef const real* left
    cdef double* accumulators
    for row_block in range(ceil_div(e_step.n_features, OUTER_ROWS)):
        left = <const real*>scaled + row_block * OUTER_ROWS
        n_vectors = ceil_div((row_block + 1) * OUTER_ROWS, LANES)
        start = 0
        while start < n_vectors:
            block_vectors = n_vectors - start
            if block_vectors == OUTER_VECTORS + 1:
                block_vectors = 2
            else:
                block_vectors = min(block_vectors, OUTER_VECTORS)
            accumulators = second_moment + row_block * OUTER_ROWS * row_stride + start * LANES
            if block_vectors == 1:
                accumulate_outer_block(
                    left, scaled + start, stride, n_active, accumulators, row_stride, 1
                )
            elif block_vectors == 2:
                accumulate_outer_block(
                    left, scaled + start, stride, n_active, accumulators, row_stride, 2
                )
            else:
                accumulate_outer_block(
                    left, scaled + start, stride, n_active, accumulators, row_stride, OUTER_VECTORS
                )
            start += block_vectors


cdef inline void accumulate_batch(
    const EStepContext* e_step,
    const RowBatch* batch,
    const real* center,
    vec* buffer,
    double* accumulators,
) noexcept nogil:
    cdef Py_ssize_t index, vectors_per_row = e_step.row_stride // LANES
    cdef Py_ssize_t stride = vectors_per_row | 1  # odd, to avoid cache set conflicts
    cdef vec* scaled = buffer + vectors_per_row
    for index in range(e_step.n_features // LANES, vectors_per_row):
        buffer[index] = splat(0)
    for index in range(e_step.n_features):
        (<real*>buffer)[index] = center[index]
    if e_step.full_moments:
        accumulate_centered_rows(
            batch, buffer, scaled, stride, accumulators, e_step.row_stride, True
        )
        accumulate_outer_products(
            e_step, scaled, stride, batch.n_active, accumulators + 2 * e_step.row_stride
        )
    else:
        accumulate_centered_rows(
            batch, buffer, scaled, stride, accumulators, e_step.row_stride, False
        )


cdef inline void accumulate_sparse_moments(
    const EStepContext* e_step,
    const vec* rows,
    vec* resp,
    Py_ssize_t n_rows,
    const real* center,
    vec* buffer,
    double* accumulators,
) noexcept nogil:
    """Accumulate the moments of padded `rows`.

    `buffer` is workspace for MAX_BATCH_ROWS + 1 rows, each one vector longer than `row_stride`.
    """
    cdef Py_ssize_t word, v, start, stop, vectors_per_word = 64 // LANES
    cdef Py_ssize_t n_words = ceil_div(n_rows, 64)
    cdef uint64_t active_mask
    cdef vec total = splat(0)
    cdef RowBatch batch
    batch.n_words = 0
    for word in range(n_words):
        start = word * vectors_per_word
        stop = min(start + vectors_per_word, ceil_div(n_rows, LANES))
        if batch.n_words == 0:
            batch.rows = rows + start * e_step.row_stride
            batch.resp = <const real*>(resp + start)
            batch.n_active = 0
        active_mask = 0
        for v in range(start, stop):
            active_mask |= mask_less(splat(0), resp[v]) << (v - start) * LANES
            total += resp[v]
        if e_step.full_moments and active_mask:
            for v in range(start, stop):
                resp[v] = vsqrt(resp[v])
            batch.n_active += popcount(active_mask)
        batch.active_mask[batch.n_words] = active_mask
        batch.n_words += 1
        if (
            batch.n_active > MAX_BATCH_ROWS - 64
            or batch.n_words == MAX_MASK_WORDS
            or word == n_words - 1
        ):
            if batch.n_active > 0 or not e_step.full_moments:
                accumulate_batch(e_step, &batch, center, buffer, accumulators)
            batch.n_words = 0
    accumulators[0] += reduce_sum(total)
