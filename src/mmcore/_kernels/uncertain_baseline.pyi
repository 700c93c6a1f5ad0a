from mmcore._types import Floats

def run_e_step(
    options: object, arguments: object, bordered_covariances: Floats, zeros: Floats
) -> None: ...
