import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition
from sklearn.utils.estimator_checks import check_estimator

from mmcore import load, save
from mmcore.pca import PCA

ATTRIBUTES = [
    "mean_",
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "noise_variance_",
]


def generate_decaying_spectrum(n_samples, n_features):
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(n_features, n_features)))
    return rng.normal(size=(n_samples, n_features)) / np.arange(1, n_features + 1) @ rotation


def generate_with_spectrum(singular_values, n_samples, n_features):
    rng = np.random.default_rng(1)
    scores = rng.normal(size=(n_samples, len(singular_values)))
    left, _ = np.linalg.qr(scores - scores.mean(axis=0))
    right, _ = np.linalg.qr(rng.normal(size=(n_features, len(singular_values))))
    return left * singular_values @ right.T


@pytest.mark.parametrize("shape", [(200, 7), (30, 90), (40, 40), (1500, 130), (9, 1), (2, 5)])
@pytest.mark.parametrize("n_components", [1, 0.5, 0.95, 0.999])
def test_matches_scikit_learn(shape, n_components):
    X = generate_decaying_spectrum(*shape) + 3
    model = PCA(n_components).fit(X)
    reference = decomposition.PCA(n_components, svd_solver="full").fit(X)
    assert model.n_components_ == reference.n_components_
    for name in ATTRIBUTES:
        assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-9, err_msg=name)
    scores = model.transform(X)
    assert_allclose(scores, reference.transform(X), atol=1e-9)
    assert_allclose(model.inverse_transform(scores), reference.inverse_transform(scores), atol=1e-9)
    assert_array_equal(model.get_feature_names_out(), reference.get_feature_names_out())


@pytest.mark.parametrize(
    ("energy", "squared", "count"),
    [(0.5, False, 1), (0.75, False, 2), (0.9, False, 4), (0.9, True, 2), (0.95, True, 3)],
)
def test_retains_the_fewest_components_that_explain_the_energy(energy, squared, count):
    X = generate_with_spectrum(np.sqrt([4, 2, 1, 1]), 20, 6)
    assert PCA(energy=energy, squared=squared).fit(X).n_components_ == count


@pytest.mark.parametrize("shape", [(50, 8), (8, 50)])
def test_small_singular_values_are_accurate(shape):
    spectrum = [1, 1e-3, 1e-6, 1e-9]
    model = PCA(energy=1).fit(generate_with_spectrum(spectrum, *shape))
    assert_allclose(model.singular_values_, spectrum, rtol=1e-6)
    assert_allclose(model.components_ @ model.components_.T, np.eye(4), atol=1e-12)


@pytest.mark.parametrize("count", [3, 30])
def test_repeated_eigenvalues_have_orthonormal_components(count):
    model = PCA(count).fit(np.eye(100))
    assert_allclose(model.components_ @ model.components_.T, np.eye(count), atol=1e-12)
    assert_allclose(model.transform(np.eye(100)).var(axis=0, ddof=1), 1 / 99)


def test_rank_is_at_most_n_samples_minus_one_and_signs_are_deterministic():
    images = np.random.default_rng(0).random((5, 100))
    components = PCA(energy=1).fit(images).components_
    assert components.shape == (4, 100)
    assert_array_equal(components.max(axis=1), np.abs(components).max(axis=1))
    assert_allclose(PCA(energy=1).fit(-images[::-1]).components_, components, atol=1e-12)
    with pytest.warns(UserWarning, match="only 4 components"):
        assert PCA(5).fit(images).n_components_ == 4


def test_first_tied_entry_determines_the_sign():
    for seed in range(20):
        x = np.random.default_rng(seed).normal(size=9)
        assert_allclose(PCA().fit(np.c_[x, -x]).components_, [[0.5**0.5, -(0.5**0.5)]])


@pytest.mark.parametrize("shape", [(3000, 6), (10, 40)])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 20_000), (np.float64, 1e9)])
def test_fit_is_translation_invariant(shape, dtype, offset):
    X = (np.random.default_rng(0).normal(size=shape) + offset).astype(dtype)
    shifted_back = X.astype(np.float64) - offset
    offset_model, centered_model = PCA().fit(X), PCA().fit(shifted_back)
    assert_allclose(
        offset_model.explained_variance_, centered_model.explained_variance_, rtol=1e-10
    )
    assert_allclose(offset_model.components_, centered_model.components_, atol=1e-9)
    assert_allclose(offset_model.transform(X), centered_model.transform(shifted_back), atol=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e-60, 1e-5, 1e5, 1e60, 1e150])
