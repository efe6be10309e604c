"""Stock llama-server on a folder that `convert --to gguf` wrote, for benchmarks and tests."""

import base64
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

_SECONDS_TO_START, _SECONDS_TO_ANSWER = 120, 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    def request(self, path: str, content: dict[str, Any] | None = None) -> Any:
        body = content and json.dumps(content).encode()
        url = f"http://127.0.0.1:{self.port}/{path}"
        request = urllib.request.Request(url, body or None, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=_SECONDS_TO_ANSWER) as response:
            return json.load(response)

    def ask(self, question: str, image: Path | None, **settings: Any) -> Any:
        """Greedy, and with nothing kept from the last question."""
        parts: list[dict[str, Any]] = [{"type": "text", "text": question}]
        if image:
            url = f"data:image/*;base64,{base64.b64encode(image.read_bytes()).decode()}"
            parts.insert(0, {"type": "image_url", "image_url": {"url": url}})
        chat = {"messages": [{"role": "user", "content": parts}], "temperature": 0}
        return self.request("v1/chat/completions", chat | {"cache_prompt": False} | settings)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(folder: Path, *flags: str, program: str = "llama-server") -> Iterator[Server]:
    port = free_port()
    files = ["-m", str(folder / "model.gguf"), "--mmproj", str(folder / "mmproj.gguf")]
    command = [program, *files, "--port", str(port), *flags]
    with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            server, deadline = Server(process.pid, port), time.monotonic() + _SECONDS_TO_START
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    server.request("health")
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{log.read().decode()[-3000:]}")
            yield server
        finally:
            process.kill()
