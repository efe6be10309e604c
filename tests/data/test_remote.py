"""URLs and hub datasets, against servers on the loopback interface."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
import xxhash

from tests.data.rows import FACTS, FLAT, chat, load, outline, refusal, write
from tests.support.tiny import PHOTOS

COMMIT = "a" * 40
HUB_USER = """
import json, os, pickle, time, datasets
from tests.data.rows import load, refusal
datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host

def read(**keys):
    dataset = pickle.loads(pickle.dumps(load("someone/photos", **keys)))
    return [[row.origin, row.answers[0], row.images[0].identity] for row in dataset]

seen = {"train": read(), "slice": read(split="train[1:3]")}
seen |= {"typo": refusal("someone/fotos"), "split": refusal("someone/photos", split="dev")}
print(json.dumps(seen), flush=True)
input()
time.sleep = lambda seconds: None  # between huggingface_hub's retries
print(json.dumps({"cached": read(), "uncached": refusal("someone/else")}))
"""
CSV_USER = """
import json, time, datasets
from tests.data.rows import load
datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host
print(json.dumps({"online": [row.answers[0] for row in load("someone/photos")]}), flush=True)
input()
time.sleep = lambda seconds: None  # between huggingface_hub's retries
print(json.dumps({"cached": [row.answers[0] for row in load("someone/photos")]}))
"""


@contextmanager
def serving(respond):
    """`respond(path)` gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self.path.partition("?")[0])
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_urls_are_fetched_only_on_request_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    photo, asked = PHOTOS[0].read_bytes(), []
    replies = {
        "/a%20dog.jpg": (200, {}, photo),
        "/gone.jpg": (404, {}, b""),
        "/login.jpg": (200, {"Content-Type": "text/html"}, b"<html>"),
        "/cut.jpg": (200, {"Content-Length": len(photo)}, photo[:99]),
        "/huge.jpg": (200, {"Content-Length": 2**40}, photo[:99]),
    }
    with serving(lambda path: asked.append(path) or replies[path]) as address:
        names = ("a dog", "a dog", "gone", "login", "cut", "huge")
        path = write(
            tmp_path / "a.jsonl", [chat("Q", "A", image=f"{address}/{n}.jpg") for n in names]
        )
        assert "Set data.allow_urls=true" in refusal(path)
        assert asked == []

        problems = refusal(path, allow_urls=True).splitlines()[1:-1]
        causes = ("404", "a web page", "stopped before the end", "over the limit")
        assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))
        dataset = load(path, allow_urls=True, bad_rows="skip")
    assert list(map(outline, dataset)) == [[("user", photo, "Q"), ("assistant", "A")]] * 2
    assert asked.count("/a%20dog.jpg") == 1


def hub_with(files):
    entries = [
        {"type": "file", "path": name, "size": len(content), "oid": f"{number:040}"}
        for number, (name, content) in enumerate(files.items())
    ]
    repository = {"id": "someone/photos", "sha": COMMIT}
    repository["siblings"] = [{"rfilename": name} for name in files]

    def respond(path):
        if "someone/photos" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        name = path.rpartition("/")[2]
        headers = {"X-Repo-Commit": COMMIT, "ETag": xxhash.xxh3_128_hexdigest(name.encode())}
        if name in files and "/resolve/" in path:
            return 200, headers, files[name]
        if path.endswith((f"/tree/{COMMIT}", "/tree/main")):
            return 200, {}, json.dumps(entries).encode()
        if "/resolve/" in path or "/tree/" in path:
            return 404, {**headers, "X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, json.dumps(entries if "/paths-info/" in path else repository).encode()

    return respond


def seen_online_and_offline(script, files, folder):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    environment |= {"HF_HOME": str(folder / "hf"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    with serving(hub_with(files)) as address:
        user = subprocess.Popen(
            [sys.executable, "-c", script],
            env=environment | {"HF_ENDPOINT": address},
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        online = user.stdout.readline()
    with user:
        offline = user.communicate(b"the hub is gone\n")[0]
    return json.loads(online) | json.loads(offline)


@pytest.mark.parametrize("name", ["train.csv", "metadata.csv"])
def test_a_hub_datasets_csv_keeps_its_text(name, folder):
    files = {name: b"file_name,question,answer\ndog.jpg,Q,007\ndog.jpg,Q,1.50\n"}
    if name == "train.csv":
        files[name] = b"question,answer\nQ,007\nQ,1.50\n"
    else:
        files["dog.jpg"] = PHOTOS[0].read_bytes()
    seen = seen_online_and_offline(CSV_USER, files, folder)
    assert seen == {"online": ["007", "1.50"], "cached": ["007", "1.50"]}


def test_a_hub_dataset_is_read_and_then_found_in_the_cache(folder):
    rows = [{**row, "image": (folder / row["image"]).read_bytes()} for row in FLAT]
    published = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    published.to_parquet(folder / "train.parquet")
    files = {"train.parquet": (folder / "train.parquet").read_bytes()}
    seen = seen_online_and_offline(HUB_USER, files, folder)

    expected = [
        [f"someone/photos:{number}", answer, xxhash.xxh3_64_hexdigest((folder / i).read_bytes())]
        for number, (i, _, answer) in enumerate(FACTS, start=1)
    ]
    assert seen["train"] == seen["cached"] == expected
    assert [answer for _, answer, _ in seen["slice"]] == ["007", "NA"]
    assert "no dataset that you can read" in seen["typo"]
    assert "data.split" in seen["split"]
    assert "out of reach" in seen["uncached"]
