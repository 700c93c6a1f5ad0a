"""The M step: parameters from centered moments, the covariance prior and a variance floor test."""

from libc.math cimport exp, isfinite, log
from libc.string cimport memcpy, memset

from common.parallel cimport run_blocks
from common.simd cimport axpy, ceil_div
from linalg.cholesky_factor cimport factorize_cholesky


cdef struct MStepContext:
    const double* counts
    const double* first_moments
    const double* second_moments
    const double* old_means
    const double* old_covariances
    const unsigned char* fixed_means  # per component, whether its mean is fixed; may be NULL
    double* means
    double* covariances
    double min_count
    double reg_covar
    Py_ssize_t n_components
    Py_ssize_t n_features
    Py_ssize_t n_columns  # of a covariance: n_features if full, 1 if diagonal
    Py_ssize_t components_per_block


cdef void update_component(const MStepContext* ctx, Py_ssize_t k, double* shift) noexcept nogil:
    cdef Py_ssize_t i, j, n_features = ctx.n_features, covariance_size = n_features * ctx.n_columns
    cdef const double* second_moments = ctx.second_moments + k * covariance_size
    cdef double* covariance = ctx.covariances + k * covariance_size
    cdef bint is_empty = ctx.counts[k] <= ctx.min_count
    cdef bint keeps_mean = is_empty or (ctx.fixed_means != NULL and ctx.fixed_means[k])
    for i in range(n_features):
        shift[i] = 0 if keeps_mean else ctx.first_moments[k * n_features + i] / ctx.counts[k]
        ctx.means[k * n_features + i] = ctx.old_means[k * n_features + i] + shift[i]
    if is_empty:
        memcpy(
            covariance, ctx.old_covariances + k * covariance_size, covariance_size * sizeof(double)
        )
    elif ctx.n_columns == 1:
        for i in range(n_features):
            covariance[i] = second_moments[i] / ctx.counts[k] - shift[i] * shift[i] + ctx.reg_covar
    else:
        for i in range(n_features):
            for j in range(n_features):
                covariance[i * n_features + j] = (
                    (second_moments[i * n_features + j] / ctx.counts[k] - shift[i] * shift[j])
                )
            covariance[i * n_features + i] += ctx.reg_covar


cdef void process_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* _accumulators
) noexcept nogil:
    cdef const MStepContext* ctx = <const MStepContext*>user_data
    cdef Py_ssize_t k
    for k in range(
        block * ctx.components_per_block,
        min((block + 1) * ctx.components_per_block, ctx.n_components),
    ):
        update_component(ctx, k, <double*>scratch)


def update_parameters(
    const double[::1] counts,
    const double[:, ::1] first_moments,
    const double[:, :, ::1] second_moments,
    const double[:, ::1] old_means,
    const double[:, :, ::1] old_covariances,
    const unsigned char[::1] fixed_means,
    double reg_covar,
    double[::1] weights,
    double[:, ::1] means,
    double[:, :, ::1] covariances,
    int n_threads,
):
    """Compute `weights`, `means` and `covariances` from moments about `old_means`.

    An empty component keeps its mean and covariance.
    """
    cdef MStepContext ctx
    cdef Py_ssize_t k
    cdef double total = 0
    ctx.n_components = counts.shape[0]
    for k in range(ctx.n_components):
        total += counts[k]
    for k in range(ctx.n_components):
        weights[k] = counts[k] / total
    ctx.counts = &counts[0]
    ctx.first_moments = &first_moments[0, 0]
    ctx.second_moments = &second_moments[0, 0, 0]
    ctx.old_means = &old_means[0, 0]
    ctx.old_covariances = &old_covariances[0, 0, 0]
    ctx.fixed_means = NULL
    if fixed_means is not None:
        ctx.fixed_means = &fixed_means[0]
    ctx.means = &means[0, 0]
    ctx.covariances = &covariances[0, 0, 0]
    ctx.min_count = 1e-200 * total
    ctx.reg_covar = reg_covar
    ctx.n_features = second_moments.shape[1]
    ctx.n_columns = second_moments.shape[2]
    ctx.components_per_block = ceil_div(30_000, ctx.n_features * ctx.n_columns)
    cdef Py_ssize_t n_blocks = ceil_div(ctx.n_components, ctx.components_per_block)
    run_blocks(process_block, &ctx, n_blocks, ctx.n_features * sizeof(double), NULL, 0, n_threads)


