"""Code shared by the E-step kernels: argument unpacking, the block loop and the softmax."""

from libc.math cimport M_PI, log
from libc.stdlib cimport free, malloc

from common.parallel cimport BlockFunction, run_blocks
from common.simd cimport (
    LANES, ceil_div, real, reduce_sum, select_less, set_lane, splat, vec, vexp, vlog, vmax
)
from common.strided_array cimport StridedArray, gather_rows, init_strided_array

cdef enum:
    PANEL_VECTORS = 6  # the maximum `n_vectors` of compute_responsibilities


# The inputs and outputs of one E step. An output that was not requested is NULL.
cdef struct EStepContext:
    StridedArray rows
    StridedArray sample_weight
    StridedArray error_covariances
    StridedArray projection
    Py_ssize_t n_rows
    Py_ssize_t n_features
    Py_ssize_t n_components
    Py_ssize_t block_rows
    double* log_weights  # for exact rows, including the Gaussian normalization constants
    double* resp_thresholds  # a responsibility below its component's threshold is set to 0
    bint hard_assignment  # each row is assigned to its most probable component
    bint needs_responsibilities  # whether the weighted responsibilities are needed
    bint compute_moments
    bint full_moments
    double* log_densities
    double* responsibilities
    Py_ssize_t* labels
    # A component's accumulators are rows of `row_stride` values: the count, the first moment, and
    # the second moment (one row if diagonal, or one per feature).
    Py_ssize_t row_stride
    Py_ssize_t component_stride


cdef inline double* get_data_pointer(array) except? NULL:
    """Return the data pointer of a contiguous float64 array, or NULL for None."""
    if array is None:
        return NULL
    cdef const double[::1] flat = array.reshape(-1)
    return <double*>&flat[0]


cdef inline int init_e_step_context(EStepContext* e_step, options, arguments) except -1:
    """Initialize `e_step` from the `EStepOptions` and `KernelArguments` of e_step/kernels.py.

    It points into their arrays, which must outlive it.
    """
    init_strided_array(&e_step.rows, arguments.values)
    init_strided_array(&e_step.sample_weight, arguments.sample_weight)
    init_strided_array(&e_step.error_covariances, arguments.error_covariance)
    init_strided_array(&e_step.projection, arguments.projection)
    e_step.n_rows = e_step.rows.shape[0]
    e_step.n_components = len(arguments.mixture_weights)
    e_step.n_features = arguments.n_features
    e_step.block_rows = arguments.block_rows
    e_step.hard_assignment = options.hard_assignment
    e_step.compute_moments = options.compute_moments
    e_step.full_moments = options.full_moments
    e_step.row_stride = arguments.row_stride
    e_step.component_stride = (len(arguments.accumulators) - 1) // e_step.n_components
    e_step.log_densities = get_data_pointer(options.log_densities)
    e_step.responsibilities = get_data_pointer(options.responsibilities)
    e_step.needs_responsibilities = (
        e_step.compute_moments
        or e_step.responsibilities != NULL
        or options.posterior_means is not None
    )
    cdef Py_ssize_t[::1] labels = options.labels
    e_step.labels = NULL if labels is None else &labels[0]
    return 0


cdef inline int run_e_step_blocks(
    BlockFunction function, EStepContext* e_step, Py_ssize_t scratch_bytes, arguments
) except -1:
    """Run `function` on every block of rows, and reduce into `arguments.accumulators`.

    Element 0 is the log-likelihood, and the components' statistics follow. `e_step` must be the
    first field of the kernel's context, because `function` receives this pointer.
    """
    cdef double[::1] accumulators = arguments.accumulators
    cdef const double[::1] mixture_weights = arguments.mixture_weights
    cdef const double* log_determinants = get_data_pointer(arguments.log_determinants)
    cdef double relative_threshold = arguments.responsibility_threshold
    cdef Py_ssize_t k, n_blocks = ceil_div(e_step.n_rows, e_step.block_rows)
    e_step.log_weights = <double*>malloc(2 * e_step.n_components * sizeof(double))
    if e_step.log_weights == NULL:
        raise MemoryError("cannot allocate the log weights")
    e_step.resp_thresholds = e_step.log_weights + e_step.n_components
    for k in range(e_step.n_components):
        e_step.resp_thresholds[k] = relative_threshold * mixture_weights[k]
        e_step.log_weights[k] = log(mixture_weights[k])
        if log_determinants != NULL:
            e_step.log_weights[k] -= 0.5 * (log_determinants[k] + e_step.n_features * log(2 * M_PI))
    try:
        return run_blocks(
            function,
            e_step,
            n_blocks,
            scratch_bytes,
            &accumulators[0],
            accumulators.shape[0],
            arguments.n_threads,
        )
    finally:
        free(e_step.log_weights)


