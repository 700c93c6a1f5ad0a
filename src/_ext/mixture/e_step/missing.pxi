# Missing values for exact.pyx, from the precision matrices. Lanes hold components.
#
# A row misses the m features M, and has the residual r on the others, O. Under a component with
# precision P, the missing values have mean `mean[M] - inv(P[M, M]) P[M, O] r` and covariance
# inv(P[M, M]). The density of the observed values is that of the row imputed with this mean, times
# sqrt((2 pi)^m / det P[M, M]). The expected moments are those of the imputed row, plus this
# covariance. So a row needs only an m x m factorization besides the work for a complete row.

from libc.math cimport INFINITY, M_LN2, M_PI, log
from libc.string cimport memset

from common.scratch cimport allocate_scratch
from common.simd cimport select_less, set_lane, split_exponent, vlog

cdef enum:
    MAX_FIXED_MISSING = 4  # the largest m with a specialized kernel


cdef struct IncompleteRow:
    Py_ssize_t index  # in the tile
    Py_ssize_t n_missing
    Py_ssize_t first_value  # the index of its first missing value, among the tile's


# The offsets of one missing value, in reals.
cdef struct MissingValue:
    int tile_offset
    int row_major_offset


# A group is LANES consecutive components.
cdef struct MissingWorkspace:
    Py_ssize_t n_incomplete_rows
    Py_ssize_t n_values
    IncompleteRow* rows  # sorted by `n_missing`, so that the branches on it are predictable
    int* features  # (n_incomplete_rows, n_features): M, then O
    MissingValue* values
    vec* missing_counts  # per row of the tile
    Py_ssize_t* bucket_starts  # (n_features + 2), for the counting sort
    vec* conditional_means  # (n_groups, n_values)
    vec* log_corrections  # (n_groups, n_incomplete_rows)
    vec* covariance_sums  # (n_groups, n_features, n_features), over a block
    vec* matrix  # (n_features + 1, n_features): P[M, M] or its factors, then one vector


cdef inline bint has_missing_values(const ExactContext* ctx) noexcept nogil:
    return not IS_FLOAT32 and ctx.grouped_precisions != NULL


cdef inline Py_ssize_t get_group_count(const ExactContext* ctx) noexcept nogil:
    return ceil_div(ctx.e_step.n_components, LANES)


