"""Maps each aten op to its window handler."""

from collections.abc import Callable

import torch

from dtensor_ext._torch_internals import Op
from dtensor_ext.windows import _torch_internals as internals
from dtensor_ext.windows._expand import expand
from dtensor_ext.windows._foreach import foreach
from dtensor_ext.windows._interpolate import interpolate, interpolate_backward
from dtensor_ext.windows._pad import constant_pad
from dtensor_ext.windows._split_cat import cat, slice_, slice_backward, split
from dtensor_ext.windows._view import permute, view
from dtensor_ext.windows._write_guard import check_call

_HANDLERS: dict[Op, internals.Handler] = {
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


def check() -> None:
    internals.NAMES.check()


def register() -> Callable[[], None]:
    """Returns a function that unregisters the handlers."""
    return internals.hook_dispatcher(_HANDLERS, check_call)
