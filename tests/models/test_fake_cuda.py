"""The shipped configs at their real sizes, as `auto` would run them on an H100."""

import pytest

from tests.support.fake_cuda import kernels_of
from tests.support.qwen3_vl import released_config
from tests.support.workloads import WORKLOADS, Rows

ATTENTION = (
    "_varlen_attn",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_flash_attention",
)


@pytest.mark.parametrize(
    ("name", "encoder_calls", "has_graphs"),
    [
        ("11b_lora", 2 * 40, False),  # one for the real tokens, and one for the fillers
        ("11b_qlora", 2 * 40, False),
        ("smolvlm at 256 px", 12, True),
        ("smolvlm", 12, False),
    ],
)
def test_a_step_takes_the_intended_kernels_and_few_of_them(name, encoder_calls, has_graphs):
    rows = Rows(*WORKLOADS[name])
    setting = rows.step_config()
    micro_batches = rows.step(setting)
    kernels = kernels_of(rows, setting, micro_batches[0])
    calls = [rows.spec.text.layers, encoder_calls, 0]
    assert [kernels.ops[op] for op in ATTENTION] == calls
    assert [kernels.ops[f"{op}_backward"] for op in ATTENTION] == calls
    assert (setting.cuda_graphs, setting.memory.uses_fsdp) == (has_graphs, False)
    launched = kernels.count * len(micro_batches)
    print(name, launched)
    assert launched <= 30_000
    assert rows.job.step(setting).kernels() == pytest.approx(launched, rel=0.15)


@pytest.mark.parametrize("mode", ["keep_attention", "full"])
def test_attention_runs_again_only_where_it_is_not_kept(mode):
    name, _, *data = WORKLOADS["11b_qlora"]
    rows = Rows(name, [f"train.activation_checkpointing={mode}"], *data)
    setting = rows.step_config(gibibytes=11.5)
    kernels, passes = kernels_of(rows, setting, rows.step(setting)[0]), 1 + (mode == "full")
    assert [kernels.ops[op] for op in ATTENTION] == [40 * passes, 80 * passes, 0]


def test_a_head_that_trains_stays_on_the_device_too():
    name, keys, *data = WORKLOADS["smolvlm at 256 px"]
    rows = Rows(name, [*keys, "lora.rank=0"], *data)
    setting = rows.step_config()
    assert setting.cuda_graphs and not setting.memory.uses_fsdp
    assert kernels_of(rows, setting, rows.step(setting)[0]).ops["_varlen_attn_backward"] == 30


@pytest.mark.parametrize(
    ("config", "keys", "data", "text_calls", "dense_calls_per_image", "has_graphs"),
    [
        ("gemma3_4b_lora", ["model.tile_size=224"], "smolvlm at 256 px", 2 * 34, 27 / 16, True),
        ("qwen3_vl_8b_qlora", ["model.max_pixels=65536"], "smolvlm at 256 px", 27 + 36, 0, True),
        ("qwen3_vl_8b_lora", [], "smolvlm", 36, 27, False),
    ],
)
def test_so_does_a_step_of_gemma3_and_qwen3_vl(
    tmp_path, config, keys, data, text_calls, dense_calls_per_image, has_graphs
):
    if config.startswith("qwen"):
        keys = [*keys, f"checkpoint.path={released_config(tmp_path)}"]
    rows = Rows(config, keys, *WORKLOADS[data][2:])
    setting = rows.step_config()
    micro_batches = rows.step(setting)
    kernels = kernels_of(rows, setting, micro_batches[0])
    calls = [text_calls, dense_calls_per_image * len(micro_batches[0].rows), 0]
    assert [kernels.ops[f"{op}_backward"] for op in ATTENTION] == calls
    assert setting.cuda_graphs == has_graphs
    launched = kernels.count * len(micro_batches)
    assert rows.job.step(setting).kernels() == pytest.approx(launched, rel=0.15)
