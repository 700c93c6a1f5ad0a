# Posterior moments for uncertain.pyx, for one vector of rows.


cdef void compute_posterior_moments(
    const UncertainContext* ctx, const UncertainWorkspace* workspace
) noexcept nogil:
    """Merge the components' posterior moments incrementally, about their running mean."""
    cdef Py_ssize_t k, i, j, bordered_size = ctx.bordered_size, n_features = ctx.e_step.n_features
    cdef const double* component
    cdef vec* lower
    cdef vec* mean_differences = workspace.solution + (bordered_size - 1) * ctx.n_solution_rows
    cdef vec resp, fraction, merged_resp = splat(0)
    for i in range(n_features):
        workspace.mean[i] = splat(0)
    for i in range(ctx.n_solution_rows * ctx.n_solution_rows):
        workspace.accumulators[i] = splat(0)
    for k in range(ctx.e_step.n_components):
        resp = workspace.log_joint[k]
        if not mask_less(splat(0), resp):
            continue
        component = get_component(ctx, k)
        lower = workspace.factors + k * bordered_size * bordered_size
        compute_cross_covariance(ctx, workspace, k)
        solve_bordered(ctx, workspace, lower)
        fraction = resp / vmax(merged_resp + resp, splat(1e-300))
        for j in range(n_features):
            mean_differences[j] += (
                splat(component[n_features * (n_features + 1) + j]) - workspace.mean[j]
            )
            workspace.mean[j] += fraction * mean_differences[j]
            for i in range(j, n_features):
                workspace.accumulators[j * ctx.n_solution_rows + i] += (
                    resp * splat(component[j * (n_features + 1) + i])
                )
        set_scales(workspace.scales, lower, resp, merged_resp * fraction, bordered_size)
        subtract_gram_dynamic(
            workspace.accumulators,
            workspace.solution,
            workspace.scales,
            workspace.panel,
            ctx.n_solution_rows,
            bordered_size,
            False,
        )
        merged_resp += resp


cdef void restore_exact_values(
    const UncertainContext* ctx, const UncertainWorkspace* workspace
) noexcept nogil:
    """Restore the values that have zero error variance, to remove their rounding error."""
    cdef Py_ssize_t i, j, index, bordered_size = ctx.bordered_size
    cdef vec uncertainty, value
    for i in range(0 if ctx.has_projection else bordered_size - 1):
        uncertainty = workspace.error_covariances[i * (bordered_size + 1)] + (
            splat(1) - workspace.observed_mask[i]
        )
        value = -workspace.error_covariances[(i + 1) * bordered_size - 1]
        workspace.mean[i] = select_less(splat(0), uncertainty, workspace.mean[i], value)
        for j in range(bordered_size - 1):
            index = min(i, j) * ctx.n_solution_rows + max(i, j)
            workspace.accumulators[index] = apply_mask(workspace.accumulators[index], uncertainty)


cdef void store_posterior_moments(
    const UncertainContext* ctx,
    const UncertainWorkspace* workspace,
    Py_ssize_t first_row,
    Py_ssize_t n_rows,
) noexcept nogil:
    cdef Py_ssize_t row, i, j, n_features = ctx.e_step.n_features
    cdef double* covariance
    for row in range(n_rows):
        covariance = ctx.posterior_covariances + (first_row + row) * n_features * n_features
        for i in range(n_features):
            ctx.posterior_means[(first_row + row) * n_features + i] = get_lane(
                workspace.mean[i], row
            )
            for j in range(i + 1):
                covariance[i * n_features + j] = get_lane(
                    workspace.accumulators[j * ctx.n_solution_rows + i], row
                )
                covariance[j * n_features + i] = covariance[i * n_features + j]
            covariance[i * n_features + i] = max(covariance[i * n_features + i], 0)