cdef void partition_missing_workspace(
    const ExactContext* ctx, MissingWorkspace* missing, void* scratch, Py_ssize_t* offset
) noexcept nogil:
    cdef Py_ssize_t n_rows = ctx.n_panels * PANEL_ROWS, n_features = ctx.e_step.n_features
    cdef Py_ssize_t n_groups = get_group_count(ctx), n_values = n_rows * n_features
    missing.rows = <IncompleteRow*>allocate_scratch(scratch, offset, n_rows * sizeof(IncompleteRow))
    missing.features = <int*>allocate_scratch(scratch, offset, n_values * sizeof(int))
    missing.values = (
        <MissingValue*>allocate_scratch(scratch, offset, n_values * sizeof(MissingValue))
    )
    missing.missing_counts = allocate_vectors(scratch, offset, n_rows // LANES)
    missing.bucket_starts = (
        <Py_ssize_t*>allocate_scratch(scratch, offset, (n_features + 2) * sizeof(Py_ssize_t))
    )
    missing.conditional_means = allocate_vectors(scratch, offset, n_groups * n_values)
    missing.log_corrections = allocate_vectors(scratch, offset, n_groups * n_rows)
    missing.covariance_sums = allocate_vectors(scratch, offset, n_groups * n_features * n_features)
    missing.matrix = allocate_vectors(scratch, offset, (n_features + 1) * n_features)


cdef inline Py_ssize_t get_tile_offset(Py_ssize_t row, Py_ssize_t n_features) noexcept nogil:
    """Return the offset in reals of a row's feature 0. Its features are PANEL_ROWS apart."""
    return row + <size_t>row // PANEL_ROWS * (n_features - 1) * PANEL_ROWS


cdef void sort_incomplete_rows(
    MissingWorkspace* missing, const vec* tile, Py_ssize_t n_panels, Py_ssize_t n_features
) noexcept nogil:
    """List the tile's incomplete rows, in order of their number of missing values."""
    cdef Py_ssize_t v, feature, row, n_missing
    cdef Py_ssize_t* starts = missing.bucket_starts
    cdef const real* counts = <const real*>missing.missing_counts
    cdef const vec* values
    cdef vec count
    for v in range(n_panels * PANEL_VECTORS):
        values = tile + get_tile_offset(v * LANES, n_features) // LANES
        count = splat(0)
        for feature in range(n_features):
            count += select_less(
                values[feature * PANEL_VECTORS], splat(INFINITY), splat(0), splat(1)
            )
        missing.missing_counts[v] = count
    memset(starts, 0, (n_features + 2) * sizeof(Py_ssize_t))
    for row in range(n_panels * PANEL_ROWS):
        if counts[row] > 0:
            starts[<Py_ssize_t>counts[row] + 1] += 1
    for n_missing in range(n_features + 1):
        starts[n_missing + 1] += starts[n_missing]
    missing.n_incomplete_rows = starts[n_features + 1]
    for row in range(n_panels * PANEL_ROWS):
        n_missing = <Py_ssize_t>counts[row]
        if n_missing:
            missing.rows[starts[n_missing]] = IncompleteRow(row, n_missing, 0)
            starts[n_missing] += 1


cdef void index_missing_values(
    const EStepContext* e_step, MissingWorkspace* missing, const vec* tile
) noexcept nogil:
    """List the features of each incomplete row, and the offsets of its missing values."""
    cdef Py_ssize_t index, feature, i, n_found, offset, n_features = e_step.n_features
    cdef IncompleteRow row
    cdef int* features
    cdef bint is_missing
    missing.n_values = 0
    for index in range(missing.n_incomplete_rows):
        missing.rows[index].first_value = missing.n_values
        row = missing.rows[index]
        features = missing.features + index * n_features
        offset = get_tile_offset(row.index, n_features)
        n_found = 0
        for feature in range(n_features):
            is_missing = not (<const real*>tile)[offset + feature * PANEL_ROWS] < INFINITY
            # Branchless: M fills the list from the start, and O from the end.
            features[n_found + (1 - is_missing) * (n_features - 1 - feature)] = <int>feature
            n_found += is_missing
        for i in range(row.n_missing):
            missing.values[row.first_value + i] = MissingValue(
                <int>(offset + features[i] * PANEL_ROWS),
                <int>(row.index * e_step.row_stride + features[i]),
            )
        missing.n_values += row.n_missing


cdef inline vec factorize_missing_block(
    const vec* precision, const int* features, Py_ssize_t n_features, vec* matrix, Py_ssize_t m
) noexcept nogil:
    """Factorize P[M, M] = L D L', and return its log determinant.

    The row-major `matrix` receives L' above the diagonal, 1 / D on it, and L D below it.
    """
    cdef Py_ssize_t i, j, column
    cdef vec total, mantissa = splat(1), exponent = splat(0)
    for j in range(m):
        for i in range(j, m):
            total = precision[features[j] * n_features + features[i]]
            for column in range(j):
                total -= matrix[i * m + column] * matrix[column * m + j]
            if i == j:
                mantissa = split_exponent(mantissa * total, &exponent)
                matrix[j * m + j] = splat(1) / total
            else:
                matrix[i * m + j] = total
                matrix[j * m + i] = total * matrix[j * m + j]
    return vlog(mantissa) + exponent * splat(M_LN2)


cdef inline void condition_row(
    const ExactContext* ctx,
    const MissingWorkspace* missing,
    const vec* tile,
    Py_ssize_t group,
    Py_ssize_t index,
    vec* matrix,
    Py_ssize_t m,
) noexcept nogil:
    """Store the conditional means and the log density correction of incomplete row `index`."""
    cdef Py_ssize_t i, j, feature, n_features = ctx.e_step.n_features
    cdef const vec* precision = ctx.grouped_precisions + group * (n_features + 1) * n_features
    cdef const vec* mean = precision + n_features * n_features
    cdef const int* features = missing.features + index * n_features
    cdef IncompleteRow row = missing.rows[index]
    cdef const real* values = <const real*>tile + get_tile_offset(row.index, n_features)
    cdef vec* conditional_means = missing.conditional_means + group * missing.n_values
    cdef vec* shifts = matrix + m * m
    cdef vec residual
    cdef vec log_determinant = factorize_missing_block(precision, features, n_features, matrix, m)
    missing.log_corrections[group * missing.n_incomplete_rows + index] = splat(0.5) * (
        splat(m * log(2 * M_PI)) - log_determinant
    )
    for i in range(m):
        shifts[i] = splat(0)
    for j in range(m, n_features):
        feature = features[j]
        residual = mean[feature] - splat(values[feature * PANEL_ROWS])
        for i in range(m):
            shifts[i] += precision[feature * n_features + features[i]] * residual
    for j in range(m):
        for i in range(j + 1, m):
            shifts[i] -= matrix[j * m + i] * shifts[j]
    for j in range(m - 1, -1, -1):
        residual = shifts[j] * matrix[j * m + j]
        for i in range(j + 1, m):
            residual -= matrix[j * m + i] * shifts[i]
        shifts[j] = residual
        conditional_means[row.first_value + j] = mean[features[j]] + residual


cdef inline void accumulate_row_covariance(
    const ExactContext* ctx,
    const MissingWorkspace* missing,
    const vec* resp,
    Py_ssize_t group,
    Py_ssize_t index,
    vec* matrix,
    Py_ssize_t m,
) noexcept nogil:
    """Add inv(P[M, M]) of incomplete row `index`, times its responsibilities in `resp`."""
    cdef Py_ssize_t lane, k, i, j, column, n_features = ctx.e_step.n_features
    cdef const vec* precision = ctx.grouped_precisions + group * (n_features + 1) * n_features
    cdef const int* features = missing.features + index * n_features
    cdef const real* row_resp = <const real*>resp + missing.rows[index].index
    cdef vec* sums = missing.covariance_sums + group * n_features * n_features
    cdef vec* multipliers = matrix + m * m
    cdef vec total, weights = splat(0)
    for lane in range(LANES):  # padding lanes repeat the last component, and are never stored
        k = min(group * LANES + lane, ctx.e_step.n_components - 1)
        set_lane(weights, lane, row_resp[k * ctx.log_joint_stride * LANES])
    if not mask_less(splat(0), weights):
        return
    factorize_missing_block(precision, features, n_features, matrix, m)
    # The inverse replaces the factors, from its last row and column to its first.
    for j in range(m - 1, -1, -1):
        for i in range(j + 1, m):
            multipliers[i] = matrix[j * m + i]
        for i in range(m - 1, j - 1, -1):
            total = matrix[j * m + j] if i == j else splat(0)
            for column in range(j + 1, m):
                total -= multipliers[column] * matrix[i * m + column]
            matrix[i * m + j] = matrix[j * m + i] = total
            sums[features[i] * n_features + features[j]] += weights * total


cdef inline void process_sized_row(
    const ExactContext* ctx,
    const MissingWorkspace* missing,
    const vec* source,
    Py_ssize_t group,
    Py_ssize_t index,
    vec* matrix,
    Py_ssize_t m,
    bint accumulates,
) noexcept nogil:
    if accumulates:
        accumulate_row_covariance(ctx, missing, source, group, index, matrix, m)
    else:
        condition_row(ctx, missing, source, group, index, matrix, m)


cdef inline void process_incomplete_rows(
    const ExactContext* ctx, const MissingWorkspace* missing, const vec* source, bint accumulates
) noexcept nogil:
    """Process every row. `source` is the responsibilities if `accumulates`, else the tile."""
    cdef Py_ssize_t group, index, m
    cdef vec[(MAX_FIXED_MISSING + 1) * MAX_FIXED_MISSING] matrix  # can stay in registers
    for group in range(get_group_count(ctx)):
        for index in range(missing.n_incomplete_rows):
            m = missing.rows[index].n_missing
            if m == 1:
                process_sized_row(ctx, missing, source, group, index, matrix, 1, accumulates)
            elif m == 2:
                process_sized_row(ctx, missing, source, group, index, matrix, 2, accumulates)
            elif m == 3:
                process_sized_row(ctx, missing, source, group, index, matrix, 3, accumulates)
            elif m == MAX_FIXED_MISSING:
                process_sized_row(
                    ctx, missing, source, group, index, matrix, MAX_FIXED_MISSING, accumulates
                )
            else:
                process_sized_row(
                    ctx, missing, source, group, index, missing.matrix, m, accumulates
                )


cdef void impute_values(
    const MissingWorkspace* missing, Py_ssize_t k, vec* target, bint is_row_major
) noexcept nogil:
    """Write component `k`'s conditional means into the tile, or into its row-major copy."""
    cdef Py_ssize_t index
    cdef const real* means = (
        <const real*>(missing.conditional_means + k // LANES * missing.n_values)
    )
    cdef MissingValue value
    for index in range(missing.n_values):
        value = missing.values[index]
        (<real*>target)[value.row_major_offset if is_row_major else value.tile_offset] = (
            means[index * LANES + k % LANES]
        )


cdef void compute_marginal_log_joints(
    const ExactContext* ctx,
    MissingWorkspace* missing,
    vec* tile,
    vec* log_joint,
    Py_ssize_t n_panels,
) noexcept nogil:
    """Compute the log joint densities of the observed values of a tile, and overwrite its NaNs."""
    cdef Py_ssize_t k, index
    cdef const real* corrections
    cdef real* component_log_joint
    sort_incomplete_rows(missing, tile, n_panels, ctx.e_step.n_features)
    index_missing_values(&ctx.e_step, missing, tile)
    process_incomplete_rows(ctx, missing, tile, False)
    for k in range(ctx.e_step.n_components):
        impute_values(missing, k, tile, False)
        compute_log_joints(ctx, tile, log_joint, n_panels, k, k + 1)
        corrections = (
            <const real*>(missing.log_corrections + k // LANES * missing.n_incomplete_rows)
        )
        component_log_joint = <real*>(log_joint + k * ctx.log_joint_stride)
        for index in range(missing.n_incomplete_rows):
            component_log_joint[missing.rows[index].index] += corrections[index * LANES + k % LANES]


cdef void accumulate_conditional_covariances(
    const ExactContext* ctx, const MissingWorkspace* missing, const vec* resp
) noexcept nogil:
    process_incomplete_rows(ctx, missing, resp, True)


cdef void clear_covariance_sums(const ExactContext* ctx, MissingWorkspace* missing) noexcept nogil:
    cdef Py_ssize_t n_features = ctx.e_step.n_features
    memset(missing.covariance_sums, 0, get_group_count(ctx) * n_features * n_features * sizeof(vec))


cdef void store_covariance_sums(
    const ExactContext* ctx, const MissingWorkspace* missing, double* accumulators
) noexcept nogil:
    """Add the block's conditional covariances to the second moments in `accumulators`."""
    cdef Py_ssize_t k, i, j, n_features = ctx.e_step.n_features
    cdef const real* sums
    cdef double* moments
    for k in range(ctx.e_step.n_components):
        sums = <const real*>(missing.covariance_sums + k // LANES * n_features * n_features)
        moments = accumulators + k * ctx.e_step.component_stride
        for i in range(n_features):
            for j in range(i + 1):
                moments[(2 + i) * ctx.e_step.row_stride + j] += (
                    sums[(i * n_features + j) * LANES + k % LANES]
                )
