"""A dataset in Dask arrays. Each chunk is a task on the active scheduler."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, TypeVar
from uuid import uuid4

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.delayed import delayed

from mmcore._types import Array
from mmcore._validation import as_numeric_array
from mmcore.mixture.data.dataset import ARRAY_FIELDS, Dataset, OutputSpec

T = TypeVar("T")
FAN_IN = 8  # of the tree reduction, which keeps one worker from receiving every partial result


@dataclass(frozen=True)
class DaskDataset(Dataset):
    """A dataset in which at least one array is a Dask array."""

    def validate_values(self) -> Self:
        """Check every element. On a distributed scheduler, first persist the chunks.

        Otherwise every EM iteration would resend the arrays' task graph, with any data in it.
        A local scheduler recomputes the chunks instead, so that they needn't fit in memory.
        """
        if self.cached_summary is not None:
            return self
        dataset = self._align_chunks()
        client = getattr(get_scheduler(), "__self__", None)
        if client is not None and hasattr(client, "persist"):
            names = [name for name in ARRAY_FIELDS if isinstance(getattr(dataset, name), da.Array)]
            persisted = client.persist([getattr(dataset, name) for name in names])
            dataset = replace(dataset, **dict(zip(names, persisted, strict=True)))
        return super(DaskDataset, dataset).validate_values()

    def map_reduce(self, function: Callable[[Dataset], T]) -> T:
        """Apply `function` to each chunk, and sum the results in row order."""
        chunk_function = operator.methodcaller("map_reduce", function)
        tasks = [task for _, task in self._create_tasks(chunk_function)]
        while len(tasks) > 1:
            groups = [tasks[start : start + FAN_IN] for start in range(0, len(tasks), FAN_IN)]
            tasks = [delayed(reduce)(operator.add, group) for group in groups]
        result: T = tasks[0].compute()
        return result

    def map_rows(
        self, function: Callable[[Dataset], Sequence[Array]], output_specs: Sequence[OutputSpec]
    ) -> Sequence[Array]:
        """Return Dask arrays of the outputs of `function` on each chunk."""
        tasks = self._create_tasks(operator.methodcaller("map_rows", function, output_specs))
        return [
            da.concatenate(
                [da.from_delayed(task[index], (n_rows, *shape), dtype) for n_rows, task in tasks]
            )
            for index, (shape, dtype) in enumerate(output_specs)
        ]

    def _align_chunks(self) -> Self:
        """Rechunk the per-row arrays identically along axis 0 only, and compute the shared ones."""
        arrays = {name: a for name in ARRAY_FIELDS if (a := getattr(self, name)) is not None}
        chunked = [a for a in arrays.values() if isinstance(a, da.Array) and len(a) == len(self)]
        row_counts = tuple(count for count in chunked[0].chunks[0] if count) if chunked else "auto"
        for name, array in arrays.items():
            is_dask = isinstance(array, da.Array)
            if len(array) < len(self):
                arrays[name] = as_numeric_array(array.compute() if is_dask else array, name)
                continue
            chunks = (row_counts, *array.shape[1:])
            arrays[name] = array.rechunk(chunks) if is_dask else da.from_array(array, chunks, False)
            row_counts = arrays[name].chunks[0]
        return replace(self, **arrays)

    def _create_tasks(self, function: Callable[[Dataset], Any]) -> list[tuple[int, Any]]:
        """Return each chunk's row count and delayed result. `function` is serialized once."""
        dataset = self if self.cached_summary is not None else self._align_chunks()
        values: Any = dataset.values
        row_counts = values.chunks[0]
        blocks = [
            array.to_delayed().ravel() if isinstance(array, da.Array) else [array] * len(row_counts)
            for array in (getattr(dataset, name) for name in ARRAY_FIELDS)
        ]
        # Dask's threads occupy the cores, so a task uses one thread unless `n_threads` is set.
        fields = {"n_threads": self.n_threads or 1, "cached_summary": self.cached_summary}
        chunk_function = delayed(
            _ChunkFunction(function, fields), name=f"mmcore-pass-{uuid4().hex}", traverse=False
        )
        row_offsets = np.cumsum((0, *row_counts[:-1])).tolist()
        return [
            (n_rows, delayed(_ChunkFunction.apply)(chunk_function, row_offset, *arrays))
            for n_rows, row_offset, *arrays in zip(row_counts, row_offsets, *blocks, strict=True)
        ]


class _ChunkFunction:
    """A function of a chunk and that chunk's `Dataset` fields, opaque to Dask's graph traversal."""

    def __init__(self, function: Callable[[Dataset], Any], fields: dict[str, Any]) -> None:
        self.function, self.fields = function, fields

    def apply(self, row_offset: int, *blocks: Any) -> Any:
        """Call the function on one block of each array, with masked elements replaced by NaN."""
        arrays: dict[str, Any] = {
            name: as_numeric_array(block, name)
            for name, block in zip(ARRAY_FIELDS, blocks, strict=True)
            if block is not None
        }
        return self.function(Dataset(row_offset=row_offset, **(arrays | self.fields)))
