"""The E step for rows with error covariances, missing values or projections, one row per lane.

A row y has error covariance U and projection R. A component has mean m, covariance S and
responsibility g. With T = R S R' + U and a = R' inv(T) (y - R m), the accumulated statistics are
g, g a and g (a a' - R' inv(T) R). All three come from one product, V diag(g / D) V', where V is
R' inv(L)' for the bordered T, and the border's 1 / D is replaced by -1. With S R' in place of R',
that product gives the posterior moments of a row. Matrices are column-major, as in ldl.pxd.
"""

from libc.math cimport M_LN2, M_PI, log

from common.scratch cimport allocate_vectors
from common.simd cimport LANES, get_lane, mask_less, reduce_sum, select_less, splat, vec, vlog, vmax
from common.strided_array cimport gather_rows, prefetch_rows
from linalg.ldl cimport InverseDeterminant, compute_inverse_determinant
from mixture.e_step.context cimport (
    EStepContext, compute_responsibilities, get_data_pointer, init_e_step_context, run_e_step_blocks
)
from mixture.e_step.observed cimport apply_mask, load_bordered_errors

include "linalg/ldl_dynamic.pxi"

cdef enum:
    MAX_VECTORS = 4  # vectors of rows interleaved to hide the division latency of small matrices
    MAX_FIXED_SIZE = 9  # the largest `bordered_size` with a specialized kernel


cdef struct UncertainContext:
    EStepContext e_step
    # (n_components, n_features + 1, n_features + 1): S bordered by m
    const double* bordered_covariances
    const double* zeros  # (bordered_size, bordered_size)
    Py_ssize_t bordered_size  # the number of observed features, plus 1 for the border
    Py_ssize_t n_solution_rows  # rows of V: n_features + 1, padded to complete register blocks
    bint has_projection
    bint stores_factors
    bint include_outer_products  # if false, the second moment omits a a'
    double* posterior_means
    double* posterior_covariances


cdef struct UncertainWorkspace:
    vec* error_covariances  # (n_vectors, bordered_size, bordered_size): U bordered by -y
    vec* observed_mask  # (n_vectors, bordered_size); the last element is the observed count
    vec* projection  # R'
    vec* projected  # T and its border, for one component
    vec* factors  # (n_components, n_vectors, bordered_size, bordered_size)
    vec* log_joint  # (n_components, n_vectors)
    vec* mantissas  # of the determinants; same shape
    vec* solution  # V
    vec* scales
    vec* panel
    vec* mean  # the posterior mean
    vec* accumulators  # (n_components, accumulator size), or the posterior covariance


# The compile-time parameters of a kernel. Projections and posterior moments need the general
# kernel, with `is_fixed_size` false.
cdef struct KernelShape:
    Py_ssize_t bordered_size
    Py_ssize_t n_vectors
    bint is_fixed_size  # `bordered_size` is a compile-time constant


cdef inline Py_ssize_t get_accumulator_size(const UncertainContext* ctx) noexcept nogil:
    """Return the vectors per component: a bordered matrix, or its diagonal and its border."""
    return ctx.n_solution_rows * (ctx.n_solution_rows if ctx.e_step.full_moments else 2)


cdef inline Py_ssize_t get_vector_count(Py_ssize_t bordered_size) noexcept nogil:
    return MAX_VECTORS if bordered_size <= 3 else 2 if bordered_size <= 4 else 1


cdef Py_ssize_t partition_workspace(
    const UncertainContext* ctx, UncertainWorkspace* workspace, void* scratch
) noexcept nogil:
    """Assign the workspace pointers into `scratch` (may be NULL). Return the size in bytes."""
    cdef Py_ssize_t offset = 0, bordered_size = ctx.bordered_size
    cdef Py_ssize_t n_vectors = get_vector_count(bordered_size)
    cdef Py_ssize_t n_pairs = ctx.e_step.n_components * n_vectors
    workspace.error_covariances = allocate_vectors(
        scratch, &offset, n_vectors * bordered_size * bordered_size
    )
    workspace.observed_mask = allocate_vectors(scratch, &offset, n_vectors * bordered_size)
    workspace.log_joint = allocate_vectors(scratch, &offset, n_pairs)
    workspace.mantissas = allocate_vectors(scratch, &offset, n_pairs)
    workspace.scales = allocate_vectors(scratch, &offset, bordered_size)
    workspace.panel = allocate_vectors(scratch, &offset, BLOCK_SIZE * bordered_size)
    workspace.solution = allocate_vectors(scratch, &offset, ctx.n_solution_rows * bordered_size)
    workspace.projection = allocate_vectors(
        scratch, &offset, ctx.has_projection * ctx.e_step.n_features * bordered_size
    )
    workspace.projected = allocate_vectors(
        scratch, &offset, ctx.has_projection * bordered_size * bordered_size
    )
    workspace.mean = allocate_vectors(scratch, &offset, ctx.e_step.n_features)
    workspace.factors = allocate_vectors(
        scratch, &offset, (n_pairs if ctx.stores_factors else 1) * bordered_size * bordered_size
    )
    if ctx.e_step.compute_moments:
        workspace.accumulators = allocate_vectors(
            scratch, &offset, ctx.e_step.n_components * get_accumulator_size(ctx)
        )
    else:
        workspace.accumulators = allocate_vectors(
            scratch, &offset, ctx.n_solution_rows * ctx.n_solution_rows
        )
    return offset


