"""Inference with ONNX Runtime."""

import os
from functools import lru_cache
from pathlib import Path

import numpy as np

from mmcore import _native
from mmcore._types import Array
from mmcore.backends.pretrained.store import compute_sha256, import_extra

_FATAL_LOG_LEVEL = 4  # Errors are raised, so logging them too would print each twice.


class OnnxNetwork:
    """A network with one float32 input. Threads may share it.

    Attributes
    ----------
    path : Path
    input_shape : tuple of int or None
        None stands for a dynamic axis.
    metadata : dict of str to str
        The file's custom metadata.
    """

    def __init__(self, path: Path, thread_count: int) -> None:
        onnxruntime = import_extra("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = _FATAL_LOG_LEVEL
        # Spinning threads would take the cores from the decoding of other files.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.path = path
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no narrower common base.
            raise ValueError(f"{path} is not an ONNX model that can run: {error}") from error
        inputs = self._session.get_inputs()
        if [node.type for node in inputs] != ["tensor(float)"]:
            actual = ", ".join(f"{node.name}: {node.type}" for node in inputs)
            raise ValueError(f"{path} must have one float32 input, not ({actual})")
        self._input_name = inputs[0].name
        self.input_shape = tuple(
            size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape
        )
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def compute_outputs(self, values: Array) -> dict[str, Array]:
        """Return the outputs by name, in the file's order, for one item without its batch axis."""
        batch = np.ascontiguousarray(values[None], np.float32)
        try:
            outputs = self._session.run(None, {self._input_name: batch})
        except Exception as error:
            message = f"{self.path} fails on an input of shape {batch.shape}: {error}"
            raise ValueError(message) from error
        return dict(zip((node.name for node in self._session.get_outputs()), outputs, strict=True))

    def compute_embedding(self, values: Array) -> Array:
        """Return the output named ``embedding``, or else the first, for one item."""
        outputs = self.compute_outputs(values)
        return outputs.get("embedding", next(iter(outputs.values())))


def load_network(path: Path) -> OnnxNetwork:
    """Return the network in an ONNX file. An unchanged file is loaded once in each process."""
    return _load_cached_network(path, compute_sha256(path), os.getpid())


@lru_cache(maxsize=8)
def _load_cached_network(path: Path, sha256: str, process_id: int) -> OnnxNetwork:
    """`process_id` is in the key because a forked child lacks the session's worker threads."""
    return OnnxNetwork(path, _native.get_thread_count())
