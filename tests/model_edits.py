"""Single edits of a model file's tree and arrays, loaded as if the checksum had been updated."""

import json
import re
from unittest import mock

import numpy as np

from mmcore.serialization import models

REPLACEMENTS = [
    None,
    "x",
    -1,
    0,
    1,
    3,
    0.5,
    10**12,
    1e308,
    np.nan,
    [],
    [1],
    {"tuple": []},
    {"array": 0},
]


def generate_edited_trees(tree):
    """Yield copies of a JSON tree, each with one entry removed or replaced."""
    if isinstance(tree, list) and tree:
        yield tree[1:]
        yield from (
            [edited, *tree[1:]] for edited in [*REPLACEMENTS, *generate_edited_trees(tree[0])]
        )
    elif isinstance(tree, dict):
        for key, member in tree.items():
            yield {other: tree[other] for other in tree if other != key}
            values = [] if key in ("class", "arguments", "state") else REPLACEMENTS
            yield from (
                tree | {key: edited} for edited in [*values, *generate_edited_trees(member)]
            )


def generate_edited_arrays(array):
    """Yield an array in other shapes, types and orders, and with other values."""
    yield from (array[None], array.ravel(), array.T, np.asfortranarray(array), np.array(1.0))
    for axis, length in enumerate(array.shape):
        for indices in range(0), range(min(length, 1)), range(length - 1), [*range(length)] * 2:
            yield array.take(indices, axis)
    if array.dtype.kind != "U":
        yield from (array.astype(kind) for kind in ("f2", "f4", "g", "c16", "i1", "u8", "?", "U3"))
        yield from (-1 * array, 0 * array, array + np.int64(10**12), array * np.nan)
        yield from (array * scale for scale in (1e-300, 1e-20, 1e20, 1e300))


def generate_edits(tree, arrays):
    """Yield a (tree, arrays) pair for each edit of the tree or of an array that it refers to."""
    yield from ((edited, arrays) for edited in generate_edited_trees(tree))
    for index in map(int, re.findall(r'"array": (\d+)', json.dumps(tree, default=str))):
        for edited in generate_edited_arrays(arrays[index]):
            yield tree, [*arrays[:index], edited, *arrays[index + 1 :]]


def load_edits(tree, arrays):
    """Yield each edited model that loads, and check that the others are rejected as malformed."""
    edit_count, errors, read_archive = 0, [], models.read_archive
    for edit in generate_edits(tree, arrays):
        edit_count += 1

        def read_edit(path, edit=edit):  # A migration reads the shipped backgrounds.
            return edit if path == "edited" else read_archive(path)

        try:
            with mock.patch.object(models, "read_archive", read_edit):
                model = models.load("edited")
        except ValueError as error:
            errors.append(str(error))
        else:
            yield model
    assert len(errors) > edit_count / 4
    assert all(error.startswith("edited: the model file is malformed (") for error in errors)
