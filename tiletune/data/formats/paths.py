"""Paths into a cell, such as completions.0.response. They lead into JSON text too."""

from collections.abc import Callable, Iterator
from typing import Any

from tiletune.data.formats.cells import LIST_OR_OBJECT, as_list, unpacked
from tiletune.data.formats.columns import called


def at_path(cell: Any, path: str) -> Any:
    """None if the cell has no such value."""
    for step in path.split("."):
        cell = unpacked(cell, LIST_OR_OBJECT)
        if isinstance(cell, dict) and (names := called(step, cell)):
            cell = cell[names[0]]
        elif isinstance(cell, list | dict) and step.removeprefix("-").isdecimal():
            items = as_list(cell, f"the value before {step} in {path}")
            cell = items[int(step)] if -len(items) <= int(step) < len(items) else None
        else:
            return None
    return cell


def leaves(cell: Any, path: str, is_leaf: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Each value inside a cell, with its path."""
    cell = unpacked(cell, LIST_OR_OBJECT)
    if not isinstance(cell, list | dict) or is_leaf(cell):
        yield path, cell
        return
    for step, item in cell.items() if isinstance(cell, dict) else enumerate(cell):
        yield from leaves(item, f"{path}.{step}", is_leaf)
