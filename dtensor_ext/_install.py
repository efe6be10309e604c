"""Putting the handlers into DTensor's dispatcher, and taking them out again."""

from dtensor_ext._torch_internals import check_private_names


def install() -> None:
    """Register the strategies."""
    check_private_names()


def uninstall() -> None:
    """Restore stock behaviour."""
