"""`mmcore models` with the real hub client, against a local server."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mmcore.backends.pretrained.store import MODELS

pytest.importorskip("huggingface_hub")

CONTENT = b"the bytes of a model"
VOICE_MODEL = MODELS["campplus"]


class HubHandler(BaseHTTPRequestHandler):
    """Serves `CONTENT` as the voice model and as the detector, and refuses everything else."""

    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        is_served = any(MODELS[name].url.endswith(self.path) for name in ("campplus", "yunet"))
        self.send_response(200 if is_served else 403)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(CONTENT).hexdigest()}"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_python(server, tmp_path):
    def run(*arguments, **variables):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "HUGGINGFACE_", "MMCORE_MODELS"))
            and not name.upper().endswith("_PROXY")
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

    return run


def test_first_use_downloads_and_later_use_needs_no_network(run_python, server):
    code = (
        "from mmcore.backends.pretrained.store import *;"
        "print(fetch_model(MODELS['campplus']).read_text())"
    )
    assert run_python("-c", code).stdout.strip() == CONTENT.decode()
    server.requested_paths.clear()
    assert run_python("-c", code).stdout.strip() == CONTENT.decode()
    listing = run_python("-m", "mmcore", "models").stdout.splitlines()
    assert ["not downloaded" in line for line in listing] == [True, True, False]
    assert server.requested_paths == []


def test_download_into_the_model_directory_keeps_only_verified_files(run_python, tmp_path):
    directory = tmp_path / "new directory"
    arguments = "-m", "mmcore", "models", "download", "campplus", "yunet"
    result = run_python(*arguments, MMCORE_MODELS=str(directory))
    assert result.returncode == 1
    assert "does not have the SHA-256 8f2383e4" in result.stderr
    assert list(directory.iterdir()) == [directory / VOICE_MODEL.filename]
    assert (directory / VOICE_MODEL.filename).read_bytes() == CONTENT


@pytest.mark.parametrize("variables", [{}, {"HF_HUB_OFFLINE": "1"}])
def test_a_failed_download_says_which_file_to_put_where(run_python, variables):
    result = run_python("-m", "mmcore", "models", "download", "sface", **variables)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert MODELS["sface"].url in line
    assert "MMCORE_MODELS" in line