def satisfies_variance_floor(
    const double[:, :, ::1] covariances,
    const double[:, :, ::1] inverse_cholesky,
    const double[::1] variance_floor,
    double relative_floor,
):
    """Return whether every S has trace(inv(S) F) < 1, which implies S - F is positive definite.

    F is diagonal: the maximum of `variance_floor` and `relative_floor` times the variances of S.
    """
    cdef Py_ssize_t k, i, j
    cdef double trace, precision
    for k in range(covariances.shape[0]):
        trace = 0
        for j in range(variance_floor.shape[0]):
            precision = 0
            for i in range(j, variance_floor.shape[0]):
                precision += inverse_cholesky[k, i, j] * inverse_cholesky[k, i, j]
            trace += precision * max(variance_floor[j], relative_floor * covariances[k, j, j])
        if not trace < 1:
            return False
    return True


cpdef void compute_reference(
    const double[::1] weights,
    const double[:, ::1] covariances,
    const double[::1] log_determinants,
    Py_ssize_t n_features,
    double[::1] reference,
) noexcept:
    """Compute the flattened covariance with the mean shape and the geometric mean scale."""
    cdef Py_ssize_t k, size = covariances.shape[1]
    cdef double scale, mean_log_determinant = 0
    for k in range(covariances.shape[0]):
        mean_log_determinant += weights[k] * log_determinants[k]
    memset(&reference[0], 0, size * sizeof(double))
    for k in range(covariances.shape[0]):
        scale = exp((mean_log_determinant - log_determinants[k]) / n_features)
        axpy(&reference[0], weights[k] * scale, &covariances[k, 0], size)


cdef struct PriorContext:
    const double* counts
    const double* old_covariances
    const double* reference
    double* covariances
    double* blend_log_determinants
    double pseudo_count
    double max_ratio
    Py_ssize_t n_components
    Py_ssize_t n_features
    Py_ssize_t size  # of a covariance: n_features squared if full, n_features if diagonal
    Py_ssize_t components_per_block


cdef double compute_log_determinant(
    const PriorContext* ctx, const double* covariance, double* lower
) noexcept nogil:
    """Return log det, or NaN. If `covariance` is a matrix, store its factor in `lower`."""
    cdef Py_ssize_t i
    cdef double total = 0
    if ctx.size > ctx.n_features:
        return factorize_cholesky(covariance, lower, ctx.n_features)
    for i in range(ctx.size):
        total += log(covariance[i])
    return total


cdef void shrink_covariance(const PriorContext* ctx, Py_ssize_t k, double* scratch) noexcept nogil:
    """Average a covariance with its target (c + 1) S - c S inv(B) S, in proportion to the counts.

    S is the old covariance, c is `max_ratio`, and B is the blend (c S + R) / (c + 1) of S with the
    reference R. `scratch` holds two covariances.
    """
    cdef Py_ssize_t i, j, d = ctx.n_features
    cdef const double* old = ctx.old_covariances + k * ctx.size
    cdef double* covariance = ctx.covariances + k * ctx.size
    cdef double* blend = scratch
    cdef double* lower = scratch + ctx.size
    cdef double* row
    cdef double fraction = ctx.pseudo_count / (ctx.pseudo_count + ctx.counts[k])
    cdef double product_weight = fraction * ctx.max_ratio, blend_scale = 1 / (ctx.max_ratio + 1)
    for i in range(ctx.size):
        blend[i] = (ctx.max_ratio * old[i] + ctx.reference[i]) * blend_scale
    ctx.blend_log_determinants[k] = compute_log_determinant(ctx, blend, lower)
    if not isfinite(ctx.blend_log_determinants[k]):
        return
    for i in range(ctx.size):
        covariance[i] = (1 - fraction) * covariance[i] + (fraction + product_weight) * old[i]
    if ctx.size == d:
        for i in range(d):
            covariance[i] -= product_weight * old[i] * (old[i] / blend[i])
        return
    # The blend is overwritten by the rows of inv(L) S, whose outer products sum to S inv(B) S.
    for i in range(d):
        row = blend + i * d
        memcpy(row, old + i * d, d * sizeof(double))
        for j in range(i):
            axpy(row, -lower[i * d + j], blend + j * d, d)
        for j in range(d):
            row[j] *= lower[i * d + i]
        for j in range(d):
            axpy(covariance + j * d, -product_weight * row[j], row, j + 1)
    for i in range(d):
        for j in range(i):
            covariance[j * d + i] = covariance[i * d + j]


