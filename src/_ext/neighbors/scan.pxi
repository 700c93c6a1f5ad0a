# Parallel brute-force scan, in chunks of rows that are short enough to check for signals between.
#
# The queries are split into groups. With fewer groups than threads, each chunk is also split into
# slices, whose separate collectors are merged at the end.

cdef enum:
    MAX_GROUP_SIZE = 2560
    MAX_GROUP_ENTRIES = 1 << 18  # group_size * k
    MAX_GROUP_VALUES = 1 << 20  # group_size * n_features
    BLOCK_VALUES = 1 << 14
    MIN_FILTER_VALUES = 3000
    MIN_SHUFFLE_QUERIES = 32  # fewer queries are memory-bound, where sequential access is fastest
    TASKS_PER_THREAD = 2
    CHUNK_NANOSECONDS = 650000000  # assuming that the filter prunes nothing
    MIN_THREAD_NANOSECONDS = 300000  # less work does not amortize waking a thread


cdef struct ScanContext:
    StridedMatrix train
    StridedMatrix queries
    double* distances
    Py_ssize_t* indices
    Py_ssize_t k
    Py_ssize_t group_size
    Py_ssize_t n_slices
    # The current batch of queries, and its collectors of shape (n_slices, n_queries).
    Py_ssize_t first_query
    Py_ssize_t n_queries
    TopKCollector* collectors
    Neighbor* entries
    # The current chunk of rows.
    Py_ssize_t first_row
    Py_ssize_t n_rows


