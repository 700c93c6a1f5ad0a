"""Unwritable output paths, and the permissions of model files."""

import os
import re
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from mmcore import load, save
from mmcore.serialization.archive import check_output_path

resource = pytest.importorskip("resource", reason="POSIX permissions and resource limits")

MODEL_DIRECTORY = Path(__file__).parents[1] / "models_v1"
UNPRIVILEGED_ID = 65534


@pytest.fixture(scope="module")
def recognizer():
    return load(MODEL_DIRECTORY / "robust.npz")


@pytest.fixture(params=["save", "check_output_path"])
def write(request, recognizer):
    return check_output_path if request.param != "save" else lambda path: save(recognizer, path)


@pytest.fixture
def zero_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


@contextmanager
def drop_root_privileges():
    """Run a block under an unprivileged effective user, because root ignores permission bits."""
    user_id = os.geteuid()
    os.seteuid(user_id or UNPRIVILEGED_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


def expect_save_error(path, cause):
    return pytest.raises(
        OSError, match=f"^{re.escape(str(path))}: cannot save the model: .*{cause}"
    )


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_check_leaves_the_directory_unchanged(tmp_path):
    (tmp_path / "existing").write_text("content")
    check_output_path(tmp_path / "existing")
    check_output_path(tmp_path / "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"existing": "content"}


def test_read_only_directory_is_rejected(write):
    # Unlike tmp_path, this directory has parents that any user can traverse.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        write(path)
        path.unlink(missing_ok=True)
        path.parent.chmod(0o555)
        with drop_root_privileges(), expect_save_error(path, "Permission denied"):
            write(path)


def test_read_only_file_is_not_replaced(write, tmp_path):
    path = tmp_path / "model"
    path.write_text("content")
    path.chmod(0o444)
    with expect_save_error(path, "read-only"):
        write(path)
    assert path.read_text() == "content"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("loop", "symbolic links"),
        ("loop/model", "symbolic links"),
        ("directory", "is a directory"),
        ("absent/model", "No such file"),
        ("file/model", "Not a directory"),
    ],
)
def test_invalid_path_is_rejected(write, tmp_path, name, cause):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    with expect_save_error(tmp_path / name, cause):
        write(tmp_path / name)


def test_failed_write_names_the_path_and_keeps_the_existing_file(write, tmp_path):
    """A file size limit makes writes fail as on a full disk, for root too."""
    path = tmp_path / "model"
    path.write_text("content")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with expect_save_error(path, "too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            write(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model": "content"}


@pytest.mark.usefixtures("zero_umask")
def test_recognizer_file_is_owner_only_from_its_creation(recognizer, tmp_path, monkeypatch):
    creation_modes, original_open = [], os.open

    def open_and_record_mode(*arguments, **keywords):
        descriptor = original_open(*arguments, **keywords)
        creation_modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", open_and_record_mode)
    for _ in range(2):
        save(recognizer, tmp_path / "model")
        assert get_mode(tmp_path / "model") == 0o600
    assert creation_modes == [0o600, 0o600]


@pytest.mark.usefixtures("zero_umask")
def test_other_models_follow_the_umask(tmp_path):
    save(load(MODEL_DIRECTORY / "pca.npz"), tmp_path / "model")
    assert get_mode(tmp_path / "model") == 0o666


def test_existing_file_keeps_its_mode_owner_and_group(recognizer, tmp_path):
    path = tmp_path / "model"
    path.touch()
    path.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(path, UNPRIVILEGED_ID, UNPRIVILEGED_ID)
    before = path.stat()
    save(recognizer, path)
    assert (get_mode(path), path.stat().st_uid, path.stat().st_gid) == (
        0o640,
        before.st_uid,
        before.st_gid,
    )
