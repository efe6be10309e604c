"""Replayed decode steps against eager ones. Without a GPU, recorded ops stand in for a graph."""

import io
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.smoke.test_cuda_graphs import FAMILIES, reading_a_value
from tests.smoke.test_cuda_graphs import keys as keys
from tests.smoke.test_cuda_graphs import pytestmark as pytestmark
from tests.smoke.test_cuda_graphs import smolvlm as smolvlm
from tests.support.graphs_on_cpu import graphs_on_cpu
from tests.support.receipts import read_lines
from tests.support.runs import IMAGE, chat, metrics, run_recipe, text
from tiletune import cuda_graphs
from tiletune.config.load import compose_config
from tiletune.inference.decoding import DecodeBatch
from tiletune.inference.predict.job import predict

NEW_TOKENS = 17
# Later rows take the slots of earlier ones, with other lengths, and some have no image.
ROWS = [
    chat([IMAGE, text("What?" + "!" * n)], "Dog", images=[f"1x2-{n}.png"])
    if n % 4 < 3
    else chat("Two and two?" * n, "Four") | {"images": []}
    for n in reversed(range(9))
]


def run(work, pairs, most_graphs=8, fault=None):
    """What `work` returns, how often it captured, decoded and read tokens, and what it said."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(graphs_on_cpu())
        pool = cuda_graphs.GraphPool
        spied = (pool, "capture"), (DecodeBatch, "_forward"), (DecodeBatch, "decode")
        spies = [
            stack.enter_context(patch.object(*at, autospec=True, side_effect=getattr(*at)))
            for at in spied
        ]
        if fault:
            spies[0].side_effect = fault(spies[0].side_effect)
        stack.enter_context(patch.object(cuda_graphs, "MAX_GRAPHS", most_graphs))
        said = stack.enter_context(redirect_stdout(io.StringIO()))
        return work(pairs), [spy.call_count for spy in spies], said.getvalue()


def replies(pairs):
    config = compose_config([*pairs, "train.micro_batch_size=4", "data.workers=0"])
    predict(config, NEW_TOKENS)
    lines = read_lines(Path(config.output_dir, "predictions.jsonl"))
    return [(line["prediction"], line["confidence"]) for line in lines]


@pytest.mark.parametrize("more", [(), ("model.quantize=nf4",)], ids=["bf16", "nf4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_gives_later_steps_and_rows_their_eager_tokens(ranks, keys, family, more):
    rank = ranks(1, gpus=True)
    graphs, eager = (keys(family, name, *more, rows=ROWS) for name in ("graphs", "eager"))
    [(found, (captures, python_passes, reads), said)] = rank.run(run, replies, graphs)
    [(expected, (_, steps, _), _)] = rank.run(run, replies, eager, most_graphs=0)
    assert found == expected and len(set(found)) == len(ROWS)
    # The first step of a bucket, the check and the capture are all that runs the model's Python.
    assert 1 <= captures <= 3 and python_passes == 3 * captures, said
    assert steps == 8 * reads


def replaying_nothing(capture):
    return lambda pool, work: (capture(pool, lambda: work().zero_()), lambda: None)[1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(reading_a_value, "a capture failed"), (replaying_nothing, "a replay differs")],
)
def test_a_bad_graph_is_named_once_and_changes_nothing(ranks, keys, fault, cause):
    rank = ranks(1, gpus=True)
    graphs, eager = (keys("mllama", name, rows=ROWS) for name in ("graphs", "eager"))
    [(found, (captures, _, _), said)] = rank.run(run, replies, graphs, fault=fault)
    assert captures == said.count(f"Decoding goes on without CUDA graphs: {cause}") == 1, said
    assert found == rank.run(run, replies, eager, most_graphs=0)[0][0]


def test_validation_decodes_from_graphs_between_training_steps(ranks, keys, tmp_path):
    rank, found = ranks(1, gpus=True), {}
    for name, most_graphs in (("graphs", 8), ("eager", 0)):
        validation = ("validation.fraction=0.25", "validation.every=2", "validation.metric=anls")
        pairs = keys("idefics3", name, "lora.rank=2", "optimizer.lr=0.1", *validation)
        [(_, (_, found[name], _), said)] = rank.run(run, run_recipe, pairs, most_graphs)
        assert "without CUDA graphs" not in said
    assert found["graphs"] == 2 * 3 < found["eager"]
    for key in ("loss", "val_loss", "val_anls"):
        assert metrics(tmp_path / "graphs", key) == metrics(tmp_path / "eager", key)
