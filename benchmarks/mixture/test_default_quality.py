"""The quality of default fits on the test half of the data sets, against scikit-learn and mclust.

Set QUALITY_HALF=development for the half on which the defaults were tuned.
"""

import os
import statistics
import time

import numpy as np
import pytest
import quality_sets
from quality_peers import fit_mclust, fit_sklearn
from quality_sets import (
    dequantize,
    estimate_divergence,
    generate_catalog,
    generate_folds,
    load_r_table,
)

import mmcore

pytestmark = pytest.mark.filterwarnings("ignore")
IS_DEVELOPMENT = os.environ.get("QUALITY_HALF") == "development"
SETS = quality_sets.DEVELOPMENT if IS_DEVELOPMENT else quality_sets.TEST
CATALOGS = quality_sets.DEVELOPMENT_CATALOGS if IS_DEVELOPMENT else quality_sets.TEST_CATALOGS


def score_folds(models, held_out_tables):
    scores = zip(models, held_out_tables, strict=True)
    return statistics.mean(-np.inf if model is None else model.score(X) for model, X in scores)


def test_held_out_likelihood(record_measurement):
    margins = {"dequantized": [], "as recorded": []}
    for name, (load_rows, k, covariance_type) in SETS.items():
        X = load_rows()
        tables, held_out = zip(*generate_folds(X), strict=True)
        fits = [
            [mmcore.GaussianMixture(k, covariance_type=covariance_type).fit(t) for t in tables],
            [fit_sklearn(table, k, covariance_type) for table in tables],
            [fit_sklearn(table, k, covariance_type, n_init=10) for table in tables],
            fit_mclust(tables, k, covariance_type),
        ]
        dequantized = [dequantize(table, X) for table in held_out]
        for values, rows in zip(margins.values(), (dequantized, held_out), strict=True):
            score, default_score, *best_scores = (score_folds(models, rows) for models in fits)
            values.append((score - max(best_scores), score - default_score))
        record_measurement(
            f"{name}: over the better peer", margins["dequantized"][-1][0], "per row"
        )
    for label, values in margins.items():
        over_best, over_default = np.transpose(values)
        within = 100 * np.mean(over_best > -0.01)
        record_measurement(f"{label}: within 0.01 of the better peer", within, "%", at_least=95)
        record_measurement(f"{label}: median margin", np.median(over_best), "per row", at_least=0)
        record_measurement(
            f"{label}: minimum over scikit-learn's default",
            over_default.min(),
            "per row",
            at_least=-0.05,
        )
        assert np.median(over_best) > -0.01


def test_time_over_maximum_likelihood(record_measurement):
    def measure_seconds(model, X):
        start = time.process_time()
        model.fit(X)
        return time.process_time() - start

    ratios = []
    for load_rows, k, covariance_type in SETS.values():
        X, _ = next(generate_folds(load_rows()))
        model, seconds = mmcore.GaussianMixture(k, covariance_type=covariance_type, n_threads=1), []
        for prior in "auto", None:
            model.set_params(covariance_prior=prior)
            seconds.append(min(measure_seconds(model, X) for _ in range(3)))
        ratios.append(seconds[0] / seconds[1])
    label = "CPU time over covariance_prior=None, geometric mean"
    record_measurement(label, statistics.geometric_mean(ratios), "x", at_most=1.5)


@pytest.mark.parametrize("catalog", CATALOGS, ids=str)
def test_divergence_with_errors(record_measurement, catalog):
    truth, X, _, errors = generate_catalog(*catalog)
    model = mmcore.GaussianMixture(truth.n_components)
    ignoring = estimate_divergence(truth, model.fit(X))
    divergence = estimate_divergence(truth, model.fit(X, error_covariance=errors))
    label = "KL divergence, {:,} x {}, {} components, errors of {}".format(*catalog)
    record_measurement(label, divergence, "nats", at_most=round(ignoring, 3))
    assert divergence < ignoring


@pytest.mark.parametrize(
    ("table", "k", "covariance_type", "mclust_log_likelihood"),
    [
        ("banknote[-1]", 3, "tied", -698.125),
        ("thyroid[-1]", 4, "spherical", -3059.1),
        ("faithful", 3, "tied", -1126.33),
    ],
)
def test_optima_of_mclust(record_measurement, table, k, covariance_type, mclust_log_likelihood):
    X = load_r_table(table)
    actual = len(X) * mmcore.GaussianMixture(k, covariance_type=covariance_type).fit(X).score(X)
    record_measurement(f"log-likelihood of {table}", actual, at_least=mclust_log_likelihood)
    assert actual >= mclust_log_likelihood


@pytest.mark.parametrize("k", [512, 2048])
def test_no_starved_component(record_measurement, k):
    def extract_features(samples, sample_rate):
        deltas = np.gradient(cepstra := mmcore.mfcc(samples, sample_rate), axis=0)
        return np.c_[cepstra, deltas, np.gradient(deltas, axis=0)].astype(np.float32)

    X = quality_sets.load_speech("speakers", "*.flac", 1, extract_features)[:216_000]
    start = time.process_time()
    model = mmcore.GaussianMixture(k, covariance_type="diag", n_threads=1).fit(X)
    label = f"CPU time of a default fit, {len(X):,} x 60, {k} diag"
    record_measurement(label, time.process_time() - start, "s", at_most=30)
    min_frames = len(X) * model.weights_.min()
    record_measurement(f"frames in the lightest of {k} components", min_frames, at_least=10)
    assert min_frames >= 10
    assert (model.covariances_ / X.var(axis=0)).min() > 1e-4
