# Scalar quantization, for a distance lower bound that prunes most rows and never a true neighbor.
#
# Points are centered, scaled, clipped to a box, projected onto a ball, and rounded to 8 or 16 bits.
# For codes q and x, |q - x|^2 / 2 = |q|^2 / 2 + |x|^2 / 2 - q.x is exact in integers. It gives a
# lower bound on the true distance, because:
#   - projection onto a convex set is non-expansive;
#   - rounding increases a distance by at most the two quantization errors, which are computed;
#   - unsigned overflow can only decrease a sum.

cdef enum:
    TILE_ROWS = 4  # a register tile is TILE_ROWS rows by one panel of queries
    PANEL_VECTORS = 2
    PANEL_WIDTH = PANEL_VECTORS * INT_LANES  # one query in each lane
    INT8_MAX_VALUE = 90  # the 8-bit dot product saturates beyond 2 * (2 * 90) * 90
    INT8_MAX_NORM = 255  # 8-bit sums overflow at a distance of 362, which is rare in this ball
    INT16_MAX_NORM = 32000

# XORed into sums and thresholds, so that the faster signed comparison orders them as unsigned.
cdef const uint32_t SIGN_BIT = 0x80000000U


cdef struct ScalarQuantizer:
    const double* center  # zero-padded, like the points
    double scale
    double max_value
    double max_norm
    bint is_8bit
    Py_ssize_t n_padded  # the feature count, rounded up to whole vectors and code words
    Py_ssize_t n_words  # 32-bit words in a point's code


cdef struct CodeInfo:
    uint32_t half_norm  # |code|^2 / 2 plus at most 1, in the units of a sum
    double error  # the Euclidean norm of the quantization error


cdef struct CandidateMask:
    uint64_t bits  # bit row * INT_LANES + lane is set for each candidate
    int first_row
    int first_query


cdef inline ScalarQuantizer create_quantizer(
    const double* center, double radius, double half_width, Py_ssize_t n_padded, bint is_8bit
) noexcept nogil:
    """Return the finest quantizer that covers `radius` and `half_width` about `center`."""
    cdef double max_value = INT8_MAX_VALUE if is_8bit else INT16_MAX_NORM
    cdef double max_norm = INT8_MAX_NORM if is_8bit else INT16_MAX_NORM
    cdef double scale = min(max_norm / radius, max_value / half_width)
    return ScalarQuantizer(
        center, scale, max_value, max_norm, is_8bit, n_padded, n_padded // (4 if is_8bit else 2)
    )


cdef inline int get_sum_shift(const ScalarQuantizer* quantizer) noexcept nogil:
    """Return the bit offset of a sum: 8-bit sums are in the upper half of a word."""
    return 16 if quantizer.is_8bit else 0


