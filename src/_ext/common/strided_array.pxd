"""Loads from an array with arbitrary strides into SIMD vectors, one row per lane."""

from common.parallel cimport CACHE_LINE
from common.simd cimport (
    IS_FLOAT32, LANES, ceil_div, load_float32, prefetch, real, set_lane, splat, transpose, vec
)

cdef enum:
    ROW_PREFETCH_BYTES = 4096
    COLUMN_PREFETCH_BYTES = 768


# A 3-D float32 or float64 array with arbitrary byte strides. `data` is NULL for None.
cdef struct StridedArray:
    const char* data
    Py_ssize_t[3] shape
    Py_ssize_t[3] strides
    bint is_float32


cdef inline int init_strided_array(StridedArray* array, source) except -1:
    """Make `array` a view of `source` (3-D or None), which must outlive it."""
    cdef const float[:, :, :] float32_view
    cdef const double[:, :, :] float64_view
    array.data = NULL
    if source is None:
        return 0
    array.is_float32 = source.itemsize == 4
    if array.is_float32:
        float32_view = source
        array.data = <const char*>&float32_view[0, 0, 0]
    else:
        float64_view = source
        array.data = <const char*>&float64_view[0, 0, 0]
    array.shape = source.shape
    array.strides = source.strides
    return 0


cdef inline vec gather_rows(
    const StridedArray* array, Py_ssize_t first_row, Py_ssize_t i, Py_ssize_t j
) noexcept nogil:
    """Load element (i, j) of LANES rows. Lanes past the end repeat the last row."""
    cdef const char* base = array.data + i * array.strides[1] + j * array.strides[2]
    cdef Py_ssize_t index, stride = array.strides[0], last_row = array.shape[0] - 1
    cdef real[16] values
    if first_row + LANES - 1 <= last_row:
        return gather_unchecked(array, base + first_row * stride)
    for index in range(last_row - first_row + 1):
        values[index] = load_element(base + (first_row + index) * stride, array.is_float32)
    for index in range(max(last_row - first_row + 1, 0), LANES):
        values[index] = load_element(base + last_row * stride, array.is_float32)
    return (<vec*>values)[0]


cdef inline vec gather_unchecked(const StridedArray* array, const char* base) noexcept nogil:
    """Load one element of LANES in-bounds rows, with one specialized loop per dtype."""
    if array.is_float32:
        return gather_typed(base, array.strides[0], True)
    return gather_typed(base, array.strides[0], False)


cdef inline vec gather_typed(const char* base, Py_ssize_t stride, bint is_float32) noexcept nogil:
    cdef Py_ssize_t index
    cdef vec values = splat(0)
    for index in range(LANES):
        set_lane(values, index, load_element(base + index * stride, is_float32))
    return values


cdef inline real load_element(const char* pointer, bint is_float32) noexcept nogil:
    return <real>(<const float*>pointer)[0] if is_float32 else <real>(<const double*>pointer)[0]


cdef inline void prefetch_rows(const StridedArray* array, Py_ssize_t first_row) noexcept nogil:
    """Prefetch rows after `first_row`. The hardware prefetcher does not predict gathers."""
    if array.data == NULL or array.strides[0] <= 0:
        return
    cdef Py_ssize_t row, index, stride = array.strides[0]
    cdef Py_ssize_t row_bytes = array.shape[1] * array.strides[1]
    cdef const char* target = array.data + first_row * stride
    if row_bytes > stride:  # column-major: one stream per column
        for index in range(array.shape[1]):
            prefetch(target + index * array.strides[1] + COLUMN_PREFETCH_BYTES)
    elif stride < row_bytes + CACHE_LINE:
        target += max(ROW_PREFETCH_BYTES, LANES * stride)
        for index in range(ceil_div(LANES * stride, CACHE_LINE)):
            prefetch(target + index * CACHE_LINE)
    else:
        for row in range(4 * LANES, 5 * LANES):
            for index in range(min(row_bytes // CACHE_LINE + 1, array.shape[1] * array.shape[2])):
                prefetch(target + row * stride + index * CACHE_LINE)


cdef inline void load_columns(
    const StridedArray* array, Py_ssize_t first_row, vec* columns, Py_ssize_t column_stride
) noexcept nogil:
    """Load each column of LANES rows into `columns[column * column_stride]`."""
    cdef Py_ssize_t index, tile_index, start, n_columns = array.shape[1], stride = array.strides[0]
    cdef const char* base
    cdef vec[16] tile
    prefetch_rows(array, first_row)
    cdef bint contiguous = array.strides[1] == (4 if array.is_float32 else 8)
    contiguous &= array.is_float32 >= IS_FLOAT32
    # If a row is shorter than a vector, its load includes the start of the next row.
    cdef bint reads_next_row = n_columns < LANES
    if reads_next_row:
        contiguous &= 2 * n_columns > LANES and stride >= n_columns * array.strides[1]
    if first_row + LANES + reads_next_row > array.shape[0]:
        for index in range(n_columns):
            columns[index * column_stride] = gather_rows(array, first_row, index, 0)
        return
    base = array.data + first_row * stride
    if not contiguous:
        for index in range(n_columns):
            columns[index * column_stride] = gather_unchecked(
                array, base + index * array.strides[1]
            )
        return
    for tile_index in range(ceil_div(n_columns, LANES)):
        start = max(min(tile_index * LANES, n_columns - LANES), 0)
        base = array.data + first_row * stride + start * array.strides[1]
        for index in range(LANES):
            if array.is_float32 > IS_FLOAT32:
                tile[index] = load_float32(<const float*>(base + index * stride))
            else:
                tile[index] = (<const vec*>(base + index * stride))[0]
        transpose(tile)
        for index in range(LANES):
            if index < n_columns:
                columns[(start + index) * column_stride] = tile[index]
