"""Models in MMCORE_MODELS."""

import sys

import pytest

from mmcore.backends.pretrained import store
from mmcore.backends.pretrained.store import MODELS, fetch_model, import_extra


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MMCORE_MODELS", str(tmp_path))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # Any download would raise.


def test_a_missing_file_is_named_with_its_address(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        fetch_model(MODELS["sface"])
    assert MODELS["sface"].url in str(caught.value)
    assert str(tmp_path / MODELS["sface"].filename) in str(caught.value)


def test_a_file_with_another_checksum_is_refused(tmp_path):
    (tmp_path / MODELS["yunet"].filename).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="damaged or is not the face detection model"):
        fetch_model(MODELS["yunet"])


def test_the_checksum_follows_a_changed_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"abc")
    assert store.compute_sha256(path).startswith("ba7816bf8f01cfea")
    path.write_bytes(b"")
    assert store.compute_sha256(path).startswith("e3b0c44298fc1c14")


def test_a_missing_dependency_names_the_extra():
    with pytest.raises(ImportError, match=r"\.\[neural\]"):
        import_extra("huggingface_hub")
