"""Errors that a user can act on."""


class ExpectedError(Exception):
    """Ends a command with its message, and no traceback."""


class CheckpointError(ExpectedError):
    """A checkpoint cannot be read or written. The message names the file or key and the remedy."""
