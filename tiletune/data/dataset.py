"""A map-style dataset over the user's files: the checked rows, mixed by weight."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, islice
from typing import Self

import xxhash

from tiletune.config.schema import DataConfig
from tiletune.data.conversation import MAX_EPOCH_GROWTH, BadRow, Conversation
from tiletune.data.formats.reader import RowReader
from tiletune.data.processor import Processor
from tiletune.data.row_file import RowFile, open_row_files, passed_over
from tiletune.data.scan import Findings, describe_columns, row_ranges, scan
from tiletune.distributed.collectives import on_every_rank, rank_and_size
from tiletune.distributed.heartbeat import heartbeat, without_timeout
from tiletune.errors import UserError, count

_LISTED_FAULTS = 20


@dataclass(frozen=True)
class Mixture:
    sizes: tuple[int, ...]
    draws: tuple[int, ...]  # per epoch; a dataset with more draws than rows repeats
    interleaved: bool

    @classmethod
    def of(cls, sizes: Sequence[int], weights: Sequence[float | None]) -> Self:
        """With weights, the shortest epoch that has their proportions and holds every row."""
        if all(weight is None for weight in weights):
            return cls(tuple(sizes), tuple(sizes), interleaved=False)
        shares = [Fraction(1 if weight is None else weight) for weight in weights]
        scale = max(size / share for size, share in zip(sizes, shares, strict=True))
        draws = tuple(round(scale * share) for share in shares)
        if sum(draws) > MAX_EPOCH_GROWTH * sum(sizes):
            raise UserError(
                f"The weights in data.mix would repeat the {sum(sizes):,} rows over "
                f"{MAX_EPOCH_GROWTH:,} times in one epoch. Raise the smallest weight."
            )
        return cls(tuple(sizes), draws, interleaved=True)

    def __len__(self) -> int:
        return sum(self.draws)

    def locate(self, index: int) -> tuple[int, int]:
        """(dataset, row) for an index into the epoch."""
        remaining = len(self)
        if not 0 <= index < remaining:
            raise IndexError(f"index {index} is outside an epoch of {remaining} samples")
        for source, draws in enumerate(self.draws):
            # Each dataset takes evenly spaced indices among those that the earlier ones left.
            earlier, through = (
                -(-stop * draws // remaining) if self.interleaved else min(stop, draws)
                for stop in (index, index + 1)
            )
            if through > earlier:
                return source, earlier % self.sizes[source]
            index -= earlier
            remaining -= draws
        raise AssertionError("the last dataset takes every index that is left")


class _GoodRows:
    """The rows of one dataset's files, without its bad ones."""

    def __init__(self, files: list[RowFile], bad: list[tuple[int, int]]) -> None:
        self.files = files
        self._starts = [0, *accumulate(map(len, files))]
        self._good_before_bad = [
            self._starts[file] + row - earlier for earlier, (file, row) in enumerate(sorted(bad))
        ]

    def __len__(self) -> int:
        return self._starts[-1] - len(self._good_before_bad)

    def locate(self, index: int) -> tuple[RowFile, int]:
        heartbeat()  # every loop over rows passes through here
        index += bisect_right(self._good_before_bad, index)
        file = bisect_right(self._starts, index) - 1
        return self.files[file], index - self._starts[file]

    def __getitem__(self, index: int) -> Conversation:
        file, index = self.locate(index)
        row = file[index]
        if isinstance(row, BadRow):
            raise row
        return row


