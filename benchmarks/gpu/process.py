"""A trainer's process, followed through the lines that it appends to metrics.jsonl."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from checkpoint.run_layout import METRICS

_POLL_SECONDS = 0.002
_SHOWN_LINES = 30


class RunError(Exception):
    """Its first line says what happened, and the rest is the end of the process's output."""


class Record(NamedTuple):
    time: float  # when the line appeared, by time.monotonic
    values: dict[str, Any]


class Process:
    """It writes to `output_dir`. Closing it ends its workers too."""

    def __init__(
        self,
        command: Sequence[str],
        output_dir: Path,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._metrics, self._log = output_dir / METRICS, output_dir.with_suffix(".log")
        self._bytes_read, self._is_closed = 0, False
        self.started = time.monotonic()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=cwd,
                env=env,
                start_new_session=True,
            )

    def send(self, message: Mapping[str, Any]) -> None:
        """As its whole standard input. If it has died, `records` says so."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(json.dumps(message).encode())

    def records(self, timeout: float) -> Iterator[Record]:
        """Each new line, until the process exits. Raises RunError if it fails or takes too long."""
        deadline = time.monotonic() + timeout
        while True:
            status = self._process.poll()  # before reading, so that no last line is lost
            lines, now = self._new_lines(), time.monotonic()
            for line in lines:
                self._bytes_read += len(line) + 1
                yield Record(now, json.loads(line))
            if status == 0:
                return
            if status is not None:
                raise self.error(f"exit status {status}")
            if now > deadline:
                raise self.error(f"stopped after {timeout:g} s (--timeout)")
            time.sleep(_POLL_SECONDS)

    def error(self, reason: str) -> RunError:
        return RunError("\n".join([reason, *self.output()[-_SHOWN_LINES:]]))

    def output(self) -> list[str]:
        return self._log.read_text(errors="replace").splitlines()

    def close(self) -> None:
        if self._is_closed:  # its id may be another process's by now
            return
        self._is_closed = True
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _new_lines(self) -> list[bytes]:
        if not self._metrics.exists():
            return []
        with self._metrics.open("rb") as file:
            file.seek(self._bytes_read)
            return file.read().split(b"\n")[:-1]
