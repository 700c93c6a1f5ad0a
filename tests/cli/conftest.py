import shutil
import sys
import warnings

import pytest

from mmcore import Recognizer, cli, save
from mmcore.datasets.demo import write_demo_corpus


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command in this process, and return its exit status, stdout and stderr lines."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["mmcore", *map(str, arguments)])
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            with pytest.raises(SystemExit) as exit_info:
                cli.main()
        stdout, stderr = capsys.readouterr()
        return exit_info.value.code, stdout, stderr.splitlines()

    return run_command


@pytest.fixture(scope="session")
def demo_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generated")
    write_demo_corpus(directory)
    return directory


@pytest.fixture(scope="session")
def enrolled_model(demo_corpus, tmp_path_factory):
    """A model of Amber, of Birch as "unknown" and of Cedar as "=Мария"."""
    directory = tmp_path_factory.mktemp("enrolled")
    for source, name in {"Amber": "Amber", "Birch": "unknown", "Cedar": "=Мария"}.items():
        shutil.copytree(demo_corpus / "train" / source, directory / "train" / name)
    recognizer = Recognizer().fit(directory / "train", demo_corpus / "background")
    save(recognizer, directory / "people.npz")
    return directory / "people.npz"


@pytest.fixture
def model_path(enrolled_model, tmp_path):
    return shutil.copy(enrolled_model, tmp_path / "people.npz")
