"""Hub ids, through the real huggingface_hub client and a server of our own on localhost."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest

from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import open_source
from tests.support.runs import RECIPE, torchrun_command

FIRST, SECOND = "c" * 40, "d" * 40
# The hub's client reads its address when it is imported, so it needs a process of its own.
CLIENT = """
import sys, time
from checkpoint import hub as downloading
from checkpoint.errors import CheckpointError
from checkpoint.open import describe, open_source
from checkpoint.fingerprint import weights_fingerprint

time.sleep = lambda _: None  # between the client's retries
for line in sys.stdin:
    action, location = line.split()
    downloading._settings.clear(), downloading._with_weights.clear()  # as in a new command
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
        server, path = self.server, unquote(urlsplit(self.path).path)
        files, name = server.files, path.split("/", 5)[-1]
        server.requests.append((self.command, path))
        trouble = server.troubles.pop((self.command, path), None)
        if trouble == "slow":
            time.sleep(1.5)
        if trouble == "busy":
            self.answer(429, b"{}")
        elif "org/gated" in path:
            self.answer(403, b"{}", "GatedRepo")
        elif "org/narrow" in path:
            self.answer(403, b"{}", message="Enable access to gated repositories in your token")
        elif "org/tiny" not in path:
            self.answer(404, b"{}", "RepoNotFound")
        elif "/nope" in path:
            self.answer(404, b"{}", "RevisionNotFound")
        elif "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in files]
            model = {"id": "x", "sha": server.commit, "siblings": siblings}
            self.answer(200, json.dumps(model).encode())
        elif name in files:
            server.fetched.add(name)
            self.answer(200, files[name])
        else:
            self.answer(404, b"{}", "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, content, error=None, message=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        if message:
            self.send_header("X-Error-Message", message)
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
        server.fetched, server.requests, server.troubles, server.commit = set(), [], {}, FIRST
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def environment(hub, tmp_path):
    return {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_ETAG_TIMEOUT": "1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture
def ask(environment):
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
    assert "403, Enable access to gated repositories" in ask("describe org/narrow")
    assert "org/tiny has no revision 'nope'" in ask("describe org/tiny@nope")

    # The branch moves on, and only the settings of its new commit are fetched.
    hub.commit, hub.files["model.safetensors"] = SECOND, b"newer"
    assert ask("describe org/tiny") == "28"

    hub.shutdown()
    hub.server_close()
    refusal = ask("open org/tiny")
    assert f"Revision {SECOND} of org/tiny is incomplete" in refusal
    assert f"give org/tiny@{FIRST}, which is cached" in refusal
    assert ask("open org/tiny@v2") == ask(f"open org/tiny@{FIRST}") == fingerprint
    assert "cannot be reached" in ask("describe org/tinny")


def test_a_busy_or_slow_answer_is_retried(tiny, hub, ask, tmp_path):
    fingerprint = weights_fingerprint(open_source(str(tiny())))
    assert ask("open org/tiny") == fingerprint
    requests = [request for request in hub.requests if "org/tiny" in request[1]]
    for trouble, troubled in (("slow", requests[:1]), ("busy", requests)):
        shutil.rmtree(tmp_path / "hub")
        hub.commit = hashlib.sha1(trouble.encode()).hexdigest()  # or the client recalls its files
        hub.troubles = {(verb, path.replace(FIRST, hub.commit)): trouble for verb, path in troubled}
        assert ask("open org/tiny") == fingerprint
        assert not hub.troubles


def test_one_rank_of_a_node_asks(hub, environment):
    [*launcher, _] = torchrun_command(2, [])
    command = [*launcher, RECIPE.with_name("command.py"), "convert", "org/tiny", "--inspect"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Fetching" not in done.stderr, done.stderr
    assert max(Counter(x for x in hub.requests if "org/tiny" in x[1]).values()) == 1
