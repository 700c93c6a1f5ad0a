"""Finding the faces in an image, and cutting an aligned crop of each."""

import os
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats
from mmcore.features.face.alignment import (
    FaceAligner,
    ImagePyramid,
    Poses,
    compute_landmarks,
    estimate_pose,
)
from mmcore.features.face.proposals import propose_crop_poses, propose_poses
from mmcore.features.face.refinement import load_refinement_models
from mmcore.media.image import RgbImage, convert_to_rgb, read_rgb_image

ImageSource: TypeAlias = str | os.PathLike[str] | ArrayLike

# Files are read at no more than this many pixels a side.
MAX_IMAGE_SIDE = 2048


@dataclass(frozen=True, eq=False)
class Face:
    """A face in an upright image, in pixels from the image's top left corner.

    Attributes
    ----------
    box : tuple of float
        (left, top, right, bottom).
    landmarks : ndarray of shape (5, 2) or None
        (x, y) of the two eyes, the tip of the nose and the two corners of the mouth, each pair
        from the image's left. The default detector gives those of a mean face, fitted in position,
        scale and tilt.
    score : float
        The detector's confidence, from 0 to 1.
    """

    box: tuple[float, float, float, float]
    landmarks: Floats | None
    score: float

    @property
    def pose(self) -> Poses:
        """The centre and axis, of shape (2,), from the landmarks or else from the box."""
        if self.landmarks is not None:
            return estimate_pose(self.landmarks)
        left, top, right, bottom = self.box
        side = np.sqrt((right - left) * (bottom - top))
        return np.array([complex(left + right, top + bottom) / 2, side])

    def scale_coordinates(self, factor: float) -> Self:
        """Return this face in an image that is `factor` times as large."""
        left, top, right, bottom = (factor * coordinate for coordinate in self.box)
        landmarks = None if self.landmarks is None else factor * self.landmarks
        return type(self)((left, top, right, bottom), landmarks, self.score)


class AlignedFace(NamedTuple):
    """A face, and its upright crop as grey levels from 0 to 1 of shape (size, size)."""

    face: Face
    crop: Floats


class FaceDetector(Protocol):
    """Anything that finds faces."""

    def __call__(self, image: Array, /) -> list[Face]:
        """Return the faces, in any order, of a uint8 RGB image of shape (height, width, 3)."""


@dataclass(frozen=True)
class CascadeFaceDetector:
    """Proposes faces with a cascade, regresses the pose of each, and verifies it.

    Attributes
    ----------
    min_face_size : float
        The side of the smallest box that the cascade tries, in pixels.
    min_face_fraction, min_tilted_face_fraction : float
        The same as fractions of the geometric mean of the image's sides, for the upright pass and
        for the tilted ones. They bound the time.
    tilt_degrees : float
        The cascade also runs at this tilt to each side.
    min_score : float
        The least confidence of a face.
    crop_face_fractions : tuple of float
        The image itself is proposed as a crop, with a box of each of these fractions of its size.
    prominent_face_fraction, min_prominent_score : float
        If no face is at least this fraction of the image's size, the best candidate that is needs
        only this confidence. An image has few candidates so large, and so few false ones.
    min_partial_score : float
        The least confidence of a face that is larger than the image, which shows only part of it.
    """

    min_face_size: float = 36.0
    min_face_fraction: float = 0.05
    min_tilted_face_fraction: float = 0.09
    tilt_degrees: float = 25.0
    min_score: float = 0.98
    crop_face_fractions: tuple[float, ...] = (0.7, 0.95, 1.25, 1.6)
    prominent_face_fraction: float = 0.35
    min_prominent_score: float = 0.75
    min_partial_score: float = 0.9

    def __call__(self, image: Array, /) -> list[Face]:
        """Return the faces of a uint8 RGB image of shape (height, width, 3)."""
        pyramid = ImagePyramid(image)
        image_size = float(np.sqrt(pyramid.width * pyramid.height))
        regressor, verifier = load_refinement_models()
        poses = regressor.refine_poses(pyramid, self._propose_poses(pyramid, image_size))
        scores = verifier.score_poses(pyramid, poses)
        x, y = poses[:, 0].real, poses[:, 0].imag
        scores[(x < 0) | (x > pyramid.width) | (y < 0) | (y > pyramid.height)] = 0
        scores[(np.abs(poses[:, 1]) > image_size) & (scores < self.min_partial_score)] = 0
        is_face = scores >= self.min_score
        is_prominent = np.abs(poses[:, 1]) >= self.prominent_face_fraction * image_size
        if is_prominent.any() and not (is_face & is_prominent).any():
            best_score = scores[is_prominent].max()
            is_face |= is_prominent & (scores >= max(best_score, self.min_prominent_score))
        return [
            _create_face(pose, score, pyramid)
            for pose, score in _merge_overlapping_poses(poses[is_face], scores[is_face])
        ]

    def _propose_poses(self, pyramid: ImagePyramid, image_size: float) -> Poses:
        upright_size = max(self.min_face_size, self.min_face_fraction * image_size)
        tilted_size = max(1.5 * self.min_face_size, self.min_tilted_face_fraction * image_size)
        return np.vstack(
            [
                propose_crop_poses(pyramid, self.crop_face_fractions),
                propose_poses(pyramid, upright_size, 0),
                propose_poses(pyramid, tilted_size, self.tilt_degrees),
                propose_poses(pyramid, tilted_size, -self.tilt_degrees),
            ]
        )


