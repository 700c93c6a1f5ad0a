"""The data sets of the default-fit benchmarks, in a development half and a test half.

The halves were fixed before any tuning. Tune on `DEVELOPMENT` only, and report `TEST`.
"""

import io
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from problems import generate_covariances, generate_exact_problem
from sklearn import datasets

import mmcore

RNG = np.random.default_rng


def run_r(script):
    """Return the output of an R script that can use mclust. RSCRIPT names the interpreter."""
    interpreter = os.environ.get("RSCRIPT") or shutil.which("Rscript")
    if not interpreter:
        pytest.skip("Rscript with the mclust package is required: set RSCRIPT")
    command = [interpreter, "-e", f"suppressMessages(library(mclust)); {script}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def get_data_directory():
    if not os.environ.get("MMCORE_DATA"):
        pytest.skip("MMCORE_DATA is not set to the directory of real corpora")
    return Path(os.environ["MMCORE_DATA"])


def load_r_table(expression):
    """Return the complete rows of a table from R's datasets package or from mclust."""
    table = f"na.omit(data.matrix(as.data.frame({expression})))"
    output = run_r(f"data(GvHD); write.table({table}, row.names=FALSE, col.names=FALSE)")
    return np.loadtxt(io.StringIO(output), ndmin=2)


def load_clusters(name):
    return np.loadtxt(get_data_directory() / f"clusters/{name}.data.gz")


def load_speech(corpus, pattern, step, front_end=mmcore.mfcc):
    paths = sorted((get_data_directory() / corpus).rglob(pattern))[::step]
    return np.vstack([front_end(*mmcore.read_audio(path)) for path in paths])


def compute_cepstra(samples, _sample_rate):
    return mmcore.cepstra(samples)


def load_pixels(name, step=4):
    return datasets.load_sample_image(name)[::step, ::step].reshape(-1, 3) / 255


def load_patches(name, size, step=6):
    gray = datasets.load_sample_image(name).mean(axis=2) / 255
    windows = np.lib.stride_tricks.sliding_window_view(gray, (size, size))
    return windows[::step, ::step].reshape(-1, size**2)


def load_stars():
    path = get_data_directory() / "stars/gaia_dr3.csv"
    table = np.genfromtxt(path, delimiter=",", skip_header=1)[:, 1:4]
    return table[np.isfinite(table).all(axis=1)]


def load_eigenfaces(n_components):
    paths = sorted((get_data_directory() / "faces").rglob("*.pgm"))
    images = np.array([mmcore.read_image(path).ravel() for path in paths])
    return mmcore.PCA(n_components).fit_transform(images)


def generate_uneven(n, d, k, distance):
    """Return correlated clusters of unequal size and covariance."""
    rng = RNG(d)
    labels = rng.choice(k, n, p=rng.dirichlet(np.full(k, 2.0)))
    roots = np.linalg.cholesky(generate_covariances(rng, k, d)) * rng.lognormal(0, 0.5, (k, 1, 1))
    means = rng.normal(size=(k, d)) * distance / np.sqrt(2 * d)
    return means[labels] + np.einsum("nij,nj->ni", roots[labels], rng.normal(size=(n, d)))


def generate_blobs(n, d, k, distance):
    return generate_exact_problem(n, d, k, "diag", distance)[0]


def generate_catalog(n, d, k, sigma, seed):
    """Return the true mixture, its rows with and without noise, and the error variances."""
    rng = RNG(seed)
    roots = 0.6 * rng.normal(size=(k, d, d))
    truth = mmcore.GaussianMixture.from_parameters(
        np.full(k, 1 / k), rng.uniform(-6, 6, (k, d)), roots @ roots.mT + 0.1 * np.eye(d)
    )
    clean = rng.permutation(truth.set_params(random_state=seed).sample(n)[0])
    sigmas = sigma * rng.lognormal(0, 0.7, (n, d))
    return truth, rng.normal(clean, sigmas), clean, sigmas**2


def generate_rare_clusters(n, k, seed):
    """Return rows from distant clusters in 10 dimensions with sizes as 1 / rank**2, and centers."""
    rng = RNG(seed)
    centers, sizes = 20 * rng.normal(size=(k, 10)), 1 / np.arange(1, k + 1) ** 2
    return centers[rng.choice(k, n, p=sizes / sizes.sum())] + rng.normal(size=(n, 10)), centers


def count_missed_clusters(means, centers):
    """Return the centroid index (Fränti et al., 2014): the centers that are nearest to no mean."""
    return len(centers) - len(set(((means[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)))


def estimate_divergence(truth, model):
    """Return a Monte Carlo estimate of the KL divergence of `model` from `truth`, in nats."""
    X = truth.set_params(random_state=12345).sample(20_000)[0]
    return float(np.mean(truth.score_samples(X) - model.score_samples(X)))


# Name: the function that returns the rows, n_components and covariance_type.
DEVELOPMENT = {
    "iris": (lambda: datasets.load_iris().data, 3, "full"),
    "wine": (lambda: datasets.load_wine().data, 3, "diag"),
    "digits": (lambda: datasets.load_digits().data, 10, "diag"),
    "banknote": (lambda: load_r_table("banknote[-1]"), 3, "tied"),
    "thyroid": (lambda: load_r_table("thyroid[-1]"), 4, "spherical"),
    "Old Faithful": (lambda: load_r_table("faithful"), 3, "tied"),
    "air quality": (lambda: load_r_table("airquality"), 3, "full"),
    "infertility": (lambda: load_r_table("infert[2:6]"), 3, "diag"),
    "GvHD control": (lambda: load_r_table("GvHD.control"), 7, "full"),
    "seat belts": (lambda: load_r_table("Seatbelts"), 3, "full"),
    "Gaia stars": (load_stars, 4, "full"),
    "eigenfaces, diagonal": (lambda: load_eigenfaces(12), 8, "diag"),
    "A3": (lambda: load_clusters("a3"), 50, "spherical"),
    "MFCCs, diagonal": (lambda: load_speech("speakers/train", "*.flac", 6), 32, "diag"),
    "MFCCs, full": (lambda: load_speech("speakers/train", "*.flac", 9), 8, "full"),
    "flower patches": (lambda: load_patches("flower.jpg", 4), 6, "full"),
    "temple pixels": (lambda: load_pixels("china.jpg"), 10, "full"),
    "moons": (lambda: datasets.make_moons(5000, noise=0.08, random_state=0)[0], 8, "full"),
    "heavy tails": (lambda: RNG(0).standard_t(3, (20_000, 4)), 6, "full"),
    "uneven": (lambda: generate_uneven(15_000, 8, 12, 8), 12, "full"),
    "wide": (lambda: generate_blobs(6000, 100, 10, 8), 10, "diag"),
}
TEST = {
    "breast cancer": (lambda: datasets.load_breast_cancer().data, 2, "full"),
    "diabetes progression": (lambda: datasets.load_diabetes().data, 4, "tied"),
    "diabetes classes": (lambda: load_r_table("diabetes[-1]"), 3, "full"),
    "acidity": (lambda: load_r_table("acidity"), 2, "full"),
    "earthquakes": (lambda: load_r_table("quakes"), 5, "full"),
    "chick weights": (lambda: load_r_table("ChickWeight[c(1, 2, 4)]"), 4, "full"),
    "attenuation": (lambda: load_r_table("attenu[c(2, 4, 5)]"), 3, "diag"),
    "beaver": (lambda: load_r_table("beaver2[-1]"), 2, "diag"),
    "GvHD positive": (lambda: load_r_table("GvHD.pos"), 9, "full"),
    "stock returns": (lambda: load_r_table("diff(log(EuStockMarkets))"), 3, "full"),
    "eigenfaces, tied": (lambda: load_eigenfaces(20), 10, "tied"),
    "S4": (lambda: load_clusters("s4"), 15, "full"),
    "Unbalance": (lambda: load_clusters("unbalance"), 8, "spherical"),
    "audiobook MFCCs": (lambda: load_speech("audiobooks", "*.flac", 12), 48, "diag"),
    "digit MFCCs": (lambda: load_speech("numbers", "*.flac", 4), 10, "full"),
    "cepstra": (lambda: load_speech("course", "*.wav", 1, compute_cepstra), 8, "full"),
    "temple patches": (lambda: load_patches("china.jpg", 5), 5, "full"),
    "flower pixels": (lambda: load_pixels("flower.jpg"), 12, "full"),
    "swiss roll": (
        lambda: datasets.make_swiss_roll(10_000, noise=0.3, random_state=0)[0],
        20,
        "full",
    ),
    "uneven, tied": (lambda: generate_uneven(15_000, 20, 6, 6), 6, "tied"),
    "mixed units": (lambda: generate_uneven(8000, 5, 5, 8) * [1, 10, 100, 0.1, 1000], 5, "full"),
}
# The arguments of `generate_catalog`: rows, features, components, error scale and seed.
DEVELOPMENT_CATALOGS = [
    (1000, 3, 5, 2, 0),
    (5000, 5, 10, 4, 0),
    (300, 2, 3, 1, 1),
    (500, 4, 1, 3, 2),
    (2000, 3, 4, 0.3, 3),
]
TEST_CATALOGS = [
    (1000, 3, 5, 2, 100),
    (5000, 5, 10, 4, 101),
    (200, 2, 2, 3, 102),
    (400, 6, 1, 2, 103),
    (3000, 4, 6, 1, 104),
    (10_000, 2, 8, 0.2, 105),
]


def generate_folds(X):
    """Yield training and held-out rows: five folds of a small set, or one split of a large one."""
    X = RNG(0).permutation(X)
    n_folds, n_used = (5, 5) if len(X) < 2500 else (3, 1)
    for fold in range(n_used):
        is_held_out = np.arange(len(X)) % n_folds == fold
        yield X[~is_held_out], X[is_held_out]


def dequantize(held_out, X):
    """Spread each value of a discrete feature of `X` uniformly over its rounding interval.

    At the recorded values, a collapsed component has an arbitrarily high density.
    """
    rng = RNG(1)
    rows = held_out.repeat(4 if len(held_out) < 1000 else 1, axis=0)
    for feature, column in enumerate(X.T):
        if 1 < len(levels := np.unique(column)) <= len(X) / 2:
            rows[:, feature] += np.diff(levels).min() * rng.uniform(-0.5, 0.5, len(rows))
    return rows
