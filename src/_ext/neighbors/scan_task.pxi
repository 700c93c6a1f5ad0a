# One thread's part of a scan: a group of queries against a slice of the rows, block by block.

cdef enum:
    RUN_LENGTH = 8  # consecutive rows that stay contiguous in the shuffled order
    RERANK_BATCH_SIZE = 128
    MAX_BLOCK_ROWS = 256
    L1_VALUES = 2048


cdef struct Candidate:
    int slot  # the query's position in `query_indices`
    int row  # the row's offset in the block
    double distance


cdef struct ScanTask:
    const StridedMatrix* train
    Py_ssize_t first_row
    Py_ssize_t n_rows
    Py_ssize_t shuffle_stride  # between consecutively visited runs, in runs
    Py_ssize_t n_prior_rows  # rows that earlier tasks scanned for these collectors
    Py_ssize_t n_padded
    Py_ssize_t block_rows
    Py_ssize_t k
    bint is_finite
    # Indexed by query.
    TopKCollector* collectors
    double* queries
    Py_ssize_t* resume_positions  # the scan position at which filtering stopped
    # Indexed by slot, for the subset of the queries that is being filtered.
    CodeArray query_codes
    double* query_errors
    uint32_t* code_thresholds
    # For the current block of rows.
    double* rows
    Py_ssize_t* row_indices
    CodeArray row_codes
    CandidateMask* masks
    Candidate* candidates
    # Each of length n_padded.
    double* center
    double* point_buffer


cdef inline Py_ssize_t get_padding() noexcept nogil:
    """Return the multiple to which points are padded, to fill whole vectors and code words."""
    return max(<Py_ssize_t>LANES, 4)


cdef Py_ssize_t partition_workspace(
    ScanTask* task, Py_ssize_t n_queries, char* scratch
) noexcept nogil:
    """Assign the task's buffers within `scratch` (which may be NULL). Return the byte count."""
    cdef Py_ssize_t offset = 0, n_padded = task.n_padded, n_rows = task.block_rows
    cdef Py_ssize_t n_slots = ceil_div(n_queries, PANEL_WIDTH) * PANEL_WIDTH
    task.queries = <double*>allocate_scratch(scratch, &offset, 8 * n_queries * n_padded)
    task.resume_positions = <Py_ssize_t*>allocate_scratch(scratch, &offset, 8 * n_queries)
    task.query_codes.words = <uint32_t*>allocate_scratch(scratch, &offset, 2 * n_slots * n_padded)
    task.query_codes.half_norms = <uint32_t*>allocate_scratch(scratch, &offset, 4 * n_slots)
    task.query_errors = <double*>allocate_scratch(scratch, &offset, 8 * n_slots)
    task.code_thresholds = <uint32_t*>allocate_scratch(scratch, &offset, 4 * n_slots)
    task.rows = <double*>allocate_scratch(scratch, &offset, 8 * n_rows * n_padded)
    task.row_indices = <Py_ssize_t*>allocate_scratch(scratch, &offset, 8 * n_rows)
    task.row_codes.words = <uint32_t*>allocate_scratch(scratch, &offset, 2 * n_rows * n_padded)
    task.row_codes.half_norms = <uint32_t*>allocate_scratch(scratch, &offset, 4 * n_rows)
    task.masks = <CandidateMask*>allocate_scratch(
        scratch, &offset, sizeof(CandidateMask) * n_rows * PANEL_VECTORS
    )
    task.candidates = <Candidate*>allocate_scratch(
        scratch, &offset, sizeof(Candidate) * (n_rows * PANEL_WIDTH + RERANK_BATCH_SIZE)
    )
    task.center = <double*>allocate_scratch(scratch, &offset, 8 * n_padded)
    task.point_buffer = <double*>allocate_scratch(scratch, &offset, 8 * n_padded)
    return offset


cdef Py_ssize_t find_shuffle_stride(Py_ssize_t count) noexcept nogil:
    """Return a stride near ``count`` over the golden ratio that is coprime with `count`.

    In sequential order, each row of sorted data could be nearer than the last, and pass the filter.
    """
    cdef Py_ssize_t a, b, stride = <Py_ssize_t>(0.618034 * count)
    while count > 1:
        a, b = count, stride
        while b:
            a, b = b, a % b
        if a == 1:
            return stride
        stride += 1
    return 1


cdef inline void clear_padding(
    double* point, Py_ssize_t n_features, Py_ssize_t n_padded
) noexcept nogil:
    """Zero the padding. This also overwrites the last features, so call it before `read_row`."""
    if n_padded > n_features:
        memset(point + n_padded - get_padding(), 0, 8 * get_padding())


