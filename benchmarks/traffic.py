"""Counting collectives and their bytes, as they are dispatched."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """The collectives that this rank calls, and the bytes that it receives from other ranks."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.collectives = 0
        self.kinds: set[str] = set()
        self.received = 0

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # comes back as ops on the shards
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if "c10d" in op.namespace and name not in ("wait_tensor", "_wrap_tensor_autograd"):
            self.collectives += 1
            self.kinds.add(name)
            self.received += _bytes_received(name, args, result)
        return result


def _bytes_received(collective: str, args: Any, result: Any) -> int:
    if collective == "all_to_all_single":
        own_rows = args[1][dist.distributed_c10d._resolve_process_group(args[3]).rank()]
        return int(result.nbytes - result[:own_rows].nbytes)
    if collective == "all_gather_into_tensor":
        return int(result.nbytes - args[0].nbytes)
    if collective == "reduce_scatter_tensor":
        return int(args[0].nbytes - result.nbytes)
    if collective == "all_reduce":  # as a ring does it
        size = dist.distributed_c10d._resolve_process_group(args[2]).size()
        return int(2 * result.nbytes * (size - 1) // size)
    if collective == "allgather_":  # as Python objects travel
        return int(sum(part.nbytes for part in args[0][0]) - args[1][0].nbytes)
    if collective == "_allgather_base_":  # and in torch 2.16
        return int(args[0].nbytes - args[1].nbytes)
    if collective == "scatter_":  # only the root has inputs
        return 0 if args[1] else int(args[0][0].nbytes)
    if collective == "broadcast_":
        is_root = dist.ProcessGroup.unbox(args[1]).rank() == args[2]
        return 0 if is_root else int(args[0][0].nbytes)
    raise NotImplementedError(f"No byte count for {collective}.")