def test_fit_is_scale_equivariant(scale):
    X = generate_decaying_spectrum(60, 50)
    scaled, unscaled = PCA(squared=True).fit(X * scale), PCA(squared=True).fit(X)
    assert_allclose(scaled.components_, unscaled.components_, atol=1e-10)
    assert_allclose(scaled.singular_values_, unscaled.singular_values_ * scale)


def test_constant_data_gives_one_zero_variance_component():
    model = PCA().fit(np.full((7, 3), 0.1))
    assert_array_equal(model.explained_variance_ratio_, [0])
    assert_array_equal(model.transform(np.full((1, 3), 0.1)), [[0]])


def test_fit_is_independent_of_memory_layout_and_input_is_unmodified():
    X = np.random.default_rng(0).integers(0, 255, (30, 8)).astype(float)
    expected = PCA().fit_transform(X)
    strided = X.repeat(2, axis=1)[:, ::2]
    for variant in (np.asfortranarray(X), strided, X.astype(">f4"), X.astype(np.uint8), X.tolist()):
        assert_allclose(PCA().fit_transform(variant), expected, atol=1e-10)
        assert_array_equal(variant, X)


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (PCA(), [[1, 2]], "at least 2 samples"),
        (PCA(), [[1, 2], [3, np.nan]], "NaN in row 1"),
        (PCA(), [[1e308], [-1e308]], "too large"),
        (PCA(4), np.eye(3), "at most 2"),
        (PCA(0), np.eye(3), "n_components"),
        (PCA(1.5), np.eye(3), "n_components"),
        (PCA(energy=95), np.eye(3), "energy"),
    ],
)
def test_invalid_input_raises_descriptive_errors(model, X, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X)


def test_non_finite_value_is_rejected_in_a_feature_with_zero_loading():
    model = PCA().fit([[0, 0], [1, 0], [2, 0]])
    with pytest.raises(ValueError, match="infinite value in row 0"):
        model.transform([[1, np.inf]])


@pytest.mark.filterwarnings("ignore:.*does not inherit from")
def test_passes_scikit_learn_estimator_checks():
    check_estimator(PCA(), on_skip=None)


def test_assigned_attributes_match_save_and_load(tmp_path):
    X = generate_decaying_spectrum(30, 4)
    model = PCA(3).fit(X)
    model.n_components_, model.components_ = 2, [[0, 1, 0, 0], [1, 0, 0, 0]]
    model.mean_[:] = 1
    save(model, tmp_path / "model.npz")
    assert_array_equal(model.transform(X), X[:, [1, 0]] - 1)
    assert_array_equal(load(tmp_path / "model.npz").transform(X), model.transform(X))


@pytest.mark.parametrize("method", ["transform", "inverse_transform"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mean_", np.zeros(1)),
        ("mean_", [0, np.inf]),
        ("components_", np.ones((1, 2))),
        ("components_", [[1, 0], [0, np.nan]]),
        ("n_components_", 1),
        ("n_features_in_", 60),
    ],
)
def test_inconsistent_attribute_is_rejected(method, name, value):
    X = generate_decaying_spectrum(30, 2)
    model = PCA(2).fit(X)
    setattr(model, name, value)
    with pytest.raises(ValueError, match=name):
        getattr(model, method)(X)


def test_whiten_matches_sklearn_and_is_inverted():
    from sklearn import decomposition

    X = np.random.default_rng(0).normal(size=(50, 4)) * [5, 3, 2, 1]
    model = PCA(4, whiten=True).fit(X)
    expected = decomposition.PCA(4, whiten=True).fit_transform(X)
    np.testing.assert_allclose(model.transform(X), expected, atol=1e-10)
    np.testing.assert_allclose(model.inverse_transform(expected), X, atol=1e-10)


def test_whiten_does_not_amplify_rounding_error():
    X = np.random.default_rng(0).normal(size=(50, 1)) * [1, 2]
    np.testing.assert_allclose(
        PCA(2, whiten=True).fit_transform(X).std(axis=0, ddof=1), [1, 0], atol=1e-12
    )


@pytest.mark.parametrize(
    "name",
    [
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_set_output_transform_polars",
    ],
)
def test_set_output_passes_the_sklearn_checks(name):
    from sklearn.utils import estimator_checks

    getattr(estimator_checks, name)("PCA", PCA())


def test_set_output_survives_cloning_in_a_pipeline():
    from sklearn.base import clone
    from sklearn.pipeline import make_pipeline

    pipeline = clone(make_pipeline(PCA(1)).set_output(transform="pandas"))
    assert list(pipeline.fit_transform(np.eye(3)).columns) == ["pca0"]
    with pytest.raises(ValueError, match="transform must be one of"):
        PCA().set_output(transform="numpy")
