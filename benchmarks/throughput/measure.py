"""One rank of the benchmark: every contender, at each of its settings, on every dataset."""

import gc
import json
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.peak_memory import added_peak_bytes
from benchmarks.throughput import ours, peers
from benchmarks.throughput.contender import Contender, Settings
from benchmarks.throughput.workload import ANSWERS
from checkpoint.shards import local_part
from tiletune.config import MeshConfig
from tiletune.parallel.world import World, join_world
from tiletune.planning.tracing import Trace

CONTENDERS = {
    "tiletune": ours.tiletune,
    "transformers": peers.transformers,
    "torchtune": peers.torchtune,
}


def measure(job: dict[str, Any], world: World) -> list[dict[str, Any]]:
    rows = []
    size, fsdp = job["micro_batch_size"], job["fsdp"] and world.size > 1
    # Single samples spare torchtune all padding, and suit a CPU's caches.
    choices = dict.fromkeys([(size, False), (1, False), (size, True)])
    for (micro, recompute), name in product(choices, job["contenders"]):
        settings = Settings(
            Path(job["folder"]),
            world,
            ANSWERS[job["answer"]],
            job["batch_size"],
            micro,
            recompute,
            fsdp,
        )
        # Peers' shapes do not change here, so they keep cuDNN's attention where torch prefers it.
        torch.backends.cuda.enable_cudnn_sdp(name != "tiletune")
        contender = CONTENDERS[name](settings)
        for mix, data in job["datasets"].items():
            row = {"name": name, "mix": mix, "ranks": world.size, "micro_batch_size": micro}
            row["recompute"] = recompute
            rows.append(
                row | _figures(contender, Path(data), settings, job["steps"], name, micro == size)
            )
            if world.rank == 0:
                print(rows[-1], file=sys.stderr, flush=True)
        del contender
        gc.collect()
    return rows


def _figures(
    contender: Contender, data: Path, settings: Settings, repeats: int, name: str, weigh: bool
) -> dict[str, float]:
    world, steps = settings.world, contender.steps_on(data)
    figures = {"loss": float(steps.train())}  # also the warm-up
    figures["samples_per_second"] = settings.batch_size / _seconds(steps.train, repeats, world)
    states = (state.values() for state in contender.optimizer.state.values())
    held = sum(local_part(tensor).nbytes for state in states for tensor in state)
    if weigh:
        figures["peak_bytes"] = held + added_peak_bytes(steps.train, world.device)
    if world.size == 1 and not settings.recompute:
        figures["encoder_per_second"] = settings.batch_size / _seconds(
            steps.encoder, repeats, world
        )
    if name == "tiletune" and not settings.recompute and world.device.type == "cuda":
        trace = Trace()
        with trace.recording():
            steps.train()
        flops = world.sum_over_data(torch.tensor(float(trace.work["flops"])))
        figures["flops_per_sample"] = float(flops) / settings.batch_size
    return figures


def _seconds(work: Callable[[], object], repeats: int, world: World) -> float:
    def clock() -> float:
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))
        return time.perf_counter()

    times = []
    for _ in range(repeats):
        began = clock()
        work()
        times.append(clock() - began)
    return median(times)


if __name__ == "__main__":
    with join_world(MeshConfig()) as joined:
        results = measure(json.loads(sys.argv[1]), joined)
        if joined.rank == 0:
            Path(sys.argv[2]).write_text(json.dumps(results))
