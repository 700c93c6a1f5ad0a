# A balanced k-d tree. Node 1 is the root, and node n has the children 2n and 2n + 1.

cdef enum:
    LEAF_SIZE = 24
    AXIS_SAMPLE_SIZE = 24
    TREE_FEATURE_LIMIT = 16
    ROWS_PER_TASK = 1 << 14

MAX_TREE_FEATURES = TREE_FEATURE_LIMIT


cdef struct TreeNodes:
    Py_ssize_t n_rows
    Py_ssize_t n_features
    int depth  # of the leaves
    Neighbor* order  # the rows' indices, leaf by leaf; `distance` holds a sort key
    double* points  # in that order
    double* boxes  # (n_nodes, 2, n_features): each bounding box's minima and maxima
    Py_ssize_t* min_index  # by node


cdef struct TreeBuildContext:
    StridedMatrix train
    TreeNodes nodes
    int level
    Py_ssize_t nodes_per_task


cdef inline Py_ssize_t get_node_start(
    const TreeNodes* nodes, int level, Py_ssize_t rank
) noexcept nogil:
    """Return the offset in `order` of the first row of node number `rank` within `level`."""
    cdef Py_ssize_t remainder = nodes.n_rows & ((<Py_ssize_t>1 << level) - 1)
    return (nodes.n_rows >> level) * rank + (remainder * rank >> level)


cdef inline void reset_box(double* box, Py_ssize_t n_features) noexcept nogil:
    cdef Py_ssize_t feature
    for feature in range(n_features):
        box[feature], box[n_features + feature] = INFINITY, -INFINITY


cdef inline void expand_box(double* box, const double* point, Py_ssize_t n_features) noexcept nogil:
    cdef Py_ssize_t feature
    for feature in range(n_features):
        box[feature] = min(box[feature], point[feature])
        box[n_features + feature] = max(box[n_features + feature], point[feature])


