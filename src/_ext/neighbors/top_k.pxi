# Collects the k nearest neighbors of one query, and the selection and sorting that it needs.

cdef enum:
    MAX_SORTED_K = 24  # a larger k uses a reservoir of 2k entries, reduced by quickselect
    INSERTION_SORT_SIZE = 8


cdef struct Neighbor:
    double distance
    Py_ssize_t index


cdef struct TopKCollector:
    Neighbor threshold  # only a result that precedes this can be in the top k
    double squared_threshold  # a larger squared distance exceeds `threshold`
    Neighbor* entries
    Py_ssize_t count
    Py_ssize_t k


cdef inline bint precedes(Neighbor a, Neighbor b) noexcept nogil:
    """Order by distance, then by index. Branchless, because the outcome is unpredictable."""
    return (a.distance < b.distance) | ((a.distance <= b.distance) & (a.index < b.index))


cdef inline void insert_sorted(Neighbor* entries, Py_ssize_t count, Neighbor entry) noexcept nogil:
    while count > 0 and entry.distance <= entries[count - 1].distance:
        if entry.distance >= entries[count - 1].distance and entry.index > entries[count - 1].index:
            break
        entries[count] = entries[count - 1]
        count -= 1
    entries[count] = entry


cdef inline void insertion_sort(Neighbor* entries, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t n_sorted
    for n_sorted in range(1, count):
        insert_sorted(entries, n_sorted, entries[n_sorted])


cdef inline uint64_t hash_seed(uint64_t seed) noexcept nogil:
    return (seed + 1) * <uint64_t>0x9E3779B97F4A7C15ULL >> 32


cdef inline Py_ssize_t select_pivot(const Neighbor* entries, Py_ssize_t count) noexcept nogil:
    """Return the index of a median-of-three pivot, pseudo-random to avoid the worst case."""
    cdef Py_ssize_t third = count // 3
    cdef Py_ssize_t a = hash_seed(entries[0].index + count) * third >> 32
    cdef Py_ssize_t b = a + third, c = b + third
    cdef bint a_precedes_b = precedes(entries[a], entries[b])
    cdef Py_ssize_t outer = c if a_precedes_b == precedes(entries[a], entries[c]) else a
    return b if a_precedes_b == precedes(entries[b], entries[c]) else outer


cdef Py_ssize_t partition(Neighbor* entries, Py_ssize_t count) noexcept nogil:
    """Apply a branchless Lomuto partition, and return the pivot's final index."""
    cdef Py_ssize_t position = select_pivot(entries, count), split = 0
    cdef Neighbor entry, pivot = entries[position]
    entries[position] = entries[count - 1]
    for position in range(count - 1):
        entry = entries[position]
        # Copy each field: a 16-byte load after two 8-byte stores defeats store forwarding.
        entries[position].distance = entries[split].distance
        entries[position].index = entries[split].index
        entries[split].distance = entry.distance
        entries[split].index = entry.index
        split += precedes(entry, pivot)
    entries[count - 1] = entries[split]
    entries[split] = pivot
    return split


cdef void quickselect(Neighbor* entries, Py_ssize_t count, Py_ssize_t rank) noexcept nogil:
    """Partition `entries` so that ``entries[rank]`` is in its sorted position."""
    cdef Py_ssize_t split, start = 0, stop = count
    while stop - start > INSERTION_SORT_SIZE:
        split = start + partition(entries + start, stop - start)
        if split <= rank:
            start = split + 1
        if split >= rank:
            stop = split
    insertion_sort(entries + start, stop - start)


cdef void partial_sort(Neighbor* entries, Py_ssize_t count, Py_ssize_t k) noexcept nogil:
    """Move the `k` smallest entries to the front, in sorted order."""
    cdef Py_ssize_t split
    while count > INSERTION_SORT_SIZE:
        split = partition(entries, count)
        if split + 1 < k:
            partial_sort(entries + split + 1, count - split - 1, k - split - 1)
        count = split
    insertion_sort(entries, count)


cdef inline Py_ssize_t get_capacity(Py_ssize_t k) noexcept nogil:
    return k if k <= MAX_SORTED_K else 2 * k


cdef inline double add_rounding_margin(double squared) noexcept nogil:
    """Return a bound above which every value has a larger rounded square root than `squared`."""
    return max(squared * (1 + 1e-14), 2 * MIN_SAFE_SQUARE)


cdef inline void set_threshold(TopKCollector* collector, Neighbor threshold) noexcept nogil:
    collector.threshold = threshold
    collector.squared_threshold = add_rounding_margin(threshold.distance * threshold.distance)


cdef inline void init_collector(
    TopKCollector* collector, Neighbor* entries, Py_ssize_t k, double radius
) noexcept nogil:
    collector.entries, collector.count, collector.k = entries, 0, k
    set_threshold(collector, Neighbor(radius, PY_SSIZE_T_MAX))


cdef inline void prefetch_last_entries(const TopKCollector* collector) noexcept nogil:
    prefetch_bytes(collector.entries + max(collector.count - 10, 0), 3 * CACHE_LINE)


cdef inline void add_result(TopKCollector* collector, Neighbor entry) noexcept nogil:
    """Insert `entry` if it may be in the top k. The final result is independent of call order."""
    cdef Py_ssize_t k = collector.k
    if not precedes(entry, collector.threshold):
        return
    if k <= MAX_SORTED_K:
        collector.count = min(collector.count + 1, k)
        insert_sorted(collector.entries, collector.count - 1, entry)
    else:
        collector.entries[collector.count] = entry
        collector.count += 1
        if collector.count < get_capacity(k):
            return
        quickselect(collector.entries, collector.count, k - 1)
        collector.count = k
    if collector.count == k:
        set_threshold(collector, collector.entries[k - 1])


cdef void bucket_sort(
    const Neighbor* entries, Py_ssize_t count, Py_ssize_t k, Neighbor* out, Py_ssize_t* bucket_ends
) noexcept nogil:
    """Like `partial_sort`, into `out`, but in linear time for evenly distributed distances."""
    cdef Py_ssize_t position, bucket, start = 0
    cdef double low = INFINITY, high = 0
    for position in range(count):
        low, high = min(low, entries[position].distance), max(high, entries[position].distance)
    cdef double scale = (count - 1) / (high - low)
    if not 0 < scale < INFINITY:
        memcpy(out, entries, count * sizeof(Neighbor))
        partial_sort(out, count, k)
        return
    memset(bucket_ends, 0, count * sizeof(Py_ssize_t))
    for position in range(count):
        bucket_ends[<Py_ssize_t>((entries[position].distance - low) * scale)] += 1
    for bucket in range(count):
        start, bucket_ends[bucket] = start + bucket_ends[bucket], start
    for position in range(count):
        bucket = <Py_ssize_t>((entries[position].distance - low) * scale)
        out[bucket_ends[bucket]] = entries[position]
        bucket_ends[bucket] += 1
    bucket = start = 0
    while start < k:
        if bucket_ends[bucket] - start > INSERTION_SORT_SIZE:
            partial_sort(out + start, bucket_ends[bucket] - start, bucket_ends[bucket] - start)
        start = bucket_ends[bucket]
        bucket += 1
    insertion_sort(out, start)


cdef inline Py_ssize_t get_sort_bytes(Py_ssize_t k) noexcept nogil:
    return get_capacity(k) * (sizeof(Neighbor) + sizeof(Py_ssize_t))


cdef void write_results(
    const TopKCollector* collector, double* distances, Py_ssize_t* indices, Neighbor* workspace
) noexcept nogil:
    """Write the sorted top k. If fewer lie within the radius, set the last distance to NaN."""
    cdef Py_ssize_t rank, k = collector.k, count = collector.count
    cdef const Neighbor* entries = collector.entries
    if count < k:
        distances[k - 1] = NAN
        return
    if k > MAX_SORTED_K:
        bucket_sort(entries, count, k, workspace, <Py_ssize_t*>(workspace + count))
        entries = workspace
    for rank in range(k):
        distances[rank], indices[rank] = entries[rank].distance, entries[rank].index
