# Projections for uncertain.pyx, for one vector of rows.


cdef void load_projection(
    const UncertainContext* ctx, const UncertainWorkspace* workspace, Py_ssize_t first_row
) noexcept nogil:
    cdef Py_ssize_t feature, i, n_features = ctx.e_step.n_features
    prefetch_rows(&ctx.e_step.projection, first_row)
    for i in range(ctx.bordered_size - 1):
        for feature in range(n_features):
            workspace.projection[i * n_features + feature] = apply_mask(
                gather_rows(&ctx.e_step.projection, first_row, i, feature),
                workspace.observed_mask[i],
            )


cdef void compute_cross_covariance(
    const UncertainContext* ctx, const UncertainWorkspace* workspace, Py_ssize_t k
) noexcept nogil:
    """Store S R' in `solution`, followed by the row (R m)'."""
    cdef Py_ssize_t row, i, feature, n_features = ctx.e_step.n_features
    cdef const double* component
    cdef vec total
    for i in range(ctx.bordered_size - 1):
        for row in range(n_features + 1):
            component = get_component(ctx, k) + row * (n_features + 1)
            total = splat(0 if ctx.has_projection else component[i])
            for feature in range(n_features if ctx.has_projection else 0):
                total += splat(component[feature]) * workspace.projection[i * n_features + feature]
            workspace.solution[i * ctx.n_solution_rows + row] = total


cdef void project_component(
    const UncertainContext* ctx, const UncertainWorkspace* workspace, Py_ssize_t k
) noexcept nogil:
    """Store R S R' + U, bordered by R m - y, in `projected`."""
    cdef Py_ssize_t i, j, feature, border, bordered_size = ctx.bordered_size
    cdef Py_ssize_t n_features = ctx.e_step.n_features
    cdef const vec* cross
    cdef vec total
    compute_cross_covariance(ctx, workspace, k)
    for j in range(bordered_size - 1):
        cross = workspace.solution + j * ctx.n_solution_rows
        for i in range(j, bordered_size - 1):
            total = workspace.error_covariances[j * bordered_size + i]
            for feature in range(n_features):
                total += workspace.projection[i * n_features + feature] * cross[feature]
            workspace.projected[j * bordered_size + i] = total
        border = j * bordered_size + bordered_size - 1
        workspace.projected[border] = workspace.error_covariances[border] + cross[n_features]
    workspace.projected[bordered_size * bordered_size - 1] = splat(0)


cdef void solve_bordered(
    const UncertainContext* ctx, const UncertainWorkspace* workspace, vec* lower
) noexcept nogil:
    """Pad `solution` with zeros and a 1 at the border's corner, and multiply it by inv(L)'."""
    cdef Py_ssize_t row, column, bordered_size = ctx.bordered_size
    cdef Py_ssize_t n_features = ctx.e_step.n_features
    for column in range(bordered_size):
        for row in range(n_features if column < bordered_size - 1 else 0, ctx.n_solution_rows):
            workspace.solution[column * ctx.n_solution_rows + row] = splat(0)
    workspace.solution[(bordered_size - 1) * ctx.n_solution_rows + n_features] = splat(1)
    solve_dynamic(lower, workspace.solution, ctx.n_solution_rows, bordered_size)


cdef void solve_projection(
    const UncertainContext* ctx, const UncertainWorkspace* workspace, vec* lower
) noexcept nogil:
    """Store R' inv(L)' in `solution`."""
    cdef Py_ssize_t i, feature, n_features = ctx.e_step.n_features
    for i in range(ctx.bordered_size - 1):
        for feature in range(n_features):
            workspace.solution[i * ctx.n_solution_rows + feature] = (
                workspace.projection[i * n_features + feature]
            )
    solve_bordered(ctx, workspace, lower)
