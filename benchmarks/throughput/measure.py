"""One rank of the benchmark: every contender, at each of its settings, on every dataset."""

import gc
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.peak_memory import added_peak_bytes
from benchmarks.throughput import ours, peers
from benchmarks.throughput.contender import Contender, Settings, Steps
from benchmarks.throughput.workload import ANSWERS
from checkpoint.ranks.boxes import local_part
from tiletune.config import MeshConfig
from tiletune.parallel.world import World, join_world
from tiletune.planning.tracing import Trace

CONTENDERS: dict[str, Callable[[Settings], Contender]] = {
    "tiletune": ours.tiletune,
    "transformers": peers.transformers,
    "transformers-tuned": partial(peers.transformers, tuned=True),
    "torchtune": peers.torchtune,
}


def measure(job: dict[str, Any], world: World) -> list[dict[str, Any]]:
    size, names = job["micro_batch_size"], job["contenders"]
    base = Settings(
        Path(job["folder"]),
        world,
        ANSWERS[job["answer"]],
        job["batch_size"],
        size,
        recompute=False,
        fsdp=job["fsdp"] and world.size > 1,
    )
    variants = [(name, one) for one in (base, replace(base, recompute="default")) for name in names]
    if "tiletune" in names:
        variants.append(("tiletune", replace(base, recompute="full")))
    if "torchtune" in names and size > 1:  # single samples spare it all padding
        variants.append(("torchtune", replace(base, micro_batch_size=1)))
    # A shared CPU's speed drifts, so all take turns step by step. A GPU has no room for that.
    groups = [variants] if world.device.type == "cpu" else [[variant] for variant in variants]
    return [row for group in groups for row in _compare(group, job, world)]


def _compare(
    variants: list[tuple[str, Settings]], job: dict[str, Any], world: World
) -> Iterator[dict[str, Any]]:
    gc.collect()
    # Peers' shapes do not change here, so they keep cuDNN's attention where torch prefers it.
    torch.backends.cuda.enable_cudnn_sdp(variants[0][0] != "tiletune")
    contenders = [CONTENDERS[name](settings) for name, settings in variants]
    for mix, data in job["datasets"].items():
        entries = []
        for (name, settings), contender in zip(variants, contenders, strict=True):
            steps = contender.steps_on(Path(data))
            row: dict[str, Any] = {
                "name": name,
                "mix": mix,
                "ranks": world.size,
                "loss": float(steps.train()),
            }
            row |= {"micro_batch_size": settings.micro_batch_size, "recompute": settings.recompute}
            if settings.micro_batch_size == job["micro_batch_size"]:
                row["peak_bytes"] = _peak_bytes(contender, steps, world)
            if not settings.recompute:
                row["flops_per_sample"] = _flops(steps, world) / settings.batch_size
            timed: dict[str, Callable[[], object]] = {}
            if settings.recompute != "full":  # which is here for its memory alone
                timed["samples_per_second"] = steps.train
            if world.size == 1 and not settings.recompute and name != "transformers-tuned":
                steps.encoder()  # warm, as the step is by now
                timed["encoder_per_second"] = steps.encoder
            entries.append((row, timed, Counter[str]()))
        # Every step counts. The fastest would favour short steps, which fit into quiet moments.
        for _, (_, timed, spent) in product(range(job["steps"]), entries):
            spent.update({key: _seconds(work, world) for key, work in timed.items()})
        for row, _, spent in entries:
            row |= {key: job["steps"] * job["batch_size"] / total for key, total in spent.items()}
            if world.rank == 0:
                print(row, file=sys.stderr, flush=True)
            yield row


def _peak_bytes(contender: Contender, steps: Steps, world: World) -> int:
    states = (state.values() for state in contender.optimizer.state.values())
    held = sum(local_part(tensor).nbytes for state in states for tensor in state)
    return held + added_peak_bytes(steps.train, world.device)


def _flops(steps: Steps, world: World) -> float:
    trace = Trace()
    with trace.recording():
        steps.train()
    return float(world.sum_over_data(torch.tensor(float(trace.work["flops"]))))


def _seconds(work: Callable[[], object], world: World) -> float:
    def clock() -> float:
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))
        return time.perf_counter()

    began = clock()
    work()
    return clock() - began


if __name__ == "__main__":
    with join_world(MeshConfig()) as joined:
        results = measure(json.loads(sys.argv[1]), joined)
        if joined.rank == 0:
            Path(sys.argv[2]).write_text(json.dumps(results))
