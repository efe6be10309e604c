"""Every command, on a tiny model."""

import json

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image

from checkpoint.convert import convert
from checkpoint.open import describe, open_source
from tests.support.comparing import their_inputs, their_loss, their_token_mean
from tests.support.llava import as_released, sentencepiece
from tests.support.oracle import load_transformers, read_rows
from tests.support.receipts import write_rows
from tests.support.runs import (
    last_gradients,
    metrics,
    overrides,
    run_recipe,
    stored_tensors,
    write_dataset,
)
from tests.support.versions import shards_4_bits
from tiletune.cli import main
from tiletune.inference.sampling import Sampling
from tiletune.models.registry import family_of

TABLE = "vision_tower.vision_model.embeddings.position_embedding.weight"
RESIZED = ("model.tile_size=42", "train.trainable=[encoder,fusion,decoder]")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("size", "mesh"), [(1, "tp=1"), (2, "tp=1"), (2, "tp=2"), (4, "tp=2"), (4, "replicate=2")]
)
def test_a_resumed_steps_loss_and_gradients_equal_transformers_on_every_mesh(
    ranks, llava, data, tmp_path, size, mesh
):
    keys = overrides(llava(), data, tmp_path, *RESIZED, "train.batch_size=7")
    ranks(2).run(run_recipe, [*keys, "train.steps=1"])
    model, processor = load_transformers(tmp_path / "final")
    (loss := their_token_mean(model, processor, data)).backward()
    found = ranks(size).run(last_gradients, [*keys, "train.steps=2", f"mesh.{mesh}"])[0]
    spec = describe(str(llava())).spec
    assert metrics(tmp_path, "loss")[1] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(
        {family_of(spec).module_key(name): gradient for name, gradient in found.items()},
        {name: p.grad for name, p in model.named_parameters() if p.grad is not None},
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("rule", ["null", "wrap"])
def test_a_sharded_load_resizes_the_grid_as_plain_torch_does_and_nothing_else(
    ranks, llava, data, tmp_path, rule
):
    keys = overrides(llava(), data, tmp_path, *RESIZED, "train.steps=0", "mesh.tp=2")
    ranks(4).run(run_recipe, [*keys, f"model.resize={rule}"])
    found, source = stored_tensors(tmp_path / "final"), as_released(llava())
    grid = source[TABLE][1:].T.reshape(1, -1, 2, 2)
    resized = F.interpolate(grid, 3, mode="bilinear", align_corners=True)[0].flatten(1).T
    if rule == "wrap":
        resized = grid.repeat(1, 1, 2, 2)[0, :, :3, :3].flatten(1).T
    torch.testing.assert_close(found.pop(TABLE), torch.cat([source.pop(TABLE)[:1], resized]))
    torch.testing.assert_close(found, source, atol=0, rtol=0)


def test_peft_eval_and_generate_get_what_transformers_does_from_a_lora_run(
    ranks, llava, data, tmp_path, capsys
):
    keys = (*RESIZED, "train.steps=2", "lora.rank=2", "mesh.tp=2", f"validation.path={data}")
    ranks(4).run(run_recipe, overrides(llava(), data, run := tmp_path / "run", *keys))
    expected = pytest.approx(metrics(run, "val_loss")[-1], abs=1e-4)
    model, processor = load_transformers(run / "final")
    adapted = PeftModel.from_pretrained(load_transformers(run / "base")[0], run / "adapter")
    assert [their_loss(one, processor, data) for one in (model, adapted)] == [expected] * 2
    flags = ("--max-new-tokens=2", "--nproc-per-node=1")
    main(["eval", *overrides(run / "adapter", data, tmp_path / "eval"), *flags])
    assert json.loads((tmp_path / "eval" / "scores.json").read_text())[0]["loss"] == expected

    messages, images = read_rows(data)[0]
    prompt = their_inputs(processor, messages[:1], images, prompt=True)
    assert prompt["pixel_values"].shape == (1, 3, 42, 42)
    reply = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
    capsys.readouterr()
    question = ["--prompt=What is it?", f"--image={data.parent / '1x1.png'}", "--max-new-tokens=5"]
    main(["generate", f"checkpoint.path={run}", *question])
    assert capsys.readouterr().out == processor.decode(reply, skip_special_tokens=True) + "\n"


@shards_4_bits
def test_qlora_has_one_curve_on_one_rank_and_on_a_2d_mesh(ranks, llava, data, tmp_path):
    keys = (*RESIZED, "train.steps=3", "lora.rank=2", "model.quantize=nf4", "checkpoint.every=0")
    for size, tp in ((1, 1), (4, 2)):
        output = tmp_path / str(size)
        ranks(size).run(
            run_recipe, overrides(llava(width=128), data, output, *keys, f"mesh.tp={tp}")
        )
    for key in ("loss", "grad_norm"):
        assert metrics(output, key) == pytest.approx(metrics(tmp_path / "1", key), abs=1e-4)


def test_pefts_adapter_of_every_layer_merges_as_there_and_trains_on(ranks, llava, data, tmp_path):
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(load_transformers(llava())[0], settings)
    model.save_pretrained(tmp_path / "adapter")
    convert(open_source(str(tmp_path / "adapter")), tmp_path / "hf", "hf")
    merged = load_transformers(tmp_path / "hf")[0].state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict())
    keys = overrides(llava(), data, tmp_path / "run", f"lora.adapter={tmp_path / 'adapter'}")
    for steps in (1, 2):
        ranks(2).run(run_recipe, [*keys, f"train.steps={steps}", "mesh.tp=2"])
    trained = load_transformers(tmp_path / "run" / "final")[0].state_dict()
    changed = [
        name for name in merged if not torch.allclose(merged[name], trained[name], atol=1e-6)
    ]
    assert changed and not any("encoder.layers.2" in name for name in changed)


