"""The prior and the floors prevent collapse, and leave what the data determines unchanged."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quality_sets import estimate_divergence, generate_catalog
from scipy.optimize import minimize_scalar
from scipy.stats import chi2
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_rand_score

from mmcore import GaussianMixture, MixtureClassifier, covariance_from_errors, load, save
from mmcore.mixture.m_step.prior import CovariancePrior, compute_reference_covariance
from mmcore.mixture.parameters import MixtureParameters, as_matrices

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
COLUMN_GENERATORS = {
    "binary": lambda rng, n: rng.integers(2, size=n),
    "rare flag": lambda rng, n: rng.random(n) < 0.02,
    "one-hot": lambda rng, n: np.eye(3)[rng.integers(3, size=n)],
    "zero-inflated": lambda rng, n: rng.exponential(size=n) * (rng.random(n) < 0.6),
    "uneven levels": lambda rng, n: rng.choice([0, 0.1, 1], n),
    "rating": lambda rng, n: 2.5 * rng.integers(5, size=n),
}
ignore_collinearity = pytest.mark.filterwarnings("ignore:.*some features are collinear")


def generate_blobs_with_column(name, n_rows, seed):
    X, labels = make_blobs(n_rows, 3, centers=4, random_state=seed)
    return np.c_[X, COLUMN_GENERATORS[name](np.random.default_rng(seed), n_rows)], labels


@ignore_collinearity
@pytest.mark.parametrize("name", COLUMN_GENERATORS)
@pytest.mark.parametrize(
    ("n_rows", "seed", "covariance_type"),
    [(2000, 1, "full"), (300, 3, "full"), (20_000, 4, "diag"), (2000, 5, "tied")],
)
def test_unrelated_discrete_column_does_not_change_clusters(name, n_rows, seed, covariance_type):
    X, labels = generate_blobs_with_column(name, n_rows, seed)
    actual = GaussianMixture(4, covariance_type=covariance_type).fit_predict(X)
    assert adjusted_rand_score(labels, actual) > 0.99


@ignore_collinearity
@pytest.mark.parametrize("name", COLUMN_GENERATORS)
def test_bic_ignores_an_unrelated_discrete_column(name):
    X, _ = generate_blobs_with_column(name, 2000, 1)
    assert min(range(1, 9), key=lambda k: GaussianMixture(k).fit(X).bic(X)) == 4


def test_flag_is_unrelated_despite_missing_values_and_errors_in_other_columns():
    X, labels = generate_blobs_with_column("binary", 2000, 1)
    X[np.random.default_rng(0).random(X.shape) < 0.02] = np.nan
    actual = GaussianMixture(4).fit_predict(X, error_covariance=[[0.1, 0.1, 0.1, 0]])
    assert adjusted_rand_score(labels, actual) > 0.98


@pytest.mark.parametrize("separation", [0, 1.5, 8])
def test_flag_that_defines_the_clusters_is_used(separation):
    rng = np.random.default_rng(0)
    flags = rng.integers(2, size=1000)
    X = np.c_[rng.normal(size=(1000, 2)) + separation * flags[:, None], flags]
    model = GaussianMixture(2).fit(X)
    assert adjusted_rand_score(flags, model.predict(X)) > 0.99
    assert model.covariances_[:, 2, 2].min() > 1e-3


@pytest.mark.parametrize("seed", [1, 3, 6])
def test_full_covariances_find_latent_classes_of_binary_features(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=600)
    X = rng.random((600, 12)) < rng.choice([0.1, 0.9], (3, 12))[labels]
    assert adjusted_rand_score(labels, GaussianMixture(3).fit_predict(X)) > 0.9


@pytest.mark.filterwarnings("ignore:.*were floored")
def test_fewer_rows_than_features_give_a_usable_density():
    X, held_out = np.random.default_rng(0).normal(size=(2, 30, 50))
    assert GaussianMixture(2).fit(X).score(held_out) > -120  # the true density gives -71


def test_digits_have_no_collapsed_pixels():
    X, labels = load_digits(return_X_y=True)
    with pytest.warns(UserWarning, match="floored"):  # three pixels are always 0
        tied = GaussianMixture(10, covariance_type="tied").fit(X)
    assert adjusted_rand_score(labels, tied.predict(X)) > 0.62  # scikit-learn: 0.63 to 0.75
    X = np.random.default_rng(1).permutation(X)
    with pytest.warns(UserWarning, match="floored"):
        diagonal = GaussianMixture(10, covariance_type="diag").fit(X[360:])
    assert diagonal.score(X[:360]) > -120  # scikit-learn scores about -4000


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_one_component_has_the_sample_covariance_of_discrete_rows(covariance_type):
    rng = np.random.default_rng(0)
    levels = rng.integers(5, size=200)
    X = np.c_[levels, 2 * levels + rng.normal(0, 0.05, 200), rng.random(200) < 0.03]
    actual, expected = (
        GaussianMixture(covariance_type=covariance_type, covariance_prior=prior).fit(X)
        for prior in ("auto", None)
    )
    assert_allclose(actual.covariances_, expected.covariances_, rtol=1e-9)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("scatter", [0, 0.3, 2])
def test_slope_of_twenty_rows_with_error_bars_is_unchanged(scatter, seed):
    rng = np.random.default_rng(seed)
    x, sigmas = rng.uniform(0, 10, 20), rng.uniform([0.1, 0.3], [0.5, 1.5], (20, 2))
    X = rng.normal(np.c_[x, 2 * x + scatter * rng.normal(size=20)], sigmas)

    def fit_slope(covariance_prior):
        model = GaussianMixture(covariance_prior=covariance_prior)
        axis = np.linalg.eigh(model.fit(X, error_covariance=sigmas**2).covariances_[0])[1][:, -1]
        return axis[1] / axis[0]

    assert fit_slope("auto") == pytest.approx(fit_slope(None), rel=0.003)


@pytest.mark.parametrize(
    ("catalog", "max_divergence"),
    [
        ((1000, 3, 5, 2, 0), 0.4),
        ((1000, 3, 5, 2, 1), 0.4),
        ((5000, 5, 10, 4, 0), 1.6),
        ((300, 2, 3, 1, 1), 0.4),
        ((500, 4, 1, 3, 2), 0.8),
    ],
)
def test_deconvolution_under_heavy_errors_beats_ignoring_them(catalog, max_divergence):
    truth, X, clean, errors = generate_catalog(*catalog)
    model = GaussianMixture(truth.n_components).fit(X, error_covariance=errors)
    ignoring = GaussianMixture(truth.n_components).fit(X)
    divergence = estimate_divergence(truth, model)
    assert divergence < min(max_divergence, estimate_divergence(truth, ignoring) / 2)
    means, covariances = model.denoise(X, error_covariance=errors)
    residuals = clean - means
    distances = np.vecdot(residuals, np.linalg.solve(covariances, residuals[..., None])[..., 0])
    assert np.mean(distances < chi2.ppf(0.95, X.shape[1])) > 0.91


def test_gaia_outlier_gets_no_component(data):
    stars = np.genfromtxt(data / "stars/gaia_dr3.csv", delimiter=",", skip_header=1)
    X, errors = stars[:, 1:4], covariance_from_errors(stars[:, 4:7], stars[:, 7:10])
    model = GaussianMixture(3).fit(X, error_covariance=errors)
    assert model.weights_.min() > 0.02
    assert model.score_samples(X, error_covariance=errors).argmin() == 79
    # Row 593 has a parallax of -6.4 mas, which only its error explains.
    assert set(model.score_samples(X).argsort()[:2]) == {79, 593}


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("tol", ["auto", 1e-12])
def test_reg_covar_does_not_accumulate_under_errors(tol, covariance_type):
    X = np.random.default_rng(0).normal(size=(10_000, 1))
    X *= np.sqrt(101) / X.std()
    model = GaussianMixture(covariance_type=covariance_type, reg_covar=0.01, tol=tol)
    assert_allclose(model.fit(X, error_covariance=100).covariances_, 1.01, atol=0.005)


@pytest.mark.parametrize("is_full", [False, True])
def test_prior_update_reaches_the_maximum_of_the_documented_posterior(is_full):
    pseudo_count, ratio, counts = 3.0, 2.0, np.array([5.0, 40.0])
    scatters = np.array([[0.01, 2.0], [1.0, 0.5]])
    scatters = as_matrices(scatters) if is_full else scatters
    current = MixtureParameters(counts / counts.sum(), np.zeros((2, 2)), scatters)
    for _ in range(300):
        covariances = scatters.copy()
        log_prior = CovariancePrior(pseudo_count, ratio).shrink_covariances(
            current, counts, covariances
        )
        current = MixtureParameters(current.weights, current.means, covariances)
    references = compute_reference_covariance(current)
    references = references.diagonal() if is_full else references

    def compute_log_prior(variance, reference):
        blend = (ratio * variance + reference) / (ratio + 1)
        return pseudo_count / 2 * np.log(variance**ratio * reference / blend ** (ratio + 1))

    assert log_prior == pytest.approx(compute_log_prior(current.variances, references).sum())
    for (k, j), scatter in np.ndenumerate(scatters.diagonal(0, 1, 2) if is_full else scatters):
        expected = minimize_scalar(
            lambda v, n=counts[k], s=scatter, r=references[j]: (
                n / 2 * (np.log(v) + s / v) - compute_log_prior(v, r)
            ),
            bounds=(1e-4, 10),
            options={"xatol": 1e-9},
        ).x
        assert current.variances[k, j] == pytest.approx(expected, rel=1e-5)


def test_prior_update_is_equivariant_to_linear_maps():
    rng = np.random.default_rng(0)
    roots, transform = rng.normal(size=(2, 3, 5, 9)), rng.normal(size=(5, 5))
    counts, results = np.array([4.0, 9, 30]), []
    for matrix in np.eye(5), transform:
        old, new = (matrix @ roots) @ (matrix @ roots).mT
        current = MixtureParameters(counts / counts.sum(), np.zeros((3, 5)), old)
        results.append((CovariancePrior(3, 2).shrink_covariances(current, counts, new), new))
    assert results[0][0] == pytest.approx(results[1][0])
    assert_allclose(transform @ results[0][1] @ transform.T, results[1][1], atol=1e-9)


def test_prior_does_not_depend_on_the_scale_of_fractional_weights():
    X, _ = make_blobs(300, 2, centers=3, random_state=1)
    weights = np.random.default_rng(0).uniform(0.5, 2, 300)
    first, second = (GaussianMixture(3).fit(X, sample_weight=s * weights) for s in (1, 1e-4))
    assert_allclose(first.covariances_, second.covariances_, rtol=1e-7)


def test_history_is_the_log_likelihood_without_the_prior():
    X, _ = make_blobs(60, 2, centers=3, random_state=1)
    model = GaussianMixture(3, covariance_prior=20).fit(X)
    assert model.log_likelihood_history_[-1] == pytest.approx(60 * model.score(X), abs=0.05)
    assert model.score(X) < GaussianMixture(3, covariance_prior=None).fit(X).score(X) - 0.005


@pytest.mark.filterwarnings("ignore:.*were floored")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("floor", [4.0, [0, 9.0]])
@pytest.mark.parametrize("settings", [{}, {"covariance_prior": None}, {"reg_covar": 0, "tol": 0}])
def test_variance_floor_bounds_every_covariance(settings, floor, covariance_type):
    X, _ = make_blobs(300, 2, centers=[[0, 0], [30, 30]], random_state=0)
    model = GaussianMixture(2, covariance_type=covariance_type, variance_floor=floor, max_iter=50)
    covariances = as_matrices(model.set_params(**settings).fit(X)._get_parameters().covariances)
    excess = np.linalg.eigvalsh(covariances - np.diag(np.broadcast_to(floor, 2)))
    assert_allclose(excess[:, 0], 0, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"covariance_prior": "weak"}, "covariance_prior"),
        ({"covariance_prior": -1}, "covariance_prior"),
        ({"covariance_prior": np.eye(2)}, "covariance_prior"),
        ({"variance_floor": -1}, "variance_floor must be at least 0"),
        ({"variance_floor": [1, 2, 3]}, "variance_floor must have shape"),
        ({"variance_floor": np.nan}, "variance_floor"),
    ],
)
def test_invalid_prior_or_floor_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(**settings).fit(np.eye(5, 2))


def test_classifier_passes_and_saves_the_prior_and_the_floor(tmp_path):
    sequences = np.random.default_rng(0).normal(size=(2, 50, 2))
    model = MixtureClassifier(covariance_prior=None, variance_floor=np.array([0, 3.0]))
    save(model.fit(sequences, [0, 1]), tmp_path / "model")
    mixture = load(tmp_path / "model").mixtures_[0]
    assert mixture.covariance_prior is None
    assert_array_equal(mixture.variance_floor, [0, 3])
    assert mixture.covariances_[0, 1, 1] == pytest.approx(3, rel=0.01)
    assert mixture.outlier_indices_.shape == (0,)
