"""Log densities of exact rows under several mixtures that share their covariances.

A component has a center c and precision P, and its mean in one mixture is c + s. That mixture's
log density of x is the center's, plus (x - c)' P s - s' P s / 2. So each row is whitened once per
component, and each mixture adds one inner product. Lanes hold mixtures.

The whitened distance of x from each mean is at least that from c, less the component's radius, the
largest whitened norm of s. A component is skipped where this proves that its responsibility is
below the threshold in every mixture.
"""

from libc.math cimport INFINITY, log
from libc.stdint cimport uint64_t

from common.scratch cimport allocate_scratch, allocate_vectors
from common.simd cimport (
    count_trailing_zeros, mask_less, select_less, vexp, vlog, vmax, vmin, vsqrt
)
from mixture.e_step.context cimport get_data_pointer, run_e_step_blocks

include "log_joint.pxi"

cdef enum:
    BATCH_ROWS = 4  # the register block: rows ...
    MAX_MIXTURE_VECTORS = 3  # ... by vectors of mixtures

LANE_COUNT = LANES


cdef struct AdaptedContext:
    ExactContext exact  # for the centers, with weights of 1
    Py_ssize_t n_mixture_vectors
    const vec* gradients  # (n_components, n_features, n_mixture_vectors): P s
    const vec* constants  # (n_components, n_mixture_vectors): log(weight) - s' P s / 2
    const double* radii  # (n_components,)
    double log_threshold  # of a responsibility divided by its component's weight
    vec* log_densities  # (n_rows, n_mixture_vectors)


cdef struct AdaptedWorkspace:
    vec* tile
    vec* rows  # a row-major copy of the tile
    vec* log_joint  # (n_components, log_joint_stride), for the centers
    vec* labels  # per row, the most probable center
    vec* cutoffs  # per row, the log density below which a component is negligible
    vec* residuals  # (BATCH_ROWS, row_stride)
    # The running log-sum-exp of each row and mixture is `maxima + log(sums)`.
    vec* maxima
    vec* sums
    Py_ssize_t* selected_rows


cdef Py_ssize_t partition_workspace(
    const AdaptedContext* ctx, AdaptedWorkspace* workspace, void* scratch
) noexcept nogil:
    """Assign the workspace pointers into `scratch` (may be NULL). Return the size in bytes."""
    cdef const EStepContext* e_step = &ctx.exact.e_step
    cdef Py_ssize_t offset = 0, n_vectors = ctx.exact.n_panels * PANEL_VECTORS
    cdef Py_ssize_t n_rows = n_vectors * LANES
    workspace.tile = allocate_vectors(scratch, &offset, n_vectors * e_step.n_features)
    workspace.rows = allocate_vectors(scratch, &offset, n_vectors * e_step.row_stride)
    workspace.log_joint = allocate_vectors(
        scratch, &offset, ctx.exact.log_joint_stride * e_step.n_components
    )
    workspace.labels = allocate_vectors(scratch, &offset, n_vectors)
    workspace.cutoffs = allocate_vectors(scratch, &offset, n_vectors)
    workspace.residuals = allocate_vectors(
        scratch, &offset, BATCH_ROWS * e_step.row_stride // LANES
    )
    workspace.maxima = allocate_vectors(scratch, &offset, n_rows * ctx.n_mixture_vectors)
    workspace.sums = allocate_vectors(scratch, &offset, n_rows * ctx.n_mixture_vectors)
    workspace.selected_rows = (
        <Py_ssize_t*>allocate_scratch(scratch, &offset, n_rows * sizeof(Py_ssize_t))
    )
    return offset


