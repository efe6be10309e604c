"""Reads DCP's pickles as plain data. Nothing that a pickle names is imported or called."""

import io
import pickle
from typing import Any

import torch

_EXPECTED_PACKAGES = ("torch", "pathlib", "collections")


class Inert:
    """Stands in for an object or a call, and keeps what the pickle gave it."""

    arguments: tuple[Any, ...]
    state: Any

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in _EXPECTED_PACKAGES:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which DCP does not use")
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return Inert

    def persistent_load(self, reference: Any) -> Any:
        return reference


def load_inert(content: bytes) -> Any:
    """Builtin values, dtypes and sizes come back as they are, and all else as Inert."""
    return _InertUnpickler(io.BytesIO(content)).load()
