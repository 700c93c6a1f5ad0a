"""Dense maps of a face's local texture, and their mirror-symmetric pooling on a grid.

A patch is a square of `PATCH_SIZE` pixels and `PATCH_EXTENT` box sides about an upright face.
Filter scales are in its pixels, and all other lengths are in sides of the face's box.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mmcore._lazy_import import import_on_call
from mmcore._types import Array, Floats, Indices

fft2 = import_on_call("scipy.fft", "fft2")
ifft2 = import_on_call("scipy.fft", "ifft2")

PATCH_SIZE = 96
PATCH_EXTENT = 1.4
PIXEL_SIDE = PATCH_EXTENT / PATCH_SIZE

# Keeps the ratios of a uniform patch finite.
_MIN_CONTRAST = 1e-6
_MIN_VISIBILITY = 1e-4


class TextureMaps(NamedTuple):
    """Non-negative float32 `values`, (n_channels, size, size), and each channel's mirror image."""

    values: Array
    mirrored_channels: Indices


def compute_cell_centers(count: int, extent: float = PATCH_EXTENT) -> Floats:
    """Return the centers of `count` equal cells that span `extent` about 0."""
    return ((np.arange(count, dtype=np.float64) + 0.5) / count - 0.5) * extent


@lru_cache(maxsize=64)
def create_pooling_weights(
    output_size: int, extent: float, sigma: float, input_size: int = PATCH_SIZE
) -> Array:
    """Return normalized Gaussian weights of one axis, as float32 (output_size, input_size)."""
    offsets = compute_cell_centers(input_size) - compute_cell_centers(output_size, extent)[:, None]
    exponents = -0.5 * (offsets / sigma) ** 2
    weights = np.exp(exponents - exponents.max(axis=1, keepdims=True))
    weights[weights < 1e-5] = 0  # Subnormal products are slow.
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), dtype=np.float32)


def blur_patch(patch: Array, sigma: float) -> Array:
    """Blur the last two axes by a Gaussian of `sigma` pixels."""
    weights = create_pooling_weights(PATCH_SIZE, PATCH_EXTENT, sigma * PIXEL_SIDE)
    return np.asarray(weights @ patch @ weights.T)


def _estimate_contrast(magnitudes: Array, sigma: float, floor: float) -> Array:
    """Return the local mean magnitude. The `floor` limits the gain in flat regions."""
    return np.asarray(blur_patch(magnitudes, sigma) + floor * magnitudes.mean() + _MIN_CONTRAST)


