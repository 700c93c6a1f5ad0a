"""Arguments in different astropy units are converted to the unit of the data."""

import numpy as np
from astropy import units
from numpy.testing import assert_allclose

from mmcore import MixtureClassifier, logpdf

X = np.random.default_rng(0).normal(size=(40, 2))


def test_logpdf_converts_mean_covariance_and_errors():
    actual = logpdf(
        X * units.mas,
        [1e-3, 0] * units.arcsec,
        2e-6 * np.eye(2) * units.arcsec**2,
        error_covariance=1e-7 * units.arcsec**2,
    )
    assert_allclose(actual, logpdf(X, [1, 0], 2 * np.eye(2), error_covariance=0.1))


def test_classifier_converts_sequences_to_the_first_unit():
    sequences = [X[:20] * units.mas, 1e-3 * X[20:] * units.arcsec]
    errors = [0.1 * units.mas**2, 0.1 * units.mas**2]
    actual = MixtureClassifier().fit(sequences, [0, 0], error_covariance=errors)
    expected = MixtureClassifier().fit([X], [0], error_covariance=0.1)
    assert_allclose(actual.mixtures_[0].covariances_, expected.mixtures_[0].covariances_, rtol=1e-6)
