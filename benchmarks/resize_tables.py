"""Load the 11B's position tables at another tile size: tiletune beside torchtune's load hook.

    python -m benchmarks.resize_tables [--ranks 2 4] [--repeats 5]

Each method goes from a checkpoint's file to the same FSDP parameters. The file has holes where the
other weights would be. Linux only: peak memory is read from /proc.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, empty
from torchtune.models.clip import TiledTokenPositionalEmbedding, TilePositionalEmbedding

import dtensor_ext
from benchmarks.convert_memory import shortened_11b
from benchmarks.traffic import Traffic
from checkpoint.load import load_weights
from checkpoint.open import open_source
from checkpoint.storage.regions import write_slices
from tiletune.distributed.shards import full_slices, local_tensor
from tiletune.models.mllama import keys as tensors
from tiletune.models.mllama.config import MllamaSpec
from tiletune.models.mllama.native.torchtune import create_torchtune
from tiletune.models.registry import tensor_shapes

RESIZES = [(448, 560), (560, 1120)]
PEER = "torchtune's hook"
TORCHTUNE_KEYS = {
    tensors.LOCAL_TABLE: "tokens.local_token_positional_embedding",
    tensors.TILED_TABLE: "tokens.global_token_positional_embedding",
    tensors.PRE_TILE_TABLE: "pre_tile.embedding",
    tensors.POST_TILE_TABLE: "post_tile.embedding",
}


def write_tables(folder: Path, spec: MllamaSpec) -> None:
    shapes = tensor_shapes(spec)
    folder.mkdir()
    blocks = create_torchtune(folder, spec, dict.fromkeys(shapes, torch.bfloat16))
    for name in TORCHTUNE_KEYS:
        write_slices(blocks[name], full_slices(shapes[name]), torch.randn(shapes[name]).bfloat16())


class Loads:
    """Three ways to fill torchtune's table modules, in float32 and sharded by FSDP."""

    def __init__(self, folder: Path, tile_size: int, mesh: DeviceMesh) -> None:
        self.source, self.mesh = open_source(str(folder)), mesh
        self.spec = self.source.description.spec.resized(tile_size)
        vision = self.spec.vision
        tiles, width = vision.max_tiles, vision.hidden_size
        self.model = nn.Module()
        with torch.device("meta"):
            self.model.tokens = TiledTokenPositionalEmbedding(
                tiles, width, tile_size, vision.patch_size
            )
            self.model.pre_tile = TilePositionalEmbedding(tiles, width)
            self.model.post_tile = TilePositionalEmbedding(tiles, width)
        fully_shard(self.model, mesh=mesh)
        self.model.to_empty(device="cpu")
        self.tables = {name: self.model.get_parameter(key) for name, key in TORCHTUNE_KEYS.items()}

    def by_name(self) -> dict[str, Callable[[], None]]:
        return {
            PEER: self.by_state_dict,
            "`register_resize_hook`": self.by_our_hook,
            "tiletune's load": lambda: load_weights(self.source, self.spec, self.tables),
        }

    def by_state_dict(self) -> None:
        """A hook's best case: each rank reads only its own shard of the stored tables."""
        stored = self.source.description.spec
        state: dict[str, Tensor] = {
            name: empty(tensor_shapes(stored)[name], device_mesh=self.mesh, placements=[Shard(0)])
            for name in TORCHTUNE_KEYS
        }
        load_weights(self.source, stored, state)
        self.model.load_state_dict({TORCHTUNE_KEYS[n]: state[n] for n in state}, strict=False)

    def by_our_hook(self) -> None:
        keys = TORCHTUNE_KEYS.values()
        hook = dtensor_ext.register_resize_hook(self.model, *keys, align_corners=True)
        self.by_state_dict()
        hook.remove()

    def bytes_received(self) -> dict[str, int]:
        """By this rank, for each method. Ends the program unless all give the same bits."""
        received, expected = {}, None
        shards = [local_tensor(table) for table in self.tables.values()]
        for name, load in self.by_name().items():
            for shard in shards:
                shard.fill_(torch.nan)
            with Traffic() as traffic:
                load()
            received[name] = traffic.received
            expected = expected or [shard.clone() for shard in shards]
            if not all(map(torch.equal, shards, expected)):
                raise SystemExit(f"{name} differs from {PEER} on rank {dist.get_rank()}.")
        return received


@dataclass
class Costs:
    """One entry per repeat."""

    peak: list[float] = field(default_factory=list)  # the largest rise of any rank
    cpu: list[float] = field(default_factory=list)  # summed over ranks
    wall: list[float] = field(default_factory=list)

    def measure(self, load: Callable[[], None]) -> None:
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, cpu, wall = _memory("VmRSS"), time.process_time(), time.perf_counter()
        load()
        dist.barrier()
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        self.peak.append(_over_ranks(_memory("VmHWM") - before, dist.ReduceOp.MAX))
        self.cpu.append(_over_ranks(cpu, dist.ReduceOp.SUM))
        self.wall.append(wall)


def _memory(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def _over_ranks(value: float, op: Any) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return tensor.item()


def _median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def run_rank(rank: int, ranks: int, scratch: Path, repeats: int) -> None:
    torch.set_num_threads(1)
    store = f"file://{scratch}/store-{ranks}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    for old, new in RESIZES:
        loads = Loads(scratch / str(old), new, mesh)
        received = loads.bytes_received()  # also the warm-up
        costs = {name: Costs() for name in received}
        for _ in range(repeats):  # in turns, so that other work on the machine slows all alike
            for name, load in loads.by_name().items():
                costs[name].measure(load)
        for name, cost in costs.items():
            total = _over_ranks(received[name], dist.ReduceOp.SUM)
            cpu = _median_ratio(cost.cpu, costs[PEER].cpu)
            wall = _median_ratio(cost.wall, costs[PEER].wall)
            if rank == 0:
                print(
                    f"| {old} -> {new} | {ranks} | {name} | {total / 1e6:.0f} "
                    f"| {max(cost.peak) / 1e6:.0f} | {cpu:.2f} | {wall:.2f} |",
                    flush=True,
                )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Load the 11B's tables at another tile size.")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    # glibc then returns freed tensors to the system, so that resident memory follows them.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 22)
    print("| Tile | Ranks | Method | MB received | Peak MB per rank | CPU time | Wall time |")
    print("|---|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for old, _ in RESIZES:
            write_tables(Path(scratch, str(old)), shortened_11b(layers=5).resized(old))
        for ranks in options.ranks:
            mp.spawn(run_rank, (ranks, Path(scratch), options.repeats), nprocs=ranks)


if __name__ == "__main__":
    main()
