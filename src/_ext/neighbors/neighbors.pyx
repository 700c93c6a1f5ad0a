"""Exact k-nearest-neighbor search, by a scan with a quantized filter or by a k-d tree.

Both algorithms only select candidates. One function computes their distances and one comparison
orders them, so the result is independent of the algorithm, the batch, the threads and the CPU.

A search writes `distances` and `indices`, of shape (n_queries, k). On entry, the last column of
`distances` holds each query's search radius, which may be infinite.
"""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY, NAN, fabs, ldexp, sqrt
from libc.stdint cimport UINT32_MAX, int16_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from common.parallel cimport CACHE_LINE, run_blocks
from common.scratch cimport allocate_scratch
from common.simd cimport (
    HAS_FAST_BYTE_DOT,
    INT_LANES,
    LANES,
    LOG2_LANES,
    accumulate_byte_dot,
    axpy,
    ceil_div,
    count_trailing_zeros,
    dot,
    dot_int16_pairs,
    get_lane,
    ivec,
    load_float32,
    mask_greater_int,
    prefetch,
    reduce_sum,
    splat,
    splat_int,
    sum_eight_pairwise,
    vec,
    vmax,
    vmin,
    vround,
)

include "distance.pxi"
include "top_k.pxi"
include "quantizer.pxi"
include "scan_task.pxi"
include "filter.pxi"
include "scan.pxi"
include "kd_tree.pxi"
