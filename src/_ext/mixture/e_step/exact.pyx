"""The E step for rows without errors: log densities, softmax and moments in one pass."""

from common.parallel cimport CACHE_LINE
from common.scratch cimport allocate_vectors
from common.simd cimport mask_less, popcount, prefetch
from mixture.e_step.context cimport compute_responsibilities, get_data_pointer, run_e_step_blocks
from mixture.e_step.dense_moments cimport (
    MAX_SMALL_FEATURES,
    MOMENT_BLOCK_FEATURES,
    accumulate_dense_full_moments,
    accumulate_feature_block,
    accumulate_small_moments,
    sum_responsibilities,
)
from mixture.e_step.sparse_moments cimport MAX_BATCH_ROWS, accumulate_sparse_moments

include "log_joint.pxi"
include "missing.pxi"

ROW_STRIDE_MULTIPLE = max(<int>LANES, <int>MOMENT_BLOCK_FEATURES)
LANE_COUNT = LANES


cdef struct ExactWorkspace:
    vec* tile
    vec* log_joint  # (n_components, log_joint_stride)
    vec* rows  # a row-major copy of the tile, for sparse moments
    vec* sparse_workspace
    vec* scaled_residuals
    Py_ssize_t* dense_components  # those whose diagonal moments use the dense kernel
    MissingWorkspace missing


