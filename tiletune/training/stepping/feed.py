"""A run's batches. Between them, all ranks learn at once of a signal or a bad row."""

from collections.abc import Generator, Sequence

from checkpoint.ranks.agreement import from_every_rank
from checkpoint.ranks.pulse import begin
from tiletune.assembly.building import ShardedModel
from tiletune.assembly.capacity import micro_batch_limit
from tiletune.batching.loader import Share
from tiletune.errors import UserError
from tiletune.training.datasets import Split
from tiletune.training.resuming.saver import Saver
from tiletune.training.run import Run
from tiletune.training.stepping.roll_call import call_roll
from tiletune.training.stepping.stop_request import stop_for

# This rank's share of each batch, with the whole batch's counts.
Batches = Generator[tuple[Share, dict[str, int]], None, None]


class Feed:
    def __init__(self, run: Run, model: ShardedModel, saver: Saver) -> None:
        self._run, self._saver = run, saver
        self._limit = micro_batch_limit(run.config, model, run.world, run.lora, run.rounded)

    def batches(self, split: Split, steps: Sequence[int], purpose: str | None = None) -> Batches:
        """`purpose` names them in reports of a stall. By default, that is each one's step."""
        run, config, saver = self._run, self._run.config, self._saver
        shares = split.shares(run.target.spec, self._limit, run.world)
        workers, offload = config.data.workers, config.mesh.cpu_offload
        loaded = shares.prefetch(steps, workers, run.world.device, fork=not offload)
        for step in steps:
            begin(f"{purpose or f'step {step}'}, loading data")
            share = next(loaded)
            roll = call_roll(share, run.stop.signal_number, saver.failed(), run.world)
            if roll.save_failed:
                saver.wait()
            stop_for(roll.stop_signal)
            if roll.counts["bad_rows"] or not roll.same_batch:
                self._report_bad_rows(share.problems, roll.same_batch)
            yield share, roll.counts

    def stop_if_asked(self) -> None:
        stop_for(max(from_every_rank(self._run.stop.signal_number)))

    def _report_bad_rows(self, local: list[str], same_batch: bool) -> None:
        problems = sorted({problem for found in from_every_rank(local) for problem in found})
        if not same_batch:
            remedy = "Ranks read different data. Check the file system, then run the same command."
            raise UserError("\n".join([*problems, remedy]))
        if self._run.config.data.bad_rows == "stop":
            remedy = "Leave the file as it is, and add data.bad_rows=skip to go on without it."
            raise UserError("\n".join([*problems, remedy]))
        for problem in problems:
            self._run.display.say(f"Skipped {problem}")
