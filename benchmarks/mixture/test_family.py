"""Model selection, variational fits, selection functions, stepwise EM and adaptation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import create_mixture, generate_exact_problem
from scipy.stats import multivariate_normal
from selection_sets import COVARIANCE_TYPES, generate_selection_problem, select_with_mclust
from sklearn import mixture

from mmcore import BayesianGaussianMixture, GaussianMixture, select_mixture

pytestmark = pytest.mark.filterwarnings("ignore")

POSTERIOR = "weights_ means_ covariances_ weight_concentration_ mean_precision_ degrees_of_freedom_"
TEST_SEEDS = range(1000, 1048)  # seeds below 100 are for development


def test_selected_count_against_mclust(record_measurement):
    tables, expected = zip(*map(generate_selection_problem, TEST_SEEDS), strict=True)
    mclust_rate = np.mean(select_with_mclust(tables) == expected)
    rate = np.mean(np.equal([select_mixture(X).n_components for X in tables], expected))
    record_measurement("true count found by mclust, same four models", mclust_rate)
    record_measurement("true count found by select_mixture", rate, at_least=mclust_rate)
    assert rate > 0.7


@pytest.mark.parametrize(("n", "d", "k"), [(500, 2, 3), (5000, 6, 4), (50_000, 10, 5)])
def test_select_mixture_speed(compare_speed, n, d, k):
    X, _ = generate_exact_problem(n, d, k, "full", separation=8)

    def search_grid():
        models = (
            mixture.GaussianMixture(count, covariance_type=name, random_state=0).fit(X)
            for name in COVARIANCE_TYPES
            for count in range(1, 10)
        )
        return min(models, key=lambda model: model.bic(X))

    outputs = compare_speed(
        f"select among 36 mixtures, {n:,} x {d}",
        lambda: select_mixture(X),
        {"scikit-learn": search_grid},
        targets={"scikit-learn": 30},
        n_rounds=1,
    )
    assert outputs["mmcore"].bic(X) < outputs["scikit-learn"].bic(X) + 1


@pytest.mark.parametrize(
    ("n", "d", "k", "covariance_type"),
    [(500, 2, 5, "full"), (50_000, 10, 10, "full"), (50_000, 20, 32, "diag")],
)
def test_variational_update_speed(compare_speed, n, d, k, covariance_type):
    X, _ = generate_exact_problem(n, d, k, covariance_type)
    options = {"n_components": k, "covariance_type": covariance_type, "tol": 0, "reg_covar": 1e-6}
    start = mixture.BayesianGaussianMixture(max_iter=1, random_state=0, **options).fit(X)

    def run_updates(estimator_class):
        model = estimator_class(max_iter=20, warm_start=True, **options)
        vars(model).update({name: value for name, value in vars(start).items() if name[-1] == "_"})
        return model.fit(X)

    outputs = compare_speed(
        f"20 variational updates, {n:,} x {d}, {k} {covariance_type}",
        lambda: run_updates(BayesianGaussianMixture),
        {"scikit-learn": lambda: run_updates(mixture.BayesianGaussianMixture)},
        targets={"scikit-learn": 15},
        n_rounds=1,
    )
    for name in (*POSTERIOR.split(), "lower_bounds_"):
        assert_allclose(*(getattr(model, name) for model in outputs.values()), 1e-8, 1e-8)


@pytest.mark.parametrize(("n", "d", "k"), [(500, 2, 3), (30_000, 8, 5)])
def test_variational_default_fit_speed(compare_speed, n, d, k):
    X, _ = generate_exact_problem(n, d, k, "full", separation=8)
    outputs = compare_speed(
        f"default variational fit, {n:,} x {d}, at most 10 components",
        lambda: BayesianGaussianMixture(10).fit(X),
        {
            "scikit-learn": lambda: mixture.BayesianGaussianMixture(
                n_components=10, random_state=0
            ).fit(X)
        },
        targets={"scikit-learn": 15},
        n_rounds=1,
    )
    assert outputs["mmcore"].lower_bound_ > outputs["scikit-learn"].lower_bound_ - 0.1


def is_selected(rows):
    return (rows[:, 0] > -0.5) & (rows[:, 1] < 5.5)


def compute_truncated_log_likelihood(model, X, error_variance):
    """Return the log-likelihood under `is_selected`, from SciPy's bivariate normal integrals."""
    covariances = model.covariances_ + error_variance * np.eye(2)
    components = list(map(multivariate_normal, model.means_, covariances))
    densities = model.weights_ @ [component.pdf(X) for component in components]
    masses = [component.cdf([np.inf, 5.5], lower_limit=[-0.5, -np.inf]) for component in components]
    return np.log(densities / (model.weights_ @ masses)).sum()


