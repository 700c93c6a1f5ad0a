import hashlib
import io
import json
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest

from mmcore import PCA, GaussianMixture, KNeighborsClassifier, MixtureClassifier, load, save
from mmcore.fusion import Calibration
from mmcore.serialization import archive

ROWS = np.random.default_rng(0).normal(size=(60, 3)) + np.repeat([[0], [4]], 30, axis=0)
TABLE = pd.DataFrame(ROWS, columns=["x", "y", "é"])
NAMES = np.repeat(["Zoë", "=1+1"], 30)
SEQUENCES = np.split(ROWS, 4)
MODELS = {
    "mixture": (lambda: GaussianMixture(2).fit(TABLE), lambda model: model.score_samples(TABLE)),
    "uncertain": (
        lambda: GaussianMixture(2, covariance_type="diag", means_init=ROWS[[0, -1]]).fit(
            ROWS, error_covariance=0.1
        ),
        lambda model: model.bic(ROWS, error_covariance=0.1),
    ),
    "classifier": (
        lambda: MixtureClassifier(1).fit(SEQUENCES, NAMES[::15]),
        lambda model: model.log_likelihood(SEQUENCES),
    ),
    "neighbors": (
        lambda: KNeighborsClassifier(3).fit(np.asfortranarray(ROWS, "f4"), pd.Series(NAMES)),
        lambda model: model.predict(ROWS),
    ),
    "pca": (lambda: PCA(np.int64(2)).fit(ROWS), lambda model: model.transform(ROWS)),
    "calibration": (lambda: Calibration.fit(ROWS, [0] * 60), lambda model: model.llr(ROWS)),
}


@pytest.fixture
def path(tmp_path):
    save(GaussianMixture(2).fit(ROWS), tmp_path / "model")
    return tmp_path / "model"


def repack_archive(path, edit, *, update_checksum=False):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members |= edit(members)
    if update_checksum:
        payload = b"".join(content for name, content in members.items() if name != "sha256")
        members["sha256"] = hashlib.sha256(payload).hexdigest()
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


def edit_header(**changes):
    return lambda members: {
        "model.json": json.dumps(json.loads(members["model.json"]) | changes).encode()
    }


@pytest.mark.parametrize("kind", MODELS)
def test_round_trip_is_exact(kind, tmp_path):
    create_model, predict = MODELS[kind]
    model = create_model()
    save(model, tmp_path / "no suffix")
    assert [file.name for file in tmp_path.iterdir()] == ["no suffix"]
    loaded = load(tmp_path / "no suffix")
    assert type(loaded) is type(model)
    np.testing.assert_equal(predict(loaded), predict(model))
    save(loaded, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "no suffix").read_bytes()


def test_numpy_load_reads_the_file(path):
    with np.load(path, allow_pickle=False) as file:
        means = json.loads(file["model.json"])["model"]["state"]["means_"]
        np.testing.assert_array_equal(file[str(means["array"])], load(path).means_)


def test_random_generator_is_saved_as_none(path):
    save(GaussianMixture(2, random_state=np.random.default_rng(0)).fit(ROWS), path)
    assert load(path).random_state is None


def test_failed_save_keeps_the_existing_file(path, monkeypatch):
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not fitted"):
        save(PCA(), path)
    with pytest.raises(TypeError, match="takes a model"):
        save(path, PCA())
    with pytest.raises(OSError, match="not a regular file"):
        save(load(path), path.parent)
    with pytest.raises(FileNotFoundError, match=r"absent.model: cannot save"):
        save(load(path), path.parent / "absent/model")
    monkeypatch.setattr(archive, "MAX_BYTES", 500)
    with pytest.raises(ValueError, match="over the limit"):
        save(PCA().fit(ROWS), path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX links and permissions")
def test_overwriting_keeps_symlinks_and_permissions(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    save(PCA().fit(ROWS), link)
    assert isinstance(load(path), PCA)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sigkill_during_save_keeps_the_existing_file(path):
    before = path.read_bytes()
    script = """
import os, signal, sys, zipfile, mmcore
write = zipfile.ZipFile.writestr
def write_and_kill(archive, *arguments):
    write(archive, *arguments)
    archive.fp.flush()
    os.kill(os.getpid(), signal.SIGKILL)
zipfile.ZipFile.writestr = write_and_kill
mmcore.save(mmcore.PCA().fit([[0, 1], [2, 5]]), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_other_file_formats_are_rejected(path):
    arrays = io.BytesIO()
    np.savez(arrays, means=ROWS)
    for content in b"notes", pickle.dumps(PCA()), arrays.getvalue():
        path.write_bytes(content)
        with pytest.raises(ValueError, match="model: this is not an mmcore model file"):
            load(path)


def test_truncated_file_is_rejected(path):
    original = path.read_bytes()
    for length in [0, *range(2, len(original), 7)]:
        path.write_bytes(original[:length])
        with pytest.raises(ValueError, match="truncated" if length else "empty"):
            load(path)


def test_mutated_file_is_rejected_or_equivalent(path):
    original, rng, n_rejected = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(600):
        content = np.frombuffer(original, np.uint8).copy()
        count = rng.integers(1, 4)
        content[rng.integers(len(content), size=count)] = rng.integers(256, size=count)
        path.write_bytes(content.tobytes())
        try:
            model = load(path)
        except ValueError as error:
            n_rejected += str(error).startswith(f"{path}: ")
        else:  # The mutation hit an unused field, such as a member's date.
            save(model, path)
            assert path.read_bytes() == original
    assert n_rejected > 480


def replace_first_array(descr, shape):
    content = io.BytesIO()
    layout = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(content, layout)
    return lambda _: {"0.npy": content.getvalue() + bytes(8)}


@pytest.mark.parametrize(
    ("edit", "update_checksum", "cause"),
    [
        (edit_header(version=3), False, "version 3, which is newer"),
        (edit_header(version="1"), True, "damaged"),
        (edit_header(format="other"), False, "not an mmcore model"),
        (replace_first_array("<f8", (1,)), False, "checksum"),
        (replace_first_array("<f8", (10**9,)), True, "damaged"),
        (replace_first_array("|O", (1,)), True, "damaged"),
        (edit_header(arrays=10**12), True, "damaged"),
        (edit_header(model=[1]), True, "holds no model"),
        (edit_header(model={"array": 99}), True, "malformed"),
        (edit_header(model={"class": "Path", "arguments": {}, "state": {}}), True, "malformed"),
        (
            edit_header(model={"class": "PCA", "arguments": {"a": 1}, "state": {}}),
            True,
            "malformed",
        ),
        (
            edit_header(model={"class": "PCA", "arguments": {}, "state": {"fit": 1}}),
            True,
            "malformed",
        ),
    ],
)
def test_edited_file_is_rejected_without_large_allocation(path, edit, update_checksum, cause):
    repack_archive(path, edit, update_checksum=update_checksum)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_file_over_the_size_limit_is_rejected(path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", path.stat().st_size - 1)
    with pytest.raises(ValueError, match="over the limit"):
        load(path)
