"""The check of every row before the first step."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import xxhash

from checkpoint.ranks.pulse import beat
from tiletune.data.accounts import Contents, Faults
from tiletune.data.files.row_file import RowFile
from tiletune.data.processing.processor import Processor
from tiletune.data.rows.conversation import BadRow, Conversation
from tiletune.data.sharing import in_processes, spare_cores

BLOCK_ROWS = 1024
PREPARED_ROWS = 2000  # tokenizing is too slow for every row of a large dataset
ROWS_PER_FAULT = 4
DOWNLOADS_AT_ONCE = 16
BLOCKS_PER_PROCESS = 32  # fewer are checked before a fork pays off


class Block(NamedTuple):
    source: int
    file: int
    start: int
    stop: int


@dataclass
class Findings:
    digests: dict[Block, int] = field(default_factory=dict)
    bad: dict[Block, list[int]] = field(default_factory=dict)
    faults: Faults = field(default_factory=partial(Faults, ROWS_PER_FAULT))
    contents: dict[int, Contents] = field(default_factory=partial(defaultdict, Contents))
    prepared: int = 0
    cut: int = 0
    dropped: int = 0

    @classmethod
    def merged(cls, shares: Iterable[Self]) -> Self:
        whole = cls()
        for share in shares:
            whole.digests |= share.digests
            whole.bad |= share.bad
            whole.faults.merge(share.faults)
            for source, contents in share.contents.items():
                whole.contents[source].merge(contents)
            whole.prepared += share.prepared
            whole.cut += share.cut
            whole.dropped += share.dropped
        return whole


def blocks_of(sources: list[list[RowFile]]) -> list[Block]:
    return [
        Block(source, index, start, min(start + BLOCK_ROWS, len(file)))
        for source, files in enumerate(sources)
        for index, file in enumerate(files)
        for start in range(0, len(file), BLOCK_ROWS)
    ]


def scan(
    sources: list[list[RowFile]], blocks: list[Block], processor: Processor | None, urls: bool
) -> Findings:
    """What is found in these blocks. It does not depend on how they are divided."""
    shares = min(spare_cores(), 1 + len(blocks) // BLOCKS_PER_PROCESS)
    jobs = [partial(_scan, sources, blocks[i::shares], processor, urls) for i in range(shares)]
    return Findings.merged(in_processes(jobs))


def _scan(
    sources: list[list[RowFile]], blocks: list[Block], processor: Processor | None, urls: bool
) -> Findings:
    findings = Findings()
    stride = -(-sum(len(file) for files in sources for file in files) // PREPARED_ROWS)
    for block in blocks:
        digest = xxhash.xxh3_64()
        contents = findings.contents[block.source]
        rows = _read(sources[block.source][block.file], block, urls)
        for index, row in enumerate(rows, block.start):
            if processor is not None and isinstance(row, Conversation):
                row = _try_processor(processor, row, findings, fully=index % stride == 0)
            if isinstance(row, Conversation):
                content, has_images = _content(row)
                digest.update(content)
                contents.add(row, has_images)
                continue
            findings.bad.setdefault(block, []).append(index)
            findings.faults.add((block.source, block.file, index), row)
        findings.digests[block] = digest.intdigest()
        beat()
    return findings


def _read(file: RowFile, block: Block, urls: bool) -> Iterable[Conversation | BadRow]:
    if not urls:
        return file.read(block.start, block.stop)
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        rows = file.table.rows(block.start, block.stop)
        return list(pool.map(file.convert, range(block.start, block.stop), rows))


def _try_processor(
    processor: Processor, row: Conversation, findings: Findings, *, fully: bool
) -> Conversation | BadRow:
    try:
        processor.check(row)
        if fully:
            prepared = processor.prepare(row)
            findings.prepared += 1
            findings.dropped += prepared is None
            findings.cut += prepared is not None and prepared.truncated
    except BadRow as error:
        return error
    return row


def _content(row: Conversation) -> tuple[bytes, bool]:
    """What training sees of a row, wherever and however it is saved, and whether it has images."""
    pieces = []
    has_images = False
    for turn in row.turns:
        pieces.append("trained" if turn.supervised else turn.role)
        for part in turn.parts:
            if isinstance(part, str):
                pieces.append(part)
            else:
                pieces.append(part.identity)
                has_images = True
        if turn.tool_use:
            pieces.append(turn.tool_use)
    if row.tools:
        pieces.append(row.tools)
    pieces.append("\n")
    return "\0".join(pieces).encode(errors="surrogatepass"), has_images