cdef inline Py_ssize_t get_row_index(const ScanTask* task, Py_ssize_t position) noexcept nogil:
    cdef Py_ssize_t run = position // RUN_LENGTH, n_runs = task.n_rows // RUN_LENGTH
    if run < n_runs:
        run = run * task.shuffle_stride % n_runs
    return task.first_row + run * RUN_LENGTH + position % RUN_LENGTH


cdef void read_block(ScanTask* task, Py_ssize_t position, Py_ssize_t count) noexcept nogil:
    """Copy `count` rows, from `position` in the shuffled order, to `task.rows` as float64."""
    cdef StridedMatrix train = task.train[0]
    cdef Py_ssize_t row, feature, prefetch_index
    cdef Py_ssize_t n_features = train.n_features, n_padded = task.n_padded
    cdef Py_ssize_t prefetch_distance = 2 + 256 // n_padded
    cdef Py_ssize_t* indices = task.row_indices
    for row in range(count):
        indices[row] = get_row_index(task, position + row)
        clear_padding(task.rows + row * n_padded, n_features, n_padded)
    if train.feature_stride == train.item_size:
        for row in range(count):
            prefetch_index = indices[min(row + prefetch_distance, count - 1)]
            prefetch_bytes(
                train.data + prefetch_index * train.row_stride, n_features * train.item_size
            )
            read_row(&train, indices[row], task.rows + row * n_padded)
    else:  # most likely in Fortran order
        for feature in range(n_features):
            for row in range(count):
                task.rows[row * n_padded + feature] = read_value(&train, indices[row], feature)
    task.is_finite &= all_finite(task.rows, count * n_padded)


cdef inline void scan_typed_rows(
    ScanTask* task, const input_float* first, Py_ssize_t n_queries
) noexcept nogil:
    """Scan the rows for a few queries without copying them. This is bound by memory bandwidth."""
    cdef Py_ssize_t offset, query_index
    cdef Py_ssize_t n_features = task.train.n_features, stride = task.train.row_stride
    cdef Py_ssize_t prefetch_distance = stride * (1 + 2048 // (n_features * sizeof(input_float)))
    cdef const input_float* row
    cdef const double* query
    cdef double squared
    for offset in range(task.n_rows):
        row = <const input_float*>(<const char*>first + offset * stride)
        prefetch_bytes(<const char*>row + prefetch_distance, n_features * sizeof(input_float))
        for query_index in range(n_queries):
            query = task.queries + query_index * task.n_padded
            squared = compute_squared_distance(query, row, n_features)
            if task.collectors[query_index].squared_threshold < squared < INFINITY:
                continue
            if not squared < INFINITY:
                copy_values(row, n_features, task.point_buffer)
                task.is_finite &= all_finite(task.point_buffer, n_features)
            add_result(
                task.collectors + query_index,
                Neighbor(
                    finalize_distance(squared, query, row, n_features), task.first_row + offset
                ),
            )


cdef void scan_without_copy(ScanTask* task, Py_ssize_t n_queries) noexcept nogil:
    cdef const char* first = task.train.data + task.first_row * task.train.row_stride
    if task.train.item_size == sizeof(float):
        scan_typed_rows(task, <const float*>first, n_queries)
    else:
        scan_typed_rows(task, <const double*>first, n_queries)


cdef inline void scan_block(
    ScanTask* task, Py_ssize_t query_index, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t n_features
) noexcept nogil:
    """Scan block rows [start, stop) for one query. A separate distance loop pipelines better."""
    cdef Py_ssize_t row, n_padded = task.n_padded
    cdef const double* query = task.queries + query_index * n_padded
    cdef TopKCollector* collector = task.collectors + query_index
    cdef double[MAX_BLOCK_ROWS] squared
    cdef double row_distance, min_squared = INFINITY
    for row in range(start, stop):
        squared[row] = compute_squared_distance(query, task.rows + row * n_padded, n_features)
        min_squared = min(min_squared, squared[row])
    if collector.k == 1:
        collector.squared_threshold = min(
            collector.squared_threshold, add_rounding_margin(min_squared)
        )
    for row in range(start, stop):
        if squared[row] <= collector.squared_threshold:
            row_distance = finalize_distance(
                squared[row], query, task.rows + row * n_padded, n_features
            )
            add_result(collector, Neighbor(row_distance, task.row_indices[row]))


cdef void scan_remaining_rows(ScanTask* task, Py_ssize_t n_queries) noexcept nogil:
    """Scan by brute force from each query's resume position."""
    cdef Py_ssize_t query_index, start, count, position = task.n_rows
    for query_index in range(n_queries):
        position = min(position, task.resume_positions[query_index])
    while position < task.n_rows:
        count = min(
            task.block_rows, RUN_LENGTH + L1_VALUES // task.n_padded, task.n_rows - position
        )
        read_block(task, position, count)
        for query_index in range(n_queries):
            start = max(task.resume_positions[query_index] - position, 0)
            scan_block(task, query_index, start, count, task.train.n_features)
        position += count
