"""Stall per save, and load and export, beside plain DCP and torchtune's checkpointer.

    python -m benchmarks.checkpointing [--ranks 2] [--width 1024] [--layers 8] [--scratch DIR]

All three handle the same fp32 model, sharded over the ranks, on GPUs if each rank can have one.
Every weight trains, so a save holds two AdamW moments per weight. Times are the slowest rank's,
as the median of the repeats. Memory is the largest rise of a rank's anonymous host memory (Linux).
Files are read from the page cache.
"""

import argparse
import ctypes
import logging
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event, Thread
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtune import training

from benchmarks.stock_torchtune import stock_model
from checkpoint.assets.bundle import Assets
from checkpoint.export import save_checkpoint
from checkpoint.load import load_weights
from checkpoint.open import open_source
from checkpoint.resume.store import CheckpointStore
from checkpoint.source import Description
from checkpoint.storage import durable
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.shards import local_tensor
from tiletune.models.mllama.config import MllamaSpec, parse_config
from tiletune.models.registry import tensor_shapes

Tensors = dict[str, torch.Tensor]
_MOMENTS = ("exp_avg", "exp_avg_sq")


def scaled_11b(width: int, layers: int) -> MllamaSpec:
    """The 11B's proportions, with `layers` self-attention layers in each tower."""
    spec = parse_config({}).resized(224)
    total, vocabulary = layers + layers // 4, 32 * width
    text = replace(
        spec.text, hidden_size=width, intermediate_size=7 * width // 2, vocab_size=vocabulary
    )
    text = replace(text, layers=total, cross_layers=tuple(range(3, total, 5)))
    vision = replace(spec.vision, hidden_size=5 * width // 16, intermediate_size=5 * width // 4)
    vision = replace(vision, layers=layers, global_layers=layers // 4, taps=(1, 3))
    return replace(spec, text=text, vision=vision, image_token_id=vocabulary)


def torchtune_model(spec: MllamaSpec, mesh: DeviceMesh) -> Any:
    with torch.device("meta"):
        model = stock_model(spec)
    return fully_shard(model, mesh=mesh)


def moments_of(weights: Tensors) -> Tensors:
    return {f"{name}.{key}": w.detach().clone() for name, w in weights.items() for key in _MOMENTS}


@contextmanager
def memory_rise() -> Iterator[list[int]]:
    """Yields a list that fills with samples."""
    process, done = psutil.Process(), Event()

    def anonymous() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(anonymous() - baseline)

    ctypes.CDLL(None).malloc_trim(0)  # or a case would reuse, unseen, what the last one freed
    baseline, samples = anonymous(), [0]
    sampler = Thread(target=sample, daemon=True)
    sampler.start()
    yield samples
    done.set()
    sampler.join()


@dataclass(frozen=True)
class Bench:
    scratch: Path
    repeats: int
    mesh: DeviceMesh

    @property
    def source(self) -> Path:
        return self.scratch / "source"

    @property
    def output(self) -> Path:
        return self.scratch / "output"

    def measure(
        self,
        title: str,
        work: Callable[[], object],
        settle: Callable[[], object] = lambda: None,
        repeats: int | None = None,
    ) -> float:
        """Print a row. `settle` waits for background work, which counts for memory but not time."""
        times, peak = [], 0
        for _ in range(repeats or self.repeats):
            if dist.get_rank() == 0:
                shutil.rmtree(self.output, ignore_errors=True)
                self.output.mkdir()
                os.sync()
            with memory_rise() as samples:
                all_gather_objects(None)
                began = time.perf_counter()
                work()
                if self.mesh.device_type == "cuda":
                    torch.cuda.synchronize()
                seconds = time.perf_counter() - began
                settle()
            times.append(max(all_gather_objects(seconds)))
            peak = max(peak, *all_gather_objects(max(samples)))
        median = statistics.median(times)
        say(f"| {title} | {median:.2f} | {min(times):.2f}-{max(times):.2f} | {peak / 1e9:.2f} |")
        return median


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def measure_tiletune(bench: Bench, weights: Tensors, description: Description) -> dict[str, float]:
    state, dtypes = moments_of(weights), dict.fromkeys(weights, torch.float32)
    steps = iter(range(1, 1000))
    with closing(CheckpointStore(bench.scratch / "store", 1, description, dtypes, say)) as store:

        def save() -> None:
            store.save(next(steps), weights, state, {})

        def save_and_wait() -> None:
            save()
            store.wait()

        bench.measure("Stall, tiletune, first save", save, store.wait, repeats=1)
        stall = bench.measure("Stall, tiletune", save, store.wait)
        bench.measure("Save until whole, tiletune", save_and_wait)
        bench.measure("Resume, tiletune", lambda: store.restore(weights, state), repeats=1)
    bench.measure(
        "Load, tiletune",
        lambda: load_weights(open_source(str(bench.source)), description.spec, weights),
    )
    export = bench.measure(
        "Export, tiletune",
        lambda: save_checkpoint(weights, description, dtypes, bench.output / "hf", "hf"),
    )
    return {"stall": stall, "export": export}


def measure_dcp(bench: Bench, weights: Tensors) -> dict[str, float]:
    everything = weights | moments_of(weights)
    group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
    pending: list[Future[Any]] = []

    def save_in_background() -> None:
        saving = dcp.async_save(everything, checkpoint_id=bench.output, process_group=group)
        pending.append(cast(Future[Any], saving))

    def export() -> None:
        writer = dcp.HuggingFaceStorageWriter(
            str(bench.output), save_distributed=True, enable_consolidation=True
        )
        dcp.save(weights, storage_writer=writer)

    stall = bench.measure(
        "Stall, dcp.save", lambda: dcp.save(everything, checkpoint_id=bench.output)
    )
    bench.measure("Stall, dcp.async_save", save_in_background, lambda: pending.pop().result())
    folder = bench.scratch / "dcp"
    dcp.save(everything, checkpoint_id=folder)
    bench.measure("Resume, dcp.load", lambda: dcp.load(everything, checkpoint_id=folder))
    bench.measure("Load, dcp.load", lambda: dcp.load(weights, checkpoint_id=folder))
    bench.measure("Export, DCP's Hugging Face writer", export)
    return {"stall": stall}


def measure_torchtune(bench: Bench, spec: MllamaSpec) -> dict[str, float]:
    model, device = torchtune_model(spec, bench.mesh), torch.device(bench.mesh.device_type)
    leads = dist.get_rank() == 0
    checkpointer = training.FullModelHFCheckpointer(
        str(bench.source),
        sorted(path.name for path in bench.source.glob("*.safetensors")),
        "LLAMA3_VISION",
        str(bench.output),
    )

    def load() -> None:
        whole = checkpointer.load_checkpoint()[training.MODEL_KEY]
        training.load_from_full_model_state_dict(model, whole, device, strict=True)

    def save(state: Tensors, flush: bool = False) -> None:
        whole = {training.MODEL_KEY: training.gather_cpu_state_dict(model, leads, device)}
        for name, shard in state.items():
            tensor = cast(dtensor.DTensor, shard).full_tensor()
            if leads:
                whole.setdefault(training.OPT_KEY, {})[name] = tensor.cpu()
        if leads:
            checkpointer.save_checkpoint(whole, epoch=0, intermediate_checkpoint=bool(state))
        if leads and flush:
            durable.sync_tree(bench.output)

    bench.measure("Load, torchtune", load)
    state = moments_of(dict(model.named_parameters()))
    bench.measure("Stall, torchtune", lambda: save(state))
    return {
        "export": bench.measure("Export, torchtune", lambda: save({})),
        "flushed": bench.measure("Export, torchtune, then fsync", lambda: save({}, flush=True)),
    }


def run_rank(rank: int, args: argparse.Namespace, scratch: Path) -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    device = "cuda" if torch.cuda.device_count() >= args.ranks else "cpu"
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // args.ranks, 1))
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{scratch}/ranks", rank=rank, world_size=args.ranks)
    bench = Bench(scratch, args.repeats, init_device_mesh(device, (args.ranks,)))

    spec = scaled_11b(args.width, args.layers)
    description = Description(scratch, "hf", spec, Assets(scratch, {}))
    weights: Tensors = {
        name: dtensor.empty(shape, device_mesh=bench.mesh, placements=[dtensor.Shard(0)])
        for name, shape in tensor_shapes(spec).items()
    }
    for weight in weights.values():
        local_tensor(weight).uniform_()
    save_checkpoint(weights, description, dict.fromkeys(weights, torch.float32), bench.source, "hf")

    gigabytes = 4 * sum(weight.numel() for weight in weights.values()) / 1e9
    say(f"{gigabytes:.2f} GB of weights, {args.ranks} {device} ranks, torch {torch.__version__}\n")
    say("| Case | Seconds | Range | Peak GB |\n|---|---|---|---|")
    ours = measure_tiletune(bench, weights, description)
    plain = measure_dcp(bench, weights)
    theirs = measure_torchtune(bench, spec)
    say(f"\nStall: {ours['stall'] / plain['stall']:.2f}x a blocking dcp.save (target: at most 0.2)")
    say(
        f"Export: {theirs['export'] / ours['export']:.2f}x as fast as torchtune (target: 2), and "
        f"{theirs['flushed'] / ours['export']:.2f}x if torchtune's files are flushed as ours are"
    )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 256")
    parser.add_argument("--layers", type=int, default=8, help="a multiple of 4")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="needs room for 11 times the weights")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        torch.multiprocessing.spawn(run_rank, (args, Path(scratch)), args.ranks)


if __name__ == "__main__":
    main()
