"""Masked Dask arrays, astropy units, and values near the limits of float64."""

import faulthandler
import subprocess
import sys
from contextlib import suppress

import astropy.units as u
import dask.array as da
import numpy as np
import pytest
from astropy.table import Column
from numpy.testing import assert_allclose
from oracle import assert_parameters_close, generate_problem

from mmcore import GaussianMixture, covariance_from_errors, logpdf

X = generate_problem(400, 2, 2, spread=4)[0]
SIGMAS = np.random.default_rng(0).uniform(0.2, 0.6, X.shape)


def fit_mixture(X, **arguments):
    return GaussianMixture(2, tol=0, max_iter=5).fit(X, **arguments)


@pytest.mark.parametrize("dtype", ["i2", "u1", "f4"])
def test_masked_dask_values_are_missing(dtype):
    values = (5 * X + 100).astype(dtype)
    mask = np.random.default_rng(1).random(X.shape) < 0.1
    masked = da.ma.masked_array(da.from_array(values, (150, 2)), mask)
    incomplete = np.where(mask, np.nan, values.astype(float))
    expected = fit_mixture(incomplete)
    assert_parameters_close(fit_mixture(masked), expected, 1e-9)
    assert_allclose(expected.score_samples(masked), expected.score_samples(incomplete), atol=1e-12)


def test_shared_dask_errors_keep_their_mask():
    errors = da.ma.masked_array(da.ones((1, 2), dtype=int), [[False, True]])
    with pytest.raises(ValueError, match=r"error_covariance .* NaN"):
        fit_mixture(X, error_covariance=errors)


@pytest.mark.parametrize(
    "attach_unit",
    [
        u.Quantity,
        lambda values, unit: Column(values, unit=unit),
        lambda values, unit: list(values * unit),
        lambda values, unit: da.from_array(values * unit, 150, asarray=False),
    ],
)
def test_errors_are_converted_to_the_unit_of_x(attach_unit):
    errors = attach_unit((SIGMAS / 1000) ** 2, u.arcsec**2)
    actual = fit_mixture(attach_unit(X, u.mas), error_covariance=errors)
    assert_parameters_close(actual, fit_mixture(X, error_covariance=SIGMAS**2), 1e-9)


def test_scalar_error_and_mixed_row_units_are_converted():
    rows = [X[0] * u.mas, X[1] / 1000 * u.arcsec]
    actual = logpdf(rows, [0, 0], 1, error_covariance=2e-6 * u.arcsec**2)
    assert_allclose(actual, logpdf(X[:2], [0, 0], 3))


@pytest.mark.parametrize("correlations", [None, [[0.5]], [[50]] * u.percent])
def test_covariance_from_errors_propagates_the_unit(correlations):
    errors = covariance_from_errors(Column(SIGMAS / 1000, unit="arcsec"), correlations)
    assert errors.unit == u.arcsec**2
    expected_errors = covariance_from_errors(SIGMAS, None if correlations is None else [[0.5]])
    expected = fit_mixture(X, error_covariance=expected_errors)
    assert_parameters_close(fit_mixture(X * u.mas, error_covariance=errors), expected, 1e-9)


def test_errors_of_logarithmic_quantities_are_in_magnitudes():
    actual = fit_mixture(X * u.ABmag, error_covariance=(1000 * SIGMAS * u.mmag) ** 2)
    assert_parameters_close(actual, fit_mixture(X, error_covariance=SIGMAS**2), 1e-9)


@pytest.mark.parametrize("unit", [u.arcsec, u.km**2])
def test_incompatible_units_are_both_named(unit):
    with pytest.raises(ValueError, match=f"'mas'.* error_covariance .*'{unit}'"):
        fit_mixture(X * u.mas, error_covariance=SIGMAS * unit)


def test_plain_input_does_not_import_astropy():
    code = (
        "import sys, mmcore; errors = mmcore.covariance_from_errors([[1], [1], [2]]);"
        "mmcore.GaussianMixture().fit([[1], [5], [9]], error_covariance=errors);"
        "assert 'astropy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def watchdog():
    """End the process if a test blocks in LAPACK, where no signal handler runs."""
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def generate_projected_arguments():
    rng = np.random.default_rng(0)
    return {
        "X": rng.normal(size=(40, 3)),
        "error_covariance": rng.uniform(0.1, 1, (40, 3)),
        "projection": rng.normal(size=(40, 3, 3)),
        "sample_weight": rng.uniform(0.5, 1, 40),
    }


@pytest.mark.usefixtures("watchdog")
@pytest.mark.parametrize("row", [0, 17])
@pytest.mark.parametrize("convert", [np.asarray, lambda array: da.from_array(array, 9)])
def test_overflowing_projection_reports_its_row(row, convert):
    arguments = generate_projected_arguments()
    arguments["projection"][row, 0, 0] = 1e160
    with pytest.raises(ValueError, match=f"projection is too large to square in row {row}:"):
        fit_mixture(**{name: convert(array) for name, array in arguments.items()})


@pytest.mark.usefixtures("watchdog")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["X", "error_covariance", "projection", "sample_weight"])
@pytest.mark.parametrize("index", [7, slice(None)])
def test_extreme_finite_values_give_a_finite_fit_or_value_error(name, index):
    for magnitude in 1.7e308, 1e160, 1e153, 1e-160, 5e-324:
        arguments = generate_projected_arguments()
        arguments[name][index] *= magnitude / abs(arguments[name]).max()
        with suppress(ValueError):
            model = GaussianMixture(2, max_iter=7).fit(**arguments)
            assert np.isfinite(model.covariances_).all()
