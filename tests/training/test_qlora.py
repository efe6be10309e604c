"""NF4, against transformers and PEFT on weights that bitsandbytes has rounded."""

import json
import shutil
from functools import cache
from unittest.mock import patch

import bitsandbytes.functional as bnb
import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

from checkpoint.errors import CheckpointError
from checkpoint.open import open_source
from tests.support import comparing
from tests.support.idefics3 import write_idefics3
from tests.support.oracle import load_transformers, read_rows, token_mean_loss
from tests.support.runs import (
    ROWS,
    metrics,
    overrides,
    refusal,
    run_recipe,
    stored_tensors,
    write_dataset,
)
from tests.support.stepping import after_first_backward
from tests.support.versions import shards_4_bits
from tiletune.cli import main
from tiletune.distributed.shards import local_tensor
from tiletune.models.registry import family_of
from tiletune.training.outputs import export

QLORA = ("model.quantize=nf4", "lora.rank=2", "train.trainable=[encoder,fusion,decoder]")
# Under TP 2, the encoder's output_proj would cut a block. Its w2 has blocks that span rows.
WIDE = {
    "text": {"hidden_size": 128, "intermediate_size": 256},
    "vision": {"hidden_size": 64, "intermediate_size": 41},
    "dtype": torch.bfloat16,
}
MESHES = {
    "1 rank": (1,),
    "FSDP 2": (2, "train.activation_checkpointing=full"),
    "TP 2": (2, "mesh.tp=2", "train.activation_checkpointing=keep_attention"),
    "2x2": (4, "mesh.tp=2", "mesh.cpu_offload=true", "train.micro_batch_size=1"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module", params=["mllama", "idefics3", "gemma3", "qwen3_vl"])
def trained(request, ranks, tiny, model_of, data, tmp_path_factory):
    """A source, and a run of two steps on it."""
    source = tiny(**WIDE)
    if request.param == "idefics3":
        widths = {"hidden_size": 192, "intermediate_size": 128}
        source = write_idefics3(tmp_path_factory.mktemp("wide"), tied=True, widths=widths)
    elif request.param != "mllama":
        source = model_of(request.param, width=128)
    output = tmp_path_factory.mktemp("run")
    more = ("train.steps=2", "optimizer.lr=2e-2", f"validation.path={data}")
    ranks(1).run(run_recipe, overrides(source, data, output, *QLORA, *more))
    return source, output


def their_loss(model, processor, data):
    if model.config.model_type == "mllama":
        return token_mean_loss(model, processor, read_rows(data))
    return comparing.their_token_mean(model, processor, data)


@cache
@torch.compiler.set_stance("force_eager")  # or bitsandbytes builds C++ for each odd width
def peft_step(source, adapter, data):
    model, processor = load_transformers(source)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = bnb.dequantize_nf4(
                *bnb.quantize_nf4(layer.weight.data, blocksize=64)
            )
    model = PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()
    loss = their_loss(model, processor, data)
    loss.backward()
    factors = ((n, weight) for n, weight in model.named_parameters() if weight.requires_grad)
    return loss.item(), {name: weight.grad for name, weight in factors}


def first_step_by_peft_keys(pairs):
    with after_first_backward(pairs) as (run, model, loss, ours):
        spec, world, gradients = run.target.spec, run.world, {}
        for name, gradient in ours.items():
            layer, factor, _ = name.rsplit(".", 2)
            module = family_of(spec).module_key(f"{layer}.weight").removesuffix(".weight")
            key = f"base_model.model.{module}.lora_{factor[-1].upper()}.default.weight"
            gradients[key] = gradient
        codes, scales = (
            model.weights[f"decoder.layers.1.mlp.w2.{n}"] for n in ("weight", "scales")
        )
        assert codes.dtype == scales.dtype == torch.uint8  # CUDA's copy of floats rewrites NaNs
        held = local_tensor(codes).nbytes
        return (
            loss,
            gradients,
            held * world.size / spec.text.hidden_size / spec.text.intermediate_size,
        )


@pytest.mark.parametrize(
    "mesh", [pytest.param(m, marks=[shards_4_bits] * (m in ("FSDP 2", "2x2"))) for m in MESHES]
)
def test_loss_and_gradients_equal_pefts_on_rounded_weights(ranks, trained, data, tmp_path, mesh):
    (source, output), (size, *keys) = trained, MESHES[mesh]
    adapter = output / "adapter"
    keys += [f"lora.adapter={adapter}", f"train.batch_size={len(ROWS)}"]
    pairs = overrides(source, data, tmp_path, *QLORA, *keys)
    loss, gradients, bytes_per_value = ranks(size).run(first_step_by_peft_keys, pairs)[0]
    expected_loss, expected = peft_step(source, adapter, data)
    assert bytes_per_value == 0.5
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert gradients.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (gradients[name] - wanted).abs().max() <= 1e-4 * min(wanted.abs().max(), 1), name


def evaluated_loss(data, output, *keys):
    main(["eval", "--max-new-tokens=1", f"data.path={data}", f"output_dir={output}", *keys])
    [scores] = json.loads((output / "scores.json").read_text())
    return scores["loss"]


def test_every_export_computes_what_was_validated_and_its_card_states(trained, data, tmp_path):
    _, output = trained
    validated = pytest.approx(metrics(output, "val_loss")[-1], abs=1e-4)
    for keys in ((output, "model.quantize=nf4"), (output / "adapter",)):
        assert (
            evaluated_loss(data, tmp_path / "eval", f"checkpoint.path={keys[0]}", *keys[1:])
            == validated
        )
    # final/ is that model in the source's dtype, whose rounding alone moves the loss by 2e-4.
    main(["convert", str(output / "adapter"), str(tmp_path / "merged"), "--to=hf"])
    final, merged = (stored_tensors(path) for path in (output / "final", tmp_path / "merged"))
    torch.testing.assert_close(final, merged, rtol=0, atol=0)
    main(["convert", str(output / "adapter"), str(tmp_path / "fp32"), "--to=hf", "--dtype=float32"])
    assert their_loss(*load_transformers(tmp_path / "fp32"), data).item() == validated
    card = ModelCard.load(output / "final/README.md")
    assert [result.metric_value for result in card.data.eval_results] == [validated]
    assert "rounded to 4 bits" in card.text


@pytest.mark.parametrize("export", ["final", "adapter"])
def test_rounding_a_merged_qlora_to_4_bits_again_is_refused(trained, data, tmp_path, export):
    said = refusal(overrides(trained[1] / export, data, tmp_path, *QLORA))
    assert "would round it away. Give checkpoint.path=BASE lora.adapter=ADAPTER" in said


def test_eval_takes_tile_sizes_in_4_bits_as_it_takes_the_key(shallow, data, tmp_path):
    keys = (f"checkpoint.path={shallow(**WIDE)}", "model.quantize=nf4")
    expected = evaluated_loss(data, tmp_path, *keys, "model.tile_size=42")
    assert evaluated_loss(data, tmp_path, *keys, "--tile-sizes", "42") == expected


def refusal_when_rank_1_cannot_read(pairs):
    def read(run, model, source, name, really=export._at_source_precision):
        if run.world.rank == 1 and name.endswith("q_proj.weight"):
            raise CheckpointError("The disk is gone.")
        return really(run, model, source, name)

    with patch.object(export, "_at_source_precision", read):
        return refusal(pairs)


@shards_4_bits
def test_one_ranks_failed_read_during_the_merge_ends_both_with_its_message(
    ranks, shallow, data, tmp_path
):
    pairs = overrides(shallow(**WIDE), data, tmp_path, *QLORA, "train.steps=0")
    said = ranks(2).run(refusal_when_rank_1_cannot_read, pairs)
    assert ["The disk is gone." in message for message in said] == [True, True]


@shards_4_bits
def test_a_resized_run_resumes_exactly_and_merges_only_when_asked(ranks, shallow, data, tmp_path):
    keys = ("model.tile_size=42", "train.steps=3", "checkpoint.every=2")
    pairs = overrides(shallow(**WIDE), data, tmp_path, *QLORA, *keys, "train.precision=bf16")
    ranks(2).run(run_recipe, [*pairs, "lora.merge=false"])
    losses, adapter = metrics(tmp_path, "loss"), stored_tensors(tmp_path / "adapter")
    assert not (tmp_path / "final").exists()
    assert open_source(str(tmp_path)).description.spec.vision.tile_size == 42
    assert "model.quantize was nf4" in ranks(2).run(refusal, [*pairs, "model.quantize=none"])[0]

    shutil.rmtree(tmp_path / "checkpoints" / "step-3")
    ranks(2).run(run_recipe, pairs)
    assert metrics(tmp_path, "loss") == losses
    torch.testing.assert_close(stored_tensors(tmp_path / "adapter"), adapter, atol=0, rtol=0)
    source, base = stored_tensors(shallow(**WIDE)), stored_tensors(tmp_path / "base")
    assert all(torch.equal(source[key], base[key]) for key in base if "positional" not in key)
    load_transformers(tmp_path / "final")
    longer = [*pairs, "train.steps=4", "lora.merge=false"]
    assert "would stay as an earlier step" in ranks(2).run(refusal, longer)[0]


SAVED = {
    "single": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.bfloat16},
    "double, with skipped modules": {
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": ["lm_head", "multi_modal_projector", "o_proj"],
    },
    "fp4": {},
}


@pytest.fixture(scope="module", autouse=True)
def uncompiled_oracle():
    """bitsandbytes would compile a kernel for each shape. The ranks run as a user's do."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module", params=SAVED)
def four_bit(request, shallow, tmp_path_factory):
    """A folder that transformers saved in 4 bits, and its model with the weights restored."""
    folder, source = tmp_path_factory.mktemp("four-bit"), shallow(**WIDE | {"dtype": torch.float32})
    settings = BitsAndBytesConfig(load_in_4bit=True, **SAVED[request.param])
    model = AutoModelForImageTextToText.from_pretrained(source, quantization_config=settings)
    model.save_pretrained(folder)
    AutoProcessor.from_pretrained(source).save_pretrained(folder)
    restored = load_transformers(source)[0]
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            restored.get_parameter(name).data = bnb.dequantize_4bit(weight.data, state)
    return folder, restored


def test_a_4_bit_source_trains_as_it_is_and_peft_loads_the_adapter_on_it(
    ranks, four_bit, data, tmp_path
):
    (folder, restored), processor = four_bit, AutoProcessor.from_pretrained(four_bit[0])
    keys = ("train.steps=2", f"train.batch_size={len(ROWS)}", f"validation.path={data}")
    output = tmp_path / "run"
    ranks(2).run(run_recipe, overrides(folder, data, output, *QLORA[1:], *keys, "mesh.tp=2"))
    first = their_loss(restored, processor, data).item()
    assert metrics(output, "loss")[0] == pytest.approx(first, abs=1e-4)

    last = pytest.approx(metrics(output, "val_loss")[-1], abs=1e-4)
    packed = AutoModelForImageTextToText.from_pretrained(folder)
    for module in packed.modules():  # where a CPU has that, bitsandbytes would compute in bf16
        module.support_avx512bf16_for_cpu = False
    adapted = PeftModel.from_pretrained(packed, output / "adapter").eval()
    assert their_loss(adapted, processor, data).item() == last
    assert their_loss(*load_transformers(output / "final"), data).item() == last
    assert evaluated_loss(data, tmp_path / "eval", f"checkpoint.path={output / 'adapter'}") == last

    assert "Set lora.rank" in ranks(2).run(refusal, overrides(folder, data, tmp_path / "a"))[0]
    stacked = overrides(output / "adapter", data, tmp_path / "b", "lora.rank=2")
    assert "would round it away" in ranks(2).run(refusal, stacked)[0]


def test_a_4_bit_source_that_lacks_a_scale_names_the_weight(four_bit, tmp_path):
    folder, tensors = shutil.copytree(four_bit[0], tmp_path / "x"), stored_tensors(four_bit[0])
    del tensors[next(key for key in tensors if key.endswith("q_proj.weight.absmax"))]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"4-bit state of .*q_proj.weight in .* is damaged"):
        open_source(str(folder))