cdef inline void accumulate_mixture_block(
    const AdaptedContext* ctx,
    const AdaptedWorkspace* workspace,
    Py_ssize_t k,
    const Py_ssize_t* rows,
    Py_ssize_t n_rows,
    Py_ssize_t first_vector,
    Py_ssize_t block_vectors,
) noexcept nogil:
    """Add component `k` to the log-sum-exp of up to BATCH_ROWS rows, for a block of mixtures."""
    cdef Py_ssize_t feature, i, v, stride = ctx.n_mixture_vectors
    cdef Py_ssize_t n_features = ctx.exact.e_step.n_features
    cdef Py_ssize_t row_stride = ctx.exact.e_step.row_stride
    cdef const vec* gradients = ctx.gradients + k * n_features * stride + first_vector
    cdef const real* residuals = <const real*>workspace.residuals
    cdef const real* log_joint = <const real*>(workspace.log_joint + k * ctx.exact.log_joint_stride)
    cdef vec[BATCH_ROWS][MAX_MIXTURE_VECTORS] products
    cdef vec[BATCH_ROWS * MAX_MIXTURE_VECTORS] terms
    cdef vec term, maximum, ratio
    cdef vec* maxima
    cdef vec* sums
    for i in range(BATCH_ROWS):
        for v in range(block_vectors):
            products[i][v] = splat(0)
    for feature in range(n_features):
        for i in range(BATCH_ROWS):
            for v in range(block_vectors):
                products[i][v] += (
                    splat(residuals[i * row_stride + feature]) * gradients[feature * stride + v]
                )
    for i in range(BATCH_ROWS):
        for v in range(block_vectors):
            terms[i * block_vectors + v] = (
                products[i][v] + ctx.constants[k * stride + first_vector + v]
            )
    for i in range(n_rows):
        maxima = workspace.maxima + rows[i] * stride + first_vector
        sums = workspace.sums + rows[i] * stride + first_vector
        for v in range(block_vectors):
            term, maximum = terms[i * block_vectors + v] + splat(log_joint[rows[i]]), maxima[v]
            ratio = vexp(vmin(term - maximum, maximum - term))
            sums[v] = select_less(maximum, term, sums[v] * ratio + splat(1), sums[v] + ratio)
            maxima[v] = vmax(maximum, term)


