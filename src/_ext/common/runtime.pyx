"""CPU feature detection and OpenMP thread pool control. Compiled for the baseline target only."""

cdef extern from "simd.h":
    bint SUPPORTS_X86_64_V3
    bint SUPPORTS_X86_64_V4
    bint HAS_OPENMP
    int omp_get_max_threads()
    void release_thread_pool()


def get_supported_targets():
    """Return the CPU targets that this machine supports, slowest first."""
    supported = {"baseline": True, "x86-64-v3": SUPPORTS_X86_64_V3, "x86-64-v4": SUPPORTS_X86_64_V4}
    return [target for target in supported if supported[target]]


def has_openmp():
    """Return whether the kernels were compiled with OpenMP."""
    return HAS_OPENMP


def get_max_threads():
    """Return OpenMP's thread limit, which follows OMP_NUM_THREADS and threadpoolctl."""
    return omp_get_max_threads()


def release_threads():
    """Terminate the idle worker threads. The next parallel region creates new ones."""
    release_thread_pool()
