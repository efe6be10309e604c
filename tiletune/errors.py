"""Errors that end a command with one message and no traceback, and their wording."""

import re
from numbers import Integral

from checkpoint.errors import ExpectedError

# Control characters but tab and newline, and the stand-ins for a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(ExpectedError):
    """Bad input. The message names the file, row or key and the remedy."""


MAX_NEW_TOKENS = 2**17  # the longest context of any family


def check_flag(flag: str, value: float | None, most: int, least: int = 1) -> None:
    """Catches a typo that would take hours to fail. `most` is far above any real use."""
    if value is not None and not least <= value <= most:
        raise UserError(f"{flag} is {value}. Use {least} or more, up to the limit of {most:,}.")


def whole_number(name: str, value: object, most: int) -> int:
    """Validates a positive integer argument of the Python API."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) <= most:
        raise UserError(f"{name} is {value!r:.60}. Use a whole number from 1 to {most:,}.")
    return int(value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def gflop_text(gflop: float) -> str:
    return f"{gflop:,.0f}" if gflop >= 100 else f"{gflop:.3g}"


def printable(text: str) -> str:
    """Escapes control characters, as in a Python string, so that a terminal cannot obey them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