cdef void shrink_block(
    const void* user_data, Py_ssize_t block, void* scratch, double* _accumulators
) noexcept nogil:
    cdef const PriorContext* ctx = <const PriorContext*>user_data
    cdef Py_ssize_t k
    for k in range(
        block * ctx.components_per_block,
        min((block + 1) * ctx.components_per_block, ctx.n_components),
    ):
        shrink_covariance(ctx, k, <double*>scratch)


def shrink_covariances(
    const double[::1] weights,
    const double[:, ::1] old_covariances,
    const double[::1] log_determinants,
    const double[::1] counts,
    Py_ssize_t n_features,
    double pseudo_count,
    double max_ratio,
    double[:, ::1] covariances,
    double[::1] workspace,
    int n_threads,
):
    """Add `pseudo_count` rows of the prior's target to each flattened covariance, in place.

    Return the log prior of `old_covariances`. `workspace` holds two covariances and then one value
    for each component.
    """
    cdef PriorContext ctx
    cdef Py_ssize_t k, size = covariances.shape[1]
    compute_reference(weights, old_covariances, log_determinants, n_features, workspace)
    ctx.counts = &counts[0]
    ctx.old_covariances = &old_covariances[0, 0]
    ctx.reference = &workspace[0]
    ctx.covariances = &covariances[0, 0]
    ctx.blend_log_determinants = &workspace[2 * size]
    ctx.pseudo_count = pseudo_count
    ctx.max_ratio = max_ratio
    ctx.n_components = covariances.shape[0]
    ctx.n_features = n_features
    ctx.size = size
    ctx.components_per_block = ceil_div(4000, size)
    cdef Py_ssize_t n_blocks = ceil_div(ctx.n_components, ctx.components_per_block)
    run_blocks(shrink_block, &ctx, n_blocks, 2 * size * sizeof(double), NULL, 0, n_threads)
    cdef double total = compute_log_determinant(&ctx, ctx.reference, &workspace[size])
    total *= ctx.n_components
    for k in range(ctx.n_components):
        total += max_ratio * log_determinants[k] - (max_ratio + 1) * ctx.blend_log_determinants[k]
    # Rounding error can make a nearly singular blend indefinite.
    return 0.5 * pseudo_count * total if isfinite(total) else 0.0


def sum_replacement_gains(
    const double[:, ::1] responsibilities,
    const double[:, ::1] candidate_responsibilities,
    const double[::1] density_ratios,
    const double[::1] weights,
    const Py_ssize_t[:, ::1] removed,
    const Py_ssize_t[:, ::1] added,
    double[::1] gains,
):
    """Add to `gains` the weighted log ratio of each row's density after and before a replacement.

    A replacement removes up to two components and adds up to two candidates; -1 is none.
    `density_ratios` is each row's density under all candidates over that under the components.
    """
    cdef Py_ssize_t row, move, slot
    cdef double change
    with nogil:
        for row in range(responsibilities.shape[0]):
            for move in range(gains.shape[0]):
                change = 0
                for slot in range(2):
                    if added[move, slot] >= 0:
                        change += candidate_responsibilities[row, added[move, slot]]
                change *= density_ratios[row]
                for slot in range(2):
                    if removed[move, slot] >= 0:
                        change -= responsibilities[row, removed[move, slot]]
                if change * change > 1e-4:
                    change = log(max(1 + change, 1e-12))
                else:
                    change -= 0.5 * change * change
                gains[move] += weights[row] * change
