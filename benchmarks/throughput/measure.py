"""One rank of the benchmark: every contender, at each of its settings, on every dataset."""

import gc
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import added_peak_bytes, seconds_of
from benchmarks.throughput import ours, peers
from benchmarks.throughput.contender import Contender, Settings, Step
from benchmarks.throughput.workload import ANSWERS
from tests.support.tracing import Trace
from tiletune.config.schema import MeshConfig
from tiletune.distributed.mesh import World, join_world
from tiletune.distributed.shards import local_tensor
from tiletune.training.train_step import update_weights

CONTENDERS: dict[str, Callable[[Settings], Contender]] = {
    "tiletune": ours.tiletune,
    "transformers": peers.transformers,
    "transformers-tuned": partial(peers.transformers, tuned=True),
    "torchtune": peers.torchtune,
}


def measure(job: dict[str, Any], world: World) -> list[dict[str, Any]]:
    size, names = job["micro_batch_size"], job["contenders"]
    fsdp = job["fsdp"] and world.size > 1
    base = Settings(Path(job["folder"]), world, ANSWERS[job["answer"]], size, False, fsdp)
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
        entries, samples = [], len(Path(data).read_text().splitlines())
        for (name, settings), contender in zip(variants, contenders, strict=True):
            step = contender.steps_on(Path(data))
            row: dict[str, Any] = {"name": name, "mix": mix, "ranks": world.size}
            row |= {"micro_batch_size": settings.micro_batch_size, "recompute": settings.recompute}
            row |= _first_step(contender, step, world)
            if settings.micro_batch_size != job["micro_batch_size"]:
                del row["peak_bytes"]
            if not (settings.recompute or job["quick"]):
                row["flops_per_sample"] = _flops(step, world) / samples
            # The others are here for their memory alone.
            is_timed = not settings.recompute if job["quick"] else settings.recompute != "full"
            entries.append((row, step if is_timed else None, list[float]()))
        # Every step counts. The fastest would favour short steps, which fit into quiet moments.
        for _, (_, timed, spent) in product(range(job["steps"]), entries):
            spent += [seconds_of(timed, world.device)] if timed else []
        for row, _, spent in entries:
            row |= {"samples_per_second": samples * len(spent) / sum(spent)} if spent else {}
            if world.rank == 0:
                print(row, file=sys.stderr, flush=True)
            yield row


def _first_step(contender: Contender, step: Step, world: World) -> dict[str, float]:
    """It also warms up. The optimizer's state is made first, since it would count only here."""
    optimizer, losses = contender.optimizer, []
    if not optimizer.state:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            weight.grad = torch.zeros_like(weight)
        update_weights(optimizer, 0.0)
        optimizer.zero_grad()
    held = sum(local_tensor(x).nbytes for state in optimizer.state.values() for x in state.values())
    added = added_peak_bytes(lambda: losses.append(step()), world.device)
    return {"loss": float(losses[0]), "peak_bytes": held + contender.gradient_bytes + added}


def _flops(step: Step, world: World) -> float:
    trace = Trace()
    with trace.recording():
        step()
    return float(world.sum_over_data(torch.tensor(float(trace.work["flops"]))))


if __name__ == "__main__":
    with join_world(MeshConfig()) as joined:
        results = measure(json.loads(sys.argv[1]), joined)
        if joined.rank == 0:
            Path(sys.argv[2]).write_text(json.dumps(results))
