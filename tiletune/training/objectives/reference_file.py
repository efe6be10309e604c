"""The reference's log-probabilities on disk: one checksummed line for each batch, as it ends."""

import json
import zlib
from pathlib import Path
from typing import Any

from checkpoint.storage.durable import write_whole


def keep_sound_lines(path: Path, header: dict[str, Any]) -> list[dict[str, Any]]:
    """Drops what a kill or a fault has damaged, and all if it was written under another header."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    texts = (line.partition(b" ") for line in lines)
    records = [json.loads(text) for check, _, text in texts if check == _checksum(text)]
    kept = records[1:] if records[:1] == [json.loads(json.dumps(header))] else []
    write_whole(path, "".join(map(_line, (header, *kept))))
    return kept


def append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(_line(record))


def _line(record: dict[str, Any]) -> str:
    text = json.dumps(record)
    return f"{_checksum(text.encode()).decode()} {text}\n"


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
