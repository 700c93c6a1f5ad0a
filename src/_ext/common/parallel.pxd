"""The parallel loop: dynamic scheduling of blocks, with a deterministic binary tree reduction.

The thread that finishes the second of two sibling nodes adds them. Addition is commutative, so
the total is bit-identical for any thread count, with no barrier and no serial reduction.
"""

from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.time cimport monotonic
from cython.parallel cimport prange, threadid
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from common.simd cimport ceil_div


cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"() noexcept  # leaves the exception set

# Processes one block. `scratch` is private to the thread. `partial_sums` is private to the block
# and zero-initialized.
ctypedef void (*BlockFunction)(
    const void* context, Py_ssize_t block, void* scratch, double* partial_sums
) noexcept nogil

cdef enum:
    CACHE_LINE = 64


cdef struct Scheduler:
    BlockFunction function
    const void* context
    Py_ssize_t n_blocks
    Py_ssize_t n_totals
    PyThread_type_lock lock  # protects the fields below
    Py_ssize_t next_block
    bint interrupted
    bint out_of_memory
    # [b]: the first finished child of the node that splits at block b; [0]: the root
    double** pending_sums
    double* free_list  # linked list: each buffer starts with a pointer to the next


cdef inline int run_blocks(
    BlockFunction function,
    const void* context,
    Py_ssize_t n_blocks,
    Py_ssize_t scratch_bytes,
    double* totals,
    Py_ssize_t n_totals,
    int n_threads,
) except -1:
    """Call `function` on every block without the GIL, and add the partial sums to `totals`.

    `totals` may be NULL if `n_totals` is 0.
    """
    n_threads = <int>max(1, min(n_threads, n_blocks))
    cdef Py_ssize_t index, scratch_stride = ceil_div(scratch_bytes, CACHE_LINE) * CACHE_LINE
    cdef char* memory = <char*>malloc(n_threads * scratch_stride + CACHE_LINE)
    cdef char* scratch = memory + (CACHE_LINE - <size_t>memory % CACHE_LINE)
    cdef Scheduler scheduler = Scheduler(
        function, context, n_blocks, n_totals, PyThread_allocate_lock(), 0, False, False, NULL, NULL
    )
    scheduler.pending_sums = <double**>calloc(n_blocks + 1, sizeof(double*))
    scheduler.out_of_memory = (
        memory == NULL or scheduler.lock == NULL or scheduler.pending_sums == NULL
    )
    if not scheduler.out_of_memory:
        with nogil:
            if n_threads == 1:
                run_worker_loop(&scheduler, scratch, True)
            else:
                for index in prange(n_threads, schedule="static", num_threads=n_threads):
                    run_worker_loop(&scheduler, scratch + index * scratch_stride, threadid() == 0)
            for index in range(0 if scheduler.pending_sums[0] == NULL else n_totals):
                totals[index] += scheduler.pending_sums[0][index]
    free(memory)
    free_scheduler(&scheduler)
    if scheduler.out_of_memory and not scheduler.interrupted:
        raise MemoryError("cannot allocate the kernel's scratch memory")
    return -1 if scheduler.interrupted else 0


cdef inline void acquire_lock(Scheduler* scheduler) noexcept nogil:
    """Spin before blocking: the lock is held for nanoseconds, and a wake-up is much slower."""
    for _ in range(1000):
        if PyThread_acquire_lock(scheduler.lock, NOWAIT_LOCK):
            return
    PyThread_acquire_lock(scheduler.lock, WAIT_LOCK)


cdef inline void run_worker_loop(
    Scheduler* scheduler, void* scratch, bint checks_signals
) noexcept nogil:
    """Process blocks until none remains. Only the Python caller's thread checks for signals."""
    cdef Py_ssize_t block
    cdef double* partial_sums
    cdef double last_check_time = monotonic() if checks_signals else 0
    cdef bint interrupted = False
    while True:
        acquire_lock(scheduler)
        scheduler.interrupted |= interrupted
        if scheduler.interrupted or scheduler.out_of_memory:
            block = scheduler.n_blocks
        else:
            block = scheduler.next_block
        scheduler.next_block += 1
        partial_sums = acquire_buffer(scheduler) if block < scheduler.n_blocks else NULL
        PyThread_release_lock(scheduler.lock)
        if partial_sums == NULL:
            return
        memset(partial_sums, 0, scheduler.n_totals * sizeof(double))
        scheduler.function(scheduler.context, block, scratch, partial_sums)
        reduce_partial_sums(scheduler, block, partial_sums)
        if checks_signals and monotonic() - last_check_time > 0.1:
            with gil:
                interrupted = check_signals() < 0
            last_check_time = monotonic()


cdef inline double* acquire_buffer(Scheduler* scheduler) noexcept nogil:
    """Pop a buffer from the free list, or allocate one. The caller holds the lock."""
    cdef double* partial_sums = scheduler.free_list
    if partial_sums != NULL:
        scheduler.free_list = (<double**>partial_sums)[0]
        return partial_sums
    # The padding prevents false sharing.
    partial_sums = <double*>malloc(scheduler.n_totals * sizeof(double) + CACHE_LINE)
    scheduler.out_of_memory |= partial_sums == NULL
    return partial_sums


cdef inline void reduce_partial_sums(
    Scheduler* scheduler, Py_ssize_t block, double* partial_sums
) noexcept nogil:
    """Reduce a block's sums up the tree, and store them at the first incomplete node."""
    cdef Py_ssize_t index, node_index, subtree_size = 1
    cdef double* sibling = NULL
    while True:
        # `partial_sums` covers `subtree_size` blocks. At some levels the last node has no sibling.
        node_index = (
            (block // subtree_size | 1) * subtree_size if subtree_size < scheduler.n_blocks else 0
        )
        subtree_size *= 2
        if node_index >= scheduler.n_blocks:
            continue
        acquire_lock(scheduler)
        if sibling != NULL:
            (<double**>sibling)[0] = scheduler.free_list
            scheduler.free_list = sibling
        sibling = scheduler.pending_sums[node_index]
        scheduler.pending_sums[node_index] = partial_sums if sibling == NULL else NULL
        PyThread_release_lock(scheduler.lock)
        if sibling == NULL:
            return
        for index in range(scheduler.n_totals):
            partial_sums[index] += sibling[index]


cdef inline void free_scheduler(Scheduler* scheduler) noexcept:
    cdef Py_ssize_t block
    cdef double* partial_sums
    for block in range(0 if scheduler.pending_sums == NULL else scheduler.n_blocks):
        free(scheduler.pending_sums[block])
    free(scheduler.pending_sums)
    while scheduler.free_list != NULL:
        partial_sums = scheduler.free_list
        scheduler.free_list = (<double**>partial_sums)[0]
        free(partial_sums)
    if scheduler.lock != NULL:
        PyThread_free_lock(scheduler.lock)
