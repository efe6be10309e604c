"""Errors that end a command with one message and no traceback."""

from checkpoint.errors import CheckpointError


class UserError(Exception):
    """Bad input. The message names the file, row or key and the remedy."""


EXPECTED_ERRORS = (UserError, CheckpointError)
