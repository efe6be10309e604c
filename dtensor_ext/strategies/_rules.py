"""Maps each aten op to its strategy, for the installed torch version."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from dtensor_ext._ops import FILTERS, FOREACH
from dtensor_ext.strategies._choice import Operand
from dtensor_ext.strategies._foreach import scale
from dtensor_ext.strategies._interpolate import interpolate, interpolate_backward
from dtensor_ext.strategies._split_cat import cat, constant_pad, slice_, slice_backward, split
from dtensor_ext.strategies._torch_internals import NAMES, Strategy, register_strategies
from dtensor_ext.strategies._view import expand, permute, transpose, view


def _pieces(tensor: Operand, sizes: int | Sequence[int], dim: int = 0) -> int:
    if isinstance(sizes, Sequence):
        return len(sizes)
    return max(-(-tensor.shape[dim] // max(sizes, 1)), 1)


def _foreach(*overloads: str) -> dict[str, Strategy]:
    return {
        name: Strategy(partial(scale, "_." in name), is_foreach=True)
        for name in FOREACH
        if name.endswith(overloads)
    }


_SPLIT = Strategy(split, pieces=_pieces)

# For these ops, every supported torch has no rule, or one that raises or gives wrong values.
_STRATEGIES = {
    **{f"{name}.default": Strategy(partial(interpolate, kind)) for name, kind in FILTERS.items()},
    **_foreach(".Tensor", ".List"),
    "unsafe_split.Tensor": _SPLIT,
    "unsafe_split_with_sizes.default": _SPLIT,
    "expand.default": Strategy(expand, shape_argument=1),
    "view.default": Strategy(view, shape_argument=1),
    "_unsafe_view.default": Strategy(view, shape_argument=1),
}
# From 2.14 on, torch's own rules for these pass the conformance tests.
if torch.__version__ < "2.14":
    _STRATEGIES |= {
        **{
            f"{name}_backward.default": Strategy(interpolate_backward, shape_argument=2)
            for name in FILTERS
        },
        **_foreach(".Scalar", ".ScalarList"),
        "split.Tensor": _SPLIT,
        "split_with_sizes.default": _SPLIT,
        "split_with_sizes_copy.default": _SPLIT,
        "slice.Tensor": Strategy(slice_),
        "slice_backward.default": Strategy(slice_backward, shape_argument=1),
        "cat.default": Strategy(cat, takes_list=True),
        "constant_pad_nd.default": Strategy(constant_pad),
        "permute.default": Strategy(permute),
        "transpose.int": Strategy(transpose),
        "t.default": Strategy(transpose),
    }


def check() -> None:
    NAMES.check()


def register() -> Callable[[], None]:
    """Returns a function that unregisters the strategies."""
    return register_strategies({NAMES.op(name): each for name, each in _STRATEGIES.items()})
