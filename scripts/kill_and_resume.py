"""Kill a run at random moments, restart it each time, and compare it with one never stopped.

python scripts/kill_and_resume.py SCRATCH --kills 50 --ranks 2 \\
    checkpoint.path=DIR data.path=FILE train.steps=12 checkpoint.every=2

On GPUs add train.deterministic=true, or even two undisturbed runs will differ.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from filecmp import cmp
from importlib import import_module
from itertools import count
from multiprocessing.context import ForkServerContext
from pathlib import Path

import torch.distributed as dist

from checkpoint import run_layout
from checkpoint.formats.dcp.folder import verify_dcp
from tiletune.errors import UserError
from tiletune.exiting import clean_exit
from tiletune.training.outputs.metrics import Metrics, read_metrics

# What each kill waits for, in turn. A random delay follows.
TARGETS = ("save", "step", "launch", "save", "step", "export")
_RECIPE = "tiletune.recipes.finetune"
_PATIENCE_SECONDS = 3600


class Job:
    """The recipe's ranks, set up as torchrun would. A fork server saves them the imports."""

    def __init__(
        self,
        context: ForkServerContext,
        ranks: int,
        overrides: Sequence[str],
        output: Path,
        environment: Mapping[str, str],
    ) -> None:
        self.output = output
        self.log = output.with_name(f"{output.name}.log")
        self._store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        arguments = [*overrides, f"output_dir={output}"]
        variables = {
            **environment,
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        self.ranks = [
            context.Process(target=_run_rank, args=(rank, variables, arguments, self.log))
            for rank in range(ranks)
        ]
        for process in self.ranks:
            process.start()

    def wait_for(self, condition: Callable[[], object], seconds: float = _PATIENCE_SECONDS) -> bool:
        """False if all ranks ended first, or the time ran out."""
        deadline = time.monotonic() + seconds
        while any(rank.is_alive() for rank in self.ranks) and time.monotonic() < deadline:
            if condition():
                return True
            time.sleep(0.005)
        return False

    def exit_codes(self, seconds: float = _PATIENCE_SECONDS) -> list[int | None]:
        """None for a rank that still runs after `seconds`."""
        deadline = time.monotonic() + seconds
        for process in self.ranks:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in self.ranks]

    def finish(self) -> None:
        if set(self.exit_codes()) != {0}:
            raise UserError(f"The run in {self.output} failed:\n{self.log.read_text()[-3000:]}")

    def close(self) -> None:
        for process in self.ranks:
            process.kill()
        self.exit_codes()


def _run_rank(rank: int, variables: dict[str, str], arguments: list[str], log: Path) -> None:
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments
    import_module(_RECIPE).main()


def saved_steps(output: Path) -> list[int]:
    return sorted(run_layout.saved_steps(output))


def curve(output: Path) -> list[list[float | None]]:
    keys = ("step", "loss", "grad_norm", "lr")
    return [[row[key] for key in keys] for row in read_metrics(output)]


def check_identical(output: Path, reference: Path) -> None:
    if curve(output) != curve(reference):
        raise UserError(f"{output / 'metrics.jsonl'} differs from that of {reference}.")
    for name in {path.name for run in (output, reference) for path in (run / "final").iterdir()}:
        ours, theirs = output / "final" / name, reference / "final" / name
        if not (ours.exists() and theirs.exists() and cmp(ours, theirs, shallow=False)):
            raise UserError(f"{ours} differs from {theirs}.")


def _is_saving(output: Path) -> bool:
    return any(output.glob("checkpoints/.step-*"))


def _is_exporting(output: Path) -> bool:
    return any(output.glob(".final.*"))


def _kill(job: Job, target: str, history: list[Metrics], chance: random.Random) -> bool:
    """Kills the job at `target`. False if it ended first. `history` is the reference's metrics."""
    output = job.output
    metrics = output / "metrics.jsonl"

    def last_write() -> int:
        return metrics.stat().st_mtime_ns if metrics.exists() else 0

    launched = last_write()
    further = chance.randint(1, max(len(history) // 2, 1))
    goal = min(max(saved_steps(output), default=0) + further, len(history))
    if target != "launch":
        # Wait until this launch has rewritten metrics.jsonl, which still has the last one's lines.
        job.wait_for(lambda: last_write() != launched)
        job.wait_for(lambda: metrics.read_bytes().count(b"\n") >= goal)
    if target in ("save", "export"):
        job.wait_for(lambda: (_is_saving if target == "save" else _is_exporting)(output))
    step_seconds = statistics.median(row["seconds"] or 0 for row in history)
    longest = {"launch": 12, "step": 2, "save": 1, "export": 0.5}[target] * step_seconds
    job.wait_for(lambda: False, chance.uniform(0, longest))
    if any(process.exitcode is not None for process in job.ranks):
        return False
    for process in chance.sample(job.ranks, len(job.ranks)):
        process.kill()
        time.sleep(chance.uniform(0, 0.01))
    return True


def kill_and_resume(
    start: Callable[[Path], Job], reference: Path, targets: Sequence[str], seed: int
) -> Counter[str]:
    """One kill per target, over as many runs as that takes. Counts what the kills interrupted."""
    chance, pending, tally = random.Random(seed), list(targets), Counter[str]()
    history = read_metrics(reference)
    for number in count(1):
        output = reference.with_name(f"killed-{number}")
        while True:
            newest = saved_steps(output)[-1:]
            with closing(start(output)) as job:
                if not pending or not _kill(job, pending[0], history, chance):
                    job.finish()
                    break
            pending.pop(0)
            for step in saved_steps(output):
                verify_dcp(output / "checkpoints" / f"step-{step}")
            if saved_steps(output)[-1:] < newest:
                raise UserError(f"A kill cost {output} its checkpoint of step {newest[0]}.")
            saving, exporting = _is_saving(output), _is_exporting(output)
            tally["mid-export" if exporting else "mid-save" if saving else "elsewhere"] += 1
            print(f"{output.name}: killed with steps {saved_steps(output)} saved", flush=True)
            if exporting:  # so that the next kills meet a run with steps to take
                with closing(start(output)) as job:
                    job.finish()
                break
        check_identical(output, reference)
        print(f"{output.name}: ended bit-identical", flush=True)
        shutil.rmtree(output)
        if not pending:
            break
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scratch", type=Path, help="a new folder for the runs and their logs")
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE", help="as for the recipe")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as under torchrun
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it cleans up after kills
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_RECIPE])

    def start(output: Path) -> Job:
        return Job(context, args.ranks, args.overrides, output, os.environ)

    with clean_exit():
        if args.scratch.exists():
            raise UserError(f"{args.scratch} already exists. Name a new folder.")
        args.scratch.mkdir(parents=True)
        with closing(start(args.scratch / "reference")) as job:
            job.finish()
        if not saved_steps(job.output):
            raise UserError("The run saved nothing. Set train.steps and checkpoint.every above 0.")
        targets = [TARGETS[index % len(TARGETS)] for index in range(args.kills)]
        tally = kill_and_resume(start, job.output, targets, args.seed)
        moments = ", ".join(f"{kills} {moment}" for moment, kills in tally.most_common())
        print(f"{tally.total()} kills ({moments}), and nothing lost.")


if __name__ == "__main__":
    main()
