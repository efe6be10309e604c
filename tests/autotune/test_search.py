"""What `auto` chooses for the shipped configs, and the times that it goes by."""

from dataclasses import replace

import pytest

from tests.support.workloads import WORKLOADS, Rows
from tiletune.autotune.device import usable_bytes
from tiletune.autotune.hardware import GPUS


def rows_of(workload, *keys):
    name, own, *data = WORKLOADS[workload]
    return Rows(name, [*own, *keys], *data)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_it_fits_each_memory_and_more_is_never_slower(workload):
    rows, seconds = rows_of(workload), []
    for gibibytes in (11.5, 16, 24, 32, 48, 80)[3 * (workload == "11b_lora") :]:
        setting = rows.step_config(gibibytes)
        assert rows.job.peak(setting).total() <= usable_bytes(gibibytes * 2**30, ranks=1)
        seconds.append(rows.job.seconds(setting))
    assert seconds == sorted(seconds, reverse=True)


def test_some_layers_recompute_less_than_others_where_that_is_faster():
    rows = rows_of("11b_qlora")
    chosen = rows.step_config(11.5)
    modes = chosen.memory.checkpointing
    assert len({*modes.encoder, *modes.decoder}) > 1
    uniform = rows_of("11b_qlora", "train.activation_checkpointing=full").step_config(11.5)
    assert rows.job.seconds(chosen) < 0.95 * rows.job.seconds(uniform)


def test_keys_that_are_set_stay():
    keys = ("train.micro_batch_size=2", "train.activation_checkpointing=true")
    setting = rows_of("smolvlm at 256 px", *keys, "train.cuda_graphs=false").step_config()
    assert (setting.micro_batch_size, setting.cuda_graphs) == (2, False)
    assert str(setting.memory.checkpointing) == "full"


def test_one_gpu_takes_fsdp_only_if_the_weights_16_bit_copy_does_not_fit():
    rows = rows_of("11b_lora", "lora.rank=0", "train.trainable=[encoder,fusion]")
    assert [rows.step_config(gibibytes).memory.uses_fsdp for gibibytes in (80, 65)] == [False, True]
    asked = rows_of("11b_lora", "lora.rank=0", "mesh.reshard_after_forward=true")
    assert asked.step_config(gibibytes=999).memory.uses_fsdp


def test_a_row_that_outgrows_the_room_recomputes_everything():
    rows = rows_of("11b_lora")
    setting = rows.step_config()
    [usual, *_] = rows.step(setting)
    huge = replace(usual, canvases=usual.canvases * 3)
    assert [str(setting.checkpointing_for(micro)) for micro in (usual, huge)] == ["none", "full"]


# Steps of release 002c9a1 on an H100: the kernels, and seconds for the step and of a busy GPU.
# All but the third ran flash attention in the encoder.
MEASURED = [
    ("11b_lora", 2, "full", 135_555, 6.8, 5.134),
    ("11b_lora", 4, "selective", 60_860, 4.413, 4.08),
    ("11b_lora", 4, "selective", 61_020, 3.597, 3.241),
    ("11b_qlora", 1, "full", 295_688, 11.752, 6.321),
    ("smolvlm at 256 px", 2, "selective", 55_423, 2.192, 0.152),
    ("smolvlm at 256 px", 16, "false", 7_272, 0.22, 0.028),
    ("smolvlm", 8, "false", 15_999, 0.9, 0.583),
]


@pytest.mark.parametrize(("workload", "size", "mode", "kernels", "seconds", "busy"), MEASURED)
def test_given_their_kernel_counts_it_estimates_steps_that_were_measured(
    workload, size, mode, kernels, seconds, busy
):
    keys = f"train.micro_batch_size={size}", f"train.activation_checkpointing={mode}"
    rows = rows_of(workload, *keys, "train.cuda_graphs=false")
    setting, gpu = rows.step_config(), GPUS["h100"]
    if kernels != 61_020:
        gpu = gpu._replace(attention_share=0.22)
    more = kernels / rows.job.step(setting).kernels()
    step = rows.job.step(setting)
    vars(step)["_parts"] = [
        part._replace(kernels=more * part.kernels, launches=more * part.launches)
        for part in step._parts
    ]
    estimate = step.seconds(gpu)
    print(workload, mode, estimate["compute"] / busy, sum(estimate.values()) / seconds)
    assert estimate["compute"] == pytest.approx(busy, rel=0.2)
    assert sum(estimate.values()) == pytest.approx(seconds, rel=0.2)
