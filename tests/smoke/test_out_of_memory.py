"""A step that runs out of memory, as the device's own allocator reports it."""

import io
import re
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from tests.support.runs import ROWS, metrics, overrides, refusal, run_recipe, write_dataset
from tiletune.models.common.decoder import GatedMlp
from tiletune.training import train_step

RUN = (
    *("train.trainable=[encoder,fusion,decoder]", f"train.batch_size={len(ROWS)}"),
    *("train.precision=fp32", "train.steps=3", "checkpoint.every=1"),
)


def short_of_memory(run, pairs, tokens, where):
    """From the second step on, a pass over more tokens fails midway. Returns what was said."""
    steps, update, forward = [], train_step.update_weights, GatedMlp.forward

    def exhaust(x):
        if steps and len(x) > tokens:
            torch.empty(2**50, dtype=torch.uint8, device=x.device)

    def failing(module, x):
        if where == "forward":
            exhaust(x)
        elif x.requires_grad:
            x.register_hook(exhaust)
        return forward(module, x)

    with (
        patch.object(GatedMlp, "forward", failing),
        patch.object(train_step, "update_weights", lambda *a: steps.append(update(*a))),
        redirect_stdout(io.StringIO()) as said,
    ):
        return run(pairs) or said.getvalue()


@pytest.mark.parametrize(
    ("where", "keys"),
    [
        ("forward", ("data.workers=1",)),
        ("backward", ("lora.rank=2",)),
        pytest.param(
            *("backward", ("mesh.cpu_offload=true",)),
            marks=pytest.mark.skipif(
                not hasattr(FSDPModule, "reset_iter_state"), reason="this FSDP cannot start over"
            ),
        ),
    ],
)
def test_one_rank_takes_the_step_again_with_a_leaner_setting(ranks, tiny, tmp_path, where, keys):
    data, rank = write_dataset(tmp_path / "data"), ranks(1, gpus=True)
    rank.run(run_recipe, overrides(tiny(), data, tmp_path / "roomy", *RUN, *keys))
    pairs = overrides(tiny(), data, tmp_path / "tight", *RUN, *keys)
    [said] = rank.run(short_of_memory, run_recipe, pairs, 200, where)
    assert set(re.findall(r"Step (\d) ran out of memory. Taking it again", said)) == {"2"}
    for key in ("loss", "grad_norm", "samples"):
        expected = pytest.approx(metrics(tmp_path / "roomy", key), abs=1e-4)
        assert metrics(tmp_path / "tight", key) == expected


@pytest.mark.parametrize("size", [1, 2])
def test_with_set_keys_or_several_ranks_it_saves_and_names_keys_that_work(
    ranks, tiny, tmp_path, size
):
    fixed = ("train.micro_batch_size=7", "train.activation_checkpointing=false") * (size == 1)
    pairs = overrides(tiny(), write_dataset(tmp_path), tmp_path / "run", *RUN, *fixed)
    pairs += ["checkpoint.every=0", f"mesh.replicate={size}"]
    group, tokens = ranks(size, gpus=True), 300 // size
    message, *_ = group.run(short_of_memory, refusal, pairs, tokens, "forward")
    assert "Out of memory in step 2" in message and "saved up to step 1" in message
    [keys] = re.findall(r"Run the same command with (.*?)\. ", message)
    group.run(short_of_memory, run_recipe, [*pairs, *keys.split()], tokens, "forward")
    assert metrics(tmp_path / "run", "step") == [1, 2, 3]
