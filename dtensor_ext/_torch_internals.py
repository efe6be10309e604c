"""The private torch names that both layers and the plain functions share.

Each is looked up on first use, so a name that torch moves breaks only the code that needs it.
"""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard
from torch.utils.hooks import RemovableHandle

SUPPORTED_VERSIONS = "2.11 to 2.16"

Op = Any  # an overload, such as torch.ops.aten.view.default
Spec = Any  # a DTensorSpec
Placements = tuple[Placement, ...]


class PrivateNames:
    """Torch's private objects by short names, given their paths as `module:attribute`."""

    def __init__(self, user: str, **paths: str) -> None:
        self._user, self.paths = user, paths

    def __getattr__(self, name: str) -> Any:
        if name not in self.paths:
            raise AttributeError(name)
        setattr(self, name, self.find(self.paths[name]))
        return getattr(self, name)

    def check(self) -> None:
        for path in self.paths.values():
            self.find(path)

    def op(self, name: str) -> Op:
        return self.find(f"torch:ops.aten.{name}")

    def find(self, path: str) -> Any:
        try:
            return resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"dtensor_ext supports torch {SUPPORTED_VERSIONS}. It needs "
                f"{path.replace(':', '.')} for {self._user}, and torch {torch.__version__} does "
                "not have it."
            ) from error


_SPECS = "torch.distributed.tensor._dtensor_spec"
_names = PrivateNames(
    "sharded tensors",
    DTensorSpec=f"{_SPECS}:DTensorSpec",
    TensorMeta=f"{_SPECS}:TensorMeta",
    order_flag=f"{_SPECS}:DTensorSpec.use_strided_shard_as_shard_order",
    shard_order=f"{_SPECS}:DTensorSpec._maybe_convert_StridedShard_to_shard_order",
    StridedShard="torch.distributed.tensor.placement_types:_StridedShard",
    local_tensor="torch.distributed.tensor:DTensor._local_tensor",
    reduce_value="torch.distributed.tensor:Partial._reduce_value",
    reduce_shard_value="torch.distributed.tensor:Partial._reduce_shard_value",
    Pending="torch.distributed._functional_collectives:AsyncCollectiveTensor",
    all_reduce="torch:ops._c10d_functional.all_reduce",
    all_to_all="torch:ops._c10d_functional.all_to_all_single",
    wait="torch:ops._c10d_functional.wait_tensor",
    guard_or_false="torch.fx.experimental.symbolic_shapes:guard_or_false",
)
_clipping = PrivateNames("clipping", norm="torch:_foreach_norm", mul_="torch:_foreach_mul_")
# For tiletune, so that the project keeps its private names in one package.
_casting = PrivateNames("mixed precision", copy_="torch:_foreach_copy_", add_="torch:_foreach_add_")
_dcp = PrivateNames("DCP's index", place="torch.distributed.checkpoint.filesystem:_StorageInfo")
_traces = PrivateNames(
    "stall reports",
    dump="torch:_C._distributed_c10d._dump_fr_trace",
    nccl="torch:_C._distributed_c10d._dump_nccl_trace",
)
_graphs = PrivateNames(
    "CUDA graphs",
    end_allocation="torch._C:_cuda_endAllocateToPool",
    release_pool="torch._C:_cuda_releasePool",
)

# Older releases know a strided shard only as FSDP x TP makes it. They cannot redistribute an
# interleaved one, and transposing a tensor leaves its strided shards on the wrong dim.
HAS_INTERLEAVED_SHARDS = torch.__version__ >= "2.14"


def check_shared_names() -> None:
    _names.check()


def is_known(condition: bool) -> bool:
    """False if the condition depends on a data-dependent size, and so cannot be decided."""
    return bool(_names.guard_or_false(condition))


def foreach_norm(tensors: list[Tensor], norm_type: float, dtype: torch.dtype) -> list[Tensor]:
    return list(_clipping.norm(tensors, norm_type, dtype))


def foreach_mul_(tensors: list[Tensor], scale: Tensor) -> None:
    _clipping.mul_(tensors, scale)


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    _casting.copy_(targets, sources)


