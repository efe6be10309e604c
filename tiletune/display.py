"""What the user sees of a run: a progress bar in a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from checkpoint.ranks.pulse import beat
from tiletune.errors import printable

# Called with the amount done so far and, optionally, a status.
Advance = Callable[..., None]

_SECONDS_BETWEEN_LINES = 10.0


class Display:
    def __init__(self, speaks: bool) -> None:
        self._console = Console(quiet=not speaks, highlight=False, markup=False, emoji=False)

    def say(self, message: str | Table) -> None:
        if isinstance(message, str):
            self._console.print(printable(message), soft_wrap=True)
        else:
            self._console.print(message)

    def facts(self, facts: Mapping[str, str]) -> None:
        width = max(map(len, facts))
        self.say("\n".join(f"{name:<{width}}  {value}" for name, value in facts.items()))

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
        began, last_line = time.monotonic(), -_SECONDS_BETWEEN_LINES
        with Progress(
            *columns,
            console=self._console,
            disable=not live,
            expand=True,
            refresh_per_second=4,
            transient=transient,
        ) as progress:
            task = progress.add_task(title, total=total, completed=start, status="")

            def advance(done: int, status: str = "") -> None:
                nonlocal last_line
                beat()
                elapsed = time.monotonic() - began
                left = timedelta(seconds=round(elapsed / max(done - start, 1) * (total - done)))
                line = f"{status}  {left} left".lstrip()
                progress.update(task, completed=done, status=line)
                due = done == total or elapsed - last_line >= _SECONDS_BETWEEN_LINES
                if status and due and not live:
                    last_line = elapsed
                    self.say(f"{title} {done}/{total}  {line}")

            yield advance
