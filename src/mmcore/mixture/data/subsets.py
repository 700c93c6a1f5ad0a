"""Subsets of the rows of a dataset that may be chunked."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.mixture.data.dataset import Dataset


def take_rows(dataset: Dataset, row_indices: Indices, weights: Floats | None) -> Dataset:
    """Return a validated, in-memory copy of the rows at ascending indices, with new weights."""
    chunks = dataset.map_reduce(partial(_take_chunk_rows, row_indices))
    arrays: dict[str, Array] = {}
    for name in ("values", "errors", "projection"):
        if (original := getattr(dataset, name)) is not None:
            parts = [chunk[name] for chunk in chunks]
            is_shared = len(original) < len(dataset)
            arrays[name] = np.concatenate(parts[:1] if is_shared else parts, dtype=np.float64)
    errors, projection = arrays.get("errors"), arrays.get("projection")
    subset = Dataset(arrays["values"], errors, projection, weights, dataset.n_threads)
    return subset.validate_values()


def exclude_rows(dataset: Dataset, row_indices: Indices) -> Dataset:
    """Return a validated dataset in which the given rows have zero weight."""
    mask = np.ones(len(dataset), np.float32)
    mask[row_indices] = 0
    weights = mask if dataset.weights is None else dataset.weights * mask
    return replace(dataset, weights=weights, cached_summary=None).validate_values()


def iterate_batches(chunk: Dataset, batch_rows: int) -> Iterator[Dataset]:
    """Yield views of consecutive rows of an in-memory dataset."""
    if len(chunk) <= batch_rows:
        yield chunk
        return
    for start in range(0, len(chunk), batch_rows):
        arrays = chunk._index_arrays(slice(start, start + batch_rows))
        yield replace(chunk, row_offset=chunk.row_offset + start, **arrays)


def _take_chunk_rows(row_indices: Indices, chunk: Dataset) -> list[dict[str, Array]]:
    first, stop = row_indices.searchsorted([chunk.row_offset, chunk.row_offset + len(chunk)])
    if first == stop:
        return []
    return [chunk._index_arrays(row_indices[first:stop] - chunk.row_offset)]
