"""Registers and unregisters the two layers: strategies and windows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from dtensor_ext._torch_internals import check_shared_names

# Imported on demand, so that a private torch name that moved breaks only the layer that uses it.
STRATEGIES, WINDOWS = "dtensor_ext.strategies._rules", "dtensor_ext.windows._handlers"

_undo: dict[str, Callable[[], None]] = {}


def install(*, windows: bool = True) -> None:
    """Handle interpolate, split, cat, slice, pad, expand, view and foreach mul and div on DTensors.

    Registers sharding strategies where torch's are missing or wrong. These replicate what they
    cannot keep sharded. `windows` adds dispatcher handlers, which fetch only the missing rows.

    Call it on every rank. It only ever adds a layer, and changes nothing if it raises.
    """
    layers = (STRATEGIES, WINDOWS) if windows else (STRATEGIES,)
    check_shared_names()
    for layer in layers:
        import_module(layer).check()
    _switch_to({*_undo, *layers})


def uninstall() -> None:
    """Restore stock behaviour, however many times `install()` was called."""
    _switch_to(set())


@contextmanager
def installed(*, windows: bool) -> Iterator[None]:
    """Run a block with the strategies, and with the windows only if asked. Restores the state."""
    before = set(_undo)
    try:
        if not windows:
            _switch_to(before - {WINDOWS})
        if (WINDOWS if windows else STRATEGIES) not in before:
            install(windows=windows)
        yield
    finally:
        _switch_to(before)


def _switch_to(layers: set[str]) -> None:
    for layer in _undo.keys() - layers:
        _undo.pop(layer)()
    for layer in layers - _undo.keys():
        _undo[layer] = import_module(layer).register()
