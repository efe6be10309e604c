"""Resize the 11B's token tables on sharded ranks: dtensor_ext beside torchtune's load hook.

    python -m benchmarks.resize_tables [--ranks 2 4] [--repeats 3]

Linux only: peak memory is read from /proc.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor_ext

DIM, PATCH, TILES = 1280, 14, 4
RESIZES = [(448, 560), (560, 1120)]
LOCAL, GLOBAL = "local_token_positional_embedding", "global_token_positional_embedding"

Tables = dict[str, Any]


class Traffic(TorchDispatchMode):
    """The collectives that this rank calls, and the bytes that it receives from other ranks."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.collectives = 0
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
    if collective == "scatter_":  # only the root has inputs
        return 0 if args[1] else int(args[0][0].nbytes)
    raise NotImplementedError(f"No byte count for {collective}.")


def with_dtensor_ext(tables: Tables, tile_size: int) -> Tables:
    """Plain torch calls on DTensors. Shard(0) of the tile grid is a band of the canvas."""
    side = tile_size // PATCH
    local = dtensor_ext.resize_position_table(tables[LOCAL], (side, side), align_corners=True)

    old_side = int((tables[GLOBAL].size(2) - 1) ** 0.5)
    class_tokens, cells = tables[GLOBAL].split([1, old_side**2], dim=2)
    cells = cells.unflatten(2, (old_side, old_side)).transpose(1, 2)
    cells = cells.reshape(1, TILES * old_side, TILES * old_side, DIM).permute(0, 3, 1, 2)
    cells = F.interpolate(cells, (TILES * side,) * 2, mode="bilinear", align_corners=True)
    cells = cells.permute(0, 2, 3, 1).reshape(TILES, side, TILES, side, DIM)
    cells = cells.transpose(1, 2).flatten(2, 3)
    stitched: Any = torch.cat([class_tokens, cells], dim=2)
    return {LOCAL: local, GLOBAL: dtensor_ext.redistribute(stitched, tables[GLOBAL].placements)}


def with_torchtune(tables: Tables, tile_size: int) -> Tables:
    from torchtune.models.clip._position_embeddings import TiledTokenPositionalEmbedding

    with torch.device("meta"):
        module = TiledTokenPositionalEmbedding(TILES, DIM, tile_size, PATCH)
    tables = dict(tables)
    module._load_state_dict_hook(tables, "")
    return tables


def random_tables(mesh: DeviceMesh, tile_size: int) -> Tables:
    torch.manual_seed(0)
    tokens = (tile_size // PATCH) ** 2 + 1
    shapes = {LOCAL: (tokens, DIM), GLOBAL: (TILES, TILES, tokens, DIM)}
    return {
        key: distribute_tensor(torch.randn(shape), mesh, [Shard(0)], src_data_rank=None)
        for key, shape in shapes.items()
    }


def _memory(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def _over_ranks(value: float, op: Any) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return tensor.item()


def measure(resize: Callable[[], Tables], repeats: int) -> tuple[Tables, float, float, float]:
    """The result, bytes received by all ranks, the largest rise in resident memory, seconds."""
    with Traffic() as traffic:  # also the warm-up
        result = resize()
    peak, seconds = 0, []
    for _ in range(repeats):
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, start = _memory("VmRSS"), time.perf_counter()
        resize()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
        peak = max(peak, _memory("VmHWM") - before)
    received = _over_ranks(traffic.received, dist.ReduceOp.SUM)
    return result, received, _over_ranks(peak, dist.ReduceOp.MAX), statistics.median(seconds)


def run_rank(rank: int, ranks: int, store: str, repeats: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    for old, new in RESIZES:
        tables = random_tables(mesh, old)
        dtensor_ext.uninstall()
        expected, *theirs = measure(partial(with_torchtune, tables, new), repeats)
        dtensor_ext.install()
        actual, *ours = measure(partial(with_dtensor_ext, tables, new), repeats)
        for key in tables:
            shards: list[Tensor] = [result[key].to_local() for result in (actual, expected)]
            if not torch.equal(*shards):
                raise SystemExit(f"{key} differs from torchtune's on rank {rank}.")
        for name, (received, peak, seconds) in [("torchtune", theirs), ("dtensor_ext", ours)]:
            if rank == 0:
                print(
                    f"| {old} -> {new} | {ranks} | {name} | {received / 1e6:.1f} "
                    f"| {received / max(theirs[0], 1):.3f} | {peak / 1e6:.0f} | {seconds:.2f} |",
                    flush=True,
                )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Resize the 11B's sharded token tables.")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    # glibc then returns freed tensors to the system, so that resident memory follows them.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 22)
    print("| Tile | Ranks | Method | MB received | Ratio | Peak MB per rank | Seconds |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(run_rank, (ranks, f"{folder}/store", options.repeats), nprocs=ranks)


if __name__ == "__main__":
    main()
