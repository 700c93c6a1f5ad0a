"""The speed of fits with default parameters, start included, compared with scikit-learn's."""

import time

import numpy as np
import pytest
from numpy.random import default_rng
from quality_sets import (
    compute_cepstra,
    dequantize,
    generate_blobs,
    generate_uneven,
    load_eigenfaces,
    load_patches,
    load_pixels,
    load_speech,
    load_stars,
)
from sklearn import datasets, mixture

import mmcore

pytestmark = pytest.mark.filterwarnings("ignore")

# Name: the function that returns the rows, n_components and covariance_type.
CASES = {
    "iris": (lambda: datasets.load_iris().data, 3, "full"),
    "wine": (lambda: datasets.load_wine().data, 3, "diag"),
    "breast cancer": (lambda: datasets.load_breast_cancer().data, 2, "full"),
    "diabetes": (lambda: datasets.load_diabetes().data, 4, "tied"),
    "digits": (lambda: datasets.load_digits().data, 10, "diag"),
    "pixel colors": (lambda: load_pixels("china.jpg", step=2), 16, "full"),
    "image patches": (lambda: load_patches("flower.jpg", 6, step=4), 10, "full"),
    "Gaia stars": (load_stars, 4, "full"),
    "eigenface weights": (lambda: load_eigenfaces(12), 8, "diag"),
    "MFCCs, diagonal": (lambda: load_speech("speakers/train", "*.flac", 3), 64, "diag"),
    "MFCCs, full": (lambda: load_speech("speakers/train", "*.flac", 6), 16, "full"),
    "cepstra": (lambda: load_speech("course/train", "*.wav", 1, compute_cepstra), 8, "full"),
    "moons": (lambda: datasets.make_moons(5000, noise=0.08, random_state=0)[0], 8, "full"),
    "swiss roll": (
        lambda: datasets.make_swiss_roll(20_000, noise=0.3, random_state=0)[0],
        24,
        "full",
    ),
    "heavy tails": (lambda: default_rng(0).standard_t(3, (30_000, 4)), 6, "full"),
    "log-normal": (lambda: default_rng(0).lognormal(size=(50_000, 1)), 5, "full"),
    "uniform": (lambda: default_rng(0).random((10_000, 6)), 12, "spherical"),
    "overlapping": (lambda: generate_blobs(50_000, 10, 8, 3), 8, "full"),
    "separated": (lambda: generate_blobs(100_000, 3, 20, 30), 20, "spherical"),
    "wide": (lambda: generate_blobs(10_000, 100, 10, 8), 10, "diag"),
    "float32": (lambda: generate_blobs(60_000, 16, 16, 6).astype(np.float32), 16, "full"),
    "unbalanced": (lambda: generate_uneven(20_000, 8, 12, 8), 12, "full"),
    "unbalanced, tied": (lambda: generate_uneven(20_000, 20, 6, 6), 6, "tied"),
    "mixed units": (lambda: generate_uneven(8000, 5, 5, 8) * [1, 10, 100, 0.1, 1000], 5, "full"),
}


@pytest.mark.parametrize("name", CASES)
def test_speed(compare_speed, name):
    load_rows, n_components, covariance_type = CASES[name]
    rows = default_rng(0).permutation(load_rows())
    X, held_out = rows[len(rows) // 5 :], dequantize(rows[: len(rows) // 5], rows)
    options = {"n_components": n_components, "covariance_type": covariance_type, "random_state": 0}
    models = compare_speed(
        f"default fit, {name}: {len(X):,} x {X.shape[1]}, {n_components} {covariance_type}",
        lambda: mmcore.GaussianMixture(**options).fit(X),
        {"scikit-learn": lambda: mixture.GaussianMixture(**options).fit(X)},
        group="default fit",
        group_target=40,
        n_rounds=2,
    )
    assert models["mmcore"].score(held_out) > models["scikit-learn"].score(held_out) - 0.1


@pytest.mark.parametrize(("n_components", "covariance_type"), [(192, "diag"), (12, "full")])
def test_speech_frames(record_measurement, n_components, covariance_type):
    def extract_features(samples, sample_rate):
        cepstra = mmcore.mfcc(samples, sample_rate)
        return np.c_[cepstra, np.gradient(cepstra, axis=0)].astype(np.float64)

    frames = load_speech("audiobooks", "*.flac", 2, extract_features)[:72_000]
    is_held_out = np.arange(len(frames)) // 200 % 6 == 0
    X, held_out = frames[~is_held_out], frames[is_held_out]
    options = {"n_components": n_components, "covariance_type": covariance_type, "random_state": 0}
    seconds, models = {}, {}
    for library in mmcore, mixture:
        start = time.process_time()
        models[library] = library.GaussianMixture(**options).fit(X)
        seconds[library] = time.process_time() - start
    label = f"default fit, {len(X):,} x 40 speech frames, {n_components} {covariance_type}"
    speedup = seconds[mixture] / seconds[mmcore]
    record_measurement(f"{label}: CPU time, scikit-learn over mmcore", speedup, "x", at_least=30)
    margins = models[mmcore].score_samples(held_out) - models[mixture].score_samples(held_out)
    record_measurement(f"{label}: held-out margin", margins.mean(), "per row", at_least=0)
    # Digital silence repeats one frame, at which a collapsed component has an arbitrary density.
    _, indices, counts = np.unique(
        held_out[:, :20].round(6), axis=0, return_index=True, return_counts=True
    )
    margin = margins[indices[counts == 1]].mean()
    record_measurement(f"{label}: without digital silence", margin, "per row", at_least=0)
    assert margin > -0.1