def _merge_overlapping_poses(poses: Poses, scores: Floats) -> list[tuple[Poses, float]]:
    """Suppress all but the best of overlapping poses, and average those that agree with it."""
    merged = []
    while len(poses):
        best = poses[scores.argmax()]
        agrees = np.abs(poses - best).max(axis=1) < 0.12 * abs(best[1])
        merged.append((poses[agrees].mean(axis=0), float(scores.max())))
        sides = np.maximum(np.abs(poses[:, 1]), abs(best[1]))
        is_separate = np.abs(poses[:, 0] - best[0]) > 0.55 * sides
        poses, scores = poses[is_separate], scores[is_separate]
    return merged


def _create_face(pose: Poses, score: float, pyramid: ImagePyramid) -> Face:
    corners = [pose[0].real, pose[0].imag] + abs(pose[1]) * np.array([[-0.5], [0.5]])
    left, top, right, bottom = corners.clip(0, [pyramid.width, pyramid.height]).ravel().tolist()
    return Face((left, top, right, bottom), compute_landmarks(pose), score)


def load_rgb_image(image: ImageSource) -> RgbImage:
    """Return a file, reduced to at most `MAX_IMAGE_SIDE`, or an array, as uint8 RGB."""
    if isinstance(image, str | os.PathLike):
        return read_rgb_image(image, max_side=MAX_IMAGE_SIDE)
    return RgbImage(convert_to_rgb(image), 1.0)


def detect_faces(image: ImageSource, *, detector: FaceDetector | None = None) -> list[Face]:
    """Find the faces in a photograph or a crop.

    Parameters
    ----------
    image : path, or array-like of shape (height, width) or (height, width, 3)
        An array holds unsigned integers, or levels from 0 to 1.
    detector : callable, optional
        Maps a uint8 RGB image to a list of `Face`. The default needs no download.

    Returns
    -------
    list of Face
        Largest first, in the pixels of the upright image at its full size.
    """
    return [aligned.face for aligned in extract_faces(image, detector=detector)]


def extract_faces(
    image: ImageSource, *, detector: FaceDetector | None = None, aligner: FaceAligner | None = None
) -> list[AlignedFace]:
    """Find the faces in a photograph or a crop, and cut an aligned grey crop of each.

    Parameters
    ----------
    image, detector
        As in `detect_faces`.
    aligner : FaceAligner, optional
        The geometry of the crops.

    Returns
    -------
    list of AlignedFace
        Largest first. It is empty if the image shows no face.
    """
    pixels, scale = load_rgb_image(image)
    faces = (detector or CascadeFaceDetector())(pixels)
    pyramid, aligner = ImagePyramid(pixels), aligner or FaceAligner()
    return [
        AlignedFace(face.scale_coordinates(1 / scale), aligner.crop_face(pyramid, face.pose))
        for face in sorted(faces, key=lambda face: -abs(face.pose[1]))
    ]
