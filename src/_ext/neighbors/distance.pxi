# Strided input matrices, and the exact Euclidean distance that every algorithm uses.

cdef enum:
    N_ACCUMULATORS = 8  # as in NumPy's pairwise summation, which has 8 interleaved accumulators
    PAIRWISE_BLOCK_SIZE = 128  # and bisects any longer array
    PAIR_BATCH_SIZE = 2 << (LOG2_LANES >> 1)  # pairs of points whose accumulators fit in registers

cdef const double MIN_SAFE_SQUARE = 1e-280  # a smaller sum may have lost terms to underflow


ctypedef fused input_float:
    float
    double


cdef struct StridedMatrix:
    const char* data
    Py_ssize_t n_rows
    Py_ssize_t n_features
    Py_ssize_t row_stride
    Py_ssize_t feature_stride
    Py_ssize_t item_size


cdef StridedMatrix view_matrix(array) except *:
    """Describe an aligned float32 or float64 matrix, which the caller must keep alive."""
    cdef Py_buffer view
    cdef StridedMatrix matrix
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    try:
        is_float = <bytes>view.format in (b"f", b"d", b"=f", b"=d")
        if view.ndim != 2 or view.len == 0 or not is_float:
            raise ValueError("expected a non-empty 2-D array of native float32 or float64")
        matrix.data = <const char*>view.buf
        matrix.n_rows, matrix.n_features = view.shape[0], view.shape[1]
        matrix.row_stride, matrix.feature_stride = view.strides[0], view.strides[1]
        matrix.item_size = view.itemsize
    finally:
        PyBuffer_Release(&view)
    return matrix


cdef int check_search_shapes(
    Py_ssize_t n_rows,
    Py_ssize_t n_features,
    const StridedMatrix* queries,
    double[:, ::1] distances,
    Py_ssize_t[:, ::1] indices,
) except -1:
    """Raise ValueError unless the queries and the outputs match the training matrix's shape."""
    cdef Py_ssize_t k = distances.shape[1]
    if queries.n_features != n_features:
        raise ValueError(f"train has {n_features} features, but queries has {queries.n_features}")
    if not 1 <= k <= n_rows:
        raise ValueError(f"k must be from 1 to {n_rows}, not {k}")
    if not distances.shape[0] == indices.shape[0] == queries.n_rows or indices.shape[1] != k:
        raise ValueError(f"distances and indices must have shape ({queries.n_rows}, {k})")
    return 0


cdef inline double read_value(
    const StridedMatrix* matrix, Py_ssize_t row, Py_ssize_t feature
) noexcept nogil:
    cdef const char* address = (
        matrix.data + row * matrix.row_stride + feature * matrix.feature_stride
    )
    return (<const float*>address)[0] if matrix.item_size == 4 else (<const double*>address)[0]


cdef inline vec load_vector(const input_float* values) noexcept nogil:
    if input_float is float:
        return load_float32(values)
    else:
        return (<const vec*>values)[0]


