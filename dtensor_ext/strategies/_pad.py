"""Constant padding, and cropping by negative pads. A dim that is not padded may stay sharded."""

from collections.abc import Sequence

from dtensor_ext._layout import replicating
from dtensor_ext._torch_internals import is_known
from dtensor_ext.strategies._choice import Choice, Operand, same_placements


def constant_pad(tensor: Operand, pad: Sequence[int], value: float = 0) -> Choice:
    last = len(tensor.shape) - 1
    replicated = {last - i // 2 for i, amount in enumerate(pad) if not is_known(amount == 0)}
    # Every rank writes `value`, so keep only the reduce ops that give `value` back.
    partials = ["avg", "max", "min"] + (["sum"] if value == 0 or not replicated else [])
    return same_placements(replicating(tensor.placements, replicated, partials))
