"""One component's count and centered moments, over every row of a packed tile.

Lanes hold rows, so none is spent on padding. With few features, all sums stay in registers.
"""

from common.simd cimport (
    LANES,
    N_REGISTERS,
    accumulate_four,
    ceil_div,
    keep_in_register,
    real,
    reduce_sum,
    reduce_sum_batch,
    splat,
    vec,
    vsqrt,
)
from mixture.e_step.context cimport PANEL_VECTORS, EStepContext

cdef enum:
    MAX_SMALL_FEATURES = 6  # up to this count, the kernel is fully unrolled
    MOMENT_BLOCK_FEATURES = 4  # above it, features are processed in blocks of this size
    MAX_BLOCK_ROWS = 3 + (N_REGISTERS >> 5)  # of a register block of a full second moment


cdef inline void accumulate_fixed_size(
    const vec* tile,
    const vec* resp,
    Py_ssize_t n_panels,
    const real* center,
    double* accumulators,
    Py_ssize_t row_stride,
    Py_ssize_t n_features,
    bint full,
) noexcept nogil:
    cdef Py_ssize_t panel, index, i, j
    cdef const vec* row
    cdef vec weighted, count = splat(0)
    cdef vec[MAX_SMALL_FEATURES] residual, first_moment
    cdef vec[MAX_SMALL_FEATURES][MAX_SMALL_FEATURES] second_moment
    for i in range(n_features):
        first_moment[i] = splat(0)
        for j in range(n_features):
            second_moment[i][j] = splat(0)
    for index in range(n_panels * PANEL_VECTORS):
        panel = <size_t>index // PANEL_VECTORS
        row = tile + index + panel * (n_features - 1) * PANEL_VECTORS
        count += resp[index]
        for i in range(n_features):
            residual[i] = row[i * PANEL_VECTORS] - splat(center[i])
            weighted = resp[index] * residual[i]
            first_moment[i] += weighted
            for j in range(0 if full else i, i + 1):
                second_moment[i][j] += weighted * residual[j]
    accumulators[0] += reduce_sum(count)
    for i in range(n_features):
        accumulators[row_stride + i] += reduce_sum(first_moment[i])
        for j in range(0 if full else i, i + 1):
            accumulators[(2 + i * full) * row_stride + j] += reduce_sum(second_moment[i][j])


cdef inline void dispatch_feature_count(
    const EStepContext* e_step,
    const vec* tile,
    const vec* resp,
    Py_ssize_t n_panels,
    const real* center,
    double* accumulators,
    bint full,
) noexcept nogil:
    if e_step.n_features == 1:
        accumulate_fixed_size(
            tile, resp, n_panels, center, accumulators, e_step.row_stride, 1, full
        )
    elif e_step.n_features == 2:
        accumulate_fixed_size(
            tile, resp, n_panels, center, accumulators, e_step.row_stride, 2, full
        )
    elif e_step.n_features == 3:
        accumulate_fixed_size(
            tile, resp, n_panels, center, accumulators, e_step.row_stride, 3, full
        )
    elif e_step.n_features == 4:
        accumulate_fixed_size(
            tile, resp, n_panels, center, accumulators, e_step.row_stride, 4, full
        )
    elif e_step.n_features == 5:
        accumulate_fixed_size(
            tile, resp, n_panels, center, accumulators, e_step.row_stride, 5, full
        )
    else:
        accumulate_fixed_size(
            tile, resp, n_panels, center, accumulators, e_step.row_stride, MAX_SMALL_FEATURES, full
        )


cdef inline void accumulate_small_moments(
    const EStepContext* e_step,
    const vec* tile,
    const vec* resp,
    Py_ssize_t n_panels,
    const real* center,
    double* accumulators,
) noexcept nogil:
    """Accumulate the moments with a kernel specialized for the feature count and `full`."""
    if e_step.full_moments:
        dispatch_feature_count(e_step, tile, resp, n_panels, center, accumulators, True)
    else:
        dispatch_feature_count(e_step, tile, resp, n_panels, center, accumulators, False)