cdef inline const double* get_component(const UncertainContext* ctx, Py_ssize_t k) noexcept nogil:
    return ctx.bordered_covariances + k * (ctx.e_step.n_features + 1) * (ctx.e_step.n_features + 1)


cdef inline void set_scales(
    vec* scales, const vec* lower, vec resp, vec border, Py_ssize_t bordered_size
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(bordered_size - 1):
        scales[i] = resp * lower[i * (bordered_size + 1)]
    scales[bordered_size - 1] = -border


include "uncertain_projection.pxi"
include "uncertain_posterior.pxi"


cdef inline void compute_log_joints(
    const UncertainContext* ctx, const UncertainWorkspace* workspace, KernelShape shape
) noexcept nogil:
    """Factorize T and compute the log joint density for each component.

    The factors are retained if `ctx.stores_factors`.
    """
    cdef Py_ssize_t k, v, pair, bordered_size = shape.bordered_size
    cdef InverseDeterminant product
    cdef vec n_observed, deviance
    cdef vec* lower
    cdef const vec* error_covariances
    cdef const vec* observed_mask
    for k in range(ctx.e_step.n_components):
        for v in range(shape.n_vectors):
            pair = k * shape.n_vectors + v
            lower = workspace.factors + ctx.stores_factors * pair * bordered_size * bordered_size
            error_covariances = workspace.error_covariances + v * bordered_size * bordered_size
            observed_mask = workspace.observed_mask + v * bordered_size
            if shape.is_fixed_size:
                factorize(
                    error_covariances,
                    get_component(ctx, k),
                    observed_mask,
                    lower,
                    workspace.panel,
                    bordered_size,
                    get_first_block_size(bordered_size),
                )
            elif ctx.has_projection:
                project_component(ctx, workspace, k)
                factorize_dynamic(
                    workspace.projected,
                    ctx.zeros,
                    observed_mask,
                    lower,
                    workspace.panel,
                    bordered_size,
                )
            else:
                factorize_dynamic(
                    error_covariances,
                    get_component(ctx, k),
                    observed_mask,
                    lower,
                    workspace.panel,
                    bordered_size,
                )
            product = compute_inverse_determinant(lower, observed_mask, bordered_size)
            workspace.mantissas[pair] = product.mantissa
            workspace.log_joint[pair] = (
                product.exponent * splat(M_LN2) + lower[bordered_size * bordered_size - 1]
            )
    # A separate loop, so that the logarithms are pipelined.
    for k in range(ctx.e_step.n_components):
        for v in range(shape.n_vectors):
            pair = k * shape.n_vectors + v
            n_observed = workspace.observed_mask[(v + 1) * bordered_size - 1]
            deviance = n_observed * splat(log(2 * M_PI)) - workspace.log_joint[pair]
            deviance -= vlog(workspace.mantissas[pair])
            workspace.log_joint[pair] = splat(ctx.e_step.log_weights[k]) - splat(0.5) * deviance


cdef inline void accumulate_component(
    const UncertainContext* ctx,
    const UncertainWorkspace* workspace,
    Py_ssize_t k,
    Py_ssize_t pair,
    KernelShape shape,
) noexcept nogil:
    """Accumulate component `k`'s statistics over one vector of rows."""
    cdef bint has_projection = not shape.is_fixed_size and ctx.has_projection
    cdef bint full = ctx.e_step.full_moments
    cdef Py_ssize_t i, column, bordered_size = shape.bordered_size
    cdef Py_ssize_t n_solution_rows = ctx.n_solution_rows if has_projection else bordered_size
    cdef Py_ssize_t n_features = ctx.e_step.n_features if has_projection else bordered_size - 1
    cdef vec[MAX_FIXED_SIZE * MAX_FIXED_SIZE] local_solution  # local arrays can stay in registers
    cdef vec[MAX_FIXED_SIZE * 4] local_panel
    cdef vec[MAX_FIXED_SIZE] local_scales
    cdef vec* solution = &local_solution[0] if shape.is_fixed_size else workspace.solution
    cdef vec* scales = &local_scales[0] if shape.is_fixed_size else workspace.scales
    cdef vec* lower = workspace.factors + pair * bordered_size * bordered_size
    cdef vec* accumulators = workspace.accumulators + k * get_accumulator_size(ctx)
    cdef vec* a = solution + (bordered_size - 1) * n_solution_rows
    cdef vec value, total, resp = workspace.log_joint[pair]
    if shape.is_fixed_size:
        invert_transposed(lower, solution, bordered_size, get_first_block_size(bordered_size))
    elif has_projection:
        solve_projection(ctx, workspace, lower)
    else:
        invert_dynamic(lower, solution, bordered_size)
    set_scales(scales, lower, resp, resp, bordered_size)
    if not full:
        scales[bordered_size - 1] *= splat(ctx.include_outer_products)
        for i in range(n_features):
            total = accumulators[i]
            for column in range(0 if has_projection else i, bordered_size):
                value = solution[column * n_solution_rows + i]
                total -= value * scales[column] * value
            accumulators[i] = total
            accumulators[n_solution_rows + i] += resp * a[i]
        accumulators[n_solution_rows + n_features] += resp
        return
    if not ctx.include_outer_products:
        for i in range(n_features):
            accumulators[i * n_solution_rows + n_features] += resp * a[i]
            a[i] = splat(0)
    if shape.is_fixed_size:
        subtract_gram(
            accumulators,
            solution,
            scales,
            local_panel,
            bordered_size,
            bordered_size,
            get_first_block_size(bordered_size),
            True,
        )
    else:
        subtract_gram_dynamic(
            accumulators,
            solution,
            scales,
            workspace.panel,
            n_solution_rows,
            bordered_size,
            not has_projection,
        )


cdef void store_accumulators(
    const UncertainContext* ctx, const UncertainWorkspace* workspace, double* accumulators
) noexcept nogil:
    """Reduce the per-lane statistics into the block's `accumulators`."""
    cdef Py_ssize_t k, i, j, n_features = ctx.e_step.n_features, row_stride = ctx.e_step.row_stride
    cdef bint full = ctx.e_step.full_moments
    cdef Py_ssize_t border_stride = ctx.n_solution_rows if full else 1
    cdef const vec* second_moment
    cdef const vec* border
    cdef double* moments
    for k in range(ctx.e_step.n_components):
        second_moment = workspace.accumulators + k * get_accumulator_size(ctx)
        border = second_moment + (n_features if full else ctx.n_solution_rows)
        moments = accumulators + 1 + k * ctx.e_step.component_stride
        moments[0] = reduce_sum(border[n_features * border_stride])
        for j in range(n_features):
            moments[row_stride + j] = reduce_sum(border[j * border_stride])
            for i in range(j, n_features if full else 0):
                moments[(2 + i) * row_stride + j] = reduce_sum(
                    second_moment[j * ctx.n_solution_rows + i]
                )
            if not full:
                moments[2 * row_stride + j] = reduce_sum(second_moment[j])


cdef inline void process_sized_block(
    const UncertainContext* ctx,
    Py_ssize_t block,
    void* scratch,
    double* accumulators,
    Py_ssize_t bordered_size,
    bint is_fixed_size,
) noexcept nogil:
    cdef const EStepContext* e_step = &ctx.e_step
    cdef Py_ssize_t k, v, index, first_row = block * e_step.block_rows
    cdef Py_ssize_t stop_row = min(first_row + e_step.block_rows, e_step.n_rows)
    cdef Py_ssize_t n_vectors = get_vector_count(bordered_size) if is_fixed_size else 1
    cdef KernelShape shape = KernelShape(bordered_size, n_vectors, is_fixed_size)
    cdef vec* error_covariances
    # The address of `workspace` never escapes, so its fields can stay in registers.
    cdef UncertainWorkspace escaping_workspace, workspace
    partition_workspace(ctx, &escaping_workspace, scratch)
    workspace = escaping_workspace
    for index in range(
        e_step.n_components * get_accumulator_size(ctx) if e_step.compute_moments else 0
    ):
        workspace.accumulators[index] = splat(0)
    while first_row < stop_row:
        for v in range(n_vectors):
            error_covariances = workspace.error_covariances + v * bordered_size * bordered_size
            load_bordered_errors(
                e_step,
                first_row + v * LANES,
                error_covariances,
                workspace.observed_mask + v * bordered_size,
                bordered_size,
            )
        if not is_fixed_size and ctx.has_projection:
            load_projection(ctx, &escaping_workspace, first_row)
        compute_log_joints(ctx, &workspace if is_fixed_size else &escaping_workspace, shape)
        accumulators[0] += compute_responsibilities(
            e_step, workspace.log_joint, n_vectors, n_vectors, first_row, stop_row
        )
        for k in range(e_step.n_components if e_step.compute_moments else 0):
            for index in range(k * n_vectors, (k + 1) * n_vectors):
                if mask_less(splat(0), workspace.log_joint[index]):
                    accumulate_component(
                        ctx, &workspace if is_fixed_size else &escaping_workspace, k, index, shape
                    )
        if not is_fixed_size and ctx.posterior_means != NULL:
            compute_posterior_moments(ctx, &escaping_workspace)
            restore_exact_values(ctx, &escaping_workspace)
            store_posterior_moments(
                ctx, &escaping_workspace, first_row, min(stop_row - first_row, <Py_ssize_t>LANES)
            )
        first_row += n_vectors * LANES
    if e_step.compute_moments:
        store_accumulators(ctx, &escaping_workspace, accumulators)


cdef void process_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* accumulators
) noexcept nogil:
    """Dispatch to the kernel specialized for a small `bordered_size`, or to the general one."""
    cdef const UncertainContext* ctx = <const UncertainContext*>user_data
    cdef Py_ssize_t bordered_size = (
        0 if ctx.has_projection or ctx.posterior_means != NULL else ctx.bordered_size
    )
    if bordered_size == 2:
        process_sized_block(ctx, block, scratch, accumulators, 2, True)
    elif bordered_size == 3:
        process_sized_block(ctx, block, scratch, accumulators, 3, True)
    elif bordered_size == 4:
        process_sized_block(ctx, block, scratch, accumulators, 4, True)
    elif bordered_size == 5:
        process_sized_block(ctx, block, scratch, accumulators, 5, True)
    elif bordered_size == 6:
        process_sized_block(ctx, block, scratch, accumulators, 6, True)
    elif bordered_size == 7:
        process_sized_block(ctx, block, scratch, accumulators, 7, True)
    elif bordered_size == 8:
        process_sized_block(ctx, block, scratch, accumulators, 8, True)
    elif bordered_size == MAX_FIXED_SIZE:
        process_sized_block(ctx, block, scratch, accumulators, MAX_FIXED_SIZE, True)
    else:
        process_sized_block(ctx, block, scratch, accumulators, ctx.bordered_size, False)


def run_e_step(
    options, arguments, const double[:, :, ::1] bordered_covariances, const double[:, ::1] zeros
):
    """Run the E step. `arguments.row_stride` must equal the number of features."""
    cdef UncertainContext ctx
    cdef UncertainWorkspace workspace
    init_e_step_context(&ctx.e_step, options, arguments)
    ctx.bordered_covariances = &bordered_covariances[0, 0, 0]
    ctx.zeros = &zeros[0, 0]
    ctx.bordered_size = ctx.e_step.rows.shape[1] + 1
    ctx.n_solution_rows = ctx.e_step.n_features + 1
    while get_first_block_size(ctx.n_solution_rows) != get_first_block_size(ctx.bordered_size):
        ctx.n_solution_rows += 1
    ctx.has_projection = ctx.e_step.projection.data != NULL
    ctx.include_outer_products = options.include_outer_products
    ctx.posterior_means = get_data_pointer(options.posterior_means)
    ctx.posterior_covariances = get_data_pointer(options.posterior_covariances)
    ctx.stores_factors = ctx.e_step.compute_moments or ctx.posterior_means != NULL
    run_e_step_blocks(
        process_block, &ctx.e_step, partition_workspace(&ctx, &workspace, NULL), arguments
    )
