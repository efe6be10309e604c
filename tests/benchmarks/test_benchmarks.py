"""The speed benchmarks, on tiny models. They fail unless both sides compute the same."""

import re
import sys

import pytest

from benchmarks import inference
from benchmarks.throughput import measure
from benchmarks.throughput.workload import write_data
from checkpoint.convert import convert
from checkpoint.open import open_source
from tests.support.runs import DEVICE
from tiletune.config.schema import MeshConfig
from tiletune.distributed.mesh import World, join_world


def measured(job):
    return measure.measure(job, World.of_process_group(MeshConfig(), DEVICE))


@pytest.mark.parametrize(("family", "size"), [("mllama", 2), ("idefics3", 1)])
def test_throughput_times_the_same_loss_on_both_sides(
    ranks, shallow, idefics3, tmp_path, family, size
):
    source = open_source(str(shallow() if family == "mllama" else idefics3("smolvlm")))
    convert(source, tmp_path / "hf", "hf", tile_size=56, max_tiles=4)
    data = write_data(tmp_path, "4 questions", 4, 56, "A dog on a skateboard.")
    job = {"folder": str(tmp_path), "datasets": {"4 questions": str(data)}, "answer": "short"}
    job |= {"contenders": ["tiletune", "transformers-tuned"], "micro_batch_size": 2}
    rows = ranks(size).run(measured, job | {"steps": 1, "quick": True, "fsdp": False})[0]
    assert [row["loss"] for row in rows] == pytest.approx([rows[0]["loss"]] * 5, rel=1e-5)
    assert [row["name"] for row in rows if "samples_per_second" in row] == job["contenders"]
    assert all(row["peak_bytes"] > 0 for row in rows)


def test_inference_gets_the_replies_of_transformers(idefics3, monkeypatch, capsys):
    flags = [f"--checkpoint={idefics3('smolvlm')}", "--rows=4", "--max-new-tokens=3"]
    monkeypatch.setattr(sys, "argv", ["inference", *flags])
    monkeypatch.setattr(inference, "_TIMED_TOKENS", 1)
    with join_world(MeshConfig()) as world:
        inference.main(world)
    assert len(re.findall(r"x \| 4 of 4 \|", capsys.readouterr().out)) == 2
