"""A run's batches. Between them, all ranks learn at once of a signal or a bad row."""

from collections.abc import Generator, Sequence
from contextlib import closing

from checkpoint.ranks.agreement import from_every_rank
from checkpoint.ranks.pulse import begin
from tiletune.batching.dataloader import prefetch
from tiletune.batching.rank_batches import RankBatch
from tiletune.errors import UserError
from tiletune.training.datasets import Split
from tiletune.training.resuming.saver import Saver
from tiletune.training.run import Run
from tiletune.training.stepping.roll_call import call_roll
from tiletune.training.stepping.stop_request import stop_for

# This rank's part of each batch, with the whole batch's counts. Send AGAIN for the last batch
# once more, packed by the run's new setting.
Batches = Generator[tuple[RankBatch, dict[str, int]], str | None, None]
AGAIN = "again"


class Feed:
    def __init__(self, run: Run, saver: Saver) -> None:
        self._run, self._saver = run, saver

    def batches(self, split: Split, steps: Sequence[int], purpose: str | None = None) -> Batches:
        """`purpose` names them in reports of a stall. By default, that is each one's step."""
        run = self._run
        while steps:
            batches = split.rank_batches(run.target.spec, run.tuner.setting.packing, run.world)
            with closing(prefetch(batches, steps, run.tuner.workers, run.world.device)) as loaded:
                for step in steps:
                    begin(f"{purpose or f'step {step}'}, loading data")
                    if (yield self._agreed(next(loaded))) == AGAIN:
                        steps = steps[steps.index(step) :]
                        break
                else:
                    return

    def _agreed(self, rank_batch: RankBatch) -> tuple[RankBatch, dict[str, int]]:
        run, saver = self._run, self._saver
        roll = call_roll(rank_batch, run.stop.signal_number, saver.failed(), run.world)
        if roll.save_failed:
            saver.wait()
        stop_for(roll.stop_signal)
        if roll.counts["bad_rows"] or not roll.same_batch:
            self._report_bad_rows(rank_batch.problems, roll.same_batch)
        return rank_batch, roll.counts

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
