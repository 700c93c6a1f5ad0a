"""Readers of MATLAB feature files in the format of the GMMUL toolbox."""

from pathlib import Path

import numpy as np

from mmcore._types import Floats
from mmcore.mixture.data.dataset import Dataset


def read_mat_features(path: Path) -> Floats:
    """Read the variable ``mfcc``, coefficients by frames, as (n_frames, n_coefficients)."""
    (features,) = _read_variables(path, ["mfcc"])
    return _transpose_to_frames(path, features)


def read_uncertain_mat_features(path: Path) -> tuple[Floats, Floats]:
    """Read the variables ``mfcc`` and ``mfcc_covar``, whose last axis is time.

    Returns
    -------
    features : ndarray of shape (n_frames, n_coefficients)
    covariances : ndarray of shape (n_frames, n_coefficients, n_coefficients)
    """
    stored_features, covariances = _read_variables(path, ["mfcc", "mfcc_covar"])
    features = _transpose_to_frames(path, stored_features)
    expected_shape = (len(stored_features), *stored_features.shape)
    if covariances.shape != expected_shape:
        raise ValueError(
            f"{path}: mfcc_covar has shape {covariances.shape}, but mfcc of shape "
            f"{stored_features.shape} needs {expected_shape}"
        )
    covariances = np.moveaxis(np.atleast_3d(covariances), -1, 0)
    try:
        Dataset(features, covariances).validate_values()
    except ValueError as error:
        raise ValueError(f"{path}: mfcc_covar is not a valid covariance: {error}") from None
    return features, covariances


def _transpose_to_frames(path: Path, stored_features: Floats) -> Floats:
    """Move time to the first axis, restoring it if pymatreader squeezed a single frame."""
    if stored_features.ndim not in (1, 2) or not stored_features.size:
        raise ValueError(
            f"{path}: mfcc must be coefficients by frames, got shape {stored_features.shape}"
        )
    return np.atleast_2d(stored_features.T)


def _read_variables(path: Path, names: list[str]) -> list[Floats]:
    """Read arrays of finite real numbers from a MAT file of any version."""
    try:
        from pymatreader import read_mat
    except ImportError:
        raise OSError(f"{path}: MAT files need pymatreader: pip install pymatreader") from None
    try:
        variables = read_mat(path, variable_names=names)
    # The parsers raise many different exception types for a corrupt file.
    except Exception as error:
        raise ValueError(f"{path}: cannot read the MAT file: {error}") from error
    arrays = []
    for name in names:
        if name not in variables:
            raise ValueError(f"{path}: there is no variable named {name}")
        values = variables[name]
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiu":
            raise ValueError(f"{path}: {name} must be an array of real numbers")
        if not np.isfinite(values).all():
            raise ValueError(f"{path}: {name} contains NaN or infinity")
        arrays.append(values.astype(np.float64, copy=False))
    return arrays
