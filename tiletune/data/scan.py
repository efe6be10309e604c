"""Checks every row: before the first step, and more thoroughly in `tiletune check-data`."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import xxhash

from tiletune.config.schema import DataConfig
from tiletune.data.conversation import BadRow, Conversation, RowProblem
from tiletune.data.files.image_file import decode
from tiletune.data.formats.ignored_columns import may_matter
from tiletune.data.processor import Prepared, Processor, Size
from tiletune.data.row_file import RowFile
from tiletune.data.workers import in_workers, spare_cores
from tiletune.distributed.heartbeat import heartbeat
from tiletune.errors import count

Place = tuple[int, int, int]  # dataset, file, row

_MOST_LAYOUTS = 10_000
_LISTED_COLUMNS = 40
# What differs between rows that have the same fault: a file's name, a quoted value, a number.
_PARTICULARS = re.compile(
    r"(?:^image|^sample|^image_id) .*?(?= (?:is|has) )|^cannot \w+ image \S+"
    r"|(?:but is|image is|^content|is the list|is the object| at) ['\"\[{].*|[0-9][0-9,]*"
    r"|The row is \{.*"
)
ROWS_PER_RANGE = 1024
PREPARED_ROWS = 2000  # tokenizing is too slow for every row of a large dataset
ROWS_PER_FAULT = 4
DOWNLOADS_AT_ONCE = 16
ROWS_AT_ONCE = 64  # in threads; rows may hold their images
RANGES_TO_SHARE = 256  # below this, the check ends before the fork server would have started
RANGES_PER_PROCESS = 32


@dataclass
class Contents:
    """Statistics of one dataset's good rows."""

    rows: int = 0
    with_images: int = 0
    layouts: set[tuple[tuple[str, ...], tuple[str, ...]]] = field(default_factory=set)

    def add(self, row: Conversation, has_images: bool) -> None:
        self.rows += 1
        self.with_images += has_images
        if len(self.layouts) < _MOST_LAYOUTS:
            self.layouts.add((row.columns, row.read))

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        self.with_images += other.with_images
        self.layouts |= other.layouts

    def columns(self) -> str:
        read = {name for _, names in self.layouts for name in names}
        ignored = {name for names, _ in self.layouts for name in names} - read
        text = f"read {_listed(read)}; ignored {_listed(ignored)}"
        if unseen := set(filter(may_matter, ignored)):
            text += f". Warning: the answers may depend on {_listed(unseen)}"
        return text


def describe_columns(config: DataConfig, contents: list[Contents]) -> str:
    if not config.mix:
        return contents[0].columns()
    pairs = zip(config.sources().values(), contents, strict=True)
    return ". ".join(f"{source.path}: {found.columns()}" for source, found in pairs)


def _listed(names: set[str]) -> str:
    shown = [n if n.strip() and n.isprintable() else repr(n) for n in sorted(names)]
    text = ", ".join(name[:60] for name in shown[:_LISTED_COLUMNS]) or "none"
    more = len(shown) - _LISTED_COLUMNS
    return f"{text} and {more:,} more" if more > 0 else text


@dataclass
class Faults:
    """Bad rows by kind, with the first few of each."""

    examples: int
    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, list[tuple[Place, str, str]]] = field(default_factory=dict)

    def add(self, place: Place, row: BadRow) -> None:
        kind = _PARTICULARS.sub("", row.cause)
        self.counts[kind] = self.counts.get(kind, 0) + 1
        if self.counts[kind] <= self.examples:
            self.first.setdefault(kind, []).append((place, row.origin, row.cause))

    def merge(self, other: Self) -> None:
        for kind, rows in other.counts.items():
            self.counts[kind] = self.counts.get(kind, 0) + rows
            self.first[kind] = sorted(self.first.get(kind, []) + other.first[kind])[: self.examples]

    def total(self) -> int:
        return sum(self.counts.values())

    def lines(self) -> Iterator[str]:
        """One line per kind of fault, in order of first occurrence."""
        for kind in sorted(self.counts, key=self.first.__getitem__):
            (_, origin, cause), *others = self.first[kind]
            if self.counts[kind] == 1:
                yield f"{origin}: {cause}"
                continue
            more = ", ..." if self.counts[kind] > self.examples else ""
            rows = f"{count(self.counts[kind], 'row')}, also {_ranges([o for _, o, _ in others])}"
            yield f"{origin}: {cause} ({rows}{more})"


def _ranges(origins: list[str]) -> str:
    """Such as a.jsonl:2-40, 44, b.jsonl:7."""
    pieces: list[str] = []
    last = ("", 0)
    for origin in origins:
        file, _, number = origin.rpartition(":")
        if (file, int(number) - 1) == last:
            pieces[-1] = re.sub(r"-[0-9]+$", "", pieces[-1]) + f"-{number}"
        else:
            pieces.append(number if file == last[0] else origin)
        last = file, int(number)
    return ", ".join(pieces)


