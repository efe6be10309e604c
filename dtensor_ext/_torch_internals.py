"""Every private torch name that the library uses, and every difference between releases."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

SUPPORTED_VERSIONS = "2.11 to 2.14"

Op = Any  # an overload, such as torch.ops.aten.view.default
Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], object]

_required: list[str] = []


def _resolve(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"dtensor_ext supports torch {SUPPORTED_VERSIONS}. It needs "
            f"{name.replace(':', '.')}, which torch {torch.__version__} does not have."
        ) from error


def _require(name: str) -> Any:
    _required.append(name)
    return _resolve(name)


def check_private_names() -> None:
    for name in _required:
        _resolve(name)


_DTensorSpec = _require("torch.distributed.tensor._dtensor_spec:DTensorSpec")
_TensorMeta = _require("torch.distributed.tensor._dtensor_spec:TensorMeta")
_StridedShard = _require("torch.distributed.tensor.placement_types:_StridedShard")
_collectives = _require("torch:ops._c10d_functional")
foreach_norm = _require("torch:_foreach_norm")
foreach_mul_ = _require("torch:_foreach_mul_")


class Meta(NamedTuple):
    """What a DTensor says of the whole tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def local_of(tensor: DTensor) -> Tensor:
    """The shard itself. `to_local()` would go through autograd."""
    return tensor._local_tensor


def wrap(local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], meta: Meta) -> DTensor:
    """Make a DTensor below autograd."""
    spec = _DTensorSpec(mesh, placements, _TensorMeta(torch.Size(meta.shape), *meta[1:]))
    return DTensor(local, spec, requires_grad=False)


def sharded_dim(placement: Placement) -> int | None:
    if isinstance(placement, (Shard, _StridedShard)):
        return cast(int, placement.dim)
    return None


def split_factor(placement: Placement) -> int:
    return int(placement.split_factor) if isinstance(placement, _StridedShard) else 1


def shard(dim: int, split_factor: int = 1) -> Placement:
    if split_factor == 1:
        return Shard(dim)
    return cast(Placement, _StridedShard(dim, split_factor=split_factor))


def reduce_partial(
    local: Tensor, partial: Partial, mesh: DeviceMesh, mesh_dim: int, onto: Placement
) -> Tensor:
    """All-reduce, or reduce-scatter if `onto` is a Shard."""
    if isinstance(onto, Shard):
        reduced = partial._reduce_shard_value(local, mesh, mesh_dim, onto)
    else:
        reduced = partial._reduce_value(local.contiguous(), mesh, mesh_dim)
    return cast(Tensor, reduced.wait()) if hasattr(reduced, "wait") else reduced


def all_reduce(tensor: Tensor, reduce_op: str, group: ProcessGroup) -> Tensor:
    pending = _collectives.all_reduce(tensor, reduce_op, group.group_name)
    return cast(Tensor, _collectives.wait_tensor(pending))


def all_to_all(
    outgoing: Tensor, receive_sizes: Sequence[int], send_sizes: Sequence[int], group: ProcessGroup
) -> Tensor:
    pending = _collectives.all_to_all_single(outgoing, receive_sizes, send_sizes, group.group_name)
    return cast(Tensor, _collectives.wait_tensor(pending))
