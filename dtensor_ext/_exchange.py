"""The window exchange: each rank names the indices it wants, and receives only those it lacks.

Every rank derives the same transfers from the shapes, so no sizes are sent. Data moves along one
mesh dim at a time, in the mesh's own process groups, with one all-to-all for all windows.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from dtensor_ext._layout import (
    Coordinate,
    Layout,
    ShardSlice,
    coordinates,
    overlaps,
    rank_at,
    slice_shape,
)
from dtensor_ext._torch_internals import all_to_all, sharded_dim


class Window(NamedTuple):
    """For one tensor, the slice that each rank holds and the slice that it wants."""

    held: tuple[ShardSlice, ...]
    wanted: tuple[ShardSlice, ...]
    sharded: tuple[bool, ...]  # per mesh dim. No data moves along a Replicate or Partial dim.

    @staticmethod
    def onto(layout: Layout, wanted: Sequence[ShardSlice]) -> "Window":
        sharded = tuple(sharded_dim(placement) is not None for placement in layout.placements)
        return Window(layout.slices, tuple(wanted), sharded)

    def is_view(self) -> bool:
        """Whether on every rank the window is a view of the shard."""
        return all(map(_view_of, self.held, self.wanted))


class _Chunk(NamedTuple):
    """A rectangular part of one rank's shard. `start` is its offset in that shard."""

    window: int
    owner: Coordinate
    start: tuple[int, ...]
    shape: tuple[int, ...]


class _Hop(NamedTuple):
    mesh_dim: int
    send: list[list[_Chunk]]  # per peer
    receive: list[list[_Chunk]]


class _Plan(NamedTuple):
    hops: list[_Hop]
    parts: list[dict[_Chunk, tuple[int, ...]]]  # per window: each chunk's offset in the result


def fetch(mesh: DeviceMesh, shards: Sequence[Tensor], windows: Sequence[Window]) -> list[Tensor]:
    """This rank's window of each tensor, possibly a view of its shard. The dtypes must match."""
    me = tuple(mesh.get_coordinate() or ())
    plan = _plan(mesh.shape, me, tuple(windows))
    arrived: dict[_Chunk, Tensor] = {}

    def read(chunk: _Chunk) -> Tensor:
        if chunk.owner == me:
            return _narrow(shards[chunk.window], chunk.start, chunk.shape)
        return arrived[chunk]

    for hop in plan.hops:
        outgoing = [[read(chunk) for chunk in chunks] for chunks in hop.send]
        arrived |= _exchange_chunks(outgoing, hop.receive, shards[0], mesh.get_group(hop.mesh_dim))

    rank = rank_at(me, mesh.shape)
    results = []
    for shard, window, parts in zip(shards, windows, plan.parts, strict=True):
        shape = slice_shape(window.wanted[rank])
        if view := _view_of(window.held[rank], window.wanted[rank]):
            fits = all(size <= limit for size, limit in zip(shape, shard.shape, strict=True))
            results.append(_narrow(shard, *view) if fits else shard.new_empty(shape))
            continue
        results.append(shard.new_empty(shape))
        for chunk, start in parts.items():
            _narrow(results[-1], start, chunk.shape).copy_(read(chunk))
    return results


def own_slice(mesh: DeviceMesh, slices: Sequence[ShardSlice]) -> ShardSlice:
    return slices[rank_at(mesh.get_coordinate() or (), mesh.shape)]


def copy_common(
    target: Tensor, target_slice: ShardSlice, source: Tensor, source_slice: ShardSlice
) -> None:
    """Copy the elements that both local tensors cover. The slices are in global indices."""
    for source_start, target_start, shape in _common_blocks(source_slice, target_slice):
        _narrow(target, target_start, shape).copy_(_narrow(source, source_start, shape))


