# Packing and log joint densities of exact rows.
#
# Each tile of rows is packed, one row per lane, into micropanels of PANEL_VECTORS vectors. Element
# (panel, feature, v) of a tile is at `(panel * n_features + feature) * PANEL_VECTORS + v`.

from common.simd cimport IS_FLOAT32, LANES, ceil_div, real, splat, vec
from common.strided_array cimport load_columns, load_element
from mixture.e_step.context cimport PANEL_VECTORS, EStepContext, init_e_step_context

cdef enum:
    PANEL_ROWS = PANEL_VECTORS * LANES
    BLOCK_VECTORS = 3  # the register block: vectors of rows ...
    WHITENING_BLOCK_FEATURES = 4  # ... by whitened features: 12 accumulators in 16 registers


cdef struct ExactContext:
    EStepContext e_step
    const real* centers  # (n_components, n_features): the means, rounded to `real`
    const real* inverse_cholesky  # (n_components, n_features, n_features or 1)
    const real* rounding_corrections  # the correction of the whitened residuals for that rounding
    bint full_covariance
    Py_ssize_t n_panels  # per tile
    Py_ssize_t log_joint_stride  # between components, in vectors
    # NULL unless rows have missing values: (n_groups, n_features + 1, n_features), the precision
    # matrices and then the means, with one component per lane.
    const vec* grouped_precisions
    double dense_threshold  # the fraction of nonzero responsibilities above which moments are dense


cdef int init_exact_context(
    ExactContext* ctx,
    options,
    arguments,
    Py_ssize_t tile_rows,
    const real[:, ::1] centers,
    const real[:, :, ::1] inverse_cholesky,
) except -1:
    """Initialize `ctx` for complete rows. It points into the arrays, which must outlive it."""
    init_e_step_context(&ctx.e_step, options, arguments)
    ctx.centers = &centers[0, 0]
    ctx.inverse_cholesky = &inverse_cholesky[0, 0, 0]
    ctx.full_covariance = inverse_cholesky.shape[2] > 1
    ctx.n_panels = ceil_div(min(tile_rows, ctx.e_step.n_rows), PANEL_ROWS)
    ctx.log_joint_stride = (ctx.n_panels | 1) * PANEL_VECTORS  # odd, to avoid cache set conflicts
    ctx.grouped_precisions = NULL
    return 0


cdef void pack_tile(
    const EStepContext* e_step, vec* tile, Py_ssize_t first_row, Py_ssize_t n_panels
) noexcept nogil:
    cdef Py_ssize_t panel, v
    for panel in range(n_panels):
        for v in range(PANEL_VECTORS):
            load_columns(
                &e_step.rows,
                first_row + panel * PANEL_ROWS + v * LANES,
                tile + panel * e_step.n_features * PANEL_VECTORS + v,
                PANEL_VECTORS,
            )