cdef void split_node(const TreeBuildContext* context, Py_ssize_t rank) noexcept nogil:
    """Partition a node's rows at the median of the feature with the largest sampled range."""
    cdef const TreeNodes* nodes = &context.nodes
    cdef Py_ssize_t start = get_node_start(nodes, context.level, rank)
    cdef Py_ssize_t middle = get_node_start(nodes, context.level + 1, 2 * rank + 1)
    cdef Py_ssize_t count = get_node_start(nodes, context.level, rank + 1) - start
    cdef Py_ssize_t position, feature, axis = 0, n_features = nodes.n_features
    cdef Neighbor* rows = nodes.order + start
    cdef double[TREE_FEATURE_LIMIT] point
    cdef double[2 * TREE_FEATURE_LIMIT] box
    reset_box(box, n_features)
    for position in range(AXIS_SAMPLE_SIZE):
        read_row(&context.train, rows[position * count // AXIS_SAMPLE_SIZE].index, point)
        expand_box(box, point, n_features)
    for feature in range(n_features):
        if box[n_features + feature] - box[feature] > box[n_features + axis] - box[axis]:
            axis = feature
    for position in range(count):
        rows[position].distance = read_value(&context.train, rows[position].index, axis)
    quickselect(rows, count, middle - start)


cdef void fill_leaf(const TreeBuildContext* context, Py_ssize_t rank) noexcept nogil:
    cdef const TreeNodes* nodes = &context.nodes
    cdef Py_ssize_t position, n_features = nodes.n_features
    cdef Py_ssize_t node = (<Py_ssize_t>1 << nodes.depth) + rank
    cdef Py_ssize_t start = get_node_start(nodes, nodes.depth, rank), min_index = PY_SSIZE_T_MAX
    cdef Py_ssize_t stop = get_node_start(nodes, nodes.depth, rank + 1)
    cdef double* box = nodes.boxes + 2 * n_features * node
    reset_box(box, n_features)
    for position in range(start, stop):
        read_row(&context.train, nodes.order[position].index, nodes.points + position * n_features)
        expand_box(box, nodes.points + position * n_features, n_features)
        min_index = min(min_index, nodes.order[position].index)
    nodes.min_index[node] = min_index


cdef void run_build_task(
    const void* context_pointer, Py_ssize_t task_index, void* _, double* __
) noexcept nogil:
    cdef const TreeBuildContext* context = <const TreeBuildContext*>context_pointer
    cdef Py_ssize_t rank, first = task_index * context.nodes_per_task
    for rank in range(first, min(first + context.nodes_per_task, <Py_ssize_t>1 << context.level)):
        if context.level < context.nodes.depth:
            split_node(context, rank)
        else:
            fill_leaf(context, rank)


cdef void propagate_bounds(TreeNodes* nodes) noexcept nogil:
    """Compute each internal node's bounding box and minimum row index from its children."""
    cdef Py_ssize_t node, corner, n_features = nodes.n_features
    cdef double* box
    for node in range((<Py_ssize_t>1 << nodes.depth) - 1, 0, -1):
        box = nodes.boxes + 2 * n_features * node
        reset_box(box, n_features)
        for corner in range(4):
            expand_box(box, nodes.boxes + n_features * (4 * node + corner), n_features)
        nodes.min_index[node] = min(
            nodes.min_index[2 * node], nodes.min_index[2 * node + 1]
        )


cdef inline Neighbor compute_lower_bound(
    const TreeNodes* nodes, Py_ssize_t node, const double* query, Py_ssize_t n_features
) noexcept nogil:
    """Return a bound that no row of `node` precedes: the rounded distance is also monotonic."""
    cdef const double* box = nodes.boxes + 2 * n_features * node
    cdef double[TREE_FEATURE_LIMIT] closest
    cdef Py_ssize_t feature
    cdef bint is_inside = True
    for feature in range(n_features):
        closest[feature] = min(max(query[feature], box[feature]), box[n_features + feature])
        is_inside &= closest[feature] == query[feature]
    return Neighbor(
        0 if is_inside else compute_distance(query, closest, n_features), nodes.min_index[node]
    )


cdef inline void prefetch_children(
    const TreeNodes* nodes, Py_ssize_t node, Py_ssize_t n_features
) noexcept nogil:
    """Prefetch the data that the children of the internal `node` will read."""
    cdef Py_ssize_t start, rank = 2 * node - (<Py_ssize_t>1 << nodes.depth)
    if rank < 0:
        prefetch_bytes(nodes.boxes + 8 * n_features * node, 64 * n_features)
        prefetch(nodes.min_index + 4 * node)
    else:
        start = get_node_start(nodes, nodes.depth, rank)
        prefetch_bytes(nodes.points + start * n_features, 8 * n_features * LEAF_SIZE)
        prefetch_bytes(nodes.order + start, sizeof(Neighbor) * LEAF_SIZE)


cdef struct StackEntry:
    Neighbor lower_bound
    Py_ssize_t node


cdef inline Py_ssize_t traverse_tree(
    const TreeNodes* nodes, const double* query, TopKCollector* collector, Py_ssize_t n_features
) noexcept nogil:
    """Search depth-first, nearer child first. Return the number of distances computed."""
    cdef StackEntry[64] stack
    cdef StackEntry left, right
    cdef Py_ssize_t node, position, index, start, stop, stack_size = 1, n_distances = 0
    cdef Py_ssize_t first_leaf = <Py_ssize_t>1 << nodes.depth
    cdef const double* point
    cdef double squared
    cdef bint left_first
    stack[0] = StackEntry(Neighbor(0, 0), 1)
    while stack_size:
        stack_size -= 1
        node = stack[stack_size].node
        if not precedes(stack[stack_size].lower_bound, collector.threshold):
            continue
        if node < first_leaf:
            prefetch_children(nodes, node, n_features)
            left = StackEntry(compute_lower_bound(nodes, 2 * node, query, n_features), 2 * node)
            right = StackEntry(
                compute_lower_bound(nodes, 2 * node + 1, query, n_features), 2 * node + 1
            )
            left_first = precedes(left.lower_bound, right.lower_bound)
            stack[stack_size + left_first] = left
            stack[stack_size + 1 - left_first] = right
            stack_size += 2
            n_distances += 2
        else:
            start = get_node_start(nodes, nodes.depth, node - first_leaf)
            stop = get_node_start(nodes, nodes.depth, node - first_leaf + 1)
            for position in range(start, stop):
                point = nodes.points + position * n_features
                squared = compute_squared_distance(query, point, n_features)
                if squared <= collector.squared_threshold:
                    index = nodes.order[position].index
                    add_result(
                        collector,
                        Neighbor(finalize_distance(squared, query, point, n_features), index),
                    )
            n_distances += stop - start
    return n_distances


cdef struct TreeSearchContext:
    TreeNodes nodes
    StridedMatrix queries
    double* distances
    Py_ssize_t* indices
    Py_ssize_t k
    Py_ssize_t queries_per_task


cdef void run_search_task(
    const void* context_pointer, Py_ssize_t task_index, void* scratch, double* n_distances
) noexcept nogil:
    cdef const TreeSearchContext* context = <const TreeSearchContext*>context_pointer
    cdef Py_ssize_t row, first = task_index * context.queries_per_task, k = context.k
    cdef double[TREE_FEATURE_LIMIT] query
    cdef Neighbor* workspace = <Neighbor*>scratch + get_capacity(k)
    cdef TopKCollector collector
    for row in range(first, min(first + context.queries_per_task, context.queries.n_rows)):
        read_row(&context.queries, row, query)
        init_collector(&collector, <Neighbor*>scratch, k, context.distances[row * k + k - 1])
        if context.nodes.n_features == 2:  # specialized for the most common dimensions
            n_distances[0] += traverse_tree(&context.nodes, query, &collector, 2)
        elif context.nodes.n_features == 3:
            n_distances[0] += traverse_tree(&context.nodes, query, &collector, 3)
        else:
            n_distances[0] += traverse_tree(
                &context.nodes, query, &collector, context.nodes.n_features
            )
        write_results(&collector, context.distances + row * k, context.indices + row * k, workspace)


cdef class KDTree:
    """A k-d tree over a copy of `train`: finite rows of at most MAX_TREE_FEATURES features."""

    cdef TreeNodes nodes

    def __cinit__(self, train, int n_threads):
        cdef TreeBuildContext context
        cdef TreeNodes* nodes = &self.nodes
        cdef Py_ssize_t row, n_tasks
        cdef int level
        context.train = view_matrix(train)
        if context.train.n_features > TREE_FEATURE_LIMIT:
            raise ValueError(f"train must have at most {MAX_TREE_FEATURES} features")
        self.allocate_nodes(context.train.n_rows, context.train.n_features)
        context.nodes = nodes[0]
        with nogil:
            for row in range(nodes.n_rows):
                nodes.order[row].index = row
        for level in range(nodes.depth + 1):
            context.level = level
            context.nodes_per_task = ceil_div(ROWS_PER_TASK, nodes.n_rows >> level)
            n_tasks = ceil_div(<Py_ssize_t>1 << level, context.nodes_per_task)
            run_blocks(run_build_task, &context, n_tasks, 0, NULL, 0, n_threads)
            PyErr_CheckSignals()
        with nogil:
            propagate_bounds(nodes)

    cdef int allocate_nodes(self, Py_ssize_t n_rows, Py_ssize_t n_features) except -1:
        cdef TreeNodes* nodes = &self.nodes
        nodes.n_rows, nodes.n_features = n_rows, n_features
        while n_rows >> nodes.depth > LEAF_SIZE:
            nodes.depth += 1
        cdef Py_ssize_t n_nodes = <Py_ssize_t>2 << nodes.depth
        nodes.order = <Neighbor*>calloc(n_rows, sizeof(Neighbor))
        nodes.points = <double*>calloc(n_rows, n_features * sizeof(double))
        nodes.boxes = <double*>calloc(n_nodes, 2 * n_features * sizeof(double))
        nodes.min_index = <Py_ssize_t*>calloc(n_nodes, sizeof(Py_ssize_t))
        if not (nodes.order and nodes.points and nodes.boxes and nodes.min_index):
            raise MemoryError("cannot allocate the k-d tree")
        return 0

    def __dealloc__(self):
        free(self.nodes.order)
        free(self.nodes.points)
        free(self.nodes.boxes)
        free(self.nodes.min_index)

    def search(
        self,
        queries,
        double[:, ::1] distances not None,
        Py_ssize_t[:, ::1] indices not None,
        int n_threads,
    ):
        """Write each finite query's nearest rows. Return the number of distances computed."""
        cdef StridedMatrix matrix = view_matrix(queries)
        check_search_shapes(self.nodes.n_rows, self.nodes.n_features, &matrix, distances, indices)
        cdef TreeSearchContext context = TreeSearchContext(
            self.nodes, matrix, &distances[0, 0], &indices[0, 0], distances.shape[1], 0
        )
        context.queries_per_task = max(
            1, min(64, (1 << 24) // context.nodes.n_rows, (1 << 14) // context.k)
        )
        cdef Py_ssize_t n_tasks = ceil_div(context.queries.n_rows, context.queries_per_task)
        cdef Py_ssize_t collector_bytes = get_capacity(context.k) * sizeof(Neighbor)
        cdef Py_ssize_t scratch_bytes = collector_bytes + get_sort_bytes(context.k)
        cdef double n_distances = 0
        run_blocks(run_search_task, &context, n_tasks, scratch_bytes, &n_distances, 1, n_threads)
        return n_distances