@dataclass(frozen=True)
class GradientFilter:
    """Contrast-normalized gradients in orientation bins, which pool to a HOG.

    Attributes
    ----------
    n_orientations : int
        Over 360 degrees, and even.
    blur_sigma, contrast_sigma : float
        Of the Gaussians that remove pixel noise and that measure local contrast.
    contrast_floor : float
        Added to the local contrast, as a fraction of its mean.
    """

    n_orientations: int = 12
    blur_sigma: float = 0.6
    contrast_sigma: float = 3.0
    contrast_floor: float = 0.2

    @property
    def n_channels(self) -> int:
        """The number of maps."""
        return self.n_orientations

    def compute_maps(self, patch: Array) -> TextureMaps:
        """Return one map for each orientation."""
        down, right = np.gradient(blur_patch(patch, self.blur_sigma))
        magnitudes = np.sqrt(down**2 + right**2)
        magnitudes /= _estimate_contrast(magnitudes, self.contrast_sigma, self.contrast_floor)
        count, bins = self.n_orientations, np.arange(self.n_orientations)
        centers = (bins / count).astype(np.float32)
        turns = np.arctan2(down, right) / (2 * np.pi) - centers[:, None, None]
        weights = np.maximum(1 - count * np.abs(turns - np.rint(turns)), 0)
        return TextureMaps(weights * magnitudes, (count // 2 - bins) % count)


@dataclass(frozen=True)
class GaborFilter:
    """Contrast-normalized responses of log-Gabor filters (Field, 1987) at one wavelength.

    Attributes
    ----------
    wavelength : float
    n_orientations : int
        Over 180 degrees.
    is_signed : bool
        Whether the maps hold the even responses, to bright lines and to dark lines apart. Otherwise
        they hold the magnitudes, which do not change when the light reverses an edge.
    contrast_sigma, contrast_floor : float
        As in `GradientFilter`.
    """

    wavelength: float
    n_orientations: int = 8
    is_signed: bool = False
    contrast_sigma: float = 2.5
    contrast_floor: float = 0.15

    @property
    def n_channels(self) -> int:
        """The number of maps."""
        return self.n_orientations * (1 + self.is_signed)

    def compute_maps(self, patch: Array) -> TextureMaps:
        """Return one map for each orientation, or two if `is_signed`."""
        count = self.n_orientations
        responses = ifft2(fft2(patch) * _create_transfer_functions(self.wavelength, count))
        magnitudes = np.abs(responses)
        contrast = _estimate_contrast(
            magnitudes.mean(axis=0), self.contrast_sigma, self.contrast_floor
        )
        mirrored = -np.arange(count) % count
        if not self.is_signed:
            return TextureMaps(magnitudes / contrast, mirrored)
        lines = responses.real / contrast
        return TextureMaps(np.vstack([lines, -lines]).clip(0), np.r_[mirrored, mirrored + count])


@lru_cache(maxsize=16)
def _create_transfer_functions(wavelength: float, n_orientations: int) -> Array:
    """Return one-sided filters about 1.7 octaves wide, (n_orientations, size, size)."""
    steps = np.fft.fftfreq(PATCH_SIZE)
    frequencies = steps + 1j * steps[:, None]
    spacing = np.pi / n_orientations
    angles = np.angle(frequencies / np.exp(1j * spacing * np.arange(n_orientations))[:, None, None])
    log_ratios = np.log(np.maximum(np.abs(frequencies) * wavelength, 1e-9))
    gains = np.exp(-0.5 * (log_ratios / 0.5) ** 2 - 0.5 * (angles / (0.8 * spacing)) ** 2)
    return np.asarray(gains * (gains > 1e-6), dtype=np.float32)


@dataclass(frozen=True)
class PoolingGrid:
    """Gaussian cells over the inner face, which leave out most hair and background.

    Attributes
    ----------
    n_rows, n_columns : int
        `n_columns` is even.
    height, width : float
    exponent : float
        Compresses the pooled values.
    """

    n_rows: int = 12
    n_columns: int = 10
    height: float = 1.0
    width: float = 0.84
    exponent: float = 1 / 3

    def pool_cells(self, values: Array) -> Array:
        """Average (..., size, size) to (..., n_rows, n_columns)."""
        sigma = self.width / self.n_columns / 2
        row_weights = create_pooling_weights(self.n_rows, self.height, sigma)
        column_weights = create_pooling_weights(self.n_columns, self.width, sigma)
        return np.asarray(row_weights @ values @ column_weights.T)

    def pool_maps(self, maps: TextureMaps, is_visible: Array) -> Array:
        """Return the left cells and the mirrored right cells, (2, n_channels, n_rows, n_half).

        Only the pixels where `is_visible` is 1 count.
        """
        cells = self.pool_cells(maps.values * is_visible)
        cells = (cells / (self.pool_cells(is_visible) + _MIN_VISIBILITY)) ** self.exponent
        return np.array([cells, cells[maps.mirrored_channels, :, ::-1]])[..., : self.n_columns // 2]

    def pool_visibility(self, is_visible: Array) -> Array:
        """Return the visible fraction of each cell of `pool_maps`, (2, 1, n_rows, n_half)."""
        cells = self.pool_cells(is_visible)
        return np.array([cells, cells[:, ::-1]])[:, None, :, : self.n_columns // 2]
