import os

import pytest
import torch

from tests.support.oracle import our_samples
from tests.support.runs import (
    IMAGE,
    ROWS,
    chat,
    metrics,
    overrides,
    run_recipe,
    text,
    write_dataset,
)
from tests.training.test_qlora import QLORA, WIDE


def graphs_after_each(runs, backend="aot_eager"):
    """Dynamo and AOTAutograd trace as usual. Inductor's C++ compiler runs only if asked for."""
    from torch._dynamo.utils import counters

    stock, counts = torch.compile, []
    backend = os.environ.get("TILETUNE_TEST_COMPILER", backend)
    torch.compile = lambda *args, **options: stock(*args, **options, backend=backend)
    torch.compiler.reset()
    counters.clear()
    try:
        for pairs in runs:
            run_recipe(pairs)
            counts.append(counters["stats"]["unique_graphs"])
    finally:
        torch.compile = stock
    return counts


@pytest.mark.parametrize("tp", [1, 2])
def test_compiled_blocks_match_eager_and_new_shapes_add_no_graph(ranks, tiny, tmp_path, tp):
    rows = [row for row in ROWS if row["images"]]
    longest = chat([IMAGE, text("And this? " * 20)], "A", "Or?", "B", images=["1x1.png"])
    data = write_dataset(tmp_path / "data", [*rows, longest])
    samples, _ = our_samples(tiny(), data)
    settings = (
        "data.shuffle=false",
        f"data.max_tokens={samples[-1].supervised.index(True) + 2}",  # which leaves one answer
        "train.batch_size=1",
        "train.trainable=[encoder,fusion,decoder]",
    )
    eager, short, long = (
        overrides(tiny(), data, tmp_path / name, *settings, f"mesh.tp={tp}", *more)
        for name, more in (
            ("eager", ()),
            ("short", ("train.compile=true", "train.steps=1")),
            ("long", ("train.compile=true",)),
        )
    )
    for counts in ranks(2).run(graphs_after_each, [eager, short, long], timeout=900):
        assert counts[0] == 0 < counts[1] == counts[2]
    assert metrics(tmp_path / "long", "supervised_tokens")[-1] == 2  # "A" and its stop token
    for key in ("loss", "grad_norm"):
        expected = metrics(tmp_path / "eager", key)
        assert metrics(tmp_path / "long", key) == pytest.approx(expected, abs=1e-4, rel=0)


def test_compiled_4_bit_layers_match_eager(ranks, shallow, program, tmp_path):
    program("g++")
    data, keys = write_dataset(tmp_path / "data"), (*QLORA, "train.steps=2", "lora.merge=false")
    runs = [
        overrides(shallow(**WIDE), data, tmp_path / choice, *keys, f"train.compile={choice}")
        for choice in ("false", "true")
    ]
    [(before, after)] = ranks(1).run(graphs_after_each, runs, "inductor", timeout=900)
    assert before == 0 < after
    expected = pytest.approx(metrics(tmp_path / "false", "grad_norm"), abs=1e-4, rel=0)
    assert metrics(tmp_path / "true", "grad_norm") == expected


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_so_do_other_norms_and_a_fused_qkv_under_tp(ranks, model_of, tmp_path, family):
    data = write_dataset(tmp_path / "data")
    keys = ("train.trainable=[encoder,fusion,decoder]", "lora.rank=2", "train.steps=2", "mesh.tp=2")
    runs = [
        overrides(model_of(family), data, tmp_path / choice, *keys, f"train.compile={choice}")
        for choice in ("false", "true")
    ]
    before, after = ranks(2).run(graphs_after_each, runs, timeout=900)[0]
    assert before == 0 < after
    expected = pytest.approx(metrics(tmp_path / "false", "grad_norm"), abs=1e-4, rel=0)
    assert metrics(tmp_path / "true", "grad_norm") == expected
