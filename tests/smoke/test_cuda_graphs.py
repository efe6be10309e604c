"""Replayed steps against eager ones. Without a GPU, recorded ops stand in for a graph."""

import io
import math
from contextlib import ExitStack, redirect_stdout
from unittest.mock import patch

import pytest
import torch

from tests.support.graphs_on_cpu import graphs_on_cpu
from tests.support.idefics3 import write_idefics3
from tests.support.runs import (
    DEVICE,
    IMAGE,
    chat,
    last_gradients,
    metrics,
    overrides,
    text,
    write_dataset,
)
from tests.training.test_qlora import WIDE
from tiletune import cuda_graphs
from tiletune.autotune import step_config
from tiletune.models.common.attention import has_flash_attention

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and not has_flash_attention(DEVICE), reason="graphs need varlen attention"
)
# Every step has other images, lengths and labels, in one bucket.
ROWS = [
    chat([IMAGE, text("What?" + "!" * (n % 3))], "Dog" + str(n) * (n % 4), images=[f"1x2-{n}.png"])
    | {"rejected": "Cat" + "s" * (n % 3)}
    for n in range(8)
]
RUN = (
    *("train.trainable=[encoder,fusion,decoder]", "train.precision=bf16", "data.shuffle=false"),
    *("train.batch_size=2", "train.steps=4", "checkpoint.every=0", "train.deterministic=true"),
)
FAMILIES = ["mllama", "idefics3", "llava", "gemma3", "qwen3_vl"]
LORA = ("lora.rank=2", "lora.merge=false")
METHODS = {
    "full": (),
    "LoRA": (*LORA, "train.activation_checkpointing=selective"),
    "QLoRA": (*LORA, "model.quantize=nf4", "train.activation_checkpointing=full"),
    "DPO": (
        "train.objective=dpo",
        "dpo.sft_weight=0.5",
        "train.activation_checkpointing=keep_attention",
    ),
}


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """With heads that a flash kernel takes, and layers that 4-bit blocks fit."""
    widths = {"hidden_size": 192, "intermediate_size": 128}
    return write_idefics3(tmp_path_factory.mktemp("smolvlm"), widths=widths)


@pytest.fixture
def keys(shallow, smolvlm, model_of, tmp_path):
    def pairs(family, name, *more, rows=ROWS):
        if family == "mllama":
            source = shallow(**WIDE | {"vision": WIDE["vision"] | {"attention_heads": 2}})
        else:
            source = smolvlm if family == "idefics3" else model_of(family)
        if family == "gemma3":  # so that an image is longer than the sliding window
            more += ("model.scale_factor=1",)
        if "train.objective=dpo" not in more:
            rows = [{key: row[key] for key in ("messages", "images")} for row in rows]
        data = write_dataset(tmp_path / "data", rows, distinct=True)
        return overrides(source, data, tmp_path / name, *RUN, *more)

    return pairs


def run(pairs, most_graphs=8, fault=None):
    """The last step's gradients, how often a graph was captured and replayed, and what was said."""
    replayed, replay = [], cuda_graphs.CudaGraphs.replay

    def counted(graphs, inputs):
        sums = replay(graphs, inputs)
        replayed.append(sums is not None)
        return sums

    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(graphs_on_cpu())
        pool = cuda_graphs.GraphPool
        capture = stack.enter_context(
            patch.object(pool, "capture", autospec=True, side_effect=pool.capture)
        )
        if fault:
            capture.side_effect = fault(capture.side_effect)
        stack.enter_context(patch.object(cuda_graphs.CudaGraphs, "replay", counted))
        stack.enter_context(patch.object(cuda_graphs, "MAX_GRAPHS", most_graphs))
        stack.enter_context(patch.object(step_config, "GRAPH_PADDING", 1.0))
        said = stack.enter_context(redirect_stdout(io.StringIO()))
        gradients = {name: values.cpu() for name, values in last_gradients(pairs).items()}
    return gradients, (capture.call_count, sum(replayed)), said.getvalue()


def assert_same_run(tmp_path, gradients, expected):
    torch.testing.assert_close(gradients, expected, atol=0, rtol=0)
    for key in ("loss", "grad_norm"):
        figures = metrics(tmp_path / "graphs", key)
        assert figures == metrics(tmp_path / "eager", key)
        assert all(map(math.isfinite, figures)) and len(set(figures)) == len(figures)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_gives_other_batches_of_its_bucket_their_eager_gradients(
    ranks, keys, tmp_path, family, method
):
    rank = ranks(1, gpus=True)
    [(gradients, counts, said)] = rank.run(run, keys(family, "graphs", *METHODS[method]))
    [(expected, _, _)] = rank.run(run, keys(family, "eager", *METHODS[method]), most_graphs=0)
    assert counts == (1, 4), said  # in step 2, and for its check and steps 2 to 4
    assert "CUDA graphs    on" in said
    assert len(set(metrics(tmp_path / "graphs", "supervised_tokens"))) > 1
    assert_same_run(tmp_path, gradients, expected)


def test_with_the_default_kernels_it_passes_its_check_and_follows_unpadded_steps(
    ranks, keys, tmp_path
):
    rank, more = ranks(1, gpus=True), (*LORA, "train.deterministic=false")
    [(_, counts, said)] = rank.run(run, keys("mllama", "graphs", *more))
    [(_, none, _)] = rank.run(run, keys("mllama", "eager", *more, "train.cuda_graphs=false"))
    assert (counts, none) == ((1, 4), (0, 0)), said
    expected = pytest.approx(
        metrics(tmp_path / "eager", "loss"), rel=torch.finfo(torch.bfloat16).eps
    )
    assert metrics(tmp_path / "graphs", "loss") == expected


def test_replicas_replay_several_buckets_with_dropout_and_steps_of_text(ranks, keys, tmp_path):
    words = [chat("Two and two?", f"Four {n}.") for n in range(4)]
    rows = [*ROWS, *words, *ROWS[:4], *words]
    more = (*LORA, "lora.dropout=0.1", "optimizer.weight_decay=0.1", "mesh.replicate=2")
    more += ("train.batch_size=4", "train.micro_batch_size=1", "train.steps=4")
    more += ("train.activation_checkpointing=false",)
    both = ranks(2, gpus=True)
    found = both.run(run, keys("idefics3", "graphs", *more, rows=rows))
    expected = both.run(run, keys("idefics3", "eager", *more, rows=rows), most_graphs=0)
    for gradients, (captures, replays), said in found:
        assert captures >= 2 and replays >= 8, said
        assert_same_run(tmp_path, gradients, expected[0][0])


def reading_a_value(capture):
    """On a GPU, that invalidates the capture."""
    return lambda pool, work: capture(pool, lambda: work().sum().item())


def replaying_twice(capture):
    def faulty(pool, work):
        replay = capture(pool, work)
        return lambda: (replay(), replay())

    return faulty


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(reading_a_value, "a capture failed"), (replaying_twice, "a replay differs")],
)
def test_a_bad_graph_is_named_once_and_changes_nothing(ranks, keys, tmp_path, fault, cause):
    rank, more = ranks(1, gpus=True), (*LORA, "lora.dropout=0.1")
    [(gradients, (captures, _), said)] = rank.run(run, keys("mllama", "graphs", *more), fault=fault)
    [(expected, _, _)] = rank.run(run, keys("mllama", "eager", *more), most_graphs=0)
    assert captures == said.count(f"Training goes on without CUDA graphs: {cause}") == 1, said
    assert_same_run(tmp_path, gradients, expected)
