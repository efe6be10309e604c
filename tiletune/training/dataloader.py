"""A run's batches. Before each, a step sync tells every rank of a stop signal or a bad row."""

from collections.abc import Generator, Sequence
from contextlib import closing

import torch
import torch.distributed as dist

from tiletune.data.batching.micro_batches import COUNTS, RankBatch, prefetch
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.heartbeat import set_stage, waiting
from tiletune.errors import UserError
from tiletune.training.datasets import Split
from tiletune.training.resume.checkpointer import Checkpointer
from tiletune.training.run import Run
from tiletune.training.signals import stop_for

# Yields each step's rank batch and the global batch's counts. Send AGAIN to get the last step
# again, repacked for the tuner's new step config.
Batches = Generator[tuple[RankBatch, dict[str, int]], str | None, None]
AGAIN = "again"


class RunDataLoader:
    def __init__(self, run: Run, checkpointer: Checkpointer) -> None:
        self._run, self._checkpointer = run, checkpointer

    def batches(self, split: Split, steps: Sequence[int], purpose: str | None = None) -> Batches:
        """`purpose` labels the batches in a stall report. The default is the step number."""
        run = self._run
        while steps:
            batches = split.rank_batches(run.target.spec, run.tuner.step_config.packing, run.world)
            with closing(prefetch(batches, steps, run.tuner.workers, run.world.device)) as loaded:
                for step in steps:
                    set_stage(f"{purpose or f'step {step}'}, loading data")
                    rank_batch = next(loaded)
                    if (yield rank_batch, self._sync_step(rank_batch)) == AGAIN:
                        steps = steps[steps.index(step) :]
                        break
                else:
                    return

    def _sync_step(self, rank_batch: RankBatch) -> dict[str, int]:
        """Collective. Returns the global batch's counts, unless some rank has a reason to stop."""
        world = self._run.world
        own = [rank_batch.counts[name] for name in COUNTS]
        own += self._run.stop.signal_number, self._checkpointer.failed(), rank_batch.batch_digest
        table = torch.zeros(world.size, len(own), dtype=torch.long)
        table[world.rank] = torch.tensor(own)
        if world.size > 1:
            with waiting():
                dist.all_reduce(table)
        signals, failed_saves, digests = table[:, len(COUNTS) :].T
        if failed_saves.any():
            self._checkpointer.wait()  # raises the save's error
        stop_for(int(signals.max()))

        by_rank = table[:, : len(COUNTS)].unflatten(0, (world.data_size, world.tp))
        counts = dict(zip(COUNTS, by_rank.amax(dim=1).sum(dim=0).tolist(), strict=True))
        samples = by_rank[..., COUNTS.index("samples")]  # [data parallel, tp]
        # False if a read failed on some ranks only. They would then run different collectives.
        same_batch = bool((digests == digests[0]).all() and (samples == samples[:, :1]).all())
        if counts["bad_rows"] or not same_batch:
            self._report_bad_rows(rank_batch.problems, same_batch)
        return counts

    def stop_if_asked(self) -> None:
        stop_for(max(all_gather_objects(self._run.stop.signal_number)))

    def _report_bad_rows(self, local: list[str], same_batch: bool) -> None:
        problems = sorted({problem for found in all_gather_objects(local) for problem in found})
        if not same_batch:
            remedy = "Ranks read different data. Check the file system, then run the same command."
            raise UserError("\n".join([*problems, remedy]))
        if self._run.config.data.bad_rows == "stop":
            remedy = "Leave the file as it is, and add data.bad_rows=skip to go on without it."
            raise UserError("\n".join([*problems, remedy]))
        for problem in problems:
            self._run.display.say(f"Skipped {problem}")
