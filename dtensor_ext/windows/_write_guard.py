"""Refuses writes to a view that had to copy its data, because they would not reach the base.

Copies are tracked by storage, so views of a copy are guarded too. A copy becomes writable once
every tensor that it should have aliased has been freed.
"""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary, ref

from torch import UntypedStorage
from torch.distributed.tensor import DTensor

from dtensor_ext._torch_internals import Op, local_of, storage_of
from dtensor_ext.windows._torch_internals import in_backward, written_by

_sources: WeakKeyDictionary[UntypedStorage, list[ref[UntypedStorage]]] = WeakKeyDictionary()


def guard(copy: DTensor, source: DTensor) -> DTensor:
    # In the backward pass such copies become gradients, which must stay writable.
    if not in_backward():
        storage = storage_of(local_of(source))
        _sources[storage_of(local_of(copy))] = [ref(storage), *_sources.get(storage, ())]
    return copy


def check_call(op: Op, args: Sequence[object], kwargs: dict[str, object]) -> None:
    if _sources:
        check_writable(op, written_by(op, args, kwargs))


def check_writable(op: Op, tensors: Iterable[DTensor]) -> None:
    for tensor in tensors if _sources else ():
        if any(source() is not None for source in _sources.get(storage_of(local_of(tensor)), ())):
            raise RuntimeError(
                f"{op} writes to a DTensor of shape {tuple(tensor.shape)} that came from a view, "
                "split, slice or expand which had to copy its data, so the write cannot reach the "
                "original tensor. Write to the original, or clone() the result first."
            )