cdef inline void prefetch_bytes(const void* first, size_t count) noexcept nogil:
    cdef size_t line
    for line in range((min(count, 1024) + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(<const char*>first + line * CACHE_LINE)


cdef inline void copy_values(
    const input_float* values, Py_ssize_t count, double* out
) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        out[index] = values[index]


cdef inline void read_row(const StridedMatrix* matrix, Py_ssize_t row, double* out) noexcept nogil:
    cdef const char* first = matrix.data + row * matrix.row_stride
    cdef Py_ssize_t feature
    if matrix.n_features < 8 or matrix.feature_stride != matrix.item_size:
        for feature in range(matrix.n_features):
            out[feature] = read_value(matrix, row, feature)
    elif matrix.item_size == sizeof(float):
        copy_values(<const float*>first, matrix.n_features, out)
    else:
        copy_values(<const double*>first, matrix.n_features, out)


cdef bint all_finite(const double* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t index
    if dot(values, values, count) < INFINITY:
        return True
    for index in range(count):
        if not fabs(values[index]) < INFINITY:
            return False
    return True


cdef inline double sum_squares_block(
    const double* a, const input_float* b, Py_ssize_t size, double scale
) noexcept nogil:
    """Sum of the squared, scaled differences, for up to PAIRWISE_BLOCK_SIZE features."""
    cdef Py_ssize_t part, offset = 0
    cdef vec[N_ACCUMULATORS] sums
    cdef vec differences
    cdef double difference, total = 0
    if size >= N_ACCUMULATORS:
        for part in range(N_ACCUMULATORS // LANES):
            sums[part] = splat(0)
        while offset + N_ACCUMULATORS <= size:
            for part in range(N_ACCUMULATORS // LANES):
                differences = load_vector(a + offset + part * LANES)
                differences -= load_vector(b + offset + part * LANES)
                differences *= splat(scale)
                sums[part] += differences * differences
            offset += N_ACCUMULATORS
        total = sum_eight_pairwise(sums)
    while offset < size:
        difference = (a[offset] - b[offset]) * scale
        total += difference * difference
        offset += 1
    return total


cdef double sum_squares_pairwise(
    const double* a, const input_float* b, Py_ssize_t size, double scale
) noexcept nogil:
    """Sum of the squared, scaled differences, for any number of features."""
    if size <= PAIRWISE_BLOCK_SIZE:
        if scale == 1:  # compiled without the multiplication
            return sum_squares_block(a, b, size, 1)
        return sum_squares_block(a, b, size, scale)
    cdef Py_ssize_t half = size // (2 * N_ACCUMULATORS) * N_ACCUMULATORS
    cdef double first_half = sum_squares_pairwise(a, b, half, scale)
    return first_half + sum_squares_pairwise(a + half, b + half, size - half, scale)


cdef void sum_squares_batch(
    const double** a, const double** b, Py_ssize_t offset, Py_ssize_t size, double* totals
) noexcept nogil:
    """`sum_squares_pairwise` from `offset`, for PAIR_BATCH_SIZE pairs, whose latencies overlap."""
    cdef Py_ssize_t pair, part, feature, half, stop = offset + size
    cdef double[PAIR_BATCH_SIZE] second_halves
    cdef vec[PAIR_BATCH_SIZE][N_ACCUMULATORS] sums
    cdef vec differences
    cdef double difference
    if size > PAIRWISE_BLOCK_SIZE:
        half = size // (2 * N_ACCUMULATORS) * N_ACCUMULATORS
        sum_squares_batch(a, b, offset, half, totals)
        sum_squares_batch(a, b, offset + half, size - half, second_halves)
        for pair in range(PAIR_BATCH_SIZE):
            totals[pair] += second_halves[pair]
        return
    for pair in range(PAIR_BATCH_SIZE):
        for part in range(N_ACCUMULATORS // LANES):
            sums[pair][part] = splat(0)
    while offset + N_ACCUMULATORS <= stop:
        for pair in range(PAIR_BATCH_SIZE):
            for part in range(N_ACCUMULATORS // LANES):
                differences = load_vector(a[pair] + offset + part * LANES)
                differences -= load_vector(b[pair] + offset + part * LANES)
                sums[pair][part] += differences * differences
        offset += N_ACCUMULATORS
    for pair in range(PAIR_BATCH_SIZE):
        totals[pair] = sum_eight_pairwise(sums[pair])
    for feature in range(offset, stop):
        for pair in range(PAIR_BATCH_SIZE):
            difference = a[pair][feature] - b[pair][feature]
            totals[pair] += difference * difference


cdef inline double compute_squared_distance(
    const double* a, const input_float* b, Py_ssize_t size
) noexcept nogil:
    if size <= PAIRWISE_BLOCK_SIZE:
        return sum_squares_block(a, b, size, 1)
    return sum_squares_pairwise(a, b, size, 1)


cdef inline double finalize_distance(
    double squared, const double* a, const input_float* b, Py_ssize_t size
) noexcept nogil:
    """Return the square root of `squared`, recomputed with rescaling if it is out of range."""
    if MIN_SAFE_SQUARE < squared < INFINITY:
        return sqrt(squared)
    cdef double scale = ldexp(1, 600) if squared < 1 else ldexp(1, -600)
    return sqrt(sum_squares_pairwise(a, b, size, scale)) / scale


cdef inline double compute_distance(
    const double* a, const double* b, Py_ssize_t size
) noexcept nogil:
    """Euclidean distance, bit-identical to NumPy's ``sqrt(((a - b) ** 2).sum())`` on any CPU."""
    return finalize_distance(compute_squared_distance(a, b, size), a, b, size)
