from mmcore._types import Array, Floats

def update_parameters(
    counts: Floats,
    first_moments: Floats,
    second_moments: Floats,
    old_means: Floats,
    old_covariances: Floats,
    fixed_means: Array | None,
    reg_covar: float,
    weights: Floats,
    means: Floats,
    covariances: Floats,
    n_threads: int,
) -> None: ...
def satisfies_variance_floor(
    covariances: Floats, inverse_cholesky: Floats, variance_floor: Floats, relative_floor: float
) -> bool: ...
def compute_reference(
    weights: Floats,
    covariances: Floats,
    log_determinants: Floats,
    n_features: int,
    reference: Floats,
) -> None: ...
def shrink_covariances(
    weights: Floats,
    old_covariances: Floats,
    log_determinants: Floats,
    counts: Floats,
    n_features: int,
    pseudo_count: float,
    max_ratio: float,
    covariances: Floats,
    workspace: Floats,
    n_threads: int,
) -> float: ...
def sum_replacement_gains(
    responsibilities: Floats,
    candidate_responsibilities: Floats,
    density_ratios: Floats,
    weights: Floats,
    removed: Array,
    added: Array,
    gains: Floats,
) -> None: ...
