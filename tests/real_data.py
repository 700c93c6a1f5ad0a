"""The fixture that locates the real corpora, for tests and benchmarks."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The directory of real corpora."""
    if not os.environ.get("MMCORE_DATA"):
        pytest.skip("MMCORE_DATA is not set to the directory of real corpora")
    return Path(os.environ["MMCORE_DATA"])
