"""`PCA` to 95% of the variance, compared with scikit-learn's exact solvers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition

from mmcore import PCA


def generate_power_law_data(n_samples, n_features):
    """Return data whose nth principal component has a standard deviation of about n ** -0.7."""
    rng = np.random.default_rng(0)
    rank = min(n_samples, n_features)
    scores = rng.normal(size=(n_samples, rank)) / np.arange(1, rank + 1) ** 0.7
    return scores @ rng.normal(size=(rank, n_features)) / np.sqrt(n_features)


@pytest.mark.parametrize(
    ("shape", "solver", "target"),
    [
        ((400, 10_304), "full", 4),
        ((5_000, 4_096), "full", 3),
        ((1_000_000, 10), "covariance_eigh", 1),
        ((20, 5), "full", 1),
    ],
)
def test_fit(compare_speed, shape, solver, target):
    X = generate_power_law_data(*shape)
    models = compare_speed(
        "PCA, {:,} x {:,}".format(*shape),
        lambda: PCA().fit(X),
        {"scikit-learn": lambda: decomposition.PCA(0.95, svd_solver=solver).fit(X)},
        targets={"scikit-learn": target},
        n_rounds=1 if min(shape) > 1000 else 3,
    )
    actual, expected = models["mmcore"], models["scikit-learn"]
    assert_allclose(actual.explained_variance_, expected.explained_variance_, rtol=1e-8)
    cosines = np.vecdot(actual.components_, expected.components_)
    assert_allclose(np.abs(cosines), 1, atol=1e-6)
