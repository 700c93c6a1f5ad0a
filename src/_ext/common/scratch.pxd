"""A bump allocator over a thread's scratch buffer.

A kernel partitions its workspace twice: with a NULL buffer to compute the size, then to assign
the pointers.
"""

from common.parallel cimport CACHE_LINE
from common.simd cimport ceil_div, vec


cdef inline void* allocate_scratch(
    void* scratch, Py_ssize_t* offset, Py_ssize_t n_bytes
) noexcept nogil:
    """Return `scratch + offset[0]` (NULL if `scratch` is) and advance `offset[0]`, in bytes.

    `n_bytes` is rounded up to a multiple of CACHE_LINE, so every allocation stays aligned.
    """
    cdef Py_ssize_t start = offset[0]
    offset[0] += ceil_div(n_bytes, CACHE_LINE) * CACHE_LINE
    return <char*>scratch + start if scratch else NULL


cdef inline vec* allocate_vectors(
    void* scratch, Py_ssize_t* offset, Py_ssize_t n_vectors
) noexcept nogil:
    """Allocate `n_vectors` SIMD vectors with `allocate_scratch`."""
    return <vec*>allocate_scratch(scratch, offset, n_vectors * sizeof(vec))
