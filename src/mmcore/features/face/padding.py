"""Uniform padding about a picture: a margin, a letterbox, or the corners of a rotated crop."""

import numpy as np

from mmcore._lazy_import import import_on_call
from mmcore._types import Array

ConvexHull = import_on_call("scipy.spatial", "ConvexHull")
binary_dilation = import_on_call("scipy.ndimage", "binary_dilation")
distance_transform_edt = import_on_call("scipy.ndimage", "distance_transform_edt")

# In a larger image a face is seldom at the picture's edge, and the search would take long.
_MAX_PIXELS = 2**19
_MIN_PICTURE_SIDE = 16
_LEVEL_TOLERANCE = 1
# Of the outermost pixels, those that padding covers.
_MIN_BORDER_FRACTION = 0.4
# A picture fills this much of its convex hull. A person before a plain backdrop does not.
_MIN_SOLIDITY = 0.97


def find_padding(levels: Array) -> Array | None:
    """Return the mask of the padding of uint8 gray `levels`, with its blended edge, or None."""
    if levels.size > _MAX_PIXELS:
        return None
    border = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
    fill_level = int(np.bincount(border).argmax())
    if np.mean(border == fill_level) < _MIN_BORDER_FRACTION:
        return None
    differs = np.abs(levels.astype(np.int16) - fill_level) > _LEVEL_TOLERANCE
    rows = np.flatnonzero(differs.any(axis=1))
    if min(len(rows), differs.any(axis=0).sum()) < _MIN_PICTURE_SIDE:
        return None
    starts = differs[rows].argmax(axis=1)
    stops = levels.shape[1] - differs[rows, ::-1].argmax(axis=1)
    corners = np.column_stack([np.r_[starts, stops], np.r_[rows, rows + 1]])
    if (stops - starts).sum() < _MIN_SOLIDITY * ConvexHull(corners, qhull_options="QJ").volume:
        return None
    columns, is_padding = np.arange(levels.shape[1]), np.ones(levels.shape, bool)
    is_padding[rows] = (columns < starts[:, None]) | (columns >= stops[:, None])
    is_padding = binary_dilation(is_padding)
    # A uniform shape on a uniform ground is a drawing, whose edge is its content.
    return is_padding if np.unique(levels[~is_padding]).size > 1 else None


def fill_padding(levels: Array, is_padding: Array) -> Array:
    """Return `levels` with the picture's nearest pixel in the padding, so that no edge remains."""
    indices = distance_transform_edt(is_padding, return_distances=False, return_indices=True)
    return np.asarray(levels[tuple(indices)])
