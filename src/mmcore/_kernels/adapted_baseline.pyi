from mmcore._types import Floats

LANE_COUNT: int

def score_rows(
    options: object,
    arguments: object,
    centers: Floats,
    inverse_cholesky: Floats,
    gradients: Floats,
    constants: Floats,
    radii: Floats,
    log_densities: Floats,
) -> None: ...
