"""A disk cache of network outputs, keyed by the network and its exact input."""

import hashlib
import os
import sqlite3
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from mmcore.backends.pretrained.runtime import OnnxNetwork
from mmcore.backends.pretrained.store import compute_sha256

DEFAULT_PATH = Path(__file__).parents[1] / "build" / "embeddings.sqlite"


class EmbeddingCache:
    """Vectors in the SQLite file that MMCORE_EMBEDDING_CACHE names. Threads may share it."""

    def __init__(self):
        path = Path(os.environ.get("MMCORE_EMBEDDING_CACHE", DEFAULT_PATH))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path, 60, isolation_level=None, check_same_thread=False)
        self._database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS embeddings "
            "(network, key, vector, PRIMARY KEY (network, key))"
        )

    def get_embedding(self, network_name, values, compute_embedding):
        """Return the stored vector of the array `values`, or else `compute_embedding(values)`."""
        key = network_name, hashlib.blake2b(values.tobytes(), digest_size=16).digest()
        with self._lock:
            query = "SELECT vector FROM embeddings WHERE network = ? AND key = ?"
            row = self._database.execute(query, key).fetchone()
        if row is None:
            row = (np.asarray(compute_embedding(values), np.float32).tobytes(),)
            with self._lock:
                self._database.execute("REPLACE INTO embeddings VALUES (?, ?, ?)", key + row)
        return np.frombuffer(row[0], np.float32)

    @contextmanager
    def patch_networks(self):
        """Cache every `OnnxNetwork.compute_embedding` within the block."""
        compute_embedding = OnnxNetwork.compute_embedding

        def get_cached_embedding(network, values):
            name = compute_sha256(network.path)
            return self.get_embedding(name, values, lambda x: compute_embedding(network, x))

        with mock.patch.object(OnnxNetwork, "compute_embedding", get_cached_embedding):
            yield