def foreach_add_(targets: list[Tensor], sources: list[Tensor]) -> None:
    _casting.add_(targets, sources)


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Free the pool of a failed CUDA graph capture. Raises if torch has already done so."""
    _graphs.end_allocation(device.index, pool)
    _graphs.release_pool(device.index, pool)


def storage_info(file: str, offset: int, length: int) -> Any:
    return _dcp.place(file, offset, length)


def flight_recorder_dump() -> bytes:
    return bytes(_traces.nccl() if torch.cuda.is_initialized() else _traces.dump())


class Meta(NamedTuple):
    """A DTensor's global shape, strides and dtype."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def meta_of(tensor: Tensor) -> Meta:
    return Meta(tensor.shape, tensor.stride(), tensor.dtype)


def local_of(tensor: DTensor) -> Tensor:
    """The local shard, without the autograd node that `to_local()` adds."""
    return tensor._local_tensor


def storage_of(local: Tensor) -> torch.UntypedStorage:
    return (cast(Any, local).elem if isinstance(local, _names.Pending) else local).untyped_storage()


def make_spec(mesh: DeviceMesh, placements: tuple[Placement, ...], meta: Meta | None) -> Spec:
    tensor_meta = meta and _names.TensorMeta(torch.Size(meta.shape), meta.stride, meta.dtype)
    # On a mesh of several dims, DTensor takes a strided shard for a shard order unless told not to.
    is_interleaved = (
        len(placements) > 1
        and any(isinstance(placement, _names.StridedShard) for placement in placements)
        and _names.shard_order(placements, mesh) is None
    )
    if is_interleaved:
        return _names.DTensorSpec(
            mesh, placements, tensor_meta, use_strided_shard_as_shard_order=False
        )
    return _names.DTensorSpec(mesh, placements, tensor_meta)


def from_spec(local: Tensor, spec: Spec) -> DTensor:
    """Build a DTensor without autograd."""
    return DTensor(local, spec, requires_grad=False)


def wrap(local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], meta: Meta) -> DTensor:
    return from_spec(local, make_spec(mesh, placements, meta))


def sharded_dim(placement: Placement) -> int | None:
    if isinstance(placement, (Shard, _names.StridedShard)):
        return cast(int, placement.dim)
    return None


def split_factor(placement: Placement) -> int:
    return int(placement.split_factor) if isinstance(placement, _names.StridedShard) else 1


def shard(dim: int, split_factor: int = 1) -> Placement:
    if split_factor == 1:
        return Shard(dim)
    return cast(Placement, _names.StridedShard(dim, split_factor=int(split_factor)))


def is_special_partial(placement: Placement) -> bool:
    """A Partial that needs more than a reduction: a norm's root, or a row-wise embedding's mask."""
    return isinstance(placement, Partial) and type(placement) is not Partial


def reduce_partial(
    local: Tensor, partial: Partial, mesh: DeviceMesh, mesh_dim: int, onto: Placement
) -> Tensor:
    """All-reduce, or reduce-scatter if `onto` is a Shard."""
    if isinstance(onto, Shard):
        reduced = partial._reduce_shard_value(local, mesh, mesh_dim, onto)
    else:
        reduced = partial._reduce_value(local.contiguous(), mesh, mesh_dim)
    if isinstance(reduced, _names.Pending):
        return cast(Tensor, cast(Any, reduced).wait())
    return reduced


def all_reduce(tensor: Tensor, reduce_op: str, group: ProcessGroup) -> Tensor:
    return cast(Tensor, _names.wait(_names.all_reduce(tensor, reduce_op, group.group_name)))


def all_to_all(
    outgoing: Tensor, receive_sizes: Sequence[int], send_sizes: Sequence[int], group: ProcessGroup
) -> Tensor:
    pending = _names.all_to_all(outgoing, receive_sizes, send_sizes, group.group_name)
    return cast(Tensor, _names.wait(pending))


def add_load_hook(module: nn.Module, hook: Callable[..., None], first: bool) -> RemovableHandle:
    """The public `register_load_state_dict_pre_hook` cannot put a hook before the others."""
    handle: RemovableHandle = module.register_load_state_dict_pre_hook(hook)
    cast(Any, module._load_state_dict_pre_hooks).move_to_end(handle.id, last=not first)
    return handle
