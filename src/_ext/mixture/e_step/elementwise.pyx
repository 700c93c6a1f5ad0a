"""The E step for diagonal components and independent errors, one row per lane.

A value y has error variance U. A component has mean m, variance S and responsibility g. With
T = S + U and a = (y - m) / T, the accumulated statistics are g, g a and g (a a - 1 / T).
"""

from libc.math cimport M_LN2, M_PI, log

from common.scratch cimport allocate_vectors
from common.simd cimport LANES, mask_less, reduce_sum, splat, split_exponent, vec, vlog, vmax
from common.strided_array cimport prefetch_rows
from mixture.e_step.context cimport (
    EStepContext, compute_responsibilities, init_e_step_context, run_e_step_blocks
)
from mixture.e_step.observed cimport load_observed

cdef enum:
    FEATURE_BLOCK = 4  # this many variances in the safe range multiply without overflow
    N_VECTORS = 3  # vectors of rows per parameter load and accumulator store

cdef double MAX_SAFE_VARIANCE = 1e30


cdef struct ElementwiseContext:
    EStepContext e_step
    const double* means
    const double* variances
    bint in_safe_range  # every model variance is within a factor MAX_SAFE_VARIANCE of 1
    bint include_outer_products  # if false, the second moment is the sum of -g / T


cdef struct ElementwiseWorkspace:
    vec* values  # (n_features, N_VECTORS), as are the next two
    vec* error_covariances  # 1 where a value is missing
    vec* observed_mask
    vec* precisions  # (n_components, n_features, N_VECTORS)
    vec* log_joint  # (n_components, N_VECTORS)
    vec* mantissas  # of the determinants; same shape
    vec* accumulators  # per component: the count, first moment and second moment


cdef Py_ssize_t partition_workspace(
    const ElementwiseContext* ctx, ElementwiseWorkspace* workspace, void* scratch
) noexcept nogil:
    """Assign the workspace pointers into `scratch` (may be NULL). Return the size in bytes."""
    cdef Py_ssize_t offset = 0, n_features = ctx.e_step.n_features
    cdef Py_ssize_t n_components = ctx.e_step.n_components
    workspace.values = allocate_vectors(scratch, &offset, n_features * N_VECTORS)
    workspace.error_covariances = allocate_vectors(scratch, &offset, n_features * N_VECTORS)
    workspace.observed_mask = allocate_vectors(scratch, &offset, n_features * N_VECTORS)
    workspace.precisions = allocate_vectors(scratch, &offset, n_components * n_features * N_VECTORS)
    workspace.log_joint = allocate_vectors(scratch, &offset, n_components * N_VECTORS)
    workspace.mantissas = allocate_vectors(scratch, &offset, n_components * N_VECTORS)
    workspace.accumulators = allocate_vectors(scratch, &offset, n_components * (2 * n_features + 1))
    return offset


cdef struct DevianceTerms:
    vec mahalanobis
    vec mantissa  # of the determinant
    vec exponent


cdef inline void accumulate_feature_block(
    const ElementwiseContext* ctx,
    const ElementwiseWorkspace* workspace,
    Py_ssize_t k,
    Py_ssize_t start,
    Py_ssize_t block_size,
    DevianceTerms* terms,
) noexcept nogil:
    """Add `block_size` features to the Mahalanobis distance and the determinant.

    Batch inversion computes every 1 / T with one division.
    """
    cdef Py_ssize_t v, i, element, index = k * ctx.e_step.n_features + start
    cdef vec[FEATURE_BLOCK] total_variances, prefix_products
    cdef vec residual, precision, product, inverse
    for v in range(N_VECTORS):
        product = splat(1)
        for i in range(block_size):
            element = (start + i) * N_VECTORS + v
            total_variances[i] = splat(ctx.variances[index + i]) * workspace.observed_mask[element]
            total_variances[i] += workspace.error_covariances[element]
            prefix_products[i] = product
            product *= total_variances[i]
        terms[v].mantissa = split_exponent(terms[v].mantissa * product, &terms[v].exponent)
        inverse = splat(1) / product
        for i in range(block_size - 1, -1, -1):
            element = (start + i) * N_VECTORS + v
            precision = inverse * prefix_products[i]
            inverse *= total_variances[i]
            residual = (
                workspace.values[element]
                - splat(ctx.means[index + i]) * workspace.observed_mask[element]
            )
            terms[v].mahalanobis += residual * precision * residual
            workspace.precisions[(index + i) * N_VECTORS + v] = precision


