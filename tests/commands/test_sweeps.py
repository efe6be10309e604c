"""`train --multirun`, `compare`, config groups and `--cfg job`."""

import json
import re
from pathlib import Path

import pytest
import yaml
from PIL import Image

from tests.support.receipts import write_receipts
from tests.support.runs import metrics, overrides
from tiletune.cli import main
from tiletune.config.load import compose_config
from tiletune.errors import UserError
from tiletune.tools.sweep import plan_sweep
from tiletune.training import train_step


def table(said):
    return [re.split(r"\s{2,}", line.strip()) for line in said.splitlines()]


def refused(capsys, *command):
    with pytest.raises(SystemExit, match="1"):
        main(list(map(str, command)))
    return capsys.readouterr().err


def test_a_sweep_outlives_a_failed_run_resumes_and_is_compared(
    idefics3, tmp_path, capsys, monkeypatch
):
    data, sweep = write_receipts(tmp_path / "data", 2, question="?"), tmp_path / "sweep"
    keys = (f"validation.path={data}", "validation.metric=anls", "model.max_tiles=1")
    command = ["train", "--multirun", *overrides(idefics3("smolvlm"), data, sweep, *keys)]
    assert "Tile size 17" in refused(capsys, *command, "model.tile_size=8,17")
    assert not sweep.exists()
    accumulate = train_step.accumulate_gradients

    def exhausted_by_large_tiles(model, *more):
        if model.module.spec.vision.tile_size == 24:
            raise MemoryError
        return accumulate(model, *more)

    with monkeypatch.context() as patch:
        patch.setattr(train_step, "accumulate_gradients", exhausted_by_large_tiles)
        assert "1 of 2 runs failed: model.tile_size=24" in refused(
            capsys, *command, "model.tile_size=24,8"
        )
    main([*command, "model.tile_size=8,24"])
    assert capsys.readouterr().out.count("Already finished") == 1

    main(["compare", str(sweep)])
    header, *rows, _ = table(capsys.readouterr().out)
    assert header == [
        "model.tile_size",
        "model.resize",
        "step",
        "loss",
        "exact match",
        "ANLS",
        "CER",
        "WER",
        "GFLOP per image",
    ]
    for row, size, rule in zip(rows, (8, 24), ("crop", "wrap"), strict=True):
        run = sweep / f"model.tile_size={size}"
        assert (
            json.loads((run / "final/config.json").read_text())["vision_config"]["image_size"]
            == size
        )
        assert row[:5] == [run.name, str(size), rule, "1", f"{metrics(run, 'val_loss')[0]:.4f}"]
    assert float(rows[0][-1]) < float(rows[1][-1])
    assert Image.open(sweep / "compare.png").width > 500

    other = write_receipts(tmp_path / "other", 1, seed=1, question="?")
    for name, rows_file in (("same", data), ("other", other)):
        main(["eval", *overrides(run, rows_file, tmp_path / name), "--max-new-tokens=1"])
    capsys.readouterr()
    both = [str(tmp_path / name) for name in ("same", "other")]
    main(["compare", *both, "--plot", str(sweep / "compare.png")])
    header, same, _, [warning], _ = table(capsys.readouterr().out)
    assert header[:2] == ["data.path", "loss"] and "same rows" in warning
    assert (same[2], same[-1]) == (rows[1][4], rows[1][-1])  # the run's own loss and cost
    assert "did not write" in refused(capsys, "compare", *both, "--plot", data.with_name("8.png"))
    assert "holds no run" in refused(capsys, "compare", data.parent)


def test_only_commas_between_values_make_a_sweep():
    fixed = ["data.prompt=Shop, total?", "train.trainable=[encoder,decoder]", "output_dir='o,ut'"]
    swept = ["data.path=a/b,a_b", "data.system='x, y','z'", "train.seed=range(2)"]
    runs = [run.config for run in plan_sweep([*fixed, *swept], "finetune", ())]
    assert {(c.data.path, c.data.system, c.train.seed) for c in runs} == {
        (path, system, seed)
        for path in ("a/b", "a_b")
        for system in ("x, y", "z")
        for seed in (0, 1)
    }
    assert {(c.data.prompt, len(c.train.trainable)) for c in runs} == {("Shop, total?", 2)}
    folders = {Path(config.output_dir) for config in runs}
    assert len(folders) == 8 and {folder.parent for folder in folders} == {Path("o,ut")}
    with pytest.raises(UserError, match=r"model.tile_size has several values.*--multirun"):
        compose_config(["model.tile_size=8,16"])


@pytest.fixture
def own_config(tmp_path):
    files = {
        "my.yaml": "defaults: [smolvlm_lora, common, {data: receipts}, _self_]\ntrain: {seed: 3}",
        "common.yaml": "train: {epochs: 2, seed: 1}",
        "data/receipts.yaml": "path: r.jsonl\nsubset: 2014_01\nprompt: In ${euros}",
        "data/forms.yaml": "path: f.jsonl",
        "data/typo.yaml": "\npaht: f.jsonl",
        "size/small.yaml": "# @package _global_\nmodel: {tile_size: 192}",
        "output_dir/old.yaml": "",
    }
    for name, content in files.items():
        (tmp_path / "é, ${x}" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "é, ${x}" / name).write_text(content)
    return str(tmp_path / "é, ${x}" / "my.yaml")


def test_groups_beside_the_users_file_are_chosen_swept_and_printed(own_config, capsys):
    config = compose_config(["output_dir=old"], own_config)
    assert (config.data.subset, config.data.prompt) == ("2014_01", "In ${euros}")
    assert (config.lora.rank, config.train.epochs, config.train.seed) == (16, 2, 3)
    assert config.output_dir == "old"
    with pytest.raises(SystemExit, match="0"):
        main(["eval", "--config", own_config, "data=forms", "+size=small", "--cfg", "job"])
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["data"]["path"], shown["model"]["tile_size"]) == ("f.jsonl", 192)
    main(["train", "-m", "--config", own_config, "data=forms,receipts", "--cfg", "job"])
    shown = yaml.safe_load_all(capsys.readouterr().out)
    assert [config["data"]["path"] for config in shown] == ["f.jsonl", "r.jsonl"]


@pytest.mark.parametrize(
    ("pair", "named"),
    [
        (
            "data=typo",
            "typo.yaml, line 2: There is no config key data.paht. Did you mean data.path",
        ),
        ("data=form", "Use one of: forms, receipts, typo"),
        ("size=small", r"\+size=small"),
    ],
)
def test_a_fault_in_a_group_is_named(own_config, pair, named):
    with pytest.raises(UserError, match=named):
        compose_config([pair], own_config)
