# Filters a task's rows with the quantized lower bound, and re-ranks the candidates exactly.
#
# Filtering starts with the cheapest codes. When a block has too many false positives, it switches
# from 8 to 16 bits, and then splits the queries into two subsets, each with a finer quantizer.

cdef enum:
    MIN_FILTER_QUERIES = 12  # fewer do not amortize the encoding of the rows
    QUANTIZER_TRAINING_ROWS = 32


cdef inline double compute_chebyshev_distance(
    const double* a, const double* b, Py_ssize_t n_features
) noexcept nogil:
    cdef Py_ssize_t part
    cdef vec differences, maxima = splat(0)
    cdef double result = 0
    for part in range(n_features // LANES):
        differences = (<const vec*>a)[part] - (<const vec*>b)[part]
        maxima = vmax(maxima, vmax(differences, -differences))
    for part in range(LANES):
        result = max(result, get_lane(maxima, part))
    return result


cdef ScalarQuantizer train_quantizer(
    ScanTask* task, const int* query_indices, Py_ssize_t n_queries, bint is_8bit
) noexcept nogil:
    """Return a quantizer that covers the queries, and the sampled rows up to the thresholds."""
    cdef Py_ssize_t i, row, n_padded = task.n_padded
    cdef const double* point
    cdef double center_distance, radius = 0, half_width = 0, search_radius = 0
    memset(task.center, 0, 8 * n_padded)
    for i in range(n_queries):
        axpy(task.center, 1.0 / n_queries, task.queries + query_indices[i] * n_padded, n_padded)
    for i in range(n_queries):
        point = task.queries + query_indices[i] * n_padded
        center_distance = compute_distance(point, task.center, n_padded)
        radius = max(radius, center_distance)
        half_width = max(half_width, compute_chebyshev_distance(point, task.center, n_padded))
        search_radius = max(
            search_radius, center_distance + task.collectors[query_indices[i]].threshold.distance
        )

    cdef Py_ssize_t count = min(QUANTIZER_TRAINING_ROWS, task.block_rows, task.n_rows)
    read_block(task, 0, count)
    for row in range(count):
        point = task.rows + row * n_padded
        radius = max(radius, min(search_radius, compute_distance(point, task.center, n_padded)))
        half_width = max(
            half_width, min(search_radius, compute_chebyshev_distance(point, task.center, n_padded))
        )
    return create_quantizer(task.center, radius, half_width, n_padded, is_8bit)


cdef void encode_queries(
    ScanTask* task, const ScalarQuantizer* quantizer, const int* query_indices, Py_ssize_t n_queries
) noexcept nogil:
    """Encode the queries into panels, padding the last panel with copies of the last query."""
    cdef Py_ssize_t slot, lane, word
    cdef uint32_t* column
    cdef const double* query
    cdef CodeInfo code
    for slot in range(ceil_div(n_queries, PANEL_WIDTH) * PANEL_WIDTH):
        query = task.queries + query_indices[min(slot, n_queries - 1)] * quantizer.n_padded
        code = encode_point(quantizer, query, True, task.point_buffer, task.row_codes.words)
        lane = slot % PANEL_WIDTH
        column = task.query_codes.words + (slot - lane) * quantizer.n_words + lane
        for word in range(quantizer.n_words):
            column[word * PANEL_WIDTH] = task.row_codes.words[word]
        task.query_codes.half_norms[slot] = code.half_norm
        task.query_errors[slot] = code.error
        task.code_thresholds[slot] = SIGN_BIT


cdef double encode_block(
    ScanTask* task, const ScalarQuantizer* quantizer, Py_ssize_t count
) noexcept nogil:
    """Encode the block's rows, and return their largest quantization error."""
    cdef Py_ssize_t row
    cdef double error = 0
    cdef CodeInfo code
    for row in range(count):
        code = encode_point(
            quantizer,
            task.rows + row * quantizer.n_padded,
            False,
            task.point_buffer,
            task.row_codes.words + row * quantizer.n_words,
        )
        task.row_codes.half_norms[row] = code.half_norm
        error = max(error, code.error)
    return error


cdef inline void update_code_threshold(
    ScanTask* task,
    const ScalarQuantizer* quantizer,
    const int* query_indices,
    Py_ssize_t slot,
    double row_error,
) noexcept nogil:
    cdef double threshold = task.collectors[query_indices[slot]].threshold.distance
    task.code_thresholds[slot] = quantize_threshold(
        quantizer, threshold, task.query_errors[slot] + row_error
    )


cdef Py_ssize_t filter_candidates(
    ScanTask* task, const ScalarQuantizer* quantizer, Py_ssize_t first, Py_ssize_t n_rows
) noexcept nogil:
    """Filter the block for the panel at slot `first`, specialized for each code width."""
    cdef CodeArray panel = CodeArray(
        task.query_codes.words + first * quantizer.n_words, task.query_codes.half_norms + first
    )
    cdef const uint32_t* code_thresholds = task.code_thresholds + first
    if quantizer.is_8bit:
        return filter_panel(
            panel, code_thresholds, task.row_codes, n_rows, quantizer.n_words, True, task.masks
        )
    return filter_panel(
        panel, code_thresholds, task.row_codes, n_rows, quantizer.n_words, False, task.masks
    )


cdef Py_ssize_t unpack_candidates(
    const CandidateMask* masks,
    Py_ssize_t n_masks,
    int first,
    int n_queries,
    int n_rows,
    Candidate* candidates,
) noexcept nogil:
    """Expand the masks of the panel at slot `first` into `candidates`, and return their count."""
    cdef Py_ssize_t mask_index, n_candidates = 0
    cdef uint64_t bits
    cdef unsigned bit
    cdef int slot, row
    for mask_index in range(n_masks):
        bits = masks[mask_index].bits
        while bits:
            bit = count_trailing_zeros(bits)
            bits &= bits - 1
            slot = first + masks[mask_index].first_query + bit % INT_LANES
            row = masks[mask_index].first_row + bit // INT_LANES
            candidates[n_candidates].slot, candidates[n_candidates].row = slot, row
            n_candidates += (slot < n_queries) & (row < n_rows)
    return n_candidates


cdef void compute_distance_batches(
    ScanTask* task, const int* query_indices, Py_ssize_t n_candidates
) noexcept nogil:
    """Compute the exact distances of long points. The last batch repeats the last candidate."""
    cdef Py_ssize_t batch, pair, n_padded = task.n_padded, n_features = task.train.n_features
    cdef Candidate* candidates[PAIR_BATCH_SIZE]
    cdef const double* queries[PAIR_BATCH_SIZE]
    cdef const double* rows[PAIR_BATCH_SIZE]
    cdef double[PAIR_BATCH_SIZE] squared
    for batch in range(ceil_div(n_candidates, PAIR_BATCH_SIZE)):
        for pair in range(PAIR_BATCH_SIZE):
            candidates[pair] = (
                task.candidates + min(batch * PAIR_BATCH_SIZE + pair, n_candidates - 1)
            )
            queries[pair] = task.queries + query_indices[candidates[pair].slot] * n_padded
            rows[pair] = task.rows + candidates[pair].row * n_padded
        sum_squares_batch(queries, rows, 0, n_features, squared)
        for pair in range(PAIR_BATCH_SIZE):
            candidates[pair].distance = finalize_distance(
                squared[pair], queries[pair], rows[pair], n_features
            )


cdef void compute_candidate_distances(
    ScanTask* task, const int* query_indices, Py_ssize_t n_candidates
) noexcept nogil:
    """Compute the exact distances. No branch depends on one, so the iterations pipeline."""
    cdef Py_ssize_t index, prefetch_index
    cdef Py_ssize_t n_padded = task.n_padded, n_features = task.train.n_features
    cdef Candidate* candidate
    if n_features > PAIRWISE_BLOCK_SIZE:
        compute_distance_batches(task, query_indices, n_candidates)
        return
    for index in range(n_candidates):
        prefetch_index = query_indices[task.candidates[min(index + 3, n_candidates - 1)].slot]
        prefetch_bytes(task.queries + prefetch_index * n_padded, 8 * n_padded)
        prefetch(task.collectors + prefetch_index)
        candidate = task.candidates + index
        candidate.distance = compute_distance(
            task.queries + query_indices[candidate.slot] * n_padded,
            task.rows + candidate.row * n_padded,
            n_features,
        )


cdef Py_ssize_t collect_candidates(
    ScanTask* task,
    const ScalarQuantizer* quantizer,
    const int* query_indices,
    Py_ssize_t n_candidates,
    double row_error,
) noexcept nogil:
    """Add the candidates to their collectors, and return the number of false positives."""
    cdef Py_ssize_t index, n_accepted = 0, n_false_positives = 0
    cdef Candidate candidate
    cdef Neighbor threshold
    cdef TopKCollector* collector
    for index in range(n_candidates):
        candidate = task.candidates[index]
        threshold = task.collectors[query_indices[candidate.slot]].threshold
        task.candidates[n_accepted] = candidate
        n_accepted += precedes(
            Neighbor(candidate.distance, task.row_indices[candidate.row]), threshold
        )
        n_false_positives += candidate.distance > threshold.distance
    for index in range(n_accepted):
        prefetch_last_entries(
            task.collectors + query_indices[task.candidates[min(index + 3, n_accepted - 1)].slot]
        )
        candidate = task.candidates[index]
        collector = task.collectors + query_indices[candidate.slot]
        add_result(collector, Neighbor(candidate.distance, task.row_indices[candidate.row]))
        if collector.count == collector.k:  # otherwise its threshold did not change
            update_code_threshold(task, quantizer, query_indices, candidate.slot, row_error)
    return n_false_positives


cdef Py_ssize_t filter_block(
    ScanTask* task,
    const ScalarQuantizer* quantizer,
    const int* query_indices,
    int n_queries,
    int n_rows,
    double row_error,
) noexcept nogil:
    """Filter and re-rank one block, and return the number of false positives."""
    cdef Py_ssize_t n_masks, n_candidates = 0, n_false_positives = 0
    cdef int first = 0
    while first < n_queries:
        n_masks = filter_candidates(task, quantizer, first, n_rows)
        n_candidates += unpack_candidates(
            task.masks, n_masks, first, n_queries, n_rows, task.candidates + n_candidates
        )
        first += PANEL_WIDTH
        if n_candidates >= RERANK_BATCH_SIZE or first >= n_queries:
            compute_candidate_distances(task, query_indices, n_candidates)
            n_false_positives += collect_candidates(
                task, quantizer, query_indices, n_candidates, row_error
            )
            n_candidates = 0
    return n_false_positives


cdef Py_ssize_t filter_while_selective(
    ScanTask* task,
    const ScalarQuantizer* quantizer,
    const int* query_indices,
    Py_ssize_t n_queries,
    Py_ssize_t position,
) noexcept nogil:
    """Filter blocks until one has too many false positives. Return the next scan position."""
    cdef Py_ssize_t slot, n_scanned, n_false_positives, count = RUN_LENGTH
    cdef double error, row_error = -1
    encode_queries(task, quantizer, query_indices, n_queries)
    while position < task.n_rows:
        # Start with small blocks: a new quantizer may be coarse, and early thresholds drop fast.
        n_scanned = task.n_prior_rows + position + 1
        count = min(2 * count, TILE_ROWS * (1 + n_scanned // 16), task.block_rows)
        count = min(count, task.n_rows - position)
        read_block(task, position, count)
        error = encode_block(task, quantizer, count)
        if error > row_error:
            row_error = error
            for slot in range(n_queries):
                update_code_threshold(task, quantizer, query_indices, slot, row_error)
        n_false_positives = filter_block(
            task, quantizer, query_indices, <int>n_queries, <int>count, row_error
        )
        position += count
        # An exact filter also passes k / n_scanned of the pairs, and a split re-encodes every row.
        if n_false_positives > count * (n_queries * (0.03 + 8.0 * task.k / n_scanned) + 3):
            break
    return position


cdef Py_ssize_t partition_queries(
    ScanTask* task, int* query_indices, Py_ssize_t n_queries
) noexcept nogil:
    """Split the queries along the axis of largest deviation. Return the first part's size."""
    cdef Py_ssize_t i, feature, axis = 0, n_outer = 0, n_padded = task.n_padded
    cdef double deviation, max_deviation = 0
    for i in range(n_queries):
        for feature in range(n_padded):
            deviation = task.queries[query_indices[i] * n_padded + feature] - task.center[feature]
            if fabs(deviation) > fabs(max_deviation):
                axis, max_deviation = feature, deviation
    for i in range(n_queries):
        deviation = task.queries[query_indices[i] * n_padded + axis] - task.center[axis]
        if deviation / max_deviation > 0.25:
            query_indices[i], query_indices[n_outer] = query_indices[n_outer], query_indices[i]
            n_outer += 1
    return n_outer


cdef void filter_rows(
    ScanTask* task, int* query_indices, Py_ssize_t n_queries, Py_ssize_t position, bint is_8bit
) noexcept nogil:
    """Filter the rows from `position`, and record each query's resume position."""
    cdef Py_ssize_t i, n_outer
    cdef ScalarQuantizer quantizer
    while n_queries >= MIN_FILTER_QUERIES:
        quantizer = train_quantizer(task, query_indices, n_queries, is_8bit)
        if not 1e-280 < quantizer.scale < 1e280:
            break
        position = filter_while_selective(task, &quantizer, query_indices, n_queries, position)
        if position == task.n_rows:
            break
        if not is_8bit:
            n_outer = partition_queries(task, query_indices, n_queries)
            if 0 < n_outer < n_queries:
                filter_rows(task, query_indices, n_outer, position, False)
                query_indices += n_outer
                n_queries -= n_outer
        is_8bit = False
    for i in range(n_queries):
        task.resume_positions[query_indices[i]] = position
