"""k-means initialization: cluster bisection, Ward merging and greedy k-means++ seeding.

Points are stored feature-major, (n_features, n_points), so every inner loop runs over points.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, sqrt
from libc.string cimport memcpy, memset

from common.simd cimport axpy, dot

cdef enum:
    POWER_ITERATIONS = 3


cdef struct Cluster:
    double* points  # centered on the cluster mean
    double* weights
    Py_ssize_t stride
    Py_ssize_t n_points
    Py_ssize_t n_features
    double total_weight
    double* axis  # (n_features,)
    double* projections  # (n_points,): each point's inner product with the axis
    double* point_coefficients  # (n_points,)


cdef double center_points(Cluster* cluster) noexcept nogil:
    """Center the points, and set the axis to the feature with the largest variance.

    Return the weighted sum of squares of that feature.
    """
    cdef Py_ssize_t feature, index, split_feature = 0
    cdef double origin, mean, sum_of_squares, max_sum_of_squares = 0
    cdef double* column
    cluster.total_weight = 0
    for index in range(cluster.n_points):
        cluster.total_weight += cluster.weights[index]
    for feature in range(cluster.n_features):
        column = cluster.points + feature * cluster.stride
        origin = column[0]  # subtracted first, so that identical points become exactly 0
        for index in range(cluster.n_points):
            column[index] -= origin
        mean = dot(column, cluster.weights, cluster.n_points) / cluster.total_weight
        for index in range(cluster.n_points):
            column[index] -= mean
            cluster.point_coefficients[index] = column[index] * cluster.weights[index]
        sum_of_squares = dot(column, cluster.point_coefficients, cluster.n_points)
        # The margin keeps rounding errors from breaking ties.
        if sum_of_squares > max_sum_of_squares * (1 + 1e-9):
            max_sum_of_squares = sum_of_squares
            split_feature = feature
    for feature in range(cluster.n_features):
        cluster.axis[feature] = feature == split_feature
    return max_sum_of_squares


cdef void project_points(Cluster* cluster) noexcept nogil:
    cdef Py_ssize_t feature
    memset(cluster.projections, 0, cluster.n_points * sizeof(double))
    for feature in range(cluster.n_features):
        axpy(
            cluster.projections,
            cluster.axis[feature],
            cluster.points + feature * cluster.stride,
            cluster.n_points,
        )


cdef double update_split_axis(Cluster* cluster) noexcept nogil:
    """Set the axis to the normalized sum of `point_coefficients` times points; return its norm."""
    cdef Py_ssize_t feature
    for feature in range(cluster.n_features):
        cluster.axis[feature] = dot(
            cluster.points + feature * cluster.stride, cluster.point_coefficients, cluster.n_points
        )
    cdef double norm = sqrt(dot(cluster.axis, cluster.axis, cluster.n_features))
    for feature in range(cluster.n_features):
        cluster.axis[feature] /= norm
    return norm


cdef double run_two_means(
    Cluster* cluster, double scale, Py_ssize_t max_iter, double tol
) noexcept nogil:
    """Split along the principal axis and refine by 2-means. Return the decrease in inertia.

    On exit, `point_coefficients` is each point's weight in the right child, and 0 in the left.
    """
    cdef Py_ssize_t _iteration, index
    cdef double left_weight, right_weight, norm, previous_gain, gain = 0, threshold = 1e-9 * scale
    for _iteration in range(POWER_ITERATIONS if cluster.n_features > 1 else 0):
        project_points(cluster)
        for index in range(cluster.n_points):
            cluster.point_coefficients[index] = (
                cluster.weights[index] * cluster.projections[index] / (scale * cluster.total_weight)
            )
        update_split_axis(cluster)
    for _iteration in range(max_iter):
        project_points(cluster)
        for index in range(cluster.n_points):
            cluster.point_coefficients[index] = (
                cluster.weights[index] * (cluster.projections[index] > threshold)
            )
            cluster.projections[index] = 1
        right_weight = dot(cluster.point_coefficients, cluster.projections, cluster.n_points)
        left_weight = cluster.total_weight - right_weight
        if not (right_weight > 0 and left_weight > 0):
            return 0
        # The points are centered, so the child means along the axis are norm / right_weight and
        # -norm / left_weight.
        norm = update_split_axis(cluster)
        threshold = 0.5 * (norm / right_weight - norm / left_weight) + 1e-9 * scale
        previous_gain = gain
        gain = norm * (norm / right_weight + norm / left_weight)
        if gain - previous_gain <= tol * gain:
            break
    return gain


cdef inline Py_ssize_t partition_values(
    double* values, const double* right_weights, double* buffer, Py_ssize_t n_points
) noexcept nogil:
    """Stably move the values whose `right_weights` are 0 to the front. Return their count."""
    cdef Py_ssize_t index, n_left = 0
    cdef double value
    for index in range(n_points):
        value = values[index]
        values[n_left] = value
        buffer[index - n_left] = value
        n_left += right_weights[index] == 0
    memcpy(values + n_left, buffer, (n_points - n_left) * sizeof(double))
    return n_left


cpdef (Py_ssize_t, double) bisect_cluster(
    double[:, ::1] workspace,
    double[::1] axis,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t max_iter,
    double tol,
) noexcept:
    """Partition the points `start:stop` into two clusters.

    Return the start of the second cluster and the decrease in inertia. The rows of `workspace` are
    the features, the positive weights, an index that is permuted with the points, and two scratch
    rows. `axis` is scratch of length n_features. On exit the features are translated.
    """
    cdef Cluster cluster
    cluster.n_features = workspace.shape[0] - 4
    cluster.stride = workspace.shape[1]
    cluster.n_points = stop - start
    cluster.points = &workspace[0, start]
    cluster.weights = &workspace[cluster.n_features, start]
    cluster.projections = &workspace[cluster.n_features + 2, start]
    cluster.point_coefficients = &workspace[cluster.n_features + 3, start]
    cluster.axis = &axis[0]
    cdef Py_ssize_t row, n_left = 0
    cdef double max_sum_of_squares, gain = 0
    with nogil:
        max_sum_of_squares = center_points(&cluster)
        if max_sum_of_squares > 0:
            gain = run_two_means(
                &cluster, sqrt(max_sum_of_squares / cluster.total_weight), max_iter, tol
            )
        for row in range(cluster.n_features + 2 if gain > 0 else 0):
            n_left = partition_values(
                cluster.points + row * cluster.stride,
                cluster.point_coefficients,
                cluster.projections,
                cluster.n_points,
            )
    return start + n_left, gain


def bisect_greedily(
    double[:, ::1] workspace,
    double[::1] axis,
    Py_ssize_t max_iter,
    double tol,
    Py_ssize_t[:, ::1] ranges,
    double[::1] gains,
):
    """Apply the bisection with the largest gain until there are `len(gains)` clusters.

    Return the number of clusters, which is smaller if none can be split. Each row of `ranges` gets
    a cluster's start, middle and stop index, in ascending order.
    """
    cdef Py_ssize_t index, best = 0, n_clusters = 1
    ranges[0, 0], ranges[0, 2] = 0, workspace.shape[1]
    while n_clusters < gains.shape[0]:
        PyErr_CheckSignals()
        for index in range(best, min(best + 2, n_clusters)):
            ranges[index, 1], gains[index] = bisect_cluster(
                workspace, axis, ranges[index, 0], ranges[index, 2], max_iter, tol
            )
        best = 0
        for index in range(n_clusters):
            if gains[index] > gains[best] * (1 + 1e-9):  # rounding error must not break ties
                best = index
        if not gains[best] > 0:
            break
        for index in range(n_clusters, best, -1):
            memcpy(&ranges[index, 0], &ranges[index - 1, 0], 3 * sizeof(Py_ssize_t))
            gains[index] = gains[index - 1]
        ranges[best, 2] = ranges[best + 1, 0] = ranges[best, 1]
        n_clusters += 1
    return n_clusters


def compute_centroids(
    const double[:, :] points,
    const double[:, ::1] workspace,
    const Py_ssize_t[:, ::1] ranges,
    double[:, ::1] centroids,
    double[::1] cluster_weights,
):
    """Compute the zero-initialized outputs for the `ranges` of `bisect_greedily`."""
    cdef Py_ssize_t cluster, index, row, feature, n_features = points.shape[1]
    cdef double weight
    with nogil:
        for cluster in range(cluster_weights.shape[0]):
            for index in range(ranges[cluster, 0], ranges[cluster, 2]):
                weight = workspace[n_features, index]
                row = <Py_ssize_t>workspace[n_features + 1, index]
                cluster_weights[cluster] += weight
                for feature in range(n_features):
                    centroids[cluster, feature] += weight * points[row, feature]
            for feature in range(n_features):
                centroids[cluster, feature] /= cluster_weights[cluster]


def add_seed(
    const double[:, ::1] points,
    const double[::1] weights,
    const Py_ssize_t[::1] candidates,
    double[:, ::1] distances,
):
    """Return the candidate that minimizes the inertia when added as a seed.

    Row 0 of `distances` is the squared distance to the nearest seed, and is updated. Rows 1 and 2
    are scratch.
    """
    cdef Py_ssize_t trial, feature, index, best_candidate = candidates[0]
    cdef Py_ssize_t n_points = points.shape[1]
    cdef double origin, inertia, min_inertia = INFINITY
    cdef const double* column
    cdef double* min_distances = &distances[0, 0]
    cdef double* candidate_distances = &distances[1, 0]
    cdef double* best_distances = &distances[2, 0]
    with nogil:
        for trial in range(candidates.shape[0]):
            memset(candidate_distances, 0, n_points * sizeof(double))
            for feature in range(points.shape[0]):
                column = &points[feature, 0]
                origin = column[candidates[trial]]
                for index in range(n_points):
                    candidate_distances[index] += (
                        (column[index] - origin) * (column[index] - origin)
                    )
            for index in range(n_points):
                candidate_distances[index] = min(candidate_distances[index], min_distances[index])
            inertia = dot(candidate_distances, &weights[0], n_points)
            if inertia < min_inertia or trial == 0:
                min_inertia = inertia
                best_candidate = candidates[trial]
                candidate_distances, best_distances = best_distances, candidate_distances
        memcpy(min_distances, best_distances, n_points * sizeof(double))
    return best_candidate


cdef inline double compute_ward_cost(
    const double[:, ::1] means, const double* cluster_weights, Py_ssize_t a, Py_ssize_t b
) noexcept nogil:
    """Return the increase in inertia from merging clusters `a` and `b`."""
    cdef Py_ssize_t feature
    cdef double difference, total = 0
    for feature in range(means.shape[1]):
        difference = means[a, feature] - means[b, feature]
        total += difference * difference
    cdef double merged_weight = cluster_weights[a] + cluster_weights[b]
    return total * cluster_weights[a] / merged_weight * cluster_weights[b]


def merge_clusters(
    double[:, ::1] means,
    double[::1] cluster_weights,
    Py_ssize_t n_clusters,
    Py_ssize_t[::1] nearest_clusters,
    double[::1] costs,
):
    """Merge clusters by Ward's criterion until `n_clusters` remain.

    An absorbed cluster gets weight 0. Ward linkage is reducible, so a nearest cluster is recomputed
    only if it was one of the merged pair.
    """
    cdef Py_ssize_t _iteration, cluster, other, feature, target, absorbed
    cdef Py_ssize_t n_initial = means.shape[0]
    cdef double cost, fraction
    nearest_clusters[:] = -1
    with nogil:
        for _iteration in range(n_initial - n_clusters):
            target = -1
            for cluster in range(n_initial):
                if cluster_weights[cluster] == 0:
                    continue
                for other in range(n_initial if nearest_clusters[cluster] < 0 else 0):
                    if other != cluster and cluster_weights[other] > 0:
                        cost = compute_ward_cost(means, &cluster_weights[0], cluster, other)
                        if nearest_clusters[cluster] < 0 or cost < costs[cluster] * (1 - 1e-9):
                            nearest_clusters[cluster] = other
                            costs[cluster] = cost
                if target < 0 or costs[cluster] < costs[target] * (1 - 1e-9):
                    target = cluster
            absorbed = nearest_clusters[target]
            fraction = (
                cluster_weights[absorbed] / (cluster_weights[target] + cluster_weights[absorbed])
            )
            for feature in range(means.shape[1]):
                means[target, feature] += (
                    fraction * (means[absorbed, feature] - means[target, feature])
                )
            cluster_weights[target] += cluster_weights[absorbed]
            cluster_weights[absorbed] = 0
            for cluster in range(n_initial):
                if nearest_clusters[cluster] == target or nearest_clusters[cluster] == absorbed:
                    nearest_clusters[cluster] = -1
