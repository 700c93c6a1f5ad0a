"""PLDA against the joint Gaussian of all the rows, written out in full."""

import pickle

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

import mmcore
from mmcore import PLDA
from mmcore.scoring import plda_statistics

MEAN = np.array([5.0, -2.0, 0.5])
BETWEEN = np.array([[4.0, 1.5, 0.0], [1.5, 2.0, -0.5], [0.0, -0.5, 1.0]])
WITHIN = np.array([[1.0, -0.4, 0.2], [-0.4, 0.8, 0.0], [0.2, 0.0, 0.5]])
ERROR_KINDS = ["none", "scalar", "shared", "variances", "matrices"]


def draw_errors(kind, row_count, rng):
    """Return an error_covariance argument, and the same errors as one matrix for each row."""
    factors = rng.normal(size=(row_count, 3, 3)) * rng.lognormal(-0.7, 0.7, (row_count, 1, 1))
    matrices = factors @ factors.mT
    variances = matrices.diagonal(0, 1, 2)
    argument, matrices = {
        "none": (None, np.zeros((3, 3))),
        "scalar": (0.3, 0.3 * np.eye(3)),
        "shared": (matrices[:1], matrices[0]),
        "variances": (variances, variances[:, :, None] * np.eye(3)),
        "matrices": (matrices, matrices),
    }[kind]
    return argument, np.broadcast_to(matrices, (row_count, 3, 3))


def draw_rows(class_count, kind, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(class_count), rng.integers(1, 7, class_count)))
    argument, matrices = draw_errors(kind, len(labels), rng)
    noise = np.linalg.cholesky(WITHIN + matrices) @ rng.normal(size=(len(labels), 3, 1))
    X = rng.multivariate_normal(MEAN, BETWEEN, class_count)[labels] + noise[:, :, 0]
    return X, labels, argument, matrices


def get_parameters(model):
    return model.mean_, model.between_covariance_, model.within_covariance_


def compute_joint_log_density(parameters, rows, errors):
    mean, between, within = parameters
    covariance = np.kron(np.ones((len(rows),) * 2), between) + block_diag(*(within + errors))
    return multivariate_normal(np.tile(mean, len(rows)), covariance).logpdf(np.ravel(rows))


def compute_log_likelihood(parameters, X, labels, errors):
    return sum(
        compute_joint_log_density(parameters, X[labels == label], errors[labels == label])
        for label in np.unique(labels)
    )


@pytest.fixture(scope="module")
def model():
    return PLDA().fit(*draw_rows(60, "none")[:2])


@pytest.mark.parametrize("test_kind", ERROR_KINDS)
@pytest.mark.parametrize("enrollment_kind", ERROR_KINDS)
def test_scores_equal_the_joint_gaussian(model, enrollment_kind, test_kind):
    enrollment, labels, enrollment_argument, enrollment_errors = draw_rows(3, enrollment_kind, 1)
    test, _, test_argument, test_errors = draw_rows(2, test_kind, 2)
    parameters = get_parameters(model)
    for enrollment_labels, groups in (None, np.arange(len(labels))), (labels, labels):
        actual = model.score_pairs(
            enrollment,
            test,
            enrollment_error_covariance=enrollment_argument,
            test_error_covariance=test_argument,
            enrollment_labels=enrollment_labels,
        )
        assert actual.shape == (groups.max() + 1, len(test))
        for (group, index), score in np.ndenumerate(actual[:3, :3]):
            rows = np.vstack([enrollment[groups == group], test[index]])
            errors = np.vstack([enrollment_errors[groups == group], test_errors[[index]]])
            joint, enrolled, probe = (
                compute_joint_log_density(parameters, rows[part], errors[part])
                for part in np.s_[:, :-1, -1:]
            )
            assert score == pytest.approx(joint - enrolled - probe, abs=1e-9)


@pytest.mark.parametrize("kind", ERROR_KINDS)
def test_fit_maximizes_the_joint_likelihood(kind):
    X, labels, argument, errors = draw_rows(40, kind)
    model = PLDA(shrinkage=False, tol=1e-12).fit(X, labels, error_covariance=argument)
    parameters = get_parameters(model)
    maximum = compute_log_likelihood(parameters, X, labels, errors)
    assert model.converged_
    assert model.log_likelihood_history_[-1] == pytest.approx(maximum, abs=1e-6)
    assert np.diff(model.log_likelihood_history_).min() > -1e-8
    rng = np.random.default_rng(0)
    for index, parameter in enumerate(parameters):
        step = 1e-3 * rng.normal(size=parameter.shape)
        for sign in 1, -1:
            moved = list(parameters)
            moved[index] = parameter + sign * (step + step.T)
            assert compute_log_likelihood(moved, X, labels, errors) < maximum


def test_fit_removes_the_errors_from_the_within_covariance():
    X, labels, argument, _ = draw_rows(1500, "matrices")
    model = PLDA().fit(X, labels, error_covariance=argument)
    np.testing.assert_allclose(model.within_covariance_, WITHIN, atol=0.1)
    np.testing.assert_allclose(model.between_covariance_, BETWEEN, atol=0.35)
    assert np.trace(PLDA().fit(X, labels).within_covariance_) > 2 * np.trace(WITHIN)


