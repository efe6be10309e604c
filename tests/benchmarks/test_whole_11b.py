"""The whole-11B benchmark, with a tiny model in the 11B's place."""

import math
import re
import sys

import pytest
import torch

from benchmarks import whole_11b
from checkpoint.open import describe
from tests.support.oracle import load_transformers
from tests.training.test_qlora import WIDE
from tiletune.config.load import compose_config
from tiletune.tools.plan.report import make_plan

GIB = 2**30


def test_it_writes_a_model_trains_it_and_removes_it(shallow, tmp_path, monkeypatch, capfd):
    source = shallow(**WIDE, real_tokenizer=True)
    monkeypatch.setattr(whole_11b, "describe_gated", lambda _: describe(str(source)))
    monkeypatch.setattr(sys, "argv", ["whole_11b", f"--scratch={tmp_path}", "--steps=2"])
    (tmp_path / "mine.txt").touch()
    whole_11b.main()
    counted, losses, *_ = capfd.readouterr().out.splitlines()
    model, _ = load_transformers(source)
    assert counted.startswith(f"{model.num_parameters():,} parameters")
    # Small random weights give every token about the same chance.
    uniform = math.log(model.config.text_config.vocab_size)
    assert list(map(float, re.findall(r"[\d.]+", losses))) == pytest.approx([uniform] * 2, abs=0.2)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_the_ballast_leaves_what_was_asked_for_or_says_what_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (20 * GIB, 24 * GIB))
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: (size * dtype.itemsize, device))
    assert whole_11b.ballast(11.5) == (8.5 * GIB, "cuda")
    with pytest.raises(SystemExit, match=r"20\.0 GiB free\. Lower --gpu-memory"):
        whole_11b.ballast(22)


def test_a_gpus_step_time_leaves_out_the_first_step(shallow, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    plan = make_plan(compose_config([f"checkpoint.path={shallow()}"]), gpus=1, gpu_model="h100")
    row = {"peak_memory_bytes": 2 * plan["peak_bytes_per_rank"], "tokens": 512}
    whole_11b.print_gpu_figures([row | {"seconds": seconds} for seconds in (30, 1, 2)], plan)
    said = capsys.readouterr().out
    assert "GiB (-50.0%)" in said
    assert "A step of 512 tokens, after the first: 1.50 s" in said