class RowRange(NamedTuple):
    source: int
    file: int
    start: int
    stop: int


class Measured(NamedTuple):
    sides: list[Prepared]  # empty if the row is dropped
    sizes: list[Size]  # of its images, if they were decoded


Outcome = tuple[Conversation | BadRow, Measured | None]


@dataclass
class Findings:
    digests: dict[RowRange, int] = field(default_factory=dict)
    bad: dict[RowRange, list[int]] = field(default_factory=dict)
    faults: Faults = field(default_factory=partial(Faults, ROWS_PER_FAULT))
    contents: dict[int, Contents] = field(default_factory=partial(defaultdict, Contents))
    prepared: int = 0
    cut: int = 0
    dropped: int = 0

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        total = cls()
        for part in parts:
            heartbeat()
            total.digests |= part.digests
            total.bad |= part.bad
            total.faults.merge(part.faults)
            for source, contents in part.contents.items():
                total.contents[source].merge(contents)
            total.prepared += part.prepared
            total.cut += part.cut
            total.dropped += part.dropped
        return total


def row_ranges(sources: list[list[RowFile]]) -> list[RowRange]:
    return [
        RowRange(source, index, start, min(start + ROWS_PER_RANGE, len(file)))
        for source, files in enumerate(sources)
        for index, file in enumerate(files)
        for start in range(0, len(file), ROWS_PER_RANGE)
    ]


@dataclass(frozen=True)
class RowCheck:
    sources: list[list[RowFile]]
    processor: Processor | None
    strides: Sequence[int]  # per dataset: every n-th row is tokenized
    threads: int
    decodes: bool = False  # decode those rows' images, instead of only reading headers

    def run(self, spans: Iterable[RowRange], findings: Findings) -> Iterator[Measured | None]:
        """Add each row to `findings`, and yield its measurements if it was tokenized."""
        for span in spans:
            digest = xxhash.xxh3_64()
            contents = findings.contents[span.source]
            for index, (row, measured) in enumerate(self._examine_all(span), span.start):
                if isinstance(row, Conversation):
                    content, has_images = _content(row)
                    digest.update(content)
                    contents.add(row, has_images)
                else:
                    findings.bad.setdefault(span, []).append(index)
                    findings.faults.add((span.source, span.file, index), row)
                if measured:
                    findings.prepared += 1
                    findings.dropped += not measured.sides
                    findings.cut += any(side.truncated for side in measured.sides)
                heartbeat()
                yield measured
            findings.digests[span] = digest.intdigest()

    def findings(self, spans: Iterable[RowRange]) -> Findings:
        findings = Findings()
        deque(self.run(spans, findings), maxlen=0)
        return findings

    def _examine_all(self, span: RowRange) -> Iterator[Outcome]:
        file = self.sources[span.source][span.file]
        examine = partial(self._examine, file, self.strides[span.source])
        rows = enumerate(file.table.rows(span.start, span.stop), span.start)
        return map(examine, rows) if self.threads == 1 else _in_threads(examine, rows, self.threads)

    def _examine(self, file: RowFile, stride: int, numbered: tuple[int, Any]) -> Outcome:
        row = file.convert(*numbered)
        if self.processor is None or not isinstance(row, Conversation):
            return row, None
        try:
            self.processor.check(row)
            if numbered[0] % stride:
                if self.processor.may_be_refused_as_long(row):  # now, and not hours into the run
                    self.processor.prepare_samples(row)
                return row, None
            sides = self.processor.prepare_samples(row)
            if not sides and self.processor.for_inference:  # inference may need only the prompt
                return row, None
            images = sides[0].images if sides and self.decodes else []
            options = self.processor.decoding
            return row, Measured(sides, [decode(image, options).size for image in images])
        except RowProblem as problem:
            return BadRow(row.origin, str(problem)), None
        except BadRow as error:
            return error, None


def scan(
    sources: list[list[RowFile]], spans: list[RowRange], processor: Processor | None, urls: bool
) -> Findings:
    """Check these row ranges. The result does not depend on how they are split among processes."""
    stride = -(-sum(len(file) for files in sources for file in files) // PREPARED_ROWS)
    check = RowCheck(sources, processor, [stride] * len(sources), DOWNLOADS_AT_ONCE if urls else 1)
    workers = min(spare_cores(), 1 + len(spans) // RANGES_PER_PROCESS)
    if workers == 1 or len(spans) < RANGES_TO_SHARE or urls:
        return check.findings(spans)
    return Findings.merged(in_workers(check.findings, [[span] for span in spans], workers))


def _in_threads(
    examine: Callable[[Any], Outcome], rows: Iterator[Any], threads: int
) -> Iterator[Outcome]:
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(rows, ROWS_AT_ONCE)):
            yield from pool.map(examine, batch)


def _content(row: Conversation) -> tuple[bytes, bool]:
    """The row's bytes for the fingerprint, whatever its file format, and whether it has images."""
    pieces = []
    has_images = False
    for turn in row.turns + row.rejected:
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