cdef void pack_rows(
    const EStepContext* e_step, real* rows, Py_ssize_t first_row, Py_ssize_t n_rows
) noexcept nogil:
    """Copy rows in row-major order, zero-padded to `row_stride`."""
    cdef Py_ssize_t row, feature, feature_stride = e_step.rows.strides[1]
    cdef Py_ssize_t n_features = e_step.n_features
    cdef Py_ssize_t n_full_vectors = 0
    cdef const char* source
    cdef real* target
    if feature_stride == sizeof(real) and e_step.rows.is_float32 == IS_FLOAT32:
        n_full_vectors = n_features // LANES
    for row in range(n_rows):
        source = e_step.rows.data + (first_row + row) * e_step.rows.strides[0]
        target = rows + row * e_step.row_stride
        for feature in range(e_step.row_stride // LANES):
            if feature < n_full_vectors:
                (<vec*>target)[feature] = (<const vec*>source)[feature]
            else:
                (<vec*>target)[feature] = splat(0)
        for feature in range(n_full_vectors * LANES, n_features):
            target[feature] = load_element(
                source + feature * feature_stride, e_step.rows.is_float32
            )


cdef inline void compute_diagonal_log_joint(
    const ExactContext* ctx, const vec* panel, Py_ssize_t k, vec* log_joint
) noexcept nogil:
    """Compute the log joint density of one micropanel and diagonal component `k`."""
    cdef Py_ssize_t feature, v, index, n_features = ctx.e_step.n_features
    cdef vec z
    cdef vec[PANEL_VECTORS] mahalanobis
    for v in range(PANEL_VECTORS):
        mahalanobis[v] = splat(0)
    for feature in range(n_features):
        index = k * n_features + feature
        for v in range(PANEL_VECTORS):
            z = splat(ctx.centers[index]) - panel[feature * PANEL_VECTORS + v]
            z *= splat(ctx.inverse_cholesky[index])
            if IS_FLOAT32:
                z += splat(ctx.rounding_corrections[index])
            mahalanobis[v] += z * z
    for v in range(PANEL_VECTORS):
        log_joint[v] = splat(ctx.e_step.log_weights[k]) - splat(0.5) * mahalanobis[v]


cdef inline void accumulate_mahalanobis(
    const ExactContext* ctx,
    const vec* rows,
    Py_ssize_t k,
    Py_ssize_t first_feature,
    Py_ssize_t block_features,
    vec* mahalanobis,
) noexcept nogil:
    """Add the squares of `block_features` whitened residuals, from `first_feature` on."""
    cdef Py_ssize_t feature, i, j, v, n_features = ctx.e_step.n_features
    cdef const real* center = ctx.centers + k * n_features
    cdef const real* factor_rows = (
        ctx.inverse_cholesky + (k * n_features + first_feature) * n_features
    )
    cdef vec[WHITENING_BLOCK_FEATURES][BLOCK_VECTORS] z
    cdef vec[BLOCK_VECTORS] residual
    for i in range(block_features):
        for v in range(BLOCK_VECTORS):
            z[i][v] = splat(
                ctx.rounding_corrections[k * n_features + first_feature + i] if IS_FLOAT32 else 0
            )
    for feature in range(first_feature):
        for v in range(BLOCK_VECTORS):
            residual[v] = splat(center[feature]) - rows[feature * PANEL_VECTORS + v]
        for i in range(block_features):
            for v in range(BLOCK_VECTORS):
                z[i][v] += splat(factor_rows[i * n_features + feature]) * residual[v]
    for j in range(block_features):
        for v in range(BLOCK_VECTORS):
            residual[v] = (
                splat(center[first_feature + j]) - rows[(first_feature + j) * PANEL_VECTORS + v]
            )
        for i in range(j, block_features):
            for v in range(BLOCK_VECTORS):
                z[i][v] += splat(factor_rows[i * n_features + first_feature + j]) * residual[v]
    for v in range(BLOCK_VECTORS):
        residual[v] = mahalanobis[v]
        for i in range(block_features):
            residual[v] += z[i][v] * z[i][v]
        mahalanobis[v] = residual[v]


cdef inline void compute_full_log_joints(
    const ExactContext* ctx,
    const vec* tile,
    vec* log_joint,
    Py_ssize_t n_panels,
    Py_ssize_t first_component,
    Py_ssize_t stop_component,
    Py_ssize_t first_block_size,
) noexcept nogil:
    """Compute the log joint densities of a tile, for full covariances.

    `n_features - first_block_size` must be a multiple of WHITENING_BLOCK_FEATURES.
    """
    cdef Py_ssize_t k, panel, vector_block, block, v, n_features = ctx.e_step.n_features
    cdef const vec* rows
    cdef vec* mahalanobis
    for k in range(first_component, stop_component):
        for panel in range(n_panels):
            for vector_block in range(PANEL_VECTORS // BLOCK_VECTORS):
                rows = tile + panel * n_features * PANEL_VECTORS
                rows += vector_block * BLOCK_VECTORS
                mahalanobis = log_joint + k * ctx.log_joint_stride + panel * PANEL_VECTORS
                mahalanobis += vector_block * BLOCK_VECTORS
                for v in range(BLOCK_VECTORS):
                    mahalanobis[v] = splat(0)
                accumulate_mahalanobis(ctx, rows, k, 0, first_block_size, mahalanobis)
                for block in range((n_features - first_block_size) // WHITENING_BLOCK_FEATURES):
                    accumulate_mahalanobis(
                        ctx,
                        rows,
                        k,
                        first_block_size + block * WHITENING_BLOCK_FEATURES,
                        WHITENING_BLOCK_FEATURES,
                        mahalanobis,
                    )
                for v in range(BLOCK_VECTORS):
                    mahalanobis[v] = splat(ctx.e_step.log_weights[k]) - splat(0.5) * mahalanobis[v]


cdef void compute_log_joints(
    const ExactContext* ctx,
    const vec* tile,
    vec* log_joint,
    Py_ssize_t n_panels,
    Py_ssize_t first_component,
    Py_ssize_t stop_component,
) noexcept nogil:
    """Compute a tile's log joint densities under a range of components."""
    cdef Py_ssize_t k, panel, n_features = ctx.e_step.n_features
    if not ctx.full_covariance:
        for panel in range(n_panels):
            for k in range(first_component, stop_component):
                compute_diagonal_log_joint(
                    ctx,
                    tile + panel * n_features * PANEL_VECTORS,
                    k,
                    log_joint + k * ctx.log_joint_stride + panel * PANEL_VECTORS,
                )
    elif n_features % WHITENING_BLOCK_FEATURES == 1:
        compute_full_log_joints(ctx, tile, log_joint, n_panels, first_component, stop_component, 1)
    elif n_features % WHITENING_BLOCK_FEATURES == 2:
        compute_full_log_joints(ctx, tile, log_joint, n_panels, first_component, stop_component, 2)
    elif n_features % WHITENING_BLOCK_FEATURES == 3:
        compute_full_log_joints(ctx, tile, log_joint, n_panels, first_component, stop_component, 3)
    else:
        compute_full_log_joints(ctx, tile, log_joint, n_panels, first_component, stop_component, 4)
