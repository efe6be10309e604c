"""The speed benchmarks, on tiny models. They fail unless both sides compute the same."""

import re

import pytest

from benchmarks import inference
from benchmarks.throughput import measure
from benchmarks.throughput.workload import write_data
from checkpoint.convert import convert
from checkpoint.open import open_source
from tests.support.runs import DEVICE
from tiletune.config.schema import MeshConfig
from tiletune.distributed.mesh import World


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


def test_inference_gets_the_replies_of_transformers(tiny, capsys):
    # transformers cannot decode a padded batch if the first layer is a cross-attention layer.
    model = tiny(text={"cross_attention_layers": [1, 3]})
    flags = [f"--checkpoint={model}", "--rows=4", "--questions=2", "--batch-sizes", "2", "4"]
    inference.main([*flags, "--max-new-tokens=40"])
    assert re.search(r"x\)\. Same replies: 4 of 4\.\n.* ms per row", capsys.readouterr().out)
