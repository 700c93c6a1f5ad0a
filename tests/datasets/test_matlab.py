import numpy as np
import pytest
from mat_files import write_mat

from mmcore.datasets.matlab import read_mat_features, read_uncertain_mat_features

parametrize_mat_versions = pytest.mark.parametrize("version", ["5", "7.3"])


def generate_features(n_frames):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(n_frames, 20, 20))
    return rng.normal(size=(n_frames, 20)), factors @ factors.mT


@parametrize_mat_versions
@pytest.mark.parametrize("n_frames", [1, 7, 20])
def test_time_axis_is_moved_first(tmp_path, version, n_frames):
    features, covariances = generate_features(n_frames)
    path = tmp_path / "s1_a_mfcc.mat"
    write_mat(path, version, mfcc=features.T, mfcc_covar=covariances.transpose(1, 2, 0))
    np.testing.assert_array_equal(read_mat_features(path), features, strict=True)
    for actual, expected in zip(
        read_uncertain_mat_features(path), (features, covariances), strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


@parametrize_mat_versions
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"mfcc": np.ones((20, 3))}, "no variable named mfcc_covar"),
        ({"mfcc_covar": np.ones((20, 20, 3))}, "no variable named mfcc$"),
        ({"mfcc": np.ones((20, 3)), "mfcc_covar": np.ones((20, 20, 4))}, r"needs \(20, 20, 3\)"),
        ({"mfcc": np.ones((20, 20)), "mfcc_covar": np.ones((20, 20))}, r"needs \(20, 20, 20\)"),
        ({"mfcc": np.ones((2, 2, 2)), "mfcc_covar": np.ones((2, 2))}, "coefficients by frames"),
        ({"mfcc": np.full((2, 3), np.nan), "mfcc_covar": np.ones((2, 2, 3))}, "NaN"),
    ],
)
def test_invalid_variable_error_names_the_file(tmp_path, version, variables, message):
    write_mat(tmp_path / "bad.mat", version, **variables)
    with pytest.raises(ValueError, match=f"bad.mat: .*{message}"):
        read_uncertain_mat_features(tmp_path / "bad.mat")


@parametrize_mat_versions
@pytest.mark.parametrize("n_bytes", [0, 50, 1000])
def test_truncated_file_error_names_the_file(tmp_path, version, n_bytes):
    path = tmp_path / "truncated.mat"
    write_mat(path, version, mfcc=generate_features(30)[0].T)
    path.write_bytes(path.read_bytes()[:n_bytes])
    with pytest.raises(ValueError, match=r"truncated\.mat: cannot read"):
        read_mat_features(path)


def test_matlab_written_files_are_parsed_and_raise_for_missing_mfcc(data):
    paths = list((data / "formats/mat").iterdir())
    assert paths
    for path in paths:
        with pytest.raises(ValueError, match=f"{path.name}: there is no variable named mfcc"):
            read_mat_features(path)
