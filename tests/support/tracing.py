"""Records the memory, matrix work and collectives of whatever runs under it."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from dtensor_ext._torch_internals import local_of

ACTIVATIONS, COMMUNICATION = "activations", "communication"
_DEVICE = torch.ops.prim.device.default
_COLLECTIVES = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
}


@dataclass(eq=False)
class _Allocation:
    size: int = 0
    kind: str = ACTIVATIONS


class Trace(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.work: Counter[str] = Counter()  # "flops", and the payload bytes of each collective
        self._live: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        # FSDP frees and refills gathered weights by resizing their storage, which is no torch op.
        stock_resize = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> object:
            resized = stock_resize(storage, size)
            self._note(storage).kind = COMMUNICATION
            return resized

        with patch.object(torch.UntypedStorage, "resize_", resize), self:
            yield

    def label(self, tensors: Iterable[torch.Tensor], kind: str) -> None:
        """Applies to the whole life of their memory, the past included."""
        for tensor in tensors:
            self._note(_storage(tensor)).kind = kind

    def sizes(self, kinds: Collection[str]) -> list[int]:
        return [held.size for held in self._live.values() if held.kind in kinds]

    def total(self, kinds: Collection[str]) -> int:
        return sum(self.sizes(kinds))

    def peak(self, always: Collection[str] = (), never: Collection[str] = ()) -> Counter[str]:
        """Bytes by kind at the fullest moment, with some kinds held throughout or elsewhere."""
        held: Counter[str] = Counter()
        fullest, total, most = held.copy(), 0, 0
        permanent: Counter[str] = Counter()
        for allocation, change in self._changes:
            if allocation.kind in never:
                continue
            if allocation.kind in always:
                permanent[allocation.kind] += max(change, 0)
                continue
            held[allocation.kind] += change
            total += change
            if total > most:
                fullest, most = held.copy(), total
        return fullest + permanent

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE:  # most of the calls, on fake tensors
            return args[0].device
        result = op(*args, **(kwargs or {}))
        for tensor in _tensors(result):
            if not tensor.is_meta:  # as in the build that finds a model's shapes
                self._note(_storage(tensor))
        if "c10d" in op.namespace:
            self._count_collective(op, args, result)
        else:
            self.work["flops"] += _flops(op, args, result)
        return result

    def _count_collective(self, op: Any, args: Any, result: Any) -> None:
        spelling = op.name().replace("_", "")
        for fragment, name in _COLLECTIVES.items():
            if fragment in spelling:
                tensors = [*_tensors(args), *_tensors(result)]
                self.work[name] += max(tensor.nbytes for tensor in tensors)
                if op.namespace == "c10d" and name != "all_reduce":  # FSDP's own buffers
                    self.label(tensors, COMMUNICATION)

    def _note(self, storage: torch.UntypedStorage) -> _Allocation:
        key = id(storage)
        if key not in self._live:
            self._live[key] = _Allocation()
            weakref.finalize(storage, self._free, key)
        allocation = self._live[key]
        if change := storage.nbytes() - allocation.size:
            allocation.size += change
            self._changes.append((allocation, change))
        return allocation

    def _free(self, key: int) -> None:
        allocation = self._live.pop(key)
        self._changes.append((allocation, -allocation.size))


def _flops(op: Any, args: Any, result: Any) -> int:
    name = op.name()
    if "_scaled_dot_product" in name:  # torch has no formula for the CPU's kernels
        backward = name.endswith("backward")
        queries, keys = args[backward : backward + 2]
        products = 5 if backward else 2
        return int(2 * products * queries.numel() * keys.shape[2])
    formula = flop_registry.get(
        torch.ops.aten.addmm if name == "aten::addmm_" else op.overloadpacket
    )
    return int(formula(*args, out_val=result)) if formula else 0


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return (local_of(tensor) if isinstance(tensor, DTensor) else tensor).untyped_storage()


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
