"""A run's batches. Before each, a step sync tells every rank of a stop signal or a bad row."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tiletune.data.batching.micro_batches import COUNTS, RankBatch, prefetch
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.heartbeat import set_stage, waiting
from tiletune.distributed.mesh import World
from tiletune.errors import UserError
from tiletune.training.datasets import Split
from tiletune.training.resume.checkpointer import Checkpointer
from tiletune.training.run import Run
from tiletune.training.signals import stop_for

# This rank's part of each batch, with the whole batch's counts. Send AGAIN for the last batch
# once more, packed by the run's new setting.
Batches = Generator[tuple[RankBatch, dict[str, int]], str | None, None]
AGAIN = "again"


@dataclass(frozen=True)
class StepSync:
    counts: dict[str, int]  # of the whole batch
    stop_signal: int  # that some rank received, or 0
    save_failed: bool
    # False if a read failed on some ranks only. They would then run different collectives.
    same_batch: bool


def sync_step(rank_batch: RankBatch, stop_signal: int, save_failed: bool, world: World) -> StepSync:
    own = [
        *(rank_batch.counts[name] for name in COUNTS),
        stop_signal,
        save_failed,
        rank_batch.batch_digest,
    ]
    table = torch.zeros(world.size, len(own), dtype=torch.long)
    table[world.rank] = torch.tensor(own)
    if world.size > 1:
        with waiting():
            dist.all_reduce(table)
    counts = table[:, : len(COUNTS)].unflatten(0, (world.data_size, world.tp))
    signals, failures, digests = table[:, len(COUNTS) :].T
    samples = counts[..., COUNTS.index("samples")]
    return StepSync(
        counts=dict(zip(COUNTS, counts.amax(dim=1).sum(dim=0).tolist(), strict=True)),
        stop_signal=int(signals.max()),
        save_failed=bool(failures.any()),
        same_batch=bool((digests == digests[0]).all() and (samples == samples[:, :1]).all()),
    )


class RunDataLoader:
    def __init__(self, run: Run, checkpointer: Checkpointer) -> None:
        self._run, self._checkpointer = run, checkpointer

    def batches(self, split: Split, steps: Sequence[int], purpose: str | None = None) -> Batches:
        """`purpose` names them in reports of a stall. By default, that is each one's step."""
        run = self._run
        while steps:
            batches = split.rank_batches(run.target.spec, run.tuner.setting.packing, run.world)
            with closing(prefetch(batches, steps, run.tuner.workers, run.world.device)) as loaded:
                for step in steps:
                    set_stage(f"{purpose or f'step {step}'}, loading data")
                    if (yield self._agreed(next(loaded))) == AGAIN:
                        steps = steps[steps.index(step) :]
                        break
                else:
                    return

    def _agreed(self, rank_batch: RankBatch) -> tuple[RankBatch, dict[str, int]]:
        run, checkpointer = self._run, self._checkpointer
        sync = sync_step(rank_batch, run.stop.signal_number, checkpointer.failed(), run.world)
        if sync.save_failed:
            checkpointer.wait()
        stop_for(sync.stop_signal)
        if sync.counts["bad_rows"] or not sync.same_batch:
            self._report_bad_rows(rank_batch.problems, sync.same_batch)
        return rank_batch, sync.counts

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
