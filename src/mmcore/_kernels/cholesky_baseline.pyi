from mmcore._types import Floats

def compute_inverse_cholesky(
    covariances: Floats, inverse_cholesky: Floats, log_determinants: Floats, n_threads: int
) -> None: ...
