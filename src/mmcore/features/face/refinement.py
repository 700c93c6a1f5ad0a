"""Cascaded regression of a face's pose, and a classifier that verifies the result."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from mmcore._lazy_import import import_on_call
from mmcore._types import Array, Floats
from mmcore.features.face.alignment import ImagePyramid, Poses

expit = import_on_call("scipy.special", "expit")

# These define the features that refinement.npz was trained on.
PATCH_SIZE = 40
CELL_COUNT = 10
DIRECTION_COUNT = 8
_CONTRAST_FLOOR = 0.003
# Bounds one update, in box sides, log scale and radians: a non-face can predict anything.
_MAX_UPDATE = 0.35


@cache
def _create_gaussian_weights(output_size: int, std: float) -> Array:
    """Return (output_size, PATCH_SIZE) weights that average over `std` pixels."""
    centers = (np.arange(output_size) + 0.5) * PATCH_SIZE / output_size - 0.5
    distances = np.abs(np.arange(PATCH_SIZE) - centers[:, None]) / std
    weights = np.exp(-0.5 * distances**2) * (distances < 4)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), dtype=np.float32)


def compute_patch_features(patches: Array) -> Array:
    """Return locally normalised gradient histograms of patches.

    Parameters
    ----------
    patches : float32 ndarray of shape (n_patches, PATCH_SIZE, PATCH_SIZE)

    Returns
    -------
    float32 ndarray of shape (n_patches, DIRECTION_COUNT * CELL_COUNT**2)
    """
    blur = _create_gaussian_weights(PATCH_SIZE, 0.7)
    down, right = np.gradient(blur @ np.sqrt(patches) @ blur.T, axis=(1, 2))
    magnitudes = np.sqrt(down**2 + right**2)
    surround = _create_gaussian_weights(PATCH_SIZE, 4.0)
    magnitudes /= surround @ magnitudes @ surround.T + _CONTRAST_FLOOR
    bins = np.arctan2(down, right) * (DIRECTION_COUNT / (2 * np.pi))
    distances = np.abs(bins[:, None] - np.arange(DIRECTION_COUNT, dtype=np.float32)[:, None, None])
    weights = np.maximum(1 - np.minimum(distances, np.abs(DIRECTION_COUNT - distances)), 0)
    pool = _create_gaussian_weights(CELL_COUNT, 2.0)
    histograms = pool @ (weights * magnitudes[:, None]) @ pool.T
    return np.asarray(np.sqrt(histograms).reshape(len(patches), DIRECTION_COUNT * CELL_COUNT**2))


def compute_pose_features(pyramid: ImagePyramid, poses: Poses, extent: float) -> Array:
    """Return the features of the square of `extent` box sides about each pose."""
    return compute_patch_features(pyramid.sample_patches(poses, extent, PATCH_SIZE))


def update_poses(poses: Poses, updates: Array) -> Poses:
    """Apply (n_poses, 4) updates: x and y in box sides along the face's axes, log scale, tilt."""
    shifts, log_ratios = (updates[:, ::2] + 1j * updates[:, 1::2]).T
    return np.column_stack([poses[:, 0] + poses[:, 1] * shifts, poses[:, 1] * np.exp(log_ratios)])


@dataclass(frozen=True, eq=False)
class PoseRegressor:
    """Linear maps from the features at a pose to its update, from coarse to fine.

    Attributes
    ----------
    extents : ndarray of shape (n_stages,)
        The side of each stage's patch, in box sides.
    coefficients : ndarray of shape (n_stages, n_features, 4)
    intercepts : ndarray of shape (n_stages, 4)
    """

    extents: Array
    coefficients: Array
    intercepts: Array

    def refine_poses(self, pyramid: ImagePyramid, poses: Poses) -> Poses:
        """Move poses of shape (n_poses, 2) on to the nearest face, if there is one."""
        for extent, coefficients, intercept in zip(
            self.extents, self.coefficients, self.intercepts, strict=True
        ):
            updates = compute_pose_features(pyramid, poses, extent) @ coefficients + intercept
            poses = update_poses(poses, updates.clip(-_MAX_UPDATE, _MAX_UPDATE))
        return poses


@dataclass(frozen=True, eq=False)
class FaceVerifier:
    """A perceptron with one hidden layer that tells aligned faces from everything else.

    Attributes
    ----------
    extent : ndarray of shape ()
        The side of its patch, in box sides.
    hidden_weights : ndarray of shape (n_features, n_hidden)
    hidden_biases, output_weights : ndarray of shape (n_hidden,)
    output_bias : ndarray of shape ()
    """

    extent: Array
    hidden_weights: Array
    hidden_biases: Array
    output_weights: Array
    output_bias: Array

    def score_poses(self, pyramid: ImagePyramid, poses: Poses) -> Floats:
        """Return a confidence in [0, 1] for each of the poses, of shape (n_poses, 2)."""
        features = compute_pose_features(pyramid, poses, float(self.extent))
        hidden = np.maximum(features @ self.hidden_weights + self.hidden_biases, 0)
        logits = hidden @ self.output_weights + self.output_bias
        return np.asarray(expit(logits.astype(np.float64)))


@cache
def load_refinement_models() -> tuple[PoseRegressor, FaceVerifier]:
    """Return the built-in models, which benchmarks/train_face_refinement.py writes."""
    resource = files("mmcore.features.face") / "refinement.npz"
    with resource.open("rb") as file, np.load(file) as arrays:
        return (
            PoseRegressor(**{name: arrays[name] for name in PoseRegressor.__dataclass_fields__}),
            FaceVerifier(**{name: arrays[name] for name in FaceVerifier.__dataclass_fields__}),
        )
