"""Memory-mapped arrays, and Dask arrays on local and distributed schedulers."""

import os
import signal
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_parameters_close, generate_covariances, generate_problem

from mmcore import GaussianMixture, vq
from mmcore.mixture.em import loop


@pytest.mark.parametrize("dtype", ["f8", "f4", ">f8", "i4"])
def test_memory_mapped_input_is_converted_in_chunks(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("mmcore.mixture.data.dataset.CONVERSION_CHUNK_BYTES", 2**20)
    X = (100 * generate_problem(1_500_000, 3, 2, spread=3)[0]).round()
    np.save(tmp_path / "x.npy", X.astype(dtype))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    model = GaussianMixture(2).fit(mapped)
    score = model.score(mapped)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 6e6
    expected = GaussianMixture(2).fit(X)
    assert_parameters_close(model, expected, 1e-4 if dtype == "f4" else 1e-10)
    assert_allclose(score, expected.score(X), rtol=1e-6)
    assert_allclose(model.score_samples(mapped), expected.score_samples(X), rtol=1e-4)


@pytest.fixture(scope="module")
def arrays():
    X = generate_problem(20_000, 3, 3, spread=3)[0]
    rng = np.random.default_rng(0)
    X[15_000, 1] = np.nan
    return {
        "X": X,
        "error_covariance": generate_covariances(rng, len(X), 3, 0.2),
        "sample_weight": rng.uniform(0, 2, len(X)),
    }


def convert_to_dask(arrays):
    """Return Dask arrays with mutually misaligned chunks, which also divide the rows."""
    return {
        name: da.from_array(array, chunks=(1500 + 700 * i, *[2] * (array.ndim - 1)))
        for i, (name, array) in enumerate(arrays.items())
    }


@pytest.mark.parametrize(
    "lazy", [["X"], ["error_covariance"], ["X", "error_covariance", "sample_weight"]]
)
def test_any_input_may_be_a_dask_array(arrays, lazy):
    arguments = arrays | convert_to_dask({name: arrays[name] for name in lazy})
    model, expected = GaussianMixture(3).fit(**arguments), GaussianMixture(3).fit(**arrays)
    assert_parameters_close(model, expected, 1e-10)
    assert model.bic(**arguments) == pytest.approx(expected.bic(**arrays), rel=1e-12)


@pytest.mark.parametrize("errors", [None, 0.1])
def test_scores_of_dask_input_are_dask_arrays(arrays, errors):
    X = arrays["X"][:4000]
    lazy = da.from_array(X, chunks=(1333, 3))
    model = GaussianMixture(3).fit(lazy, error_covariance=errors)
    assert_parameters_close(model, GaussianMixture(3).fit(X, error_covariance=errors), 1e-10)
    for method in (model.score_samples, model.predict, model.predict_proba):
        result = method(lazy, error_covariance=errors)
        assert isinstance(result, da.Array)
        assert_allclose(result.compute(), method(X, error_covariance=errors), atol=1e-12)
    assert_array_equal(
        model.denoise(lazy, error_covariance=1)[1], model.denoise(X, error_covariance=1)[1]
    )


def test_validation_error_reports_the_global_row_index(arrays):
    X = arrays["X"].copy()
    X[12_345, 0] = np.inf
    with pytest.raises(ValueError, match="row 12345"):
        GaussianMixture(3).fit(da.from_array(X, chunks=(5000, 3)))


def test_distributed_fit_matches_in_memory_fit_after_worker_failure(arrays, monkeypatch):
    expected = GaussianMixture(3).fit(**arrays)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        assert_parameters_close(GaussianMixture(3).fit(**convert_to_dask(arrays)), expected, 1e-10)

        worker_pid, calls, accumulate_statistics = (
            min(client.run(os.getpid).values()),
            [],
            loop.accumulate_statistics,
        )

        def accumulate_and_kill_worker(*arguments):
            calls.append(1)
            if len(calls) == 3:
                os.kill(worker_pid, signal.SIGTERM)
            return accumulate_statistics(*arguments)

        monkeypatch.setattr(loop, "accumulate_statistics", accumulate_and_kill_worker)
        assert_parameters_close(GaussianMixture(3).fit(**convert_to_dask(arrays)), expected, 1e-10)
        assert worker_pid not in client.run(os.getpid).values()


@pytest.mark.parametrize("errors", [None, 0.01])
def test_memory_of_diagonal_fit_and_vq_is_linear_in_the_features(errors):
    X = np.random.default_rng(0).normal(size=(20, 30_000))
    X[10:] += 3
    tracemalloc.start()
    model = GaussianMixture(1, covariance_type="diag", tol=0, max_iter=2)
    model.fit(X, error_covariance=errors)
    labels = vq(X, 1)[2]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * X.nbytes
    assert_allclose(model.means_[0], X.mean(axis=0), atol=1e-9)
    assert_array_equal(labels != labels[0], np.arange(20) >= 10)
