"""What a pass over the rows has seen: which columns were read, and which faults occur how often."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from tiletune.config.schema import DataConfig
from tiletune.data.conversation import BadRow, Conversation
from tiletune.data.formats.ignored_columns import may_matter
from tiletune.errors import count

Place = tuple[int, int, int]  # dataset, file, row

_MOST_LAYOUTS = 10_000
_LISTED_COLUMNS = 40
# What differs between rows that have the same fault: a file's name, a quoted value, a number.
_PARTICULARS = re.compile(
    r"(?:^image|^sample|^image_id) .*?(?= (?:is|has) )|^cannot \w+ image \S+"
    r"|(?:but is|image is|^content|is the list|is the object| at) ['\"\[{].*|[0-9][0-9,]*"
)


@dataclass
class Contents:
    """Of one dataset's good rows."""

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
    more = f" and {len(shown) - _LISTED_COLUMNS:,} more" * (len(shown) > _LISTED_COLUMNS)
    return ", ".join(name[:60] for name in shown[:_LISTED_COLUMNS]) + more or "none"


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
        """One for each kind, in the order in which they first occur."""
        for kind in sorted(self.counts, key=self.first.__getitem__):
            (_, origin, cause), *others = self.first[kind]
            if self.counts[kind] == 1:
                yield f"{origin}: {cause}"
                continue
            more = ", ..." * (self.counts[kind] > self.examples)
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
