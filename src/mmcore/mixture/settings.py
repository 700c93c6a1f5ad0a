"""The tuned constants of a default fit. None of them affects the use of a fitted model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FitSettings:
    """Constants of the default objective, of the outlier test and of the search."""

    # The prior's pseudo-count is base + per_feature * d, with d = 1 unless covariances are full.
    prior_base_count: float = 2.0
    prior_count_per_feature: float = 1.0
    prior_max_ratio: float = 2.0

    # With errors, a variance stays above this many of its standard errors, in one dimension.
    error_floor_factor: float = 0.42
    max_line_floor: float = 1e-3  # of the total variance, for one component along a line
    singular_floor_factor: float = 10.0  # times the squared robust scale, with fewer rows than d

    # A discrete feature with at most this many levels may be shared by the components.
    max_categorical_levels: int = 8
    max_resolution_floor: float = 0.9  # as a fraction of the covariance of all rows
    max_level_gap_ratio: float = 1000.0  # of the largest gap between such levels to the step
    min_point_mass: float = 0.2  # so may a feature with this fraction of the rows at its minimum
    min_dependence: float = 0.05  # the explained fraction of its variance that prevents that
    min_sparsity: float = 0.6  # the search ignores a feature with this fraction at its minimum

    # Distances are Mahalanobis distances to a row's component, including the row's errors.
    far_distance_margin: float = 4.0  # a far row exceeds sqrt(d) by this
    min_outlier_ratio: float = 2.0  # of the distances on the two sides of the gap before outliers
    min_gap_significance: float = 14.0  # the gap's log ratio over the tail's expected log ratio
    max_outlier_fraction: float = 0.02
    max_remote_fraction: float = 0.1  # replaces it beyond a gap of `min_remote_ratio`
    min_remote_ratio: float = 100.0
    min_compact_rows: int = 3  # so many outliers are a cluster, if a component is redundant
    min_cluster_rows: int = 8  # fewer rows than this are not a cluster, in a large data set

    # The search's sample has the largest of these sizes.
    min_search_rows: int = 1024
    search_rows_per_component: int = 64
    search_rows_per_parameter: float = 3
    sample_growth: int = 6  # the ratio of the sizes of consecutive samples after the search
    min_sampled_rows: int = 24  # a component with fewer is searched again on more of its rows

    screening_iterations: int = 4  # for each start
    n_random_starts: int = 3
    max_restart_components: int = 16  # with more, moves gain more than random starts
    split_iterations: int = 2  # for the children of all components, before moves are ranked
    max_predicted_loss: float = 0.15  # per moved row, for a move that is still tried
    min_move_gain: float = 2e-3  # per row; `max_required_gain` caps the total
    max_required_gain: float = 3.0
    starvation_penalty: float = 10.0  # for each starved component, times d + 2
    max_trial_iterations: int = 40
    trial_horizon: float = 6.0  # a trial stops if this many times its last gain would not win
    max_failed_trials: int = 3
    max_search_rounds: int = 12

    # A model with this many parameters skips the moves and starts by EM on minibatches, unless the
    # median distance between neighboring means shows that the rows are clustered.
    min_large_parameters: int = 2000
    min_large_products: float = 2e8  # its parameter count times the row count
    large_search_rows_per_component: int = 24
    large_search_rows_per_parameter: float = 0.7  # if covariances are full
    min_cluster_separation: float = 5.5
    max_isolated_fraction: float = 0.1  # of the components; more also shows clusters
    large_tolerance_per_parameter: float = 0.25  # the remaining total gain at which EM stops
    minibatch_passes: float = 5.0
    max_minibatches: int = 200
    minibatch_rows_per_component: int = 12
    minibatch_rows_per_feature: int = 5  # for each component, if covariances are full
    minibatch_inertia: float = 1.0  # of a component, over its mean row count in a minibatch
    min_minibatch_rows: float = 2.5  # a component with fewer in each minibatch is reseeded
    reseeding_interval: int = 8  # in minibatches
    constant_step_fraction: float = 0.6  # of the minibatches
    inertia_growth: float = 0.1  # with each later minibatch

    # Beyond this many components there is no search, and EM reseeds the light components.
    max_search_components: int = 256
    min_component_rows: int = 12
    tolerance_per_parameter: float = 0.02  # the remaining total gain at which EM then stops
    small_fit_tolerance: float = 1e-7  # times the row count, bounds the remaining gain per row


SETTINGS = FitSettings()
