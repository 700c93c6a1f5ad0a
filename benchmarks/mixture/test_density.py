"""`logpdf`, compared with SciPy and the NumPy reference."""

from functools import partial

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from problems import generate_covariances
from scipy.stats import multivariate_normal

from mmcore import logpdf


@pytest.mark.parametrize(("n", "d", "target"), [(1_000_000, 12, 10), (100_000, 64, 10), (1, 12, 3)])
def test_logpdf(compare_speed, n, d, target):
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(n, d)), rng.normal(size=d), generate_covariances(rng, 1, d)[0]
    work = {"memory_traffic": 8 * n * (d + 1)} if d < 32 else {"flops": n * d * (d + 3)}
    outputs = compare_speed(
        f"logpdf, {n:,} x {d}",
        partial(logpdf, *arguments),
        {
            "SciPy": partial(multivariate_normal.logpdf, *arguments),
            "NumPy": partial(reference.logpdf, *arguments),
        },
        targets={"SciPy": target},
        **work if n > 1 else {},
    )
    for peer in "SciPy", "NumPy":
        assert_allclose(outputs["mmcore"], outputs[peer], rtol=1e-12)
