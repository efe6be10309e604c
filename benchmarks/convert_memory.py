"""Peak anonymous memory and time of conversions, on checkpoints of several GB.

    python benchmarks/convert_memory.py --scratch /big/disk

The models have the 11B's widths, vocabulary and position tables, and fewer layers. Each conversion
runs in a new process, whose RssAnon (Linux) is sampled from outside every millisecond.
"""

import argparse
import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.convert import convert
from checkpoint.open import open_source
from checkpoint.source import Description, Format
from tiletune.distributed.shards import Slices, shape_of
from tiletune.models.mllama.config import MllamaSpec, parse_config
from tiletune.models.registry import tensor_shapes

# Each step reads what the one before wrote: format, tile size, Meta shards.
CHAIN: tuple[tuple[Format, int | None, int | None], ...] = (
    ("meta", None, 8),
    ("torchtune", None, None),
    ("dcp", None, None),
    ("hf", None, None),
    ("hf", 672, None),
)


@dataclass(frozen=True)
class NoiseSource:
    description: Description

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return dict.fromkeys(tensor_shapes(self.description.spec), torch.bfloat16)

    def read(self, name: str, box: Slices) -> torch.Tensor:
        shape = shape_of(box)
        return torch.randn(shape[-1], dtype=torch.bfloat16).expand(shape)


def shortened_11b(layers: int) -> MllamaSpec:
    spec = parse_config({}).resized(560)
    text = replace(spec.text, layers=layers, cross_layers=tuple(range(3, layers, 5)))
    vision = replace(spec.vision, layers=layers, global_layers=1, taps=(0, 1, 2, 3, 4))
    return replace(spec, text=text, vision=vision)


def convert_between_barriers(barrier: Barrier, source: Path, destination: Path, step: int) -> None:
    format, tile_size, shards = CHAIN[step]
    barrier.wait()  # imports are done
    barrier.wait()  # the baseline is taken
    convert(open_source(str(source)), destination, format, tile_size=tile_size, meta_shards=shards)


def anonymous_bytes(pid: int | None) -> int:
    found = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def measure(source: Path, destination: Path, step: int) -> tuple[int, float]:
    """Peak bytes above the import baseline, and seconds."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2, timeout=300)
    arguments = (barrier, source, destination, step)
    process = context.Process(target=convert_between_barriers, args=arguments)
    process.start()
    barrier.wait()
    peak = baseline = anonymous_bytes(process.pid)
    barrier.wait()
    began = time.perf_counter()
    while process.is_alive():
        peak = max(peak, anonymous_bytes(process.pid))
        time.sleep(0.001)
    if process.exitcode:
        raise SystemExit(f"The conversion of {source} failed.")
    return peak - baseline, time.perf_counter() - began


def report(layers: int, scratch: Path) -> None:
    spec = shortened_11b(layers)
    sizes = [2 * prod(shape) for shape in tensor_shapes(spec).values()]
    source, previous = scratch / "start", "hf"
    convert(
        NoiseSource(Description(scratch / "noise", "hf", spec, Assets(scratch, {}))), source, "hf"
    )
    for step, (format, tile_size, _) in enumerate(CHAIN):
        destination = scratch / f"step-{step}"
        peak, seconds = measure(source, destination, step)
        title = f"{previous} to {format}" + (f", tile {tile_size}" if tile_size else "")
        print(
            f"| {layers} | {sum(sizes) / 1e9:.1f} | {title} | {peak / 1e9:.2f} "
            f"| {peak / max(sizes):.2f} | {seconds:.0f} |",
            flush=True,
        )
        shutil.rmtree(source)
        source, previous = destination, format


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[5, 10], help="5 or more each")
    parser.add_argument("--scratch", type=Path, help="needs room for two checkpoints")
    args = parser.parse_args()
    print("| Layers | GB | Conversion | Peak GB | Peak / largest tensor | Seconds |")
    print("|---|---|---|---|---|---|")
    for layers in args.layers:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            report(layers, Path(scratch))


if __name__ == "__main__":
    main()
