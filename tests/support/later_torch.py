"""A torch in which private names have moved, as far as dtensor_ext can tell."""

import pkgutil
from contextlib import contextmanager
from unittest.mock import patch

from dtensor_ext import _torch_internals


@contextmanager
def hiding(is_hidden):
    """They cannot really be deleted, because this torch's own code still uses them."""
    stock = pkgutil.resolve_name

    def resolve_name(path):
        if is_hidden(path):
            raise AttributeError(path)
        return stock(path)

    with (
        patch.object(pkgutil, "resolve_name", resolve_name),
        patch.object(_torch_internals, "resolve_name", resolve_name),
    ):
        yield
