"""Renaming of dotted keys by their leading parts."""

from collections.abc import Mapping

KeyTable = Mapping[str, str]


def renamed(name: str, table: KeyTable) -> str:
    """Replace the longest run of leading parts that the table lists."""
    prefix = name
    while prefix not in table:
        if not prefix:
            raise KeyError(name)
        prefix = prefix.rpartition(".")[0]
    return table[prefix] + name[len(prefix) :]