def _common_blocks(first: ShardSlice, second: ShardSlice) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Each rectangle of common indices: its start in `first`, in `second`, and its shape."""
    for stretches in product(*map(overlaps, first, second)):
        yield tuple(tuple(stretch[field] for stretch in stretches) for field in range(3))


def _narrow(tensor: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
    for dim, size in enumerate(shape):
        if size != tensor.size(dim):
            tensor = tensor.narrow(dim, start[dim], size)
    return tensor


def _view_of(
    held: ShardSlice, wanted: ShardSlice
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The offset and shape of `wanted` in the shard, or None if it is not one block of it."""
    shape = slice_shape(wanted)
    if not prod(shape):
        return (0,) * len(shape), shape
    start = []
    for have, want, size in zip(held, wanted, shape, strict=True):
        common = list(overlaps(have, want))
        if sum(count for _, _, count in common) != size:
            return None
        if common[-1][0] + common[-1][2] - common[0][0] != size:
            return None
        start.append(common[0][0])
    return tuple(start), shape


def _exchange_chunks(
    outgoing: list[list[Tensor]], incoming: list[list[_Chunk]], like: Tensor, group: ProcessGroup
) -> dict[_Chunk, Tensor]:
    sent = [block for blocks in outgoing for block in blocks]
    buffer = like.new_empty(sum(block.numel() for block in sent))
    offset = 0
    for block in sent:
        buffer.narrow(0, offset, block.numel()).view(block.shape).copy_(block)
        offset += block.numel()

    # As bytes, because backends support only some dtypes.
    width = like.element_size()
    received = all_to_all(
        buffer.view(torch.uint8),
        [width * sum(prod(chunk.shape) for chunk in chunks) for chunks in incoming],
        [width * sum(block.numel() for block in blocks) for blocks in outgoing],
        group,
    )
    chunks = [chunk for chunks in incoming for chunk in chunks]
    if not chunks:
        return {}
    blocks = received.view(like.dtype).split([prod(chunk.shape) for chunk in chunks])
    return {chunk: block.view(chunk.shape) for chunk, block in zip(chunks, blocks, strict=True)}


@lru_cache(maxsize=1024)
def _plan(mesh_shape: tuple[int, ...], me: Coordinate, windows: tuple[Window, ...]) -> _Plan:
    def chunks(index: int, owner: Coordinate, reader: Coordinate) -> dict[_Chunk, tuple[int, ...]]:
        held, wanted, sharded = windows[index]
        if any(a != b and not cut for a, b, cut in zip(owner, reader, sharded, strict=True)):
            return {}
        blocks = _common_blocks(
            held[rank_at(owner, mesh_shape)], wanted[rank_at(reader, mesh_shape)]
        )
        return {_Chunk(index, owner, source, shape): target for source, target, shape in blocks}

    def transfers(m: int, sender: int, receiver: int) -> list[_Chunk]:
        # Before hop m, a chunk is on the rank with its reader's first m mesh coordinates and its
        # owner's remaining ones. A chunk that several readers want is sent once.
        if sender == receiver:
            return []
        found: dict[_Chunk, tuple[int, ...]] = {}
        for head in coordinates(mesh_shape[:m]):
            for tail, index in product(coordinates(mesh_shape[m + 1 :]), range(len(windows))):
                found |= chunks(index, (*head, sender, *me[m + 1 :]), (*me[:m], receiver, *tail))
        return list(found)

    hops = []
    for m, size in enumerate(mesh_shape):
        peers = range(size)
        # All ranks of the group must agree on whether to call all-to-all, so check every pair.
        if any(window.sharded[m] for window in windows) and any(
            transfers(m, sender, receiver) for sender in peers for receiver in peers
        ):
            send = [transfers(m, me[m], peer) for peer in peers]
            hops.append(_Hop(m, send, [transfers(m, peer, me[m]) for peer in peers]))

    parts: list[dict[_Chunk, tuple[int, ...]]] = [{} for _ in windows]
    for index, owner in product(range(len(windows)), coordinates(mesh_shape)):
        parts[index] |= chunks(index, owner, me)
    return _Plan(hops, parts)
