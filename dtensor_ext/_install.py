"""Putting the handlers into DTensor's dispatcher, and taking them out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dtensor_ext import _torch_internals as internals
from dtensor_ext._expand import expand
from dtensor_ext._foreach import foreach
from dtensor_ext._interpolate import interpolate, interpolate_backward
from dtensor_ext._pad import constant_pad
from dtensor_ext._split_cat import cat, slice_, slice_backward, split
from dtensor_ext._view import permute, view
from dtensor_ext._write_guard import check_call

_HANDLERS: dict[internals.Op, internals.Handler] = {
    **dict.fromkeys(internals.INTERPOLATE_OPS, interpolate),
    **dict.fromkeys(internals.INTERPOLATE_BACKWARD_OPS, interpolate_backward),
    **dict.fromkeys(internals.SPLIT_OPS, split),
    torch.ops.aten.cat.default: cat,
    torch.ops.aten.slice.Tensor: slice_,
    torch.ops.aten.slice_backward.default: slice_backward,
    torch.ops.aten.constant_pad_nd.default: constant_pad,
    torch.ops.aten.expand.default: expand,
    **dict.fromkeys(internals.VIEW_OPS, view),
    **dict.fromkeys(internals.PERMUTE_OPS, permute),
    **dict.fromkeys(internals.FOREACH_OPS, foreach),
    **dict.fromkeys(internals.COMPOSITE_OPS, internals.decompose),
}

_undo: Callable[[], None] | None = None


def install() -> None:
    """Handle interpolate, split, cat, slice, pad, expand, view and foreach mul and div on DTensors.

    Call it on every rank. A second call does nothing.
    """
    global _undo
    internals.check_private_names()
    if _undo is None:
        _undo = internals.hook_dispatcher(_HANDLERS, check_call)


def uninstall() -> None:
    """Restore stock behaviour, however many times `install()` was called."""
    global _undo
    if _undo is not None:
        _undo()
        _undo = None


@contextmanager
def installed() -> Iterator[None]:
    """Have the handlers for the length of a block, and leave torch as it was."""
    was_installed = _undo is not None
    if not was_installed:
        install()
    try:
        yield
    finally:
        if not was_installed:
            uninstall()
