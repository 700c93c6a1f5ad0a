"""SIMD primitives. Cython sees `vec` as a double, so its operators compile to vector code."""

from libc.stdint cimport uint32_t, uint64_t


cdef extern from "simd.h" nogil:
    ctypedef double real  # a float in modules compiled with -DUSE_FLOAT32
    ctypedef double vec  # LANES reals

    enum:
        LANES
        LOG2_LANES
        N_REGISTERS
        IS_FLOAT32

    vec splat(real value)
    real get_lane(vec x, int index)
    void set_lane(vec x, Py_ssize_t index, real value)  # a macro that modifies x
    void exchange_lanes(vec* a, vec* b, int group_size)
    void accumulate_lanes(double* totals, vec x)  # adds lane i to totals[i]
    void accumulate_four(double* totals, const real* values)
    vec select_less(vec a, vec b, vec if_true, vec if_false)  # `if_false` where a or b is NaN
    uint64_t mask_less(vec a, vec b)  # bit i is a[i] < b[i]
    int count_trailing_zeros(uint64_t bits)
    int popcount(uint64_t bits)
    vec keep_in_register(vec x)  # returns x; a load through it is not repeated for each use
    vec vmax(vec a, vec b)  # b where either is NaN
    vec vmin(vec a, vec b)
    vec vsqrt(vec x)
    vec vexp(vec x)  # for x <= 0; flushes to 0 well above the subnormal range
    vec vlog(vec x)  # for normal x > 0, and NaN for NaN
    vec split_exponent(vec x, vec* exponent)  # returns the mantissa of x > 0; adds to `exponent`
    vec vround(vec x)  # to the nearest integer, for small x
    void prefetch(const void* address)
    vec load_float32(const float* values)
    double sum_eight_pairwise(const vec* x)  # pairwise sum of the first 8 reals

    ctypedef uint32_t ivec  # INT_LANES 32-bit lanes with wraparound addition

    enum:
        INT_LANES
        HAS_FAST_BYTE_DOT  # whether accumulate_byte_dot has a native instruction

    ivec splat_int(uint32_t value)
    ivec dot_int16_pairs(ivec a, ivec b)  # per lane, the dot product of two int16 pairs
    # Per lane, adds the dot product of a's uint8 and b's int8 values to the sum of the two 16-bit
    # halves of `sums`, modulo 2^16. The sum of two adjacent products must be less than 2^15.
    ivec accumulate_byte_dot(ivec sums, ivec a, ivec b)
    uint64_t mask_greater_int(ivec a, ivec b)  # bit i is a[i] > b[i], as int32


cdef inline Py_ssize_t ceil_div(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    return (count + size - 1) // size


cdef inline void transpose_stage(vec* matrix, int stage) noexcept nogil:
    cdef int pair, index
    for pair in range(LANES // 2 if stage < LOG2_LANES else 0):
        index = pair + (pair >> stage << stage)
        exchange_lanes(&matrix[index], &matrix[index + (1 << stage)], 1 << stage)


cdef inline void transpose(vec* matrix) noexcept nogil:
    """Transpose a LANES x LANES matrix in place."""
    # Clang would not unroll a loop over the stages, and would shuffle lanes through memory.
    transpose_stage(matrix, 0)
    transpose_stage(matrix, 1)
    transpose_stage(matrix, 2)
    transpose_stage(matrix, 3)


cdef inline void reduce_sum_stage(vec* values, int count, int stage) noexcept nogil:
    cdef int pair
    cdef vec a, b
    for pair in range(max(count >> stage + 1, 1) if stage < LOG2_LANES else 0):
        a = values[2 * pair]
        b = values[2 * pair + 1] if count >> stage > 1 else a
        exchange_lanes(&a, &b, 1 << stage)
        values[pair] = a + b


cdef inline void reduce_sum_batch(vec* values, int count) noexcept nogil:
    """Store each vector's horizontal sum in the first `count` reals. `count` is a power of 2."""
    reduce_sum_stage(values, count, 0)
    reduce_sum_stage(values, count, 1)
    reduce_sum_stage(values, count, 2)
    reduce_sum_stage(values, count, 3)


cdef inline double reduce_sum(vec x) noexcept nogil:
    reduce_sum_batch(&x, 1)
    return get_lane(x, 0)


cdef inline double dot(const real* a, const real* b, Py_ssize_t size) noexcept nogil:
    """Return the inner product. Four independent accumulators hide the addition latency."""
    cdef Py_ssize_t accumulator, index = 0
    cdef vec[4] sums
    cdef double total = 0
    if size >= LANES:
        for accumulator in range(4):
            sums[accumulator] = splat(0)
        while index + 4 * LANES <= size:
            for accumulator in range(4):
                sums[accumulator] += (
                    (<const vec*>(a + index))[accumulator] * (<const vec*>(b + index))[accumulator]
                )
            index += 4 * LANES
        while index + LANES <= size:
            sums[0] += (<const vec*>(a + index))[0] * (<const vec*>(b + index))[0]
            index += LANES
        total = reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))
    while index < size:
        total += a[index] * b[index]
        index += 1
    return total


cdef inline void axpy(real* out, real scale, const real* x, Py_ssize_t size) noexcept nogil:
    """Compute out += scale * x."""
    cdef Py_ssize_t index
    for index in range(size // LANES):
        (<vec*>out)[index] += splat(scale) * (<const vec*>x)[index]
    for index in range(size - size % LANES, size):
        out[index] += scale * x[index]