cdef inline void compute_log_joints(
    const ElementwiseContext* ctx,
    const ElementwiseWorkspace* workspace,
    vec* n_observed,
    bint in_safe_range,
) noexcept nogil:
    cdef Py_ssize_t k, v, block, feature, n_features = ctx.e_step.n_features
    cdef Py_ssize_t n_blocks = n_features // FEATURE_BLOCK if in_safe_range else 0
    cdef Py_ssize_t remainder = n_features - n_blocks * FEATURE_BLOCK
    cdef DevianceTerms[N_VECTORS] terms
    cdef vec deviance
    for k in range(ctx.e_step.n_components):
        for v in range(N_VECTORS):
            terms[v] = DevianceTerms(splat(0), splat(1), splat(0))
        for block in range(n_blocks):
            accumulate_feature_block(ctx, workspace, k, block * FEATURE_BLOCK, FEATURE_BLOCK, terms)
        if in_safe_range and remainder == 3:
            accumulate_feature_block(ctx, workspace, k, n_blocks * FEATURE_BLOCK, 3, terms)
        elif in_safe_range and remainder == 2:
            accumulate_feature_block(ctx, workspace, k, n_blocks * FEATURE_BLOCK, 2, terms)
        else:
            for feature in range(n_blocks * FEATURE_BLOCK, n_features):
                accumulate_feature_block(ctx, workspace, k, feature, 1, terms)
        for v in range(N_VECTORS):
            workspace.log_joint[k * N_VECTORS + v] = (
                terms[v].mahalanobis + terms[v].exponent * splat(M_LN2)
            )
            workspace.mantissas[k * N_VECTORS + v] = terms[v].mantissa
    # A separate loop, so that the logarithms are pipelined.
    for k in range(ctx.e_step.n_components):
        for v in range(N_VECTORS):
            deviance = workspace.log_joint[k * N_VECTORS + v] + n_observed[v] * splat(log(2 * M_PI))
            deviance += vlog(workspace.mantissas[k * N_VECTORS + v])
            workspace.log_joint[k * N_VECTORS + v] = (
                splat(ctx.e_step.log_weights[k]) - splat(0.5) * deviance
            )


cdef inline void accumulate_component(
    const ElementwiseContext* ctx,
    const ElementwiseWorkspace* workspace,
    Py_ssize_t k,
    bint include_outer_products,
) noexcept nogil:
    cdef Py_ssize_t feature, v, element, n_features = ctx.e_step.n_features
    cdef const vec* precisions = workspace.precisions + k * n_features * N_VECTORS
    cdef vec* accumulators = workspace.accumulators + k * (2 * n_features + 1)
    cdef vec[N_VECTORS] resp
    cdef vec mean, precision, a, first_moment, second_moment, count = splat(0)
    for v in range(N_VECTORS):
        resp[v] = workspace.log_joint[k * N_VECTORS + v]
        count += resp[v]
    if not mask_less(splat(0), count):
        return
    accumulators[0] += count
    for feature in range(n_features):
        mean = splat(ctx.means[k * n_features + feature])
        first_moment = accumulators[1 + feature]
        second_moment = accumulators[1 + n_features + feature]
        for v in range(N_VECTORS):
            element = feature * N_VECTORS + v
            precision = precisions[element] * workspace.observed_mask[element]
            a = (workspace.values[element] - mean) * precision
            first_moment += resp[v] * a
            second_moment += resp[v] * (a * a - precision if include_outer_products else -precision)
        accumulators[1 + feature] = first_moment
        accumulators[1 + n_features + feature] = second_moment


