"""Preference training, against TRL."""

import math
import shutil
from functools import partial
from unittest.mock import patch

import pytest

from checkpoint.open import describe
from tests.support.runs import (
    IMAGE,
    chat,
    last_gradients,
    metrics,
    overrides,
    refusal,
    run_recipe,
    text,
    write_dataset,
)
from tests.support.trl import trl_step
from tests.support.versions import shards_4_bits
from tests.training.test_qlora import WIDE
from tests.training.test_shared_images import assert_same_gradients
from tiletune.training.objectives import reference
from tiletune.training.objectives.dpo import FIGURES


def pair(prompt, chosen, rejected, *images):
    def said(answer):
        return [{"role": "assistant", "content": [text(answer)]}]

    turns = [turn if isinstance(turn, list) else [text(turn)] for turn in prompt]
    asked = chat(*turns)["messages"]
    return {"prompt": asked, "chosen": said(chosen), "rejected": said(rejected), "images": images}


PAIRS = [
    pair([[IMAGE, text("What is it?")]], "A dog on a board.", "A cat.", "1x2.png"),
    pair(["What is two and two?"], "Four.", "Five, or so."),
    pair([[IMAGE, text("Food?")], "Yes.", "Which?"], "Pasta.", "Rice.", "2x2.png"),
    pair([[IMAGE, text("Wide or tall?")]], "Wide.", "Tall.", "1x2.png"),
    pair([[IMAGE, IMAGE, text("Same?")]], "No.", "No doubt.", "1x1.png", "3x1.png"),
]
DPO = (
    *("train.objective=dpo", "train.trainable=[encoder,fusion,decoder]"),
    *("optimizer.schedule=constant", "optimizer.warmup=0"),
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("pairs"), PAIRS)


def curve(output):
    return [row[key] for row in metrics(output) for key in (*FIGURES[:4], "grad_norm")]


@pytest.mark.parametrize(
    ("family", "size", "keys", "theirs"),
    [
        ("mllama", 1, [], {}),
        (
            "mllama",
            2,
            ["mesh.tp=2", "train.trainable=[encoder,fusion]", "dpo.beta=0.5"],
            {"beta": 0.5},
        ),
        (
            "idefics3",
            2,
            ["dpo.sft_weight=0.3"],
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]},
        ),
        ("gemma3", 2, ["mesh.tp=2"], {}),
        ("qwen3_vl", 2, [], {}),
    ],
)
def test_figures_and_gradients_equal_trls(
    ranks, model_of, data, tmp_path, family, size, keys, theirs
):
    source, output = model_of(family), tmp_path / "run"
    pairs = overrides(source, data, output, *DPO, *keys, f"train.batch_size={len(PAIRS)}")
    ranks(size).run(run_recipe, [*pairs, "train.steps=1", f"validation.path={data}"])
    figures, expected = trl_step(output / "final", source, data, tmp_path / "trl", **theirs)
    gradients = ranks(size).run(
        last_gradients, [*pairs, "train.steps=2", f"validation.path={data}"]
    )[0]

    first, second = metrics(output)
    assert abs(figures["margin"]) > 0.01
    assert {name: second[name] for name in FIGURES} == pytest.approx(figures, abs=1e-4)
    assert {name: first[f"val_{name}"] for name in FIGURES} == pytest.approx(figures, abs=1e-4)
    assert_same_gradients(gradients, expected, describe(str(source)).spec)


@pytest.mark.parametrize(
    "method",
    [(), pytest.param(("lora.rank=4", "model.quantize=nf4"), marks=shards_4_bits)],
    ids=["full", "qlora"],
)
def test_the_curve_is_the_same_on_every_mesh_after_a_resize(ranks, shallow, data, tmp_path, method):
    curves = []
    for size, tp in ((1, 1), (2, 1), (2, 2), (4, 2)):
        output, keys = tmp_path / f"{size}-{tp}", (f"mesh.tp={tp}", "model.tile_size=42")
        more = ("train.steps=3", "checkpoint.every=0", *method)
        ranks(size).run(run_recipe, overrides(shallow(**WIDE), data, output, *DPO, *keys, *more))
        curves.append(curve(output))
    assert curves[0][0] == pytest.approx(math.log(2), abs=1e-6)  # the reference is resized too
    assert curves[1:] == [pytest.approx(curves[0], abs=1e-4, rel=1e-4)] * 3


def reference_batches(pairs, fail_after=None):
    """How many the launch reads."""
    append, records = reference.append_records, []

    def counted(path, record):
        if len(records) == fail_after:
            with path.open("a") as file:
                file.write('0badc0de {"split": "trai')
            raise OSError("the power fails")
        records.append(append(path, record))

    with patch.object(reference, "append_records", counted):
        (run_recipe if fail_after is None else refusal)(pairs)
    return len(records)


@pytest.mark.parametrize("method", [(), ("lora.rank=4",)], ids=["full", "lora with tables"])
def test_the_reference_is_found_once_resumes_and_is_found_again_if_lost(
    ranks, shallow, data, tmp_path, method
):
    def launch(name, steps, **options):
        keys = (*DPO, *method, "model.tile_size=42", "train.batch_size=2", f"train.steps={steps}")
        work = partial(reference_batches, **options)
        return ranks(1).run(work, overrides(shallow(), data, tmp_path / name, *keys))[0]

    assert launch("whole", 5) == 3
    assert [launch("parts", 2, fail_after=1), launch("parts", 2), launch("parts", 4)] == [1, 1, 1]
    shutil.copytree(tmp_path / "parts", tmp_path / "lost")
    (tmp_path / "lost" / "dpo-reference.txt").unlink()
    assert [launch("parts", 5), launch("lost", 5)] == [0, 3]
    assert curve(tmp_path / "parts") == curve(tmp_path / "lost") == curve(tmp_path / "whole")


@pytest.mark.parametrize("change", ["model.tile_size=42", "train.precision=bf16"])
def test_another_models_reference_is_not_used(ranks, shallow, data, tmp_path, change):
    pairs = overrides(shallow(), data, tmp_path, *DPO, "train.steps=2")
    ranks(1).run(reference_batches, pairs, fail_after=1)
    assert ranks(1).run(reference_batches, [*pairs, change]) == [2]


def test_a_pairs_images_are_encoded_once(ranks, shallow, data, tmp_path):
    keys = ("train.batch_size=1", "train.micro_batch_size=1", "train.steps=1", "data.shuffle=false")
    ranks(1).run(run_recipe, overrides(shallow(), data, tmp_path, *DPO, *keys))
    [row] = metrics(tmp_path)
    assert (row["samples"], row["tiles"], row["encoded_tiles"]) == (1, 4, 2)


def test_the_other_objectives_rows_are_refused_with_the_remedy(ranks, shallow, data, tmp_path):
    plain = write_dataset(tmp_path / "plain")
    [message] = ranks(1).run(refusal, overrides(shallow(), plain, tmp_path / "a", *DPO))
    assert "train.jsonl:1: no rejected answer" in message and "train.objective=sft" in message
    [message] = ranks(1).run(refusal, overrides(shallow(), data, tmp_path / "b"))
    assert "train.jsonl:1: it is a preference pair" in message and "train.objective=dpo" in message