cdef inline void accumulate_feature_block(
    const EStepContext* e_step,
    const vec* tile,
    const vec* resp,
    Py_ssize_t n_panels,
    const real* center,
    vec* scaled,
    double* accumulators,
    Py_ssize_t start,
    bint full,
) noexcept nogil:
    """Accumulate the first moment of MOMENT_BLOCK_FEATURES features from `start`.

    Unless `full`, also accumulate their diagonal second moment. If `full`, `resp` contains square
    roots of responsibilities, and `scaled` receives the residuals multiplied by them.
    """
    cdef Py_ssize_t _panel, v, i
    cdef vec weight, residual, weighted
    cdef vec[MOMENT_BLOCK_FEATURES] centers
    cdef vec[2 * MOMENT_BLOCK_FEATURES] moments
    for i in range(MOMENT_BLOCK_FEATURES):
        centers[i] = splat(center[min(start + i, e_step.n_features - 1)])
        moments[i] = moments[MOMENT_BLOCK_FEATURES + i] = splat(0)
    # Values read past the last feature only affect the padding of `accumulators`.
    tile += start * PANEL_VECTORS
    for _panel in range(n_panels):
        for v in range(PANEL_VECTORS):
            weight = keep_in_register(resp[v])
            for i in range(MOMENT_BLOCK_FEATURES):
                residual = tile[i * PANEL_VECTORS + v] - centers[i]
                weighted = weight * residual
                if full:
                    scaled[v * MOMENT_BLOCK_FEATURES + i] = weighted
                    moments[i] += weight * weighted
                else:
                    moments[i] += weighted
                    moments[MOMENT_BLOCK_FEATURES + i] += weighted * residual
        tile += e_step.n_features * PANEL_VECTORS
        resp += PANEL_VECTORS
        if full:
            scaled += MOMENT_BLOCK_FEATURES * PANEL_VECTORS
    accumulate_block_sums(
        moments, 1 if full else 2, accumulators + e_step.row_stride + start, e_step.row_stride
    )


cdef inline void accumulate_block_sums(
    vec* block, int block_rows, double* accumulators, Py_ssize_t row_stride
) noexcept nogil:
    """Add the horizontal sums of `block_rows` x MOMENT_BLOCK_FEATURES vectors to `accumulators`.

    `block` must have room for `block_rows` rounded up to a power of 2, with the padding zero.
    """
    cdef int i, n_sums = (4 if block_rows == 3 else block_rows) * MOMENT_BLOCK_FEATURES
    cdef vec[MOMENT_BLOCK_FEATURES * MOMENT_BLOCK_FEATURES] totals
    reduce_sum_batch(block, n_sums)
    for i in range(ceil_div(block_rows * MOMENT_BLOCK_FEATURES, LANES)):
        totals[i] = block[i]
    for i in range(block_rows):
        accumulate_four(
            accumulators + i * row_stride, <const real*>totals + i * MOMENT_BLOCK_FEATURES
        )


cdef inline void accumulate_block_products(
    const vec* scaled,
    Py_ssize_t n_vectors,
    double* second_moment,
    Py_ssize_t row_stride,
    size_t first_row,
    size_t first_column,
    int block_rows,
    bint is_diagonal,
) noexcept nogil:
    """Accumulate a `block_rows` x MOMENT_BLOCK_FEATURES block of the scaled residuals' products.

    `first_column` is a multiple of MOMENT_BLOCK_FEATURES, and equals `first_row` if `is_diagonal`.
    """
    cdef Py_ssize_t v, i, j
    cdef size_t position
    cdef vec value
    cdef const vec* right = scaled + first_column * n_vectors
    cdef const vec* left[MOMENT_BLOCK_FEATURES]
    cdef vec[MOMENT_BLOCK_FEATURES * MOMENT_BLOCK_FEATURES] block
    for i in range(block_rows):
        position = (first_row + i) % MOMENT_BLOCK_FEATURES
        left[i] = (
            right + i if is_diagonal else scaled + (first_row + i - position) * n_vectors + position
        )
    for i in range(MOMENT_BLOCK_FEATURES * MOMENT_BLOCK_FEATURES):
        block[i] = splat(0)
    for v in range(n_vectors):
        for j in range(MOMENT_BLOCK_FEATURES):
            value = right[v * MOMENT_BLOCK_FEATURES + j]
            if not is_diagonal:
                value = keep_in_register(value)
            for i in range(j if is_diagonal else 0, block_rows):
                block[i * MOMENT_BLOCK_FEATURES + j] += left[i][v * MOMENT_BLOCK_FEATURES] * value
    accumulate_block_sums(
        block, block_rows, second_moment + first_row * row_stride + first_column, row_stride
    )