def test_check_data_and_plan_know_its_tokens(llava, data, tmp_path, capsys):
    keys = overrides(llava(), data, tmp_path, *RESIZED)
    main(["check-data", *keys])
    shown = capsys.readouterr().out
    assert "USER: <image> x 9" in shown and "A dog on a board.</s>]]" in shown
    main(["plan", "--gpus=2", "--json", "--tokens=64", *keys, "mesh.tp=2"])
    whole = load_transformers(llava())[0].num_parameters()
    assert json.loads(capsys.readouterr().out)["parameters"] == whole


def test_check_data_draws_the_middle_that_the_model_sees(llava, tmp_path):
    image = Image.new("RGB", (300, 60), "red")
    image.paste("blue", (100, 0, 200, 60))
    image.save(tmp_path / "wide.png")
    data = write_rows(tmp_path / "a.jsonl", [{"image": "wide.png", "question": "?", "answer": "A"}])
    main(["check-data", *overrides(llava(), data, tmp_path, "data.image_fit=crop")])
    colours = {colour for _, colour in Image.open(tmp_path / "tiling.png").getcolors(10**6)}
    assert (0, 0, 255) in colours and (255, 0, 0) not in colours


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to=gguf", "The gguf format cannot hold LLaVA models. Use hf or dcp."),
        ("--to=hf --tile-size=50", "patch size, 14. Use 42 or 56."),
        ("--to=hf --tile-size=644", "context holds 2,048. Use at most 630"),
        ("--to=hf --max-tiles=4", "sees an image as one tile"),
    ],
)
def test_what_the_family_cannot_take_is_refused(llava, tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["convert", str(llava()), str(tmp_path / "out"), *flags.split()])
    assert message in capsys.readouterr().err


def test_characters_that_are_spelled_in_bytes_stream_whole(llava, monkeypatch, capsys):
    tokens = sentencepiece(legacy=False).encode("é€😀!", add_special_tokens=False)
    steps = (torch.tensor([[token], [0.0]]) for token in tokens)
    monkeypatch.setattr(Sampling, "choose", lambda *_: next(steps))
    main(
        [
            "generate",
            f"checkpoint.path={llava()}",
            "--prompt=Which?",
            f"--max-new-tokens={len(tokens)}",
        ]
    )
    assert capsys.readouterr().out == "é€😀!\n"
