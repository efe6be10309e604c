"""A run folder that the first release wrote: LoRA with a resize, stopped after 2 of 3 steps."""

import json
import tarfile
from pathlib import Path

import pytest

from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import open_source
from tests.support.runs import metrics, run_recipe

ARCHIVE = Path(__file__).with_name("run_version_1.tar.xz")


@pytest.fixture(autouse=True)
def unpack(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")


def test_its_models_have_the_fingerprints_that_version_1_recorded(tmp_path):
    recorded = json.loads((tmp_path / "run/adapter/tiletune.json").read_text())["fingerprints"]
    sources = (open_source(str(tmp_path / name)) for name in ("model", "run/base"))
    assert list(map(weights_fingerprint, sources)) == recorded


@pytest.mark.parametrize("passed_over", [{}, {"weight": 2.5, "tools": [{"name": "saw"}]}], ids=len)
def test_version_1_opens_and_resumes_to_the_loss_it_had(passed_over, ranks, tmp_path):
    data = tmp_path / "data/train.jsonl"
    rows = [json.loads(line) | passed_over for line in data.read_text().splitlines()]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    stored = json.loads((tmp_path / "expected.json").read_text())
    assert open_source(str(tmp_path / "run" / "adapter")).description.spec.vision.tile_size == 42
    paths = {"checkpoint.path": "model", "data.path": "data/train.jsonl", "output_dir": "run"}
    pairs = [f"{key}={tmp_path / path}" for key, path in paths.items()]
    ranks(2).run(run_recipe, [*pairs, *stored["overrides"]])
    assert metrics(tmp_path / "run", "seconds")[:2] == stored["seconds"][:2]  # not run again
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert settings["train.micro_batch_size"] == 2  # the defaults that it had
    assert settings["train.activation_checkpointing"] == "selective"
    assert metrics(tmp_path / "run", "loss") == pytest.approx(stored["loss"], abs=1e-4)