cdef inline double scale_and_clip(
    const ScalarQuantizer* quantizer, const double* point, double* scaled
) noexcept nogil:
    """Center, scale and clip `point` into `scaled`, and return its squared norm."""
    cdef Py_ssize_t part
    cdef vec values, squared_norm = splat(0)
    cdef vec scale = splat(quantizer.scale), max_value = splat(quantizer.max_value)
    for part in range(quantizer.n_padded // LANES):
        values = ((<const vec*>point)[part] - (<const vec*>quantizer.center)[part]) * scale
        values = vmin(vmax(values, -max_value), max_value)
        squared_norm += values * values
        (<vec*>scaled)[part] = values
    return reduce_sum(squared_norm)


cdef CodeInfo encode_point(
    const ScalarQuantizer* quantizer,
    const double* point,
    bint is_query,
    double* workspace,
    uint32_t* out,
) noexcept nogil:
    """Write the integer code of `point` to `out`.

    A row's code is negated, so that the dot product is added. The 8-bit dot product takes one
    unsigned operand: a query's code is offset by INT8_MAX_VALUE, and a row's half norm compensates.
    """
    cdef Py_ssize_t part, n_padded = quantizer.n_padded
    cdef double squared_norm = scale_and_clip(quantizer, point, workspace)
    cdef double projection_scale = 1
    if squared_norm > quantizer.max_norm * quantizer.max_norm:
        projection_scale = quantizer.max_norm / sqrt(squared_norm)
    cdef vec factor = splat(projection_scale if is_query else -projection_scale)
    cdef vec unrounded, rounded, errors = splat(0), norms = splat(0), totals = splat(0)
    for part in range(n_padded // LANES):
        unrounded = (<vec*>workspace)[part] * factor
        rounded = vround(unrounded)
        errors += (unrounded - rounded) * (unrounded - rounded)
        norms += rounded * rounded
        totals += rounded
        (<vec*>workspace)[part] = rounded

    cdef int64_t half_norm = <int64_t>reduce_sum(norms) // 2 + 1
    cdef int zero_point = INT8_MAX_VALUE if is_query else 0
    if quantizer.is_8bit:
        for part in range(n_padded):
            (<uint8_t*>out)[part] = <uint8_t>(<int>workspace[part] + zero_point)
        half_norm -= (INT8_MAX_VALUE - zero_point) * <int64_t>reduce_sum(totals)
    else:
        for part in range(n_padded):
            (<int16_t*>out)[part] = <int16_t><int>workspace[part]
    cdef uint32_t shifted = <uint32_t>half_norm << get_sum_shift(quantizer)
    return CodeInfo(shifted ^ SIGN_BIT if is_query else shifted, sqrt(reduce_sum(errors)))


cdef inline uint32_t quantize_threshold(
    const ScalarQuantizer* quantizer, double threshold, double errors
) noexcept nogil:
    """Return the largest sum that a row within `threshold` of the query can produce."""
    cdef double radius = threshold * quantizer.scale + errors + 1e-3  # 1e-3 covers float rounding
    cdef double max_sum = (radius * radius / 2 + 3) * (1 << get_sum_shift(quantizer))
    return <uint32_t>min(max_sum, <double>UINT32_MAX) ^ SIGN_BIT


cdef struct CodeArray:
    # Rows are stored in row-major order, and queries in panels of shape (n_words, PANEL_WIDTH).
    uint32_t* words
    uint32_t* half_norms


cdef inline Py_ssize_t filter_panel(
    CodeArray queries,
    const uint32_t* code_thresholds,
    CodeArray rows,
    Py_ssize_t n_rows,
    Py_ssize_t n_words,
    bint is_8bit,
    CandidateMask* masks,
) noexcept nogil:
    """Write the non-zero candidate masks of one query panel and row block. Return their count."""
    cdef ivec[TILE_ROWS][PANEL_VECTORS] totals
    cdef ivec code, panel, sums
    cdef uint64_t bits
    cdef const uint32_t* tile
    cdef Py_ssize_t tile_index, first, word, row, part, n_masks = 0
    for tile_index in range(ceil_div(n_rows, TILE_ROWS)):
        first = tile_index * TILE_ROWS
        tile = rows.words + first * n_words
        for row in range(TILE_ROWS):
            for part in range(PANEL_VECTORS):
                totals[row][part] = (<const ivec*>queries.half_norms)[part]
        for word in range(n_words):
            for row in range(TILE_ROWS):
                code = splat_int(tile[row * n_words + word])
                for part in range(PANEL_VECTORS):
                    panel = (<const ivec*>queries.words)[word * PANEL_VECTORS + part]
                    if is_8bit:
                        totals[row][part] = accumulate_byte_dot(totals[row][part], panel, code)
                    else:
                        totals[row][part] += dot_int16_pairs(panel, code)
        for part in range(PANEL_VECTORS):
            bits = ~<uint64_t>0 >> (64 - TILE_ROWS * INT_LANES)
            for row in range(TILE_ROWS):
                sums = totals[row][part]
                if is_8bit:
                    sums += sums << 16
                sums += splat_int(rows.half_norms[first + row])
                bits ^= (
                    mask_greater_int(sums, (<const ivec*>code_thresholds)[part]) << row * INT_LANES
                )
            masks[n_masks] = CandidateMask(bits, <int>first, <int>part * INT_LANES)
            n_masks += bits != 0
    return n_masks