cdef void accumulate_component(
    const AdaptedContext* ctx,
    const AdaptedWorkspace* workspace,
    Py_ssize_t k,
    Py_ssize_t n_selected,
) noexcept nogil:
    """Add component `k` to the log-sum-exp of the first `n_selected` of `selected_rows`."""
    cdef Py_ssize_t batch, n_rows, i, feature, start, remaining
    cdef Py_ssize_t n_features = ctx.exact.e_step.n_features
    cdef Py_ssize_t row_stride = ctx.exact.e_step.row_stride
    cdef const real* center = ctx.exact.centers + k * n_features
    cdef const Py_ssize_t* rows
    cdef const real* values
    cdef real* residuals
    for batch in range(ceil_div(n_selected, BATCH_ROWS)):
        rows = workspace.selected_rows + batch * BATCH_ROWS
        n_rows = min(n_selected - batch * BATCH_ROWS, <Py_ssize_t>BATCH_ROWS)
        for i in range(BATCH_ROWS):  # a short batch repeats its last row
            values = <const real*>workspace.rows + rows[min(i, n_rows - 1)] * row_stride
            residuals = <real*>workspace.residuals + i * row_stride
            for feature in range(n_features // LANES):
                (<vec*>residuals)[feature] = (
                    (<const vec*>values)[feature] - (<const vec*>center)[feature]
                )
            for feature in range(n_features - n_features % LANES, n_features):
                residuals[feature] = values[feature] - center[feature]
        start = 0
        while start < ctx.n_mixture_vectors:
            remaining = ctx.n_mixture_vectors - start
            if remaining == 1:
                accumulate_mixture_block(ctx, workspace, k, rows, n_rows, start, 1)
                start += 1
            elif remaining == 2 or remaining == MAX_MIXTURE_VECTORS + 1:
                accumulate_mixture_block(ctx, workspace, k, rows, n_rows, start, 2)
                start += 2
            else:
                accumulate_mixture_block(
                    ctx, workspace, k, rows, n_rows, start, MAX_MIXTURE_VECTORS
                )
                start += MAX_MIXTURE_VECTORS


cdef void label_rows(
    const AdaptedContext* ctx, const AdaptedWorkspace* workspace, Py_ssize_t n_vectors
) noexcept nogil:
    """Store each row's most probable center in `labels`, with `cutoffs` as workspace."""
    cdef Py_ssize_t k, v
    cdef vec log_joint
    for v in range(n_vectors):
        workspace.labels[v], workspace.cutoffs[v] = splat(0), splat(-INFINITY)
    for k in range(ctx.exact.e_step.n_components):
        for v in range(n_vectors):
            log_joint = workspace.log_joint[k * ctx.exact.log_joint_stride + v]
            workspace.labels[v] = select_less(
                workspace.cutoffs[v], log_joint, splat(k), workspace.labels[v]
            )
            workspace.cutoffs[v] = vmax(log_joint, workspace.cutoffs[v])


cdef void compute_cutoffs(
    const AdaptedContext* ctx, const AdaptedWorkspace* workspace, Py_ssize_t n_rows
) noexcept nogil:
    """Set `cutoffs` from `maxima`, which are lower bounds on the rows' log densities."""
    cdef Py_ssize_t row, index, n_mixtures = ctx.n_mixture_vectors * LANES
    cdef const real* maxima = <const real*>workspace.maxima
    cdef real lower_bound
    for row in range(n_rows):
        lower_bound = INFINITY
        for index in range(row * n_mixtures, (row + 1) * n_mixtures):
            lower_bound = min(lower_bound, maxima[index])
        (<real*>workspace.cutoffs)[row] = lower_bound + ctx.log_threshold


cdef inline Py_ssize_t select_rows(
    const AdaptedContext* ctx,
    const AdaptedWorkspace* workspace,
    Py_ssize_t k,
    Py_ssize_t n_rows,
    bint is_first_pass,
) noexcept nogil:
    """List the rows to which component `k` is added in this pass, and return their count.

    The first pass selects the rows whose label is `k`, and the second those of the other rows for
    which `k` is not negligible.
    """
    cdef Py_ssize_t v, row, n_selected = 0
    cdef const vec* log_joint = workspace.log_joint + k * ctx.exact.log_joint_stride
    cdef vec label_difference, distance, peak = splat(ctx.exact.e_step.log_weights[k])
    cdef uint64_t mask
    for v in range(ceil_div(n_rows, LANES)):
        label_difference = workspace.labels[v] - splat(k)
        mask = mask_less(label_difference * label_difference, splat(0.5))
        if not is_first_pass:
            distance = vmax(vsqrt(splat(2) * (peak - log_joint[v])) - splat(ctx.radii[k]), splat(0))
            mask = ~mask & mask_less(workspace.cutoffs[v], peak - splat(0.5) * distance * distance)
        while mask:
            row = v * LANES + count_trailing_zeros(mask)
            mask &= mask - 1
            workspace.selected_rows[n_selected] = row
            n_selected += row < n_rows
    return n_selected


cdef void process_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* _
) noexcept nogil:
    """Score one block, which is one tile."""
    cdef const AdaptedContext* ctx = <const AdaptedContext*>user_data
    cdef const EStepContext* e_step = &ctx.exact.e_step
    cdef Py_ssize_t k, index, first_row = block * e_step.block_rows
    cdef Py_ssize_t n_rows = min(e_step.block_rows, e_step.n_rows - first_row)
    cdef Py_ssize_t n_panels = ceil_div(n_rows, PANEL_ROWS)
    cdef AdaptedWorkspace workspace
    partition_workspace(ctx, &workspace, scratch)
    pack_tile(e_step, workspace.tile, first_row, n_panels)
    pack_rows(e_step, <real*>workspace.rows, first_row, n_rows)
    compute_log_joints(
        &ctx.exact, workspace.tile, workspace.log_joint, n_panels, 0, e_step.n_components
    )
    label_rows(ctx, &workspace, n_panels * PANEL_VECTORS)
    for index in range(n_rows * ctx.n_mixture_vectors):
        workspace.maxima[index], workspace.sums[index] = splat(-INFINITY), splat(0)
    for k in range(e_step.n_components):
        accumulate_component(ctx, &workspace, k, select_rows(ctx, &workspace, k, n_rows, True))
    compute_cutoffs(ctx, &workspace, n_rows)
    for k in range(e_step.n_components):
        accumulate_component(ctx, &workspace, k, select_rows(ctx, &workspace, k, n_rows, False))
    for index in range(n_rows * ctx.n_mixture_vectors):
        ctx.log_densities[first_row * ctx.n_mixture_vectors + index] = (
            workspace.maxima[index] + vlog(workspace.sums[index])
        )


def score_rows(
    options,
    arguments,
    const real[:, ::1] centers,
    const real[:, :, ::1] inverse_cholesky,
    gradients,
    constants,
    radii,
    log_densities,
):
    """Fill `log_densities`. The number of mixtures must be a multiple of LANE_COUNT."""
    cdef AdaptedContext ctx
    cdef AdaptedWorkspace workspace
    init_exact_context(
        &ctx.exact, options, arguments, arguments.block_rows, centers, inverse_cholesky
    )
    ctx.n_mixture_vectors = constants.shape[1] // LANES
    ctx.gradients = <const vec*>get_data_pointer(gradients)
    ctx.constants = <const vec*>get_data_pointer(constants)
    ctx.radii = get_data_pointer(radii)
    ctx.log_threshold = log(arguments.responsibility_threshold)
    ctx.log_densities = <vec*>get_data_pointer(log_densities)
    run_e_step_blocks(
        process_block, &ctx.exact.e_step, partition_workspace(&ctx, &workspace, NULL), arguments
    )