cdef inline vec load_sample_weights(
    const EStepContext* e_step, Py_ssize_t first_row, Py_ssize_t stop_row
) noexcept nogil:
    """Load the sample weights of LANES rows, with 0 from `stop_row` on."""
    cdef Py_ssize_t index
    cdef vec sample_weight = splat(1)
    if e_step.sample_weight.data != NULL:
        sample_weight = gather_rows(&e_step.sample_weight, first_row, 0, 0)
    if first_row + LANES > stop_row:
        for index in range(LANES):
            if first_row + index >= stop_row:
                set_lane(sample_weight, index, 0)
    return sample_weight


cdef inline double compute_responsibilities(
    const EStepContext* e_step,
    vec* log_joint,
    Py_ssize_t stride,
    Py_ssize_t n_vectors,
    Py_ssize_t first_row,
    Py_ssize_t stop_row,
) noexcept nogil:
    """Convert `log_joint` to weighted responsibilities in place, and store the per-row outputs.

    `log_joint[k * stride + v]` is component k for the v-th vector of rows from `first_row`. Return
    the weighted sum of the rows' log densities, which is non-finite if any of them is.
    """
    cdef Py_ssize_t k, v, n_components = e_step.n_components
    cdef vec[PANEL_VECTORS] max_log_joint, normalizer, label, scale
    cdef vec resp, label_difference, weight, log_density, log_likelihood = splat(0)
    for v in range(n_vectors):
        max_log_joint[v] = log_joint[v]
        label[v] = splat(0)
        normalizer[v] = splat(1)

    if e_step.hard_assignment or e_step.labels != NULL:
        for k in range(1, n_components):
            for v in range(n_vectors):
                label[v] = select_less(
                    max_log_joint[v], log_joint[k * stride + v], splat(k), label[v]
                )
                max_log_joint[v] = vmax(log_joint[k * stride + v], max_log_joint[v])
    else:
        for k in range(1, n_components):
            for v in range(n_vectors):
                max_log_joint[v] = vmax(log_joint[k * stride + v], max_log_joint[v])

    cdef bint is_soft = n_components > 1 and not e_step.hard_assignment
    if is_soft:
        for v in range(n_vectors):
            normalizer[v] = splat(0)
        for k in range(n_components):
            for v in range(n_vectors):
                log_joint[k * stride + v] = vexp(log_joint[k * stride + v] - max_log_joint[v])
                normalizer[v] += log_joint[k * stride + v]
    else:
        for k in range(n_components):
            for v in range(n_vectors):
                label_difference = label[v] - splat(k)
                log_joint[k * stride + v] = select_less(
                    splat(0), label_difference * label_difference, splat(0), splat(1)
                )

    for v in range(n_vectors):
        weight = load_sample_weights(e_step, first_row + v * LANES, stop_row)
        log_density = max_log_joint[v]
        scale[v] = weight
        if is_soft:
            log_density += vlog(normalizer[v])
            scale[v] = weight / normalizer[v]
        log_likelihood += weight * log_density
        max_log_joint[v] = log_density  # reused as the output buffer

    if e_step.needs_responsibilities:
        for k in range(n_components):
            for v in range(n_vectors):
                resp = log_joint[k * stride + v]
                log_joint[k * stride + v] = select_less(
                    resp, splat(e_step.resp_thresholds[k]), splat(0), resp * scale[v]
                )
    store_row_outputs(
        e_step,
        log_joint,
        stride,
        max_log_joint,
        label,
        first_row,
        min(stop_row - first_row, n_vectors * LANES),
    )
    return reduce_sum(log_likelihood)


cdef inline void store_row_outputs(
    const EStepContext* e_step,
    const vec* responsibilities,
    Py_ssize_t stride,
    const vec* log_densities,
    const vec* labels,
    Py_ssize_t first_row,
    Py_ssize_t n_rows,
) noexcept nogil:
    cdef Py_ssize_t row, k
    if e_step.log_densities != NULL:
        for row in range(n_rows):
            e_step.log_densities[first_row + row] = (<const real*>log_densities)[row]
    if e_step.labels != NULL:
        for row in range(n_rows):
            e_step.labels[first_row + row] = <Py_ssize_t>(<const real*>labels)[row]
    if e_step.responsibilities != NULL:
        for row in range(n_rows):
            for k in range(e_step.n_components):
                e_step.responsibilities[(first_row + row) * e_step.n_components + k] = (
                    (<const real*>(responsibilities + k * stride))[row]
                )
