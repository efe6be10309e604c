import shutil
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.ranks import process_context
from tests.support.runs import ROWS, overrides, run_recipe, write_dataset
from tiletune.scripts.kill_and_resume import Job

# Two steps of text alone come first, so step-2 is saved before the encoder's first gradient.
TEXT_FIRST = [ROWS[1], ROWS[2]] * 3 + ROWS
SETTINGS = (
    *("train.steps=6", "checkpoint.every=2", "data.shuffle=false", "train.precision=fp32"),
    *("train.trainable=[encoder,decoder]", "train.activation_checkpointing=false"),
)


@dataclass(frozen=True)
class Reference:
    """A run on two ranks that nothing disturbed."""

    model: Path
    data: Path
    output: Path

    def command(self, output, *more):
        return overrides(self.model, self.data, output, *SETTINGS, *more)

    def as_of(self, step, output):
        """Fill `output` as if this run had died after its last step, with `step` saved last."""
        later = [f"step-{n}" for n in range(step + 1, 7)]
        shutil.copytree(self.output, output, ignore=shutil.ignore_patterns("final", *later))
        return output


@pytest.fixture(scope="session")
def reference(ranks, shallow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    run = Reference(shallow(), write_dataset(folder / "data", TEXT_FIRST), folder / "reference")
    ranks(2).run(run_recipe, run.command(run.output))
    return run


@pytest.fixture
def start(reference):
    """`start(output, *more)` launches the reference's command as processes of their own."""
    with ExitStack() as jobs:

        def launch(output, *more, ranks=2):
            command = reference.command(output, *more)
            job = Job(process_context(), ranks, command, output, environment={})
            return jobs.enter_context(closing(job))

        yield launch