cdef Py_ssize_t partition_workspace(
    const ExactContext* ctx, ExactWorkspace* workspace, void* scratch
) noexcept nogil:
    """Assign the workspace pointers into `scratch` (may be NULL). Return the size in bytes."""
    cdef Py_ssize_t offset = 0, n_vectors = ctx.n_panels * PANEL_VECTORS
    workspace.tile = allocate_vectors(scratch, &offset, n_vectors * ctx.e_step.n_features)
    workspace.log_joint = allocate_vectors(
        scratch, &offset, ctx.log_joint_stride * ctx.e_step.n_components
    )
    workspace.rows = allocate_vectors(scratch, &offset, n_vectors * ctx.e_step.row_stride)
    workspace.sparse_workspace = allocate_vectors(
        scratch, &offset, (MAX_BATCH_ROWS + 1) * (ctx.e_step.row_stride // LANES + 1)
    )
    workspace.scaled_residuals = allocate_vectors(
        scratch, &offset, (n_vectors + 1) * ctx.e_step.row_stride
    )
    workspace.dense_components = <Py_ssize_t*>allocate_vectors(
        scratch, &offset, 2 * ctx.e_step.n_components // LANES + 1
    )
    if has_missing_values(ctx):
        partition_missing_workspace(ctx, &workspace.missing, scratch, &offset)
    return offset


cdef double estimate_dense_threshold(const EStepContext* e_step) noexcept nogil:
    """Estimate the ratio of the dense to the sparse moment kernel's cost per row.

    The dense kernel needs less padding, but its working set can exceed the cache.
    """
    cdef double padded = ceil_div(e_step.n_features, MOMENT_BLOCK_FEATURES) * MOMENT_BLOCK_FEATURES
    if e_step.full_moments:
        padded = min(padded, e_step.n_features + 1)
    return padded / (e_step.row_stride + LANES // 2) + e_step.full_moments * padded / 500


cdef inline Py_ssize_t count_nonzero_resp(const vec* resp, Py_ssize_t n_vectors) noexcept nogil:
    cdef Py_ssize_t v, count = 0
    for v in range(n_vectors):
        count += popcount(mask_less(splat(0), resp[v]))
    return count


cdef void accumulate_moments(
    const ExactContext* ctx,
    const ExactWorkspace* workspace,
    Py_ssize_t first_row,
    Py_ssize_t n_rows,
    double* accumulators,
) noexcept nogil:
    """Accumulate each component's moments over a tile, with the dense or the sparse kernel."""
    cdef const EStepContext* e_step = &ctx.e_step
    cdef Py_ssize_t k, index, block, n_dense = 0, n_panels = ceil_div(n_rows, PANEL_ROWS)
    cdef const real* center
    cdef vec* resp
    cdef double* moments
    cdef bint is_sparse, rows_packed = False
    cdef double max_sparse_rows = ctx.dense_threshold * n_panels * PANEL_ROWS
    if has_missing_values(ctx):
        accumulate_conditional_covariances(ctx, &workspace.missing, workspace.log_joint)
    for k in range(e_step.n_components):
        center = ctx.centers + k * e_step.n_features
        resp = workspace.log_joint + k * ctx.log_joint_stride
        moments = accumulators + k * e_step.component_stride
        if not e_step.full_moments:  # the next component's accumulators may not be in the cache
            for index in range(e_step.component_stride * sizeof(double) // CACHE_LINE):
                prefetch(<char*>(moments + e_step.component_stride) + index * CACHE_LINE)
        is_sparse = (
            e_step.n_features > MAX_SMALL_FEATURES
            and count_nonzero_resp(resp, n_panels * PANEL_VECTORS) <= max_sparse_rows
        )
        if is_sparse and not rows_packed:
            pack_rows(e_step, <real*>workspace.rows, first_row, n_rows)
            rows_packed = True
        if has_missing_values(ctx):
            impute_values(
                &workspace.missing, k, workspace.rows if is_sparse else workspace.tile, is_sparse
            )
        if e_step.n_features <= MAX_SMALL_FEATURES:
            accumulate_small_moments(e_step, workspace.tile, resp, n_panels, center, moments)
        elif not is_sparse:
            moments[0] += sum_responsibilities(resp, n_panels * PANEL_VECTORS)
            if e_step.full_moments:
                accumulate_dense_full_moments(
                    e_step,
                    workspace.tile,
                    resp,
                    n_panels,
                    center,
                    workspace.scaled_residuals,
                    moments,
                )
            else:
                workspace.dense_components[n_dense] = k
                n_dense += 1
        else:
            accumulate_sparse_moments(
                e_step, workspace.rows, resp, n_rows, center, workspace.sparse_workspace, moments
            )
    # Features are the outer loop, so that each block stays in the L1 cache.
    for block in range(ceil_div(e_step.n_features, MOMENT_BLOCK_FEATURES)):
        for index in range(n_dense):
            k = workspace.dense_components[index]
            center = ctx.centers + k * e_step.n_features
            resp = workspace.log_joint + k * ctx.log_joint_stride
            moments = accumulators + k * e_step.component_stride
            accumulate_feature_block(
                e_step,
                workspace.tile,
                resp,
                n_panels,
                center,
                NULL,
                moments,
                block * MOMENT_BLOCK_FEATURES,
                False,
            )


cdef void process_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* accumulators
) noexcept nogil:
    cdef const ExactContext* ctx = <const ExactContext*>user_data
    cdef const EStepContext* e_step = &ctx.e_step
    cdef Py_ssize_t panel, n_rows, n_panels
    cdef Py_ssize_t first_row = block * e_step.block_rows
    cdef Py_ssize_t stop_row = min(first_row + e_step.block_rows, e_step.n_rows)
    cdef ExactWorkspace workspace
    partition_workspace(ctx, &workspace, scratch)
    if has_missing_values(ctx) and e_step.compute_moments:
        clear_covariance_sums(ctx, &workspace.missing)
    while first_row < stop_row:
        n_rows = min(stop_row - first_row, ctx.n_panels * PANEL_ROWS)
        n_panels = ceil_div(n_rows, PANEL_ROWS)
        pack_tile(e_step, workspace.tile, first_row, n_panels)
        if has_missing_values(ctx):
            compute_marginal_log_joints(
                ctx, &workspace.missing, workspace.tile, workspace.log_joint, n_panels
            )
        else:
            compute_log_joints(
                ctx, workspace.tile, workspace.log_joint, n_panels, 0, e_step.n_components
            )
        for panel in range(n_panels):
            accumulators[0] += compute_responsibilities(
                e_step,
                workspace.log_joint + panel * PANEL_VECTORS,
                ctx.log_joint_stride,
                PANEL_VECTORS,
                first_row + panel * PANEL_ROWS,
                stop_row,
            )
        if e_step.compute_moments:
            accumulate_moments(ctx, &workspace, first_row, n_rows, accumulators + 1)
        first_row += n_rows
    if has_missing_values(ctx) and e_step.compute_moments:
        store_covariance_sums(ctx, &workspace.missing, accumulators + 1)


def run_e_step(
    options,
    arguments,
    Py_ssize_t tile_rows,
    const real[:, ::1] centers,
    const real[:, :, ::1] inverse_cholesky,
    const real[:, ::1] rounding_corrections,
    grouped_precisions,
):
    """Run the E step.

    Only the float32 build uses `rounding_corrections`, and only the float64 build uses
    `grouped_precisions`, with which it treats NaN as a missing value.
    """
    cdef ExactContext ctx
    cdef ExactWorkspace workspace
    init_exact_context(&ctx, options, arguments, tile_rows, centers, inverse_cholesky)
    if IS_FLOAT32:
        ctx.rounding_corrections = &rounding_corrections[0, 0]
    ctx.grouped_precisions = <const vec*>get_data_pointer(grouped_precisions)
    ctx.dense_threshold = estimate_dense_threshold(&ctx.e_step)
    run_e_step_blocks(
        process_block, &ctx.e_step, partition_workspace(&ctx, &workspace, NULL), arguments
    )