@pytest.mark.parametrize(("n", "error_variance"), [(1000, 0), (30_000, 0), (5000, 0.3)])
def test_selection_function_speed(compare_speed, record_measurement, n, error_variance):
    pygmmis = pytest.importorskip("pygmmis")
    truth = GaussianMixture.from_parameters(
        [0.5, 0.3, 0.2], [[0, 0], [4, 1], [1, 5]], [[[1, 0.5], [0.5, 1]]] * 3
    )
    population, rng = truth.set_params(random_state=0).sample(n)[0], np.random.default_rng(1)
    X = rng.normal(population, error_variance**0.5)
    X, errors = X[is_selected(X)], error_variance * np.eye(2) if error_variance else None

    def fit_pygmmis():
        # As its authors advise: a fit without selection, widened, is the start.
        model, state = pygmmis.GMM(3, 2), np.random.RandomState(0)
        np.random.seed(0)  # noqa: NPY002
        pygmmis.fit(model, X, errors, init_method="kmeans", rng=state)
        model.covar *= 2
        get_errors = (lambda rows: errors) if error_variance else None
        callbacks = {"sel_callback": is_selected, "covar_callback": get_errors}
        pygmmis.fit(model, X, errors, init_method="none", rng=state, **callbacks)
        return GaussianMixture.from_parameters(model.amp, model.mean, model.covar)

    metadata = {"error_covariance": error_variance, "selection": is_selected}
    job = f"truncated fit, {len(X):,} x 2, error variance {error_variance}"
    outputs = compare_speed(
        job,
        lambda: GaussianMixture(3).fit(X, **metadata),
        {"pyGMMis": fit_pygmmis},
        targets={"pyGMMis": 20},
        n_rounds=1,
    )
    test_rows = truth.sample(100_000)[0]
    for name, model in outputs.items():
        divergence = truth.score(test_rows) - model.score(test_rows, error_covariance=0)
        record_measurement(f"{job}: KL of {name} from the truth", divergence, "nats")
    # Within sampling error: the likelihood ratio is below chi-square's 99.9% point for 17 degrees.
    fitted, true = (
        compute_truncated_log_likelihood(model, X, error_variance)
        for model in (outputs["mmcore"], truth)
    )
    ratio = 2 * (fitted - true)
    record_measurement(f"{job}: likelihood ratio statistic of the truth", ratio, at_most=40.8)
    assert 0 < ratio < 40.8


@pytest.mark.parametrize(
    ("n", "d", "k", "covariance_type", "batch_size"),
    [(2000, 2, 3, "full", 20), (100_000, 10, 12, "full", 500), (100_000, 20, 64, "diag", 1000)],
)
def test_stepwise_pass(time_functions, record_measurement, n, d, k, covariance_type, batch_size):
    X, _ = generate_exact_problem(n, d, k, covariance_type, separation=6)

    def fit_batches():
        model = GaussianMixture(k, covariance_type=covariance_type)
        for batch in np.split(X, n // batch_size):
            model.partial_fit(batch)
        return model

    batch_model = GaussianMixture(k, covariance_type=covariance_type)
    seconds, models = time_functions(
        {"stream": fit_batches, "batch": lambda: batch_model.fit(X)}, 1
    )
    job = f"partial_fit, {n:,} x {d}, {k} {covariance_type}, batches of {batch_size}"
    loss = models["batch"].score(X) - models["stream"].score(X)
    record_measurement(f"{job}: behind the batch fit", loss, "nats a row", at_most=0.02)
    record_measurement(f"{job}: time", 1e3 * seconds["stream"], "ms")
    assert loss < 0.05


@pytest.mark.parametrize(
    ("n", "d", "k", "covariance_type"),
    [(300, 20, 64, "diag"), (100_000, 20, 64, "diag"), (50_000, 12, 16, "full")],
)
def test_statistics_cost(time_functions, record_measurement, n, d, k, covariance_type):
    X, parameters = generate_exact_problem(n, d, k, covariance_type)
    model = GaussianMixture.from_parameters(*parameters, covariance_type=covariance_type)
    functions = {
        "update": lambda: create_mixture(parameters, 10, reg_covar=0.1).fit(X),
        "compute_statistics": lambda: model.compute_statistics(X),
        "adapt": lambda: model.adapt(X, parameters=("weights", "means", "covariances")),
    }
    seconds, outputs = time_functions(functions, 1)
    for name in "compute_statistics", "adapt":
        label = f"{name}, {n:,} x {d}, {k} {covariance_type}"
        record_measurement(label, 10 * seconds[name] / seconds["update"], "updates", at_most=1.5)
    assert_allclose(
        outputs["compute_statistics"].first_order, model.predict_proba(X).T @ X, atol=1e-6
    )