def test_batches_do_not_change_the_fit(monkeypatch):
    X, labels, argument, _ = draw_rows(30, "matrices")
    expected = PLDA().fit(X, labels, error_covariance=argument)
    monkeypatch.setattr(plda_statistics, "MAX_BATCH_VALUES", 40)
    actual = PLDA().fit(X, labels, error_covariance=argument)
    np.testing.assert_allclose(actual.within_covariance_, expected.within_covariance_, rtol=1e-8)


def test_a_huge_error_gives_no_evidence(model):
    assert abs(model.score_pairs([MEAN + 3], [MEAN + 3], test_error_covariance=1e8)) < 1e-6


def test_n_components_sets_the_rank_and_keeps_the_total_covariance(model):
    reduced = PLDA(1).fit(*draw_rows(60, "none")[:2])
    assert np.linalg.matrix_rank(reduced.between_covariance_) == 1
    np.testing.assert_allclose(sum(get_parameters(reduced)[1:]), sum(get_parameters(model)[1:]))
    rows = draw_rows(2, "none")[0]
    dense_scores = reduced.score_pairs(rows, rows, test_error_covariance=1e-12)
    np.testing.assert_allclose(reduced.score_pairs(rows, rows), dense_scores, atol=1e-8)


def test_scores_do_not_depend_on_units_or_constant_features(model):
    X, labels, _, _ = draw_rows(60, "none")
    transformed = np.column_stack([X * [1e-6, 1, 1e6] + [0, 1e4, 0], np.full(len(X), 0.1)])
    actual = PLDA().fit(transformed, labels).score_pairs(transformed[:5], transformed[:5])
    np.testing.assert_allclose(actual, model.score_pairs(X[:5], X[:5]), rtol=0.03, atol=0.03)


def test_fewer_rows_than_features_give_moderate_scores():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(40), 3)
    X = rng.normal(size=(40, 50))[labels] + rng.normal(size=(120, 50))
    scores = PLDA().fit(X[:30], labels[:30]).score_pairs(X[30::3], X[31::3])
    assert 0 < scores.diagonal().mean() < 20
    assert -40 < scores[~np.eye(30, dtype=bool)].mean() < 0


def test_saved_pickled_and_cloned_models_score_alike(model, tmp_path):
    from sklearn.base import clone

    X, labels, _, _ = draw_rows(60, "none")
    mmcore.save(model, tmp_path / "plda.npz")
    copies = mmcore.load(tmp_path / "plda.npz"), pickle.loads(pickle.dumps(model))
    for copy in *copies, clone(model).fit(X, labels):
        np.testing.assert_array_equal(copy.score_pairs(X, X), model.score_pairs(X, X))


@pytest.mark.parametrize("name", ["within_covariance_", "between_covariance_"])
def test_load_refuses_a_negative_covariance(name, tmp_path):
    model = PLDA().fit(*draw_rows(20, "none")[:2])
    setattr(model, name, -np.eye(3))
    mmcore.save(model, tmp_path / "plda.npz")
    with pytest.raises(ValueError, match=name):
        mmcore.load(tmp_path / "plda.npz")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": [0, 0, 0, 0]}, "at least 2 classes"),
        ({"y": [0, 1, 2, 3]}, "2 rows or more"),
        ({"y": [0, 1]}, "y must have shape"),
        ({"X": [[0, 1], [np.nan, 1], [2, 3], [4, 1]]}, "X holds NaN in row 1"),
        ({"error_covariance": -1.0}, "negative"),
        ({"error_covariance": np.inf}, "infinite"),
        ({"error_covariance": np.ones((3, 2))}, "error_covariance must be"),
    ],
)
def test_fit_refuses_invalid_input(changes, message):
    arguments = {"X": [[0, 1], [1, 1], [2, 3], [4, 1]], "y": list("aabb")} | changes
    with pytest.raises(ValueError, match=message):
        PLDA().fit(**arguments)


def test_invalid_use_is_refused(model):
    with pytest.raises(mmcore.NotFittedError):
        PLDA().score_pairs([MEAN], [MEAN])
    with pytest.raises(ValueError, match="expecting 3 features"):
        model.score_pairs([MEAN], [[1, 2]])
    with pytest.raises(ValueError, match="n_components=4"):
        PLDA(4).fit(*draw_rows(5, "none")[:2])
    with pytest.warns(mmcore.ConvergenceWarning):
        PLDA(max_iter=1).fit(*draw_rows(5, "none")[:2])


def test_many_uninformative_features_keep_target_llrs_positive():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(60), 3)
    means = rng.normal(size=(160, 120)) * np.where(np.arange(120) < 5, 2, 0)
    model = PLDA().fit(rng.normal(means[labels]), labels)
    llrs = model.score_pairs(rng.normal(means[60:]), rng.normal(means[60:]))
    assert llrs.diagonal().mean() > 1 > -1 > llrs.mean()
