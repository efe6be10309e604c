"""The error that a user can act on."""


class CheckpointError(Exception):
    """A checkpoint cannot be read or written. The message names the file or key and the remedy."""
