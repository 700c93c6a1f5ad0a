"""Histogram of oriented gradients (HOG) descriptors of face crops."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from mmcore._types import Array, Floats

# A fraction of the mean gradient magnitude. It limits the amplification of noise in flat regions.
_CONTRAST_FLOOR = 0.1
# An image is blank if its minimum is at least this fraction of its maximum.
_BLANK_RATIO = 0.999


def resize(image: Floats, shape: tuple[int, int]) -> Floats:
    """Resample a gray image to `shape`, (height, width), with antialiasing."""
    if image.shape == shape:
        return image
    pil_image = Image.fromarray(np.ascontiguousarray(image, dtype=np.float32))
    return np.asarray(pil_image.resize(shape[::-1], Image.Resampling.BILINEAR), dtype=np.float64)


def is_blank(image: Floats) -> bool:
    """Return whether a gray image is uniform."""
    return bool(image.min() >= _BLANK_RATIO * image.max())


@dataclass(frozen=True)
class HogDescriptor:
    """Contrast-normalized orientation histograms on a grid, averaged with their mirror image.

    Lengths are fractions of the image's side.

    Attributes
    ----------
    image_size : int
        The side, in pixels, of the square to which every image is resized.
    n_cells, n_orientations : int
        The cells along a side of the grid, and the bins over 360 degrees. Both are even.
    grid_extent : float
        The side of the grid. The margin holds mostly hair and background.
    blur_sigma, contrast_sigma : float
        The standard deviations of the Gaussians that remove pixel noise and that measure local
        contrast.
    shift_step, scale_step : float
        The steps by which the grid is translated and scaled for augmentation.
    """

    image_size: int = 64
    n_cells: int = 10
    n_orientations: int = 8
    grid_extent: float = 0.9
    blur_sigma: float = 0.0125
    contrast_sigma: float = 0.05
    shift_step: float = 0.055
    scale_step: float = 0.08

    @property
    def n_features(self) -> int:
        """The length of a descriptor."""
        return self.n_orientations * self.n_cells**2 // 2

    def compute_augmented_descriptors(self, image: Floats) -> Array:
        """Compute the descriptor under 27 transforms of the grid.

        Parameters
        ----------
        image : ndarray of shape (height, width)
            The gray levels of a face crop that is not blank.

        Returns
        -------
        float32 ndarray of shape (27, n_features)
            Unit vectors: for the centered grid, two scaled, and 24 shifted by up to three steps.
        """
        orientation_maps = self._compute_orientation_maps(image)
        cell_centers = _compute_bin_centers(self.n_cells) * self.grid_extent
        sigma = self.grid_extent / self.n_cells / 2
        # Each is an offset, as x + iy, and a scale.
        transforms = [(0j, scale) for scale in (1, 1 + self.scale_step, 1 - self.scale_step)]
        for radius in 1, 2, 3:
            transforms += [
                (radius * self.shift_step * 1j ** (step / radius), 1) for step in range(4 * radius)
            ]
        histograms = np.sqrt(
            [
                self._compute_gaussian_weights(cell_centers * scale + offset.imag, sigma * scale)
                @ orientation_maps
                @ self._compute_gaussian_weights(
                    cell_centers * scale + offset.real, sigma * scale
                ).T
                for offset, scale in transforms
            ]
        )
        n_bins = self.n_orientations
        mirrored_bins = (n_bins // 2 - np.arange(n_bins)) % n_bins
        symmetric = histograms + histograms[:, mirrored_bins, :, ::-1]
        left_halves = symmetric[..., : self.n_cells // 2].reshape(len(histograms), -1)
        return normalize_length(left_halves).astype(np.float32)

    def _compute_orientation_maps(self, image: Floats) -> Floats:
        """Interpolate each pixel's contrast-normalized gradient between two orientation bins."""
        compressed = np.sqrt(resize(image, (self.image_size, self.image_size)))
        gradient_y, gradient_x = np.gradient(self._blur_image(compressed, self.blur_sigma))
        magnitude = np.hypot(gradient_y, gradient_x)
        contrast = self._blur_image(magnitude, self.contrast_sigma)
        contrast += _CONTRAST_FLOOR * magnitude.mean()
        orientation = np.arctan2(gradient_y, gradient_x) / (2 * np.pi)  # In turns.
        offsets = orientation - np.arange(self.n_orientations)[:, None, None] / self.n_orientations
        bin_weights = np.maximum(1 - self.n_orientations * np.abs(offsets - np.rint(offsets)), 0)
        return np.asarray(bin_weights * magnitude / np.maximum(contrast, np.finfo(float).tiny))

    def _blur_image(self, image: Floats, sigma: float) -> Floats:
        weights = self._compute_gaussian_weights(_compute_bin_centers(self.image_size), sigma)
        return weights @ image @ weights.T

    def _compute_gaussian_weights(self, centers: Floats, sigma: float) -> Floats:
        """Return normalized weights over the pixels of one axis, (n_centers, image_size)."""
        pixel_centers = _compute_bin_centers(self.image_size)
        weights = np.exp(-0.5 * ((pixel_centers - centers[:, None]) / sigma) ** 2)
        weights[weights < 1e-12] = 0  # Subnormal products are slow.
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def normalize_length(vectors: Floats) -> Floats:
    """Scale the vectors along the last axis to unit norm. Zero vectors stay zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, np.finfo(float).tiny))


def _compute_bin_centers(n_bins: int) -> Floats:
    """Return the centers of `n_bins` equal bins from -0.5 to 0.5."""
    return (np.arange(n_bins, dtype=np.float64) + 0.5) / n_bins - 0.5
