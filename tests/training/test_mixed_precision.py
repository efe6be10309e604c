"""A lone rank's mixed precision, against FSDP's."""

import math
import shutil
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoint.keys import EMBEDDING
from tests.support.runs import metrics, overrides, run_recipe, stored_tensors, write_dataset
from tests.support.stepping import after_first_backward
from tests.training.test_dpo import DPO, PAIRS
from tests.training.test_qlora import QLORA, WIDE
from tiletune.distributed import parallelize
from tiletune.models.mllama.keys import POSITION_TABLES
from tiletune.training.train_step import accumulate_gradients

RUN = (
    *("train.trainable=[encoder,fusion,decoder]", "train.precision=bf16", "data.shuffle=false"),
    *("train.micro_batch_size=1", "train.steps=4", "checkpoint.every=2"),
)


def under_fsdp(forced=True):
    return patch.object(parallelize, "uses_fsdp", return_value=True) if forced else nullcontext()


def run_under_fsdp(pairs):
    with under_fsdp():
        run_recipe(pairs)


def assert_same_run(ours, fsdp):
    for key in ("loss", "val_loss", "val_anls", "loss_scale"):
        assert metrics(ours, key) == metrics(fsdp, key), key
    assert len(set(metrics(ours, "loss"))) == 4
    exports = (stored_tensors(folder / "final") for folder in (ours, fsdp))
    torch.testing.assert_close(*exports, atol=0, rtol=0)


@pytest.mark.parametrize("case", ["lora", "qlora", "whole"])
def test_a_run_equals_fsdps_bit_for_bit(ranks, shallow, idefics3, tmp_path, case):
    data = write_dataset(tmp_path / "data")
    if case == "lora":
        source = shallow()
        keys = ("lora.rank=2", "model.tile_size=42", "train.activation_checkpointing=full")
        keys += (f"validation.path={data}", "validation.every=2", "validation.metric=anls")
    elif case == "qlora":  # steps of text alone must not decay the encoder's factors
        source = shallow(**WIDE)
        keys = (*QLORA, "train.precision=fp16", "train.batch_size=1", "optimizer.weight_decay=0.1")
    else:
        source, keys = idefics3("smolvlm"), ()
    ours, fsdp = tmp_path / "ours", tmp_path / "fsdp"
    ranks(1).run(run_recipe, overrides(source, data, ours, *RUN, *keys))
    ranks(1).run(run_under_fsdp, overrides(source, data, fsdp, *RUN, *keys))
    assert_same_run(ours, fsdp)


def test_fsdps_checkpoint_resumes_after_a_pass_with_the_starting_weights(ranks, shallow, tmp_path):
    data, ours, fsdp = write_dataset(tmp_path / "data", PAIRS), tmp_path / "ours", tmp_path / "fsdp"
    keys = (*RUN, *DPO, "lora.rank=2")
    ranks(1).run(run_under_fsdp, overrides(shallow(), data, fsdp, *keys))
    shutil.copytree(fsdp, ours, ignore=shutil.ignore_patterns("step-4", "final", "dpo-reference*"))
    ranks(1).run(run_recipe, overrides(shallow(), data, ours, *keys))
    assert (ours / "dpo-reference.txt").exists()
    assert_same_run(ours, fsdp)


def gradient(pairs, forced=False):
    with under_fsdp(forced), after_first_backward(pairs) as (*_, gradients):
        return torch.cat([values.flatten() for values in gradients.values()]).tolist()


def test_with_states_that_several_layers_read_it_is_as_near_fp32_as_fsdp(ranks, tiny, tmp_path):
    """FSDP groups the 16-bit sum of their gradients by layer, so here the last bits differ."""
    source, data = tiny(dtype=torch.bfloat16), write_dataset(tmp_path / "data")
    pairs = overrides(source, data, tmp_path / "run", *RUN, "lora.rank=2")
    [exact] = ranks(1).run(gradient, [*pairs, "train.precision=fp32"])
    [ours], [fsdp] = (ranks(1).run(gradient, pairs, forced) for forced in (False, True))
    assert math.dist(ours, exact) == pytest.approx(math.dist(fsdp, exact), rel=0.1)


class OpCount(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops[str(op.overloadpacket)] += not op.is_view
        return op(*args, **(kwargs or {}))


def ops_of_a_step(pairs, forced=False):
    with under_fsdp(forced), after_first_backward(pairs) as (run, model, *_):
        setting = run.tuner.step_config
        own = run.data.training.rank_batches(run.target.spec, setting.packing, run.world)[1]
        with OpCount() as count:
            accumulate_gradients(model, own.micro_batches, 1, run.world, setting)
        return count.ops


def test_three_micro_batches_take_one_cast_and_fewer_ops_than_fsdp(ranks, shallow, tmp_path):
    data = write_dataset(tmp_path / "data")
    pairs = overrides(shallow(), data, tmp_path / "run", *RUN, "lora.rank=2")
    [ours], [fsdp] = (ranks(1).run(ops_of_a_step, pairs, forced) for forced in (False, True))
    assert ours["aten._foreach_copy_"] == 1 and ours.total() < fsdp.total()


def copied_weights(pairs):
    with after_first_backward(pairs) as (_, model, *_):
        return {n for n, shown in model.module.weights().items() if shown is not model.weights[n]}


def test_only_what_needs_a_copy_gets_one(ranks, shallow, tmp_path):
    pairs = overrides(shallow(**WIDE), write_dataset(tmp_path / "data"), tmp_path / "run", *RUN)
    whole, qlora = (
        # Not the source's bf16, in which QLoRA's embedding stays on the host.
        ranks(1).run(copied_weights, [*pairs, *keys, "train.precision=fp16"])[0]
        for keys in ((), QLORA)
    )
    assert EMBEDDING in whole
    assert {name for name in qlora if ".lora_" not in name} == set(POSITION_TABLES)
