"""`run_em` with an M step other than the built-in one."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import create_initialized_mixture, generate_problem

from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.em.loop import run_em
from mmcore.mixture.m_step.update import MStepResult
from mmcore.mixture.parameters import MixtureParameters


class MeanOnlyMStep:
    def update(self, current, statistics):
        means = current.means + statistics.first_order / statistics.counts[:, None]
        return MStepResult(replace(current, means=means), [])

    def constrain(self, proposed, current):
        return MStepResult(replace(current, means=proposed.means), [])


@pytest.mark.parametrize(("errors", "tol"), [(None, 0), (0.5, 0), (0.5, 1e-13)])
def test_run_em_accepts_any_m_step(errors, tol):
    X, initial_parameters = generate_problem(300, 2, 2, seed=1, spread=3)
    dataset = create_dataset(X, errors).validate_values()
    parameters = MixtureParameters(*initial_parameters)
    result = run_em(dataset, parameters, MeanOnlyMStep(), tol=tol, max_iter=100)
    expected = create_initialized_mixture(
        initial_parameters, "full", 100, fixed_weights=True, fixed_covariances=True
    ).fit(X, error_covariance=errors)
    assert_allclose(result.parameters.means, expected.means_, atol=1e-6)
    assert np.array_equal(result.parameters.covariances, parameters.covariances)
