"""Hub ids, through the real huggingface_hub client and a server of our own on localhost."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest

from checkpoint.opening import open_source, weights_fingerprint

COMMIT = "c" * 40
# The hub's client reads its address when it is imported, so it needs a process of its own.
CLIENT = """
import sys
from checkpoint.errors import CheckpointError
from checkpoint.opening import describe, open_source, weights_fingerprint

for line in sys.stdin:
    action, location = line.split()
    try:
        if action == "describe":
            print(describe(location).spec.vision.tile_size, flush=True)
        else:
            print(weights_fingerprint(open_source(location)), flush=True)
    except CheckpointError as error:
        print(" ".join(str(error).split()), flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if path.startswith("/api/models/org/") and "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith(("/api/models/org/tiny", "/api/models/org/gated")):
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": "x", "sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith("/org/tiny/resolve/"):
            name = path.split("/", 5)[5]
            self.server.fetched.add(name)
            self.answer(200, files[name])
        else:
            gated = path.startswith("/org/gated")
            self.answer(403 if gated else 404, b"{}", "GatedRepo" if gated else "RepoNotFound")

    do_HEAD = do_GET

    def answer(self, status, content, error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny().iterdir()}
        server.files |= dict.fromkeys(("original/consolidated.pth", "pytorch_model.bin"), b"again")
        server.fetched = set()
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def ask(hub, tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **pipes) as client:

        def ask(request):
            print(request, file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        yield ask


def test_a_hub_id_fetches_only_what_is_needed_and_then_works_offline(tiny, hub, ask):
    fingerprint = weights_fingerprint(open_source(str(tiny())))
    needed = {path.name for path in tiny().iterdir()}
    assert ask("describe org/tiny") == "28"
    assert hub.fetched == needed - {"model.safetensors"}
    assert ask("open org/tiny") == fingerprint
    assert hub.fetched == needed
    assert ask("open org/tiny@v2") == fingerprint
    assert "Check the spelling" in ask("describe org/tinny")
    assert "Accept its licence" in ask("describe org/gated")

    hub.shutdown()
    hub.server_close()
    assert ask("open org/tiny") == fingerprint
    assert "cannot be reached" in ask("describe org/tinny")
