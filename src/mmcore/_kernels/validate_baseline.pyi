from mmcore._types import Array, Floats, Indices

ERROR_MESSAGES: tuple[str | None, ...]

def validate_rows(
    rows: Array,
    error_covariances: Array | None,
    projection: Array | None,
    zeros: Floats | None,
    block_rows: int,
    first_errors: Indices,
    n_threads: int,
) -> tuple[int, bool, float]: ...
