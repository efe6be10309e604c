"""Errors that end a command with one message and no traceback, and their wording."""

from checkpoint.errors import CheckpointError


class UserError(Exception):
    """Bad input. The message names the file, row or key and the remedy."""


EXPECTED_ERRORS = (UserError, CheckpointError)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
