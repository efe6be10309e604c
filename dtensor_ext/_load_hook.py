"""Loading a state dict whose position tables have another size into a sharded module."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.hooks import RemovableHandle

from dtensor_ext._position_table import Size, TileResize, checked_grid
from dtensor_ext._redistribute import reshard
from dtensor_ext._results import contiguous_meta
from dtensor_ext._torch_internals import add_load_hook, local_of, meta_of, sharded_dim, wrap


class ResizeHook:
    """The handle that `register_resize_hook` returns."""

    def __init__(self, handles: list[RemovableHandle]) -> None:
        self._handles = handles

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def register_resize_hook(
    module: nn.Module,
    *names: str,
    prefix_tokens: int = 1,
    grid: Size | None = None,
    new_grid: Size | None = None,
    mode: str = "bilinear",
    align_corners: bool | None = None,
    antialias: bool = False,
) -> ResizeHook:
    """Make `load_state_dict` resize the position tables `names` to the sizes that `module` has.

    `names` are those of parameters or buffers, with shell-style wildcards. A table is
    [tokens, dim], [1, tokens, dim] or [tile rows, tile columns, tokens, dim]. `grid` is the state
    dict's and `new_grid` the module's, each square by default. The other options are those of
    `resize_position_table`.

    A stored table may be a DTensor, or a whole tensor that every rank has. It ends in the
    placements of the module's own, and is never gathered. Works without `install()`.
    """
    options: dict[str, Any] = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    handles = []
    for owner, name in dict.fromkeys(_tables(module, names)):
        table = _Table(name, prefix_tokens, grid, new_grid, options)
        handles.append(add_load_hook(owner, table.hide, first=True))
        handles.append(add_load_hook(owner, table.resize, first=False))
    return ResizeHook(handles)


def _tables(module: nn.Module, patterns: tuple[str, ...]) -> list[tuple[nn.Module, str]]:
    """The module that owns each table, and the table's name in it."""
    if not patterns:
        raise ValueError("Name at least one position table, such as '*position_embeddings'.")
    paths = [path for path, _ in module.named_parameters(remove_duplicate=False)]
    paths += [path for path, _ in module.named_buffers(remove_duplicate=False)]
    tables = []
    for pattern in patterns:
        found = [path.rpartition(".") for path in paths if fnmatchcase(path, pattern)]
        if not found:
            raise ValueError(f"{type(module).__name__} has no parameter or buffer {pattern!r}.")
        tables += [(module.get_submodule(owner), name) for owner, _, name in found]
    return tables


@dataclass
class _Table:
    """A pair of hooks that run before and after the owner's own, which could gather the table."""

    name: str
    prefix_tokens: int
    grid: Size | None
    new_grid: Size | None
    interpolation: dict[str, Any]
    hidden: Tensor | None = None

    def hide(self, owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        self.hidden = state.pop(prefix + self.name, None)

    def resize(self, owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        key, own = prefix + self.name, getattr(owner, self.name)
        stored, self.hidden = state.get(key, self.hidden), None
        if stored is None:
            return
        try:
            state[key] = _resize_like(stored.detach(), own, self._plan(stored, own))
        except ValueError as error:
            raise ValueError(
                f"Cannot resize {key} from {list(stored.shape)} to {list(own.shape)}. {error}"
            ) from error

    def _plan(self, stored: Tensor, own: Tensor) -> TileResize:
        is_tiled = stored.ndim == own.ndim == 4
        if stored.ndim != own.ndim or stored.shape[-1:] != own.shape[-1:]:
            raise ValueError("Only a table's grid and its number of tiles can change.")
        if is_tiled and stored.size(2) == own.size(2) == self.prefix_tokens:
            grid = new_grid = (0, 0)
        else:
            old, new = (
                torch.empty(t.shape[2:] if is_tiled else t.shape, dtype=t.dtype, device="meta")
                for t in (stored, own)
            )
            grid = checked_grid(old, self.prefix_tokens, self.grid)
            new_grid = checked_grid(new, self.prefix_tokens, self.new_grid)
        tiles = (own.size(0), own.size(1)) if is_tiled else (1, 1)
        return TileResize(tiles, self.prefix_tokens, grid, new_grid, **self.interpolation)


@torch.no_grad()
def _resize_like(stored: Tensor, own: Tensor, resize: TileResize) -> Tensor:
    """Resize `stored` to the shape of `own`, and give it the same placements."""
    tiled_shape = (1,) * (4 - stored.ndim) + stored.shape
    # With assign=True, a module that is not sharded takes the state dict's placements.
    like = own if isinstance(own, DTensor) else stored
    if not isinstance(like, DTensor):
        return resize(stored.reshape(tiled_shape)).reshape(own.shape).contiguous()

    mesh = like.device_mesh
    if not isinstance(stored, DTensor):
        whole = (Replicate(),) * mesh.ndim
        stored = wrap(stored, mesh, whole, contiguous_meta(stored.shape, stored.dtype))
    elif stored.device_mesh != mesh:
        raise ValueError(f"It is on {stored.device_mesh}, and the module's on {mesh}.")
    else:
        stored = _to_own_device(stored)  # an offloaded shard cannot travel over NCCL
    if stored.shape == own.shape and resize.grid == resize.new_grid:
        return _to_own_device(reshard(stored, like.placements))

    # On a mesh dim that replicates the result, every rank resizes it, which avoids an all-gather.
    channels = tuple(
        Replicate() if sharded_dim(p) is None else Shard(stored.ndim - 1) for p in like.placements
    )
    table = _to_own_device(reshard(stored, channels))  # a full table is just sliced locally
    table = cast(DTensor, resize(_with_shape(table, tiled_shape)))
    return reshard(_with_shape(table, own.shape), like.placements)


def _to_own_device(table: DTensor) -> DTensor:
    mesh = table.device_mesh
    return wrap(local_of(table).to(mesh.device_type), mesh, table.placements, meta_of(table))


def _with_shape(table: DTensor, shape: tuple[int, ...]) -> DTensor:
    """Add or drop leading dims of size 1, on a table that is sharded on its last dim alone."""
    local = local_of(table)
    placements = tuple(Shard(len(shape) - 1) if p.is_shard() else p for p in table.placements)
    local = local.view(*shape[:-1], local.size(-1))
    return wrap(local, table.device_mesh, placements, contiguous_meta(shape, table.dtype))
