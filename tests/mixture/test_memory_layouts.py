"""Every kernel gives identical results on any strides, and handles extreme values."""

import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from oracle import generate_covariances

from mmcore import GaussianMixture, knn, logpdf, vq

pytestmark = pytest.mark.usefixtures("target")


def create_padded_view(array):
    """Return a view that ends with its buffer, so that a sanitizer detects any overread."""
    return np.concatenate([array, array], axis=-1)[..., array.shape[-1] :]


def create_unaligned_view(array):
    view = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


LAYOUTS = st.sampled_from(
    [
        np.array,
        np.asfortranarray,
        create_padded_view,
        create_unaligned_view,
        lambda array: array[::-1].copy()[::-1],
        lambda array: array[..., ::-1].copy()[..., ::-1],
        lambda array: np.repeat(array, 3, axis=0)[2::3],
        lambda array: np.repeat(array, 2, axis=-1)[..., 1::2],
    ]
)
SHAPES = st.tuples(st.integers(1, 210), st.integers(1, 35), st.integers(1, 5))
COVARIANCE_TYPES = st.sampled_from(["full", "diag"])


def compute_outputs(X, errors, k, covariance_type):
    rng, d = np.random.default_rng(1), X.shape[1]
    covariances = (
        generate_covariances(rng, k, d) if covariance_type == "full" else rng.uniform(1, 2, (k, d))
    )
    model = GaussianMixture.from_parameters(
        np.full(k, 1 / k), rng.normal(size=(k, d)), covariances, covariance_type=covariance_type
    )
    arguments = {"error_covariance": errors}
    outputs = [model.predict_proba(X, **arguments), model.adapt(X, **arguments).means_]
    if len(X) >= k:
        model.set_params(warm_start=True, max_iter=1, tol=0, reg_covar=0.1).fit(X, **arguments)
    return [
        *outputs,
        model.covariances_,
        *model.denoise(X, **arguments),
        *knn(X, X[:9], min(k, len(X))),
    ]


@settings(max_examples=60)
@given(
    SHAPES,
    COVARIANCE_TYPES,
    st.sampled_from([0, 2, 3]),
    st.sampled_from(["f4", "f8"]),
    LAYOUTS,
    LAYOUTS,
)
def test_result_is_bit_identical_across_memory_layouts(
    shape, covariance_type, error_axes, dtype, row_layout, error_layout
):
    (n, d, k), rng = shape, np.random.default_rng(0)
    X = rng.normal(size=(n, d)).astype(dtype)
    errors = {2: rng.uniform(0, 1, (n, d)), 3: generate_covariances(rng, n, d)}.get(error_axes)
    outputs = compute_outputs(
        row_layout(X), None if errors is None else error_layout(errors), k, covariance_type
    )
    for actual, expected in zip(
        outputs, compute_outputs(X, errors, k, covariance_type), strict=True
    ):
        assert_array_equal(actual, expected)


EXTREME_VALUES = st.sampled_from([np.nan, np.inf, -np.inf, 0, -1, 1e308, -1e160, 1e-320, 1e30])


@settings(max_examples=60)
@given(
    SHAPES,
    COVARIANCE_TYPES,
    st.booleans(),
    EXTREME_VALUES,
    EXTREME_VALUES,
    st.sampled_from([0.01, 0.5, 1]),
)
def test_extreme_values_give_finite_results_or_value_error(
    shape, covariance_type, has_errors, value, error, fraction
):
    (n, d, k), rng = shape, np.random.default_rng(0)
    X = np.where(rng.random((n, d)) < fraction, value, rng.normal(size=(n, d)))
    errors = np.where(rng.random((n, d)) < fraction, error, 1) if has_errors else None
    model = GaussianMixture(k, covariance_type=covariance_type, max_iter=4)
    calls = [
        lambda: model.fit(X, error_covariance=errors).covariances_,
        lambda: model.denoise(X, error_covariance=errors)[0],
        lambda: logpdf(X, np.zeros(d), 1, error_covariance=errors),
        lambda: vq(X, 2)[0],
        lambda: knn(X, X, 1)[0],
    ]
    for call in calls:
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            assert np.isfinite(call()).all()
