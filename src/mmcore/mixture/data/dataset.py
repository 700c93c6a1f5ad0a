"""An in-memory dataset: observations with their errors, projections and sample weights."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np

from mmcore import _native
from mmcore._caching import cached_property
from mmcore._types import Array
from mmcore._validation import as_kernel_array, is_kernel_array

T = TypeVar("T")
OutputSpec = tuple[tuple[int, ...], type]  # the shape and dtype of one row of an output

CONVERSION_CHUNK_BYTES = 2**25  # the chunk size for arrays that the kernels can't read in place
SPLIT_BATCH_VALUES = 2**20  # the batch size of `Dataset.split_complete_rows`
WEIGHT_BATCH_ROWS = 2**20
ARRAY_FIELDS = ("values", "errors", "projection", "weights")


@dataclass(frozen=True)
class DataSummary:
    """The result of the validation pass. Summaries are additive over chunks."""

    n_missing: int
    has_errors: bool
    fourth_power_bound: float  # an upper bound on max(abs(values)) ** 4
    n_rows: int
    total_weight: float
    has_integer_weights: bool

    @property
    def effective_row_count(self) -> float:
        """The number of rows, with integer weights counted as repetitions."""
        return self.total_weight if self.has_integer_weights else self.n_rows

    def __add__(self, other: "DataSummary") -> "DataSummary":
        return DataSummary(
            self.n_missing + other.n_missing,
            self.has_errors or other.has_errors,
            self.fourth_power_bound + other.fourth_power_bound,
            self.n_rows + other.n_rows,
            self.total_weight + other.total_weight,
            self.has_integer_weights and other.has_integer_weights,
        )


@dataclass(frozen=True)
class Dataset:
    """Per-row arrays of matching shapes. `validate_values` checks their elements."""

    values: Array  # (n, p)
    errors: Array | None = None  # covariances (n or 1, p, p), or variances (n or 1, p, 1)
    projection: Array | None = None  # (n or 1, p, d)
    weights: Array | None = None  # (n,)
    n_threads: int | None = None
    row_offset: int = 0  # the index of a chunk's first row in the full dataset
    cached_summary: DataSummary | None = None  # of the full dataset; None until validated

    def __len__(self) -> int:
        return len(self.values)

    @property
    def n_features(self) -> int:
        """The model's dimension d, which equals p unless there is a projection."""
        return int(self.values.shape[1] if self.projection is None else self.projection.shape[2])

    @property
    def summary(self) -> DataSummary:
        """The summary of a validated dataset."""
        assert self.cached_summary is not None
        return self.cached_summary

    @cached_property
    def is_exact(self) -> bool:
        """Whether a validated dataset has no missing values, errors or projection."""
        return self.projection is None and not (self.summary.n_missing or self.summary.has_errors)

    def validate_values(self) -> Self:
        """Check every element, unless already done, and return the dataset with its summary."""
        if self.cached_summary is not None:
            return self
        summary = self.map_reduce(_validate_chunk)
        if not 0 < summary.total_weight < np.inf:
            raise ValueError("sample_weight must have a finite sum, and can't be all zero")
        return replace(
            self,
            cached_summary=summary,
            errors=self.errors if summary.has_errors or summary.n_missing else None,
        )

    def check_buffers(self) -> tuple[int, int]:
        """Raise ValueError unless the kernels can index every array. Return (n, p)."""
        shape = self.values.shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"X must have shape (n_samples, n_features), not {shape}")
        n, p = shape
        _check_row_array(self.values, "X", (shape,))
        if self.errors is not None:
            shapes = (n, p, 1), (n, p, p), (1, p, 1), (1, p, p)
            _check_row_array(self.errors, "error_covariance", shapes)
        if self.projection is not None:
            d = max(self.projection.shape[-1], 1)
            _check_row_array(self.projection, "projection", ((n, p, d), (1, p, d)))
        if self.weights is not None:
            _check_row_array(self.weights, "sample_weight", ((n,),))
        return n, p

    def map_reduce(self, function: Callable[["Dataset"], T]) -> T:
        """Apply `function` to each chunk, and sum the results in row order."""
        if not self._conversion_bytes_per_row:
            return function(self)
        return reduce(operator.add, map(function, self._iterate_converted_chunks()))

    def map_rows(
        self, function: Callable[["Dataset"], Sequence[Array]], output_specs: Sequence[OutputSpec]
    ) -> Sequence[Array]:
        """Apply `function` to each chunk, and concatenate each of the arrays that it returns."""
        if not self._conversion_bytes_per_row:
            return function(self)
        outputs: list[Array] = [
            np.empty((len(self), *shape), dtype) for shape, dtype in output_specs
        ]
        for chunk in self._iterate_converted_chunks():
            start = chunk.row_offset - self.row_offset
            for output, chunk_output in zip(outputs, function(chunk), strict=True):
                output[start : start + len(chunk)] = chunk_output
        return outputs

    def split_complete_rows(self) -> Iterator["Dataset"]:
        """Yield copies of the complete rows and of the incomplete rows of each bounded batch."""
        batch_rows = max(1, SPLIT_BATCH_VALUES // self.values.shape[1])
        for start in range(0, len(self), batch_rows):
            batch = replace(self, **self._index_arrays(slice(start, start + batch_rows)))
            is_incomplete = np.isnan(np.einsum("nd->n", batch.values))
            for mask, n_missing in (~is_incomplete, 0), (is_incomplete, self.summary.n_missing):
                if mask.any():
                    summary = replace(self.summary, n_missing=n_missing)
                    arrays = batch._index_arrays(np.flatnonzero(mask))
                    yield replace(batch, cached_summary=summary, **arrays)

    def _index_arrays(self, index: slice | Array) -> dict[str, Any]:
        """Return `array[index]` by field name. An array that all rows share is not indexed."""
        arrays = {name: getattr(self, name) for name in ARRAY_FIELDS}
        return {
            name: array if len(array) < len(self) else array[index]
            for name, array in arrays.items()
            if array is not None
        }

    @cached_property
    def _conversion_bytes_per_row(self) -> int:
        """The float64 size of one row of the arrays that the kernels can't read in place."""
        byte_count = 0
        for array in self.values, self.errors, self.projection, self.weights:
            if array is not None and not is_kernel_array(array):
                byte_count += 8 * array[0].size
        return byte_count

    def _iterate_converted_chunks(self) -> Iterator["Dataset"]:
        """Yield consecutive chunks, converted to a dtype that the kernels can read."""
        chunk_rows = max(1, CONVERSION_CHUNK_BYTES // self._conversion_bytes_per_row)
        for start in range(0, len(self), chunk_rows):
            arrays = self._index_arrays(slice(start, start + chunk_rows))
            arrays = {name: as_kernel_array(array) for name, array in arrays.items()}
            yield replace(self, row_offset=self.row_offset + start, **arrays)


def broadcast_rows(array: Array | None, n_rows: int) -> Array | None:
    """Broadcast an array that all rows share to `n_rows`, without a copy."""
    if array is None or len(array) == n_rows:
        return array
    return np.broadcast_to(array, (n_rows, *array.shape[1:]))


def iterate_weight_batches(weights: Array) -> Iterator[tuple[int, Array]]:
    """Yield the start index and the float64 values of each bounded batch of `weights`."""
    for start in range(0, len(weights), WEIGHT_BATCH_ROWS):
        yield start, weights[start : start + WEIGHT_BATCH_ROWS].astype(np.float64, copy=False)


def _check_row_array(array: Array, name: str, shapes: tuple[tuple[int, ...], ...]) -> None:
    if array.shape not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} must have shape {expected}, not {array.shape}")
    if not is_kernel_array(array):
        raise ValueError(f"{name} must be aligned float32 or float64, not {array.dtype}")


def _validate_chunk(chunk: Dataset) -> DataSummary:
    """Summarize a chunk, or raise ValueError with the index of its first invalid row."""
    n_rows, n_observed = chunk.check_buffers()
    errors = chunk.errors
    if errors is not None and len(errors) < n_rows and np.isfinite(errors).all():
        # An error covariance that all rows share is validated once.
        single_row = Dataset(np.zeros((1, n_observed)), errors, row_offset=chunk.row_offset)
        summary = _validate_chunk(replace(chunk, errors=None))
        return replace(summary, has_errors=_validate_chunk(single_row).has_errors)

    has_matrices = errors is not None and errors.shape[2] > 1
    block_rows = 16 * max(1, 2048 // n_observed ** (2 if has_matrices else 1))
    block_rows *= max(1, min(n_rows // (4096 * block_rows), 64))
    block_errors = np.zeros((-(-n_rows // block_rows), 2), np.intp)  # row index and error code
    value_summary = _native.validate.validate_rows(
        chunk.values[:, :, None],
        broadcast_rows(errors, n_rows),
        broadcast_rows(chunk.projection, n_rows),
        np.zeros((n_observed + 1, n_observed + 1)) if has_matrices else None,
        block_rows,
        block_errors,
        _native.get_thread_count(chunk.n_threads) if len(block_errors) > 2 else 1,
    )
    if np.count_nonzero(block_errors):
        row_index, error_code = block_errors[block_errors[:, 1] > 0][0]
        message = _native.validate.ERROR_MESSAGES[error_code]
        raise ValueError(f"{message} in row {chunk.row_offset + row_index}")

    if chunk.weights is None:
        return DataSummary(*value_summary, n_rows, n_rows, True)
    total_weight, has_integer_weights = 0.0, True
    for start, weights in iterate_weight_batches(chunk.weights):
        is_valid = (weights >= 0) & (weights < np.inf)
        if not is_valid.all():
            row_index = chunk.row_offset + start + is_valid.argmin()
            raise ValueError(f"sample_weight is negative or not finite in row {row_index}")
        total_weight += float(weights.sum())
        has_integer_weights = has_integer_weights and bool((weights == np.rint(weights)).all())
    return DataSummary(*value_summary, n_rows, total_weight, has_integer_weights)
