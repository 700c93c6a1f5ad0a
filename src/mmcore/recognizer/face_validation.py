"""Validation of a loaded `TextureEncoder` and its parameters. Each function raises ValueError."""

from dataclasses import fields

import numpy as np

from mmcore.backends.embedding import EmbeddingModel
from mmcore.backends.texture_encoder import TextureEncoder, TextureProjection
from mmcore.features.face.augmentation import FaceAugmenter
from mmcore.features.face.texture import PATCH_EXTENT, GaborFilter, GradientFilter, PoolingGrid
from mmcore.features.face.warping import MEAN_FACE_SHAPE, FaceWarper
from mmcore.serialization.validation import check_array, check_condition, check_ranges, check_types

_MAX_FILTER_COUNT = 16
_MAX_VALUE = 1e6
_SIGMA_RANGE = 0.1, 100


def validate_texture_model(encoder: TextureEncoder, model: EmbeddingModel) -> None:
    """Check the trained arrays against the encoder's filters and grid."""
    check_types(model, encoder_parameters=TextureProjection)
    n_channels = sum(item.n_channels for item in encoder.filters)
    n_cells = encoder.grid.n_rows * encoder.grid.n_columns // 2
    check_array(model.encoder_parameters, "mean", n_channels, n_cells)
    check_array(model.projection, "mean", n_channels * n_cells)


def validate_texture_encoder(encoder: TextureEncoder) -> None:
    """Check the members' types, and that each filter has a weight."""
    check_types(encoder, warper=FaceWarper, grid=PoolingGrid, augmenter=FaceAugmenter)
    check_types(encoder, filters=tuple, filter_weights=tuple, wccn_rank=int)
    check_ranges(encoder, wccn_rank=(1, 4096), wccn_shrinkage=(0, 1e3), typical_cosine=(0, 1))
    check_condition(0 < len(encoder.filters) <= _MAX_FILTER_COUNT, "filters has a bad length")
    for item, weight in zip(encoder.filters, encoder.filter_weights, strict=True):
        check_condition(isinstance(item, GaborFilter | GradientFilter), "filters has a bad type")
        check_condition(isinstance(weight, int | float) and weight > 0, "a weight is not positive")


def validate_texture_projection(projection: TextureProjection) -> None:
    """Check that the arrays agree in shape."""
    mean = check_array(projection, "mean", None, None, max_abs=_MAX_VALUE)
    check_array(projection, "channel_scales", len(mean), max_abs=_MAX_VALUE)
    basis = check_array(projection, "wccn_basis", None, mean.size, kinds="")
    is_valid = basis.dtype == np.float16 and (np.abs(basis) <= 1).all()
    check_condition(is_valid, "wccn_basis must hold float16 values from -1 to 1")


def validate_texture_filter(item: GaborFilter | GradientFilter) -> None:
    """Check the scales, and that the orientations are symmetric under mirroring."""
    check_types(item, n_orientations=int)
    check_ranges(item, n_orientations=(2, 32), contrast_sigma=_SIGMA_RANGE, contrast_floor=(0, 10))
    if isinstance(item, GaborFilter):
        check_types(item, is_signed=bool)
        check_ranges(item, wavelength=(2, 100))
    else:
        check_ranges(item, blur_sigma=_SIGMA_RANGE)
        check_condition(item.n_orientations % 2 == 0, "n_orientations must be even")


def validate_pooling_grid(grid: PoolingGrid) -> None:
    """Check that the grid has two halves, and lies inside the patch."""
    check_types(grid, n_rows=int, n_columns=int)
    extents = 0.1, PATCH_EXTENT
    check_ranges(grid, n_rows=(1, 32), n_columns=(2, 32), height=extents, width=extents)
    check_ranges(grid, exponent=(0.1, 1))
    check_condition(grid.n_columns % 2 == 0, "n_columns must be even")


def validate_face_warper(warper: FaceWarper) -> None:
    """Check the mean face's shape, and the configuration's ranges."""
    if warper.mean_face is not None:
        check_array(warper, "mean_face", *MEAN_FACE_SHAPE, max_abs=10)
    check_ranges(warper, region_sigma=(0.01, 10), match_weight=(0, 1e3), shift_std=(1e-3, 10))


def validate_face_augmenter(augmenter: FaceAugmenter) -> None:
    """Check the ranges, of which the face's size sets that of an allocation."""
    ranges = {field.name: (0.0, 2.0) for field in fields(augmenter)} | {
        "min_face_size": (1, 1024),
        "max_face_size": (augmenter.min_face_size, 1024),
        "min_jpeg_quality": (1, 79),
        "min_crop_radius": (0.1, 0.8),
    }
    check_ranges(augmenter, **ranges)