cdef ScanTask create_scan_task(const ScanContext* context) noexcept nogil:
    cdef ScanTask task
    task.train = &context.train
    task.k = context.k
    task.n_padded = ceil_div(context.train.n_features, get_padding()) * get_padding()
    task.block_rows = 16 * max(1, min(MAX_BLOCK_ROWS, BLOCK_VALUES // task.n_padded) // 16)
    task.is_finite = True
    return task


cdef void run_scan_task(
    const void* context_pointer, Py_ssize_t task_index, void* scratch, double* n_invalid
) noexcept nogil:
    """Scan one slice of the chunk for one query group. Set `n_invalid[0]` on NaN or infinity."""
    cdef const ScanContext* context = <const ScanContext*>context_pointer
    cdef Py_ssize_t first = task_index // context.n_slices * context.group_size
    cdef Py_ssize_t slice_index = task_index % context.n_slices
    cdef Py_ssize_t query, n_queries = min(context.group_size, context.n_queries - first)
    cdef Py_ssize_t first_collector = slice_index * context.n_queries + first, k = context.k
    cdef int[MAX_GROUP_SIZE] query_indices
    cdef Neighbor* entries
    cdef double radius
    cdef ScanTask task = create_scan_task(context)
    cdef Py_ssize_t n_padded = task.n_padded
    partition_workspace(&task, n_queries, <char*>scratch)
    task.collectors = context.collectors + first_collector
    task.first_row = context.first_row + context.n_rows * slice_index // context.n_slices
    cdef Py_ssize_t slice_end = context.n_rows * (slice_index + 1) // context.n_slices
    task.n_rows = context.first_row + slice_end - task.first_row
    task.n_prior_rows = context.first_row // context.n_slices
    task.shuffle_stride = 1
    if n_queries >= MIN_SHUFFLE_QUERIES:
        task.shuffle_stride = find_shuffle_stride(task.n_rows // RUN_LENGTH)

    for query in range(n_queries):
        query_indices[query], task.resume_positions[query] = <int>query, 0
        clear_padding(task.queries + query * n_padded, context.queries.n_features, n_padded)
        read_row(
            &context.queries, context.first_query + first + query, task.queries + query * n_padded
        )
        if context.first_row == 0:
            entries = context.entries + (first_collector + query) * get_capacity(k)
            radius = context.distances[(context.first_query + first + query) * k + k - 1]
            init_collector(task.collectors + query, entries, k, radius)
    task.is_finite = all_finite(task.queries, n_queries * n_padded)

    # A coarse filter saves less as k becomes a larger fraction of the rows.
    cdef Py_ssize_t rows_per_neighbor = context.train.n_rows // context.n_slices // k
    cdef bint is_8bit = HAS_FAST_BYTE_DOT and 16 <= n_padded <= 512 and rows_per_neighbor >= 400
    if n_queries < MIN_FILTER_QUERIES and context.train.feature_stride == context.train.item_size:
        scan_without_copy(&task, n_queries)
    else:
        if rows_per_neighbor >= 3 and task.n_rows * (n_padded + 16) >= MIN_FILTER_VALUES:
            filter_rows(&task, query_indices, n_queries, 0, is_8bit)
        scan_remaining_rows(&task, n_queries)
    n_invalid[0] = not task.is_finite


cdef void run_merge_task(
    const void* context_pointer, Py_ssize_t group, void* scratch, double* _
) noexcept nogil:
    """Merge the slices' collectors for one group, and write its results."""
    cdef const ScanContext* context = <const ScanContext*>context_pointer
    cdef Py_ssize_t query, slice_index, entry, output_offset, first = group * context.group_size
    cdef TopKCollector* other
    for query in range(first, min(first + context.group_size, context.n_queries)):
        for slice_index in range(1, context.n_slices):
            other = context.collectors + slice_index * context.n_queries + query
            for entry in range(other.count):
                add_result(context.collectors + query, other.entries[entry])
        output_offset = (context.first_query + query) * context.k
        write_results(
            context.collectors + query,
            context.distances + output_offset,
            context.indices + output_offset,
            <Neighbor*>scratch,
        )


cdef inline double estimate_distance_cost(Py_ssize_t n_features) noexcept nogil:
    """Return the approximate cost of one exact distance, in nanoseconds."""
    return 4 + 0.15 * n_features


cdef void partition_scan(ScanContext* context, int n_threads) noexcept:
    """Set the largest uniform `group_size` that threads and memory allow, and then `n_slices`."""
    cdef Py_ssize_t n_queries = context.queries.n_rows, n_features = context.train.n_features
    cdef Py_ssize_t max_group_size = min(
        MAX_GROUP_SIZE, MAX_GROUP_ENTRIES // context.k, MAX_GROUP_VALUES // n_features
    )
    cdef Py_ssize_t n_groups = ceil_div(n_queries, max(max_group_size, 1))
    # Each slice collects its own top k, and each group encodes every row: choose the cheaper split.
    cdef Py_ssize_t max_slices = max(1, context.train.n_rows // (4 * context.k))
    if n_queries >= 128 * n_threads or context.train.n_rows < 1000 * context.k * n_threads:
        n_groups = ceil_div(n_groups, n_threads) * n_threads
    context.group_size = ceil_div(n_queries, n_groups)
    context.n_slices = min(max(1, n_threads // ceil_div(n_queries, context.group_size)), max_slices)


def scan(
    train,
    queries,
    double[:, ::1] distances not None,
    Py_ssize_t[:, ::1] indices not None,
    int n_threads,
):
    """Write each query's nearest rows of `train`. Return whether all input values are finite."""
    cdef ScanContext context
    context.train, context.queries = view_matrix(train), view_matrix(queries)
    check_search_shapes(
        context.train.n_rows, context.train.n_features, &context.queries, distances, indices
    )
    context.distances, context.indices = &distances[0, 0], &indices[0, 0]
    context.k = distances.shape[1]
    cdef double distance_cost = estimate_distance_cost(context.train.n_features)
    cdef double total_cost = distance_cost * context.train.n_rows * context.queries.n_rows
    n_threads = <int>max(1, min(n_threads, total_cost / MIN_THREAD_NANOSECONDS))
    partition_scan(&context, n_threads)

    cdef ScanTask task = create_scan_task(&context)
    cdef Py_ssize_t scratch_bytes = partition_workspace(&task, context.group_size, NULL)
    cdef Py_ssize_t batch_size = min(
        context.queries.n_rows, TASKS_PER_THREAD * n_threads * context.group_size
    )
    cdef double row_cost = distance_cost * (max(context.group_size, batch_size // n_threads) + 8)
    cdef Py_ssize_t slice_rows = <Py_ssize_t>(CHUNK_NANOSECONDS / row_cost)
    cdef Py_ssize_t n_chunks = ceil_div(context.train.n_rows, context.n_slices * max(slice_rows, 1))
    cdef Py_ssize_t chunk_rows = ceil_div(context.train.n_rows, n_chunks)
    cdef Py_ssize_t first_query, first_row, n_groups, n_collectors = context.n_slices * batch_size
    cdef double n_invalid = 0
    context.collectors = <TopKCollector*>malloc(n_collectors * sizeof(TopKCollector))
    context.entries = <Neighbor*>malloc(n_collectors * get_capacity(context.k) * sizeof(Neighbor))
    try:
        if context.collectors == NULL or context.entries == NULL:
            raise MemoryError("cannot allocate the top-k collectors")
        for first_query in range(0, context.queries.n_rows, batch_size):
            context.first_query = first_query
            context.n_queries = min(batch_size, context.queries.n_rows - first_query)
            n_groups = ceil_div(context.n_queries, context.group_size)
            for first_row in range(0, context.train.n_rows, chunk_rows):
                context.first_row = first_row
                context.n_rows = min(chunk_rows, context.train.n_rows - first_row)
                run_blocks(
                    run_scan_task,
                    &context,
                    n_groups * context.n_slices,
                    scratch_bytes,
                    &n_invalid,
                    1,
                    n_threads,
                )
                PyErr_CheckSignals()
                if n_invalid:
                    return False
            run_blocks(
                run_merge_task, &context, n_groups, get_sort_bytes(context.k), NULL, 0, n_threads
            )
    finally:
        free(context.collectors)
        free(context.entries)
    return True
