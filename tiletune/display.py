"""What the user sees of a run: a progress bar in a terminal, plain lines elsewhere."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.constrain import Constrain
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from tiletune.distributed.heartbeat import heartbeat
from tiletune.errors import printable
from tiletune.exiting import abandon

# advance(done, status=""). Two spaces separate the items of a status.
Advance = Callable[..., None]

_SECONDS_BETWEEN_LINES = 10.0
# Columns left free for the terminal's ^C, which would wrap a full line and leave the bar behind.
_ROOM_FOR_ECHO = 4
_SHORTEST_BAR = 3


@dataclass
class _WithRightMargin:
    line: RenderableType

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        yield Constrain(self.line, options.max_width - _ROOM_FOR_ECHO)


class _Progress(Progress):
    def get_renderables(self) -> Iterable[RenderableType]:
        return map(_WithRightMargin, super().get_renderables())


class _Output:
    """Writes to stdout, or to stderr once stdout breaks, as when Ctrl-C also ends a `tee`."""

    def __init__(self) -> None:
        # rich redirects both while it shows a bar.
        self._streams = [getattr(s, "rich_proxied_file", s) for s in (sys.stdout, sys.stderr)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streams[0], name)

    def write(self, text: str) -> int:
        while True:
            try:
                self._streams[0].write(text)
                self._streams[0].flush()
            except OSError:
                abandon(self._streams[0])
                if self._streams[1:]:
                    del self._streams[0]
                    continue
            return len(text)

    def flush(self) -> None:
        pass


class Display:
    def __init__(self, speaks: bool) -> None:
        self._console = Console(
            file=cast(IO[str], _Output()),
            quiet=not speaks,
            highlight=False,
            markup=False,
            emoji=False,
        )

    @classmethod
    def of_rank(cls) -> "Display":
        """A display on rank 0 only, going by $RANK, for use outside a process group."""
        return cls(speaks=os.environ.get("RANK", "0") == "0")

    def say(self, message: str | Table) -> None:
        if isinstance(message, str):
            self._console.print(printable(message), soft_wrap=True)
        else:
            self._console.print(message)

    def facts(self, facts: Mapping[str, str]) -> None:
        width = max(map(len, facts))
        self.say("\n".join(f"{name:<{width}}  {value}" for name, value in facts.items()))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Never narrowed to fit, since a cut figure or name would mislead."""
        table = Table(*map(_one_line, header), box=None)
        for row in rows:
            table.add_row(*map(_one_line, row))
        unlimited = self._console.options.update_width(10**6)
        table.width = self._console.measure(table, options=unlimited).maximum
        self._console.print(table, crop=False)

    @contextmanager
    def bar(
        self, title: str, total: int, start: int = 0, transient: bool = False
    ) -> Iterator[Advance]:
        """Outside a terminal, only updates that carry a status are printed, and not too often."""
        columns = (
            TextColumn(title),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        live = self._console.is_terminal and not self._console.quiet
        began, last_line = time.monotonic(), -math.inf
        taken = len(f"{title}  {total}/{total} ") + _SHORTEST_BAR + _ROOM_FOR_ECHO
        with _Progress(
            *columns,
            console=self._console,
            disable=not live,
            expand=True,
            refresh_per_second=4,
            transient=True,
        ) as progress:
            task = progress.add_task(title, total=total, completed=start, status="")

            def advance(done: int, status: str = "") -> None:
                nonlocal began, last_line
                heartbeat()
                if done == start:  # still starting up, which says nothing about the speed
                    began = time.monotonic()
                elapsed = time.monotonic() - began
                seconds = round(elapsed / max(done - start, 1) * (total - done))
                left = f"{timedelta(seconds=seconds)} left" if done > start else ""
                while live and status and taken + len(f"{status}  {left}") > self._console.width:
                    status = status.rpartition("  ")[0]
                line = f"{status}  {left}".strip()
                progress.update(task, completed=done, status=line)
                due = done == total or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES
                if status and due and not live:
                    last_line = time.monotonic()
                    self.say(f"{title} {done}/{total}  {line}")

            yield advance
            progress.live.transient = transient  # an interrupted bar is always erased


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