cdef inline bint load_rows(
    const EStepContext* e_step,
    const ElementwiseWorkspace* workspace,
    Py_ssize_t first_row,
    vec* n_observed,
) noexcept nogil:
    """Load N_VECTORS vectors of rows, and count the observed values of each row.

    Return whether no error variance exceeds MAX_SAFE_VARIANCE.
    """
    cdef Py_ssize_t v, feature, element
    cdef vec observed_mask, max_variance = splat(0)
    for v in range(N_VECTORS):
        prefetch_rows(&e_step.rows, first_row + v * LANES)
        prefetch_rows(&e_step.error_covariances, first_row + v * LANES)
        n_observed[v] = splat(0)
        for feature in range(e_step.n_features):
            element = feature * N_VECTORS + v
            observed_mask = load_observed(
                e_step,
                first_row + v * LANES,
                feature,
                &workspace.values[element],
                &workspace.error_covariances[element],
            )
            workspace.observed_mask[element] = observed_mask
            workspace.error_covariances[element] += splat(1) - observed_mask
            n_observed[v] += observed_mask
            max_variance = vmax(max_variance, workspace.error_covariances[element])
    return not mask_less(splat(MAX_SAFE_VARIANCE), max_variance)


cdef void process_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* accumulators
) noexcept nogil:
    cdef ElementwiseContext ctx = (<const ElementwiseContext*>user_data)[0]
    cdef const EStepContext* e_step = &ctx.e_step
    cdef Py_ssize_t k, index, size = 2 * e_step.n_features + 1
    cdef Py_ssize_t first_row = block * e_step.block_rows
    cdef Py_ssize_t stop_row = min(first_row + e_step.block_rows, e_step.n_rows)
    cdef Py_ssize_t n_accumulated = e_step.n_components if e_step.compute_moments else 0
    cdef vec[N_VECTORS] n_observed
    cdef bint in_safe_range
    cdef double* moments
    # The address of `workspace` never escapes, so its fields can stay in registers.
    cdef ElementwiseWorkspace escaping_workspace, workspace
    partition_workspace(&ctx, &escaping_workspace, scratch)
    workspace = escaping_workspace
    for index in range(n_accumulated * size):
        workspace.accumulators[index] = splat(0)

    while first_row < stop_row:
        in_safe_range = load_rows(e_step, &workspace, first_row, n_observed)
        compute_log_joints(&ctx, &workspace, n_observed, in_safe_range and ctx.in_safe_range)
        accumulators[0] += compute_responsibilities(
            e_step, workspace.log_joint, N_VECTORS, N_VECTORS, first_row, stop_row
        )
        for k in range(n_accumulated):
            if ctx.include_outer_products:
                accumulate_component(&ctx, &workspace, k, True)
            else:
                accumulate_component(&ctx, &workspace, k, False)
        first_row += N_VECTORS * LANES

    for k in range(n_accumulated):
        moments = accumulators + 1 + k * e_step.component_stride
        moments[0] = reduce_sum(workspace.accumulators[k * size])
        for index in range(1, size):
            moments[e_step.row_stride - 1 + index] = reduce_sum(
                workspace.accumulators[k * size + index]
            )


def run_e_step(options, arguments, const double[:, ::1] means, const double[:, ::1] variances):
    """Run the E step. `arguments.row_stride` must equal the number of features."""
    cdef ElementwiseContext ctx
    cdef ElementwiseWorkspace workspace
    cdef Py_ssize_t index
    init_e_step_context(&ctx.e_step, options, arguments)
    ctx.means = &means[0, 0]
    ctx.variances = &variances[0, 0]
    ctx.include_outer_products = options.include_outer_products
    ctx.in_safe_range = True
    for index in range(means.shape[0] * means.shape[1]):
        ctx.in_safe_range &= 1 / MAX_SAFE_VARIANCE < ctx.variances[index] < MAX_SAFE_VARIANCE
    run_e_step_blocks(
        process_block, &ctx.e_step, partition_workspace(&ctx, &workspace, NULL), arguments
    )
