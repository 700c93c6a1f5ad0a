"""Errors that every subcommand raises before it starts any computation."""

import errno
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

# Imported before a test drops privileges or limits the file size.
import mmcore.report.output
import mmcore.serialization.models  # noqa: F401
from mmcore.cli import main
from mmcore.cli.options import RecipeName
from mmcore.datasets.corpus import read_corpus
from mmcore.datasets.files import find_media_files
from mmcore.recognizer.recipes import RECIPES
from mmcore.recognizer.recognizer import Recognizer

UNPRIVILEGED_UID = 65534
# The corpora don't exist, so an error that names --out was raised before they were read.
WRITING_COMMANDS = [
    "demo",
    "evaluate absent absent",
    "enroll absent",
    "train absent",
    "score absent",
    "study synthetic",
    "study speakers absent",
]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and limits")


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command with training disabled, and return its exit status and stderr."""

    def fail_test(*args, **kwargs):
        pytest.fail("the computation started before the arguments were checked")

    monkeypatch.setattr(Recognizer, "fit", fail_test)
    monkeypatch.setattr("mmcore.studies.synthetic.run_synthetic_study", fail_test)

    def run_command(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["mmcore", *command.split(), *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().err

    return run_command


@contextmanager
def drop_root_privileges():
    """Make permission bits apply, which they don't to root."""
    original_uid = os.geteuid()
    os.seteuid(original_uid or UNPRIVILEGED_UID)
    try:
        yield
    finally:
        os.seteuid(original_uid)


@contextmanager
def forbid_file_growth():
    """Make every write to a file fail while creating one succeeds, as on a full disk."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_path_error(result, path, error_number):
    status, stderr = result
    (line,) = stderr.splitlines()
    assert status == 1
    assert line.startswith(f"error: {path}: ")
    assert os.strerror(error_number) in line


@pytest.mark.parametrize(
    "command",
    [
        *("enroll", "enroll train", "evaluate", "identify", "identify m", "study speakers"),
        *("add m name", "remove m", "list", "verify m name", "segment m", "train c", "score t"),
    ],
)
def test_missing_argument_prints_the_usage(run_cli, command):
    status, stderr = run_cli(command)
    assert status == 2
    assert "Usage: mmcore" in stderr
    assert "Missing" in stderr


@posix_only
@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_output_in_read_only_directory_fails_early(run_cli, command):
    # Unlike tmp_path, this directory's ancestors are accessible to the unprivileged user.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o555)
        output_path = Path(directory, "out")
        with drop_root_privileges():
            result = run_cli(command, "--out", output_path)
    assert_path_error(result, output_path, errno.EACCES)


@posix_only
@pytest.mark.parametrize("command", WRITING_COMMANDS)
@pytest.mark.parametrize("name", ["loop", "loop/out"])
def test_output_on_symlink_loop_fails_early(run_cli, tmp_path, command, name):
    (tmp_path / "loop").symlink_to("loop")
    assert_path_error(run_cli(command, "--out", tmp_path / name), tmp_path / name, errno.ELOOP)


@posix_only
@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_output_on_full_disk_fails_early(run_cli, tmp_path, command):
    with forbid_file_growth():
        result = run_cli(command, "--out", tmp_path / "out")
    assert_path_error(result, tmp_path / "out", errno.EFBIG)
    assert list(tmp_path.iterdir()) == []


@posix_only
def test_report_directory_on_dangling_symlink_fails_early(run_cli, tmp_path):
    (tmp_path / "link").symlink_to("absent")
    assert_path_error(run_cli("demo", "--out", tmp_path / "link"), tmp_path / "link", errno.ENOENT)


@posix_only
@pytest.mark.parametrize("command", ["evaluate loop loop", "study speakers loop"])
def test_corpus_on_symlink_loop_error_names_the_corpus(run_cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    status, stderr = run_cli(command)
    assert status == 1
    assert stderr.startswith("error: loop")


def test_recipe_choices_are_those_of_the_recipe_table():
    assert set(RecipeName) == RECIPES.keys()


def test_importing_the_command_loads_no_numerical_or_media_library():
    code = "import sys, mmcore.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"numpy", "scipy", "matplotlib", "reportlab", "PIL", "soundfile"}.isdisjoint(modules)


@posix_only
def test_unreadable_subdirectory_is_listed_and_named():
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        root.chmod(0o755)
        (root / "a_1.wav").touch()
        (root / "private").mkdir(0o000)
        with drop_root_privileges():
            assert find_media_files(root) == [root / "a_1.wav", root / "private"]
            with pytest.raises(PermissionError, match="private"):
                read_corpus(root)
