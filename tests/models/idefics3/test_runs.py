"""Every command, on tiny models."""

import json
import re
import shlex
import shutil

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model

from checkpoint.convert import convert
from checkpoint.open import open_source
from tests.support.comparing import their_inputs, their_loss
from tests.support.oracle import load_transformers, read_rows
from tests.support.runs import metrics, overrides, run_recipe, stored_tensors, write_dataset
from tiletune.cli import main

MESHES = {
    "FSDP 2": (2,),
    "TP 3": (3, "mesh.tp=3"),
    "FSDP 2 x TP 2": (4, "mesh.tp=2"),
    "HSDP 2 x 2": (4, "mesh.replicate=2", "train.activation_checkpointing=full"),
}
KINDS = {"tied and full": ("docling",), "LoRA": ("smolvlm", "lora.rank=2")}
RESIZE = ("model.tile_size=24", "model.max_tiles=4")
SETTINGS = (
    *("train.trainable=[encoder,fusion,decoder]", "train.steps=4", "checkpoint.every=2"),
    *("train.micro_batch_size=1", *RESIZE),
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module", params=KINDS)
def alone(request, ranks, idefics3, data, tmp_path_factory):
    """A run on one rank, and the keys that repeat it elsewhere."""
    (variant, *more), output = KINDS[request.param], tmp_path_factory.mktemp("alone")

    def keys(output):
        return overrides(
            idefics3(variant), data, output, *SETTINGS, f"validation.path={data}", *more
        )

    ranks(1).run(run_recipe, keys(output))
    return output, keys


def assert_same_curve(found, expected):
    for key in ("loss", "grad_norm", "val_loss"):
        assert metrics(found, key) == pytest.approx(metrics(expected, key), abs=1e-4, rel=0)


@pytest.mark.parametrize("mesh", MESHES)
def test_every_mesh_gives_the_curve_of_one_rank_and_another_resumes_it(
    ranks, alone, tmp_path, mesh
):
    (expected, keys), (size, *more) = alone, MESHES[mesh]
    ranks(size).run(run_recipe, [*keys(tmp_path), *more])
    assert_same_curve(tmp_path, expected)
    seconds = metrics(tmp_path, "seconds")
    for name in ("checkpoints/step-4", "final"):
        shutil.rmtree(tmp_path / name)
    ranks(1).run(run_recipe, keys(tmp_path))
    assert metrics(tmp_path, "seconds")[:2] == seconds[:2]  # not run again
    assert_same_curve(tmp_path, expected)


def test_transformers_and_peft_load_the_result_and_get_its_loss(alone, data):
    output, _ = alone
    expected = pytest.approx(metrics(output, "val_loss")[-1], abs=1e-4)
    model, processor = load_transformers(output / "final")
    assert their_inputs(processor, *read_rows(data)[0])["pixel_values"].shape == (1, 5, 3, 24, 24)
    assert their_loss(model, processor, data) == expected
    if (output / "adapter").exists():
        base, processor = load_transformers(output / "base")
        assert (
            their_loss(PeftModel.from_pretrained(base, output / "adapter"), processor, data)
            == expected
        )


def test_eval_and_generate_give_the_loss_and_the_reply_of_transformers(
    alone, data, tmp_path, capsys
):
    output, _ = alone
    model, processor = load_transformers(output / "final")
    path = output / "adapter" if (output / "adapter").exists() else output
    main(["eval", *overrides(path, data, tmp_path), "--max-new-tokens=2", "--nproc-per-node=1"])
    [scores] = json.loads((tmp_path / "scores.json").read_text())
    assert scores["loss"] == pytest.approx(their_loss(model, processor, data), abs=1e-4)

    messages, images = read_rows(data)[0]
    prompt = their_inputs(processor, messages[:1], images, prompt=True)
    reply = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
    capsys.readouterr()
    question = ["--prompt=What is it?", f"--image={data.parent / '1x1.png'}", "--max-new-tokens=5"]
    main(["generate", f"checkpoint.path={path}", *question])
    assert capsys.readouterr().out == processor.decode(reply, skip_special_tokens=True) + "\n"


def test_an_adapter_that_peft_wrote_merges_as_peft_merges_it(idefics3, tmp_path):
    model, _ = load_transformers(idefics3("smolvlm"))
    model = get_peft_model(
        model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    convert(open_source(str(tmp_path / "adapter")), tmp_path / "hf", "hf")
    torch.testing.assert_close(
        stored_tensors(tmp_path / "hf"), dict(model.merge_and_unload().state_dict())
    )


@pytest.mark.parametrize(("rule", "side"), [("bilinear", 2), ("crop", 2), ("crop", 6), ("wrap", 6)])
def test_a_sharded_load_resizes_the_table_as_plain_torch_does(
    ranks, idefics3, data, tmp_path, rule, side
):
    keys = (f"model.tile_size={4 * side}", f"model.resize={rule}", "train.steps=0", "mesh.tp=2")
    ranks(4).run(run_recipe, overrides(idefics3("smolvlm"), data, tmp_path / "run", *keys))
    flags = ["--to=hf", f"--tile-size={4 * side}", f"--resize={rule}"]
    main(["convert", str(idefics3("smolvlm")), str(tmp_path / "hf"), *flags])
    source, loaded, converted = (
        stored_tensors(folder)["model.vision_model.embeddings.position_embedding.weight"]
        for folder in (idefics3("smolvlm"), tmp_path / "run" / "final", tmp_path / "hf")
    )
    grid = source.T.reshape(1, -1, 4, 4)
    expected = F.interpolate(grid, side, mode="bilinear", align_corners=True)
    if (rule, side) in (("crop", 2), ("wrap", 6)):
        expected = grid.repeat(1, 1, 2, 2)[..., :side, :side]
    torch.testing.assert_close(loaded, expected[0].flatten(1).T)
    assert torch.equal(loaded, converted)


def test_the_real_demo_shows_three_stages_and_a_next_command_that_runs(
    teachers, tmp_path, monkeypatch, capsys
):
    config = tmp_path / "tiny.yaml"
    config.write_text(
        f"defaults: [smolvlm_lora, _self_]\ncheckpoint: {{path: {teachers('idefics3')}}}"
    )
    for name, value in {"_CONFIG": str(config), "_TILE_SIZE": 8, "_HELD_OUT": 2}.items():
        monkeypatch.setattr(f"tiletune.tools.demo.tour.{name}", value)
    main(["demo", "--real", "--steps=1", f"--output-dir={tmp_path / 'a demo'}"])
    shown = capsys.readouterr().out
    assert len(re.findall(r"\d+% +\d+% +\d+", shown)) == 3
    main([*shlex.split(shown.partition("Next: tiletune ")[2]), "--max-new-tokens=1"])


def test_a_part_trains_at_its_own_rate(ranks, idefics3, data, tmp_path):
    rates = {"position_embedding": 4e-3, "vision_model": 0, "connector": 2e-3, "": 1e-3}
    keys = ("optimizer.table_lr=4e-3", "optimizer.encoder_lr=0", "optimizer.fusion_lr=2e-3")
    keys += ("train.trainable=[encoder,fusion,decoder]", "train.steps=1", "train.batch_size=7")
    ranks(1).run(run_recipe, overrides(idefics3("smolvlm"), data, tmp_path, *keys))
    before = stored_tensors(idefics3("smolvlm"))
    for name, after in stored_tensors(tmp_path / "final").items():
        rate = next(rate for part, rate in rates.items() if part in name)
        # Adam's first step moves each weight by its rate.
        assert (after - before[name]).abs().max() == pytest.approx(rate, rel=1e-2), name


def test_check_data_and_plan_count_the_whole_view(idefics3, data, tmp_path, capsys):
    keys = overrides(idefics3("smolvlm"), data, tmp_path, *RESIZE)
    main(["check-data", *keys])
    shown = capsys.readouterr().out
    assert "<row_1_col_1><image> x 9 <fake" in shown
    assert "Assistant:[[ A dog on a board.<end_of_utterance>]]" in shown
    assert ["tiles", "0", "5", "8", "8", "8", "27"] in map(str.split, shown.splitlines())
    main(["plan", "--gpus=3", "--json", "--tokens=64", *keys, "mesh.tp=3"])
    plan = json.loads(capsys.readouterr().out)
    assert plan["micro_batch"] == "3 x (64 tokens, 1 x 5 tiles)"
    assert plan["parameters"] == load_transformers(idefics3("smolvlm"))[0].num_parameters()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to=meta", "The meta format cannot hold Idefics3 models. Use hf or dcp or gguf."),
        ("--to=torchtune", "The torchtune format cannot hold Idefics3 models."),
        ("--to=hf --tile-size=20", "scale_factor of 2. Use 16 or 24."),
        (
            "--to=hf --tile-size=160",
            "rounds positions wrongly and other runtimes do not. Use 136 or 168.",
        ),
        ("--to=hf --max-tiles=2", "use one of: 1, 4, 9, 16, 25, 36."),
        ("--to=hf --numerics=meta", "no meta numerics"),
        ("--to=hf --average-rows", "no rows to average"),
    ],
)
def test_what_the_family_cannot_take_is_refused(idefics3, tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["convert", str(idefics3("smolvlm")), str(tmp_path / "out"), *flags.split()])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
