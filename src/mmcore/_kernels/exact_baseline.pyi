from mmcore._types import Array

LANE_COUNT: int
ROW_STRIDE_MULTIPLE: int

def run_e_step(
    options: object,
    arguments: object,
    tile_rows: int,
    centers: Array,
    inverse_cholesky: Array,
    rounding_corrections: Array | None,
    grouped_precisions: Array | None,
) -> None: ...
