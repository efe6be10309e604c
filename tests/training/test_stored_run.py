"""A run folder that the first release wrote: LoRA with a resize, stopped after 2 of 3 steps."""

import json
import tarfile
from pathlib import Path

import pytest

from checkpoint.reading import open_source
from tests.support.runs import metrics, run_recipe

ARCHIVE = Path(__file__).with_name("run_version_1.tar.xz")


def test_version_1_opens_and_resumes_to_the_loss_it_had(ranks, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    stored = json.loads((tmp_path / "expected.json").read_text())
    assert open_source(str(tmp_path / "run" / "adapter")).description.spec.vision.tile_size == 42
    paths = {"checkpoint.path": "model", "data.path": "data/train.jsonl", "output_dir": "run"}
    pairs = [f"{key}={tmp_path / path}" for key, path in paths.items()]
    ranks(2).run(run_recipe, [*pairs, *stored["overrides"]])
    assert metrics(tmp_path / "run", "seconds")[:2] == stored["seconds"][:2]  # not run again
    assert metrics(tmp_path / "run", "loss") == pytest.approx(stored["loss"], abs=1e-4)
