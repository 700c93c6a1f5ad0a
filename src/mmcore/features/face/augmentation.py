"""Random changes of a face's pose, lighting, camera and cropping, for training a background."""

from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image, ImageFilter

from mmcore._types import Array, Floats
from mmcore.features.face.alignment import ImagePyramid, Poses, compute_landmarks
from mmcore.features.face.detection import Face

# The side of an augmented image, in sides of the face's box.
_CANVAS_EXTENT = 1.6
_MIN_CANVAS_SIDE = 8


def compute_face_depths(points: Poses) -> Floats:
    """Return a generic head's height above its eyes at `points` of the mean face, in box sides."""
    x, y = points.real, points.imag
    head = 0.45 * np.exp(-((x / 0.5) ** 2) - (y / 0.85) ** 4) - 0.39
    nose = 0.11 * np.exp(-((x / 0.08) ** 2) - ((y - 0.08) / np.where(y < 0.08, 0.17, 0.07)) ** 2)
    return np.asarray(head + nose)


def _draw_smooth_field(side: int, rng: np.random.Generator) -> Array:
    """Return (side, side) values of about unit variance, which change over a quarter of a face."""
    knots = Image.fromarray(rng.standard_normal((7, 7), np.float32))
    return np.asarray(knots.resize((side, side), Image.Resampling.BICUBIC))


@dataclass(frozen=True)
class FaceAugmenter:
    """The ranges of the changes. Lengths are in sides of the face's box.

    Attributes
    ----------
    rotation_std : float
        Of the head's yaw and pitch, in radians.
    perspective_std : float
        Of the change in the reciprocal of the camera's distance.
    aspect_std, expression_std : float
        Of a vertical stretch, and of a smooth random displacement.
    misalignment_std : float
        Of the reported pose's position, log scale and tilt.
    shading_std, gamma_std : float
        Of the log gain per unit of surface slope, and of the log of the tone curve's exponent.
    min_face_size, max_face_size : float
        The box's side in pixels is log-uniform in this range, and at most the original's.
    max_blur_sigma : float
    max_noise_ratio : float
        The noise's standard deviation over the face's.
    min_jpeg_quality : int
    min_crop_radius : float
        The least distance from the face's center to an edge of a cropped image.
    degradation_probability : float
        Of each of blur, sharpening, noise, JPEG compression and cropping.
    """

    rotation_std: float = 0.22
    perspective_std: float = 0.4
    aspect_std: float = 0.04
    expression_std: float = 0.01
    misalignment_std: float = 0.015
    shading_std: float = 0.3
    gamma_std: float = 0.25
    min_face_size: float = 36.0
    max_face_size: float = 128.0
    max_blur_sigma: float = 0.02
    max_noise_ratio: float = 0.4
    min_jpeg_quality: int = 15
    min_crop_radius: float = 0.33
    degradation_probability: float = 0.25

    def augment_face(
        self, image: Array, face: Face, rng: np.random.Generator
    ) -> tuple[Array, Face]:
        """Return a new uint8 RGB image, which is gray, of `face` in `image`, and its `Face`."""
        log_size = rng.uniform(np.log(self.min_face_size), np.log(self.max_face_size))
        face_size = min(np.exp(log_size), abs(face.pose[1]))
        side = max(round(_CANVAS_EXTENT * face_size), _MIN_CANVAS_SIDE)
        steps = ((np.arange(side) + 0.5) / side - 0.5) * _CANVAS_EXTENT
        points = steps + 1j * steps[:, None]
        depths = compute_face_depths(points)
        rotation = complex(*rng.normal(0, self.rotation_std, 2))
        # A near camera enlarges the nose, and narrows the sides of the head.
        displacements = depths * (rotation + rng.normal(0, self.perspective_std) * points)
        displacements += 1j * points.imag * rng.normal(0, self.aspect_std)
        for direction in 1, 1j:
            displacements += direction * self.expression_std * _draw_smooth_field(side, rng)
        sources = face.pose[0] + face.pose[1] * (points - displacements)
        levels = ImagePyramid(image).sample_grids(sources[None], "reflect")[0]
        pixels = self._degrade_levels(self._relight_levels(levels, depths, rng), face_size, rng)

        # Only what the original shows is kept, so a tight crop stays one.
        axis = side / _CANVAS_EXTENT
        corners = np.array([[0, 0], image.shape[1::-1]]) - [face.pose[0].real, face.pose[0].imag]
        radii = np.abs(corners / abs(face.pose[1])).clip(self.min_crop_radius, _CANVAS_EXTENT / 2)
        if rng.random() < self.degradation_probability:
            radii = np.minimum(radii, self.min_crop_radius * rng.uniform(1, 2, (2, 2)))
        (left, top), (right, bottom) = np.rint(side / 2 + axis * radii * [[-1], [1]]).astype(int)
        shift, log_ratio = rng.normal(0, self.misalignment_std, (2, 2)) @ np.array([1, 1j])
        center = complex(side / 2 - left, side / 2 - top) + axis * shift
        x, y, radius = center.real, center.imag, axis / 2
        landmarks = compute_landmarks(np.array([center, axis * np.exp(2 * log_ratio)]))
        return (
            np.repeat(pixels[top:bottom, left:right, None], 3, axis=2),
            Face((x - radius, y - radius, x + radius, y + radius), landmarks, face.score),
        )

    def _relight_levels(self, levels: Array, depths: Floats, rng: np.random.Generator) -> Floats:
        slopes = np.tanh(np.gradient(depths, _CANVAS_EXTENT / len(depths)))
        gains = np.exp(np.tensordot(rng.normal(0, self.shading_std, 2), slopes, 1))
        gains *= np.exp(self.shading_std * np.tanh(_draw_smooth_field(len(depths), rng)))
        exposed = (levels * gains * rng.uniform(0.5, 1.1)).clip(0, 1)
        return np.asarray(exposed ** np.exp(rng.normal(0, self.gamma_std)))

    def _degrade_levels(self, levels: Floats, face_size: float, rng: np.random.Generator) -> Array:
        is_blurred, is_sharpened, is_noisy, is_compressed = (
            rng.random(4) < self.degradation_probability
        )
        blur_sigma = is_blurred * rng.uniform(0, self.max_blur_sigma) * face_size
        image = Image.fromarray(np.rint(255 * levels).astype(np.uint8))
        image = image.filter(ImageFilter.GaussianBlur(float(blur_sigma)))
        percent = int(is_sharpened * rng.uniform(50, 200))
        pixels = np.asarray(image.filter(ImageFilter.UnsharpMask(1, percent, 0)))
        noise_std = is_noisy * rng.uniform(0, self.max_noise_ratio) * pixels.std()
        pixels = np.rint(rng.normal(pixels, noise_std)).clip(0, 255).astype(np.uint8)
        if not is_compressed:
            return pixels
        buffer = BytesIO()
        quality = int(rng.integers(self.min_jpeg_quality, 80))
        Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
        return np.asarray(Image.open(buffer))
