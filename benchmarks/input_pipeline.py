"""Images per second through a run's data workers, with no model behind them."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.inputs import write_dataset
from benchmarks.gpu.workloads import BATCH_SIZE
from tiletune.autotune.step_config import GRAPH_PADDING
from tiletune.builder.preflight import describe_target
from tiletune.config.load import compose_config
from tiletune.data.batching.micro_batches import PackingConfig, prefetch
from tiletune.data.chat.template import today
from tiletune.data.workers import cores_of_rank
from tiletune.distributed.mesh import join_world
from tiletune.training.datasets import open_run_data

# The keys of smolvlm_lora, and the timed steps for each worker.
_WORKLOADS = {"crops": (["model.tile_size=256", "model.max_tiles=1"], 60), "pages": ([], 6)}


def measure(folder: Path, name: str, workers: int) -> tuple[float, float]:
    """Images per second, and the rank's own CPU seconds for each step."""
    keys, timed = _WORKLOADS[name]
    data = write_dataset(folder, name, rows=8 * BATCH_SIZE)
    keys = [*keys, f"data.path={data}", f"train.batch_size={BATCH_SIZE}"]
    config, steps = compose_config(keys, "smolvlm_lora"), timed * workers
    with join_world(config.mesh) as world:
        target = describe_target(config)
        split = open_run_data(config, target, today()).training
        batches = split.rank_batches(
            target.spec, PackingConfig(BATCH_SIZE, False, GRAPH_PADDING), world
        )
        loaded = prefetch(batches, range(1, workers + steps + 1), workers, world.device)
        for _ in range(workers):  # each worker's first step includes its start
            next(loaded)
        began, busy = time.perf_counter(), time.process_time()
        images = sum(batch.counts["samples"] for batch in loaded)
        return images / (time.perf_counter() - began), (time.process_time() - busy) / steps


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.input_pipeline", description=__doc__
    )
    parser.add_argument("--workers", type=int, default=max(cores_of_rank() - 2, 1))
    workers = parser.parse_args().workers
    print(f"| Images | Per second, with {workers} workers | The rank's CPU ms per step |")
    print("|---|---|---|")
    for name in _WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            rate, busy = measure(Path(folder), name, workers)
        print(f"| {name} | {rate:.0f} | {1000 * busy:.1f} |", flush=True)


if __name__ == "__main__":
    main()
