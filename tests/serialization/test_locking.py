"""Concurrent edits of a model file lose nothing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmcore import PCA, load, save
from mmcore.serialization.models import edit_model, lock_model

INCREMENT_SCRIPT = """
import sys, time
from mmcore.serialization.models import edit_model
for _ in range(5):
    with edit_model(sys.argv[1]) as model:
        time.sleep(0.02)
        model.edit_count_ += 1
"""


@pytest.fixture
def path(tmp_path):
    model = PCA().fit([[0, 1], [2, 5]])
    model.edit_count_ = 0
    save(model, tmp_path / "model")
    return tmp_path / "model"


def increment_count(path):
    with edit_model(path) as model:
        model.edit_count_ += 1


def test_edits_by_threads_and_processes_all_persist(path):
    command = [sys.executable, "-c", INCREMENT_SCRIPT, path]
    processes = [subprocess.Popen(command) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_count, [path] * 12))
    assert [process.wait() for process in processes] == [0, 0]
    assert load(path).edit_count_ == 22


def test_failed_edit_saves_nothing_and_releases_the_lock(path):
    def fail_edit():
        with edit_model(path) as model:
            model.edit_count_ = 100
            raise KeyError

    with pytest.raises(KeyError):
        fail_edit()
    increment_count(path)
    assert load(path).edit_count_ == 1


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX links")
def test_symlink_shares_the_lock_of_its_target(path):
    link = path.with_name("link")
    link.symlink_to(path)
    with ThreadPoolExecutor(1) as pool, lock_model(path):
        future = pool.submit(increment_count, link)
        with pytest.raises(TimeoutError):
            future.result(timeout=0.2)
    assert load(path).edit_count_ == 1


def test_missing_path_creates_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        increment_count(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="cannot lock"), lock_model(tmp_path / "a/b"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_edit_deletes_the_temporary_file_of_a_killed_save(path):
    script = (
        "import os, sys, mmcore; os.fsync = lambda _: os._exit(0); "
        "mmcore.save(mmcore.load(sys.argv[1]), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    with lock_model(path.with_name("other model")):
        assert len(list(path.parent.glob("*.tmp"))) == 1
    increment_count(path)
    assert not list(path.parent.glob("*.tmp"))