cdef inline void accumulate_column_group(
    const EStepContext* e_step,
    const vec* scaled,
    Py_ssize_t n_vectors,
    double* moment,
    Py_ssize_t column,
) noexcept nogil:
    """Accumulate the lower triangle of MOMENT_BLOCK_FEATURES columns of a second moment."""
    cdef Py_ssize_t block_rows, stride = e_step.row_stride, row = column + MOMENT_BLOCK_FEATURES
    accumulate_block_products(
        scaled, n_vectors, moment, stride, column, column, MOMENT_BLOCK_FEATURES, True
    )
    while row < e_step.n_features:
        block_rows = e_step.n_features - row
        # A block of one row has too few accumulators to hide the latency of an FMA.
        block_rows = 2 if block_rows == MAX_BLOCK_ROWS + 1 else min(block_rows, MAX_BLOCK_ROWS)
        if block_rows == 1:
            accumulate_block_products(scaled, n_vectors, moment, stride, row, column, 1, False)
        elif block_rows == 2:
            accumulate_block_products(scaled, n_vectors, moment, stride, row, column, 2, False)
        elif block_rows < MAX_BLOCK_ROWS:
            accumulate_block_products(scaled, n_vectors, moment, stride, row, column, 3, False)
        else:
            accumulate_block_products(
                scaled, n_vectors, moment, stride, row, column, MAX_BLOCK_ROWS, False
            )
        row += block_rows


cdef inline double sum_responsibilities(const vec* resp, Py_ssize_t n_vectors) noexcept nogil:
    cdef Py_ssize_t v
    cdef vec total = splat(0)
    for v in range(n_vectors):
        total += resp[v]
    return reduce_sum(total)


cdef inline void accumulate_last_feature(
    const EStepContext* e_step,
    const vec* tile,
    const vec* resp,
    Py_ssize_t n_panels,
    const real* center,
    vec* scaled,
    double* accumulators,
) noexcept nogil:
    """Scale a last group of only one feature, and accumulate its first and second moments."""
    cdef Py_ssize_t _panel, v, feature = e_step.n_features - 1
    cdef vec weighted, mean = splat(center[feature])
    cdef vec[2] first_moment, second_moment  # two of each, to hide the latency
    for v in range(2):
        first_moment[v] = second_moment[v] = splat(0)
    tile += feature * PANEL_VECTORS
    for _panel in range(n_panels):
        for v in range(PANEL_VECTORS):
            weighted = resp[v] * (tile[v] - mean)
            scaled[v * MOMENT_BLOCK_FEATURES] = weighted
            first_moment[v % 2] += resp[v] * weighted
            second_moment[v % 2] += weighted * weighted
        tile += e_step.n_features * PANEL_VECTORS
        resp += PANEL_VECTORS
        scaled += MOMENT_BLOCK_FEATURES * PANEL_VECTORS
    accumulators += e_step.row_stride + feature
    accumulators[0] += reduce_sum(first_moment[0] + first_moment[1])
    accumulators[(1 + feature) * e_step.row_stride] += (
        reduce_sum(second_moment[0] + second_moment[1])
    )


cdef inline void accumulate_dense_full_moments(
    const EStepContext* e_step,
    const vec* tile,
    vec* resp,
    Py_ssize_t n_panels,
    const real* center,
    vec* scaled,
    double* accumulators,
) noexcept nogil:
    """Accumulate the first and full second moments. `scaled` is workspace for the padded tile."""
    cdef Py_ssize_t v, group, start, n_vectors = n_panels * PANEL_VECTORS
    for v in range(n_vectors):
        resp[v] = vsqrt(resp[v])
    # From the last group to the first, so that each one is in the L1 cache for its products.
    for group in range(ceil_div(e_step.n_features, MOMENT_BLOCK_FEATURES) - 1, -1, -1):
        start = group * MOMENT_BLOCK_FEATURES
        if start == e_step.n_features - 1:
            accumulate_last_feature(
                e_step, tile, resp, n_panels, center, scaled + start * n_vectors, accumulators
            )
            continue
        accumulate_feature_block(
            e_step,
            tile,
            resp,
            n_panels,
            center,
            scaled + start * n_vectors,
            accumulators,
            start,
            True,
        )
        accumulate_column_group(
            e_step, scaled, n_vectors, accumulators + 2 * e_step.row_stride, start
        )