class Dataset:
    """Holds an index and no rows. It can be forked and pickled."""

    def __init__(
        self, config: DataConfig, sources: list[list[RowFile]], findings: Findings
    ) -> None:
        bad: list[list[tuple[int, int]]] = [[] for _ in sources]
        for span, rows in findings.bad.items():
            bad[span.source] += ((span.file, row) for row in rows)
        self._sources = [_GoodRows(*pair) for pair in zip(sources, bad, strict=True)]
        self.skipped = sum(map(len, bad))
        _refuse_bad_rows(config, self._sources, findings, self.skipped)

        weights = [source.weight for source in config.sources().values()]
        self._mixture = Mixture.of([len(rows) for rows in self._sources], weights)
        contents = [findings.contents[source] for source in range(len(sources))]
        self.rows_with_images = sum(found.with_images for found in contents)
        self.columns = describe_columns(config, contents)
        self._summary = self._describe(config, findings)
        digests = [digest for _, digest in sorted(findings.digests.items())]
        identity = repr((digests, self._mixture.draws, self._mixture.interleaved))
        self.fingerprint = xxhash.xxh3_128_hexdigest(identity.encode())

    def __len__(self) -> int:
        return len(self._mixture)

    def __getitem__(self, index: int) -> Conversation:
        """Raises BadRow if the row has gone bad since the check, as when its image is deleted."""
        source, row = self._mixture.locate(int(index))
        return self._sources[source][row]

    def __iter__(self) -> Iterator[Conversation]:
        return (self[index] for index in range(len(self)))

    def row_id(self, index: int) -> int:
        """The row's index among all distinct rows. Repeats in a weighted mix share it."""
        source, row = self._mixture.locate(int(index))
        return sum(self._mixture.sizes[:source]) + row

    def distinct(self, among: Iterable[int] | None = None) -> list[int]:
        """One sample index per row, without the repeats of a weighted mix."""
        indices = range(len(self)) if among is None else among
        return sorted({self.row_id(index): index for index in indices}.values())

    def cells(self, index: int) -> object:
        """The row as its file holds it."""
        source, row = self._mixture.locate(int(index))
        file, row = self._sources[source].locate(row)
        return next(iter(file.table.rows(row, row + 1)))

    def summary(self) -> str:
        return self._summary

    def _describe(self, config: DataConfig, findings: Findings) -> str:
        parts = []
        for rows, draws in zip(self._sources, self._mixture.draws, strict=True):
            more = f" and {len(rows.files) - 1} more" if len(rows.files) > 1 else ""
            share = f" ({draws / len(self):.0%} of an epoch)" if config.mix else ""
            parts.append(f"{count(len(rows), 'row')} from {rows.files[0].name}{more}{share}")
        parts.append(f"{self.rows_with_images:,} with images")
        if self.skipped:
            parts.append(f"{count(self.skipped, 'bad row')} skipped")
        parts.append(passed_over([rows.files for rows in self._sources]))
        if findings.cut or findings.dropped:
            sampled = findings.prepared < sum(self._mixture.sizes)
            parts.append(
                f"{findings.cut:,} cut and {findings.dropped:,} dropped"
                + (f" in a sample of {findings.prepared:,}" if sampled else "")
                + f" at data.max_tokens={config.max_tokens}"
            )
        return ", ".join(filter(None, [*parts, self._sources[0].files[0].reader.remark]))


def open_dataset(
    config: DataConfig, processor: Processor | None = None, reader: type[RowReader] = RowReader
) -> Dataset:
    """Index and check every row. Under a process group, all ranks must call it."""
    rank, ranks = rank_and_size()
    sources: list[list[RowFile]] = []

    def index_files() -> list[list[int]]:
        with without_timeout():
            sources.extend(open_row_files(config, rank, reader))
            return [[len(file) for file in files] for files in sources]

    sizes = on_every_rank(index_files)
    for other, theirs in enumerate(sizes):
        if theirs != sizes[0]:
            raise UserError(
                f"Rank 0 finds {sum(map(sum, sizes[0])):,} rows in {config.path} and rank {other} "
                f"finds {sum(map(sum, theirs)):,}. Give every node the same files."
            )
    spans = row_ranges(sources)[rank::ranks]
    per_rank = on_every_rank(lambda: scan(sources, spans, processor, config.allow_urls))
    return Dataset(config, sources, Findings.merged(per_rank))


def _refuse_bad_rows(
    config: DataConfig, sources: list[_GoodRows], findings: Findings, bad: int
) -> None:
    paths = [source.path for source in config.sources().values()]
    empty = [path for path, rows in zip(paths, sources, strict=True) if not len(rows)]
    if bad and (empty or config.bad_rows == "stop"):
        total = bad + sum(map(len, sources))
        trains = sources[0].files[0].reader.needs_answers
        lines = [
            f"{bad:,} of {count(total, 'row')} cannot be {'trained on' if trains else 'read'}:"
        ]
        lines += (f"  {line}" for line in islice(findings.faults.lines(), _LISTED_FAULTS))
        if (more := len(findings.faults.counts) - _LISTED_FAULTS) > 0:
            lines.append(f"  and {count(more, 'other fault')}: see `tiletune check-data`")
        going_on = "train" if trains else "go on"
        remedy = f"Repair them, or set data.bad_rows=skip to {going_on} without them."
        lines.append(f"That leaves no row of {empty[0]}." if empty else remedy)
        raise UserError("\n".join(lines))
    if empty:
        raise UserError(f"{empty[0]} has no rows.")
    if findings.dropped == sum(map(len, sources)):
        raise UserError(
            f"Every row is dropped for being longer than data.max_tokens={config.max_tokens}. "
            "Raise that limit, which the model's context caps, or give images fewer tokens."
        )
