"""Exports as the hub would take them, read by huggingface_hub."""

import shutil

import pytest
from huggingface_hub import ModelCard

from checkpoint import hub
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import open_source
from tests.support.receipts import write_receipts
from tests.support.runs import metrics, overrides, run_recipe
from tiletune.cli import main

COMMIT = "c" * 40


@pytest.fixture
def release(idefics3, tmp_path, monkeypatch):
    """org/tiny, as if this process had downloaded it."""
    folder = shutil.copytree(idefics3("smolvlm"), tmp_path / "models--org--tiny/snapshots" / COMMIT)
    (folder / "README.md").write_text("---\nlicense: llama3.2\nbase_model: org/parent\n---\n# Tiny")
    (folder / "LICENSE.txt").write_text("The terms.")
    for known in (hub._settings, hub._with_weights):
        for location in ("org/tiny", f"org/tiny@{COMMIT}"):
            monkeypatch.setitem(known, location, folder)
    return folder


@pytest.mark.parametrize(("by_id", "size"), [(True, 24), (False, 16)])
def test_exports_name_the_hubs_base_its_licence_and_the_scores_but_no_path(
    release, tmp_path, by_id, size
):
    data, run = write_receipts(tmp_path / "data", 2, question="?"), tmp_path / "run"
    keys = (
        "lora.rank=2",
        f"model.tile_size={size}",
        f"validation.path={data}",
        "validation.keep_best=true",
    )
    run_recipe(overrides("org/tiny" if by_id else release, data, run, *keys))
    for name, library in (("final", "transformers"), ("adapter", "peft"), ("best", "peft")):
        card = ModelCard.load(run / name / "README.md").data
        assert (card.base_model, card.license, card.library_name) == (
            "org/tiny",
            "llama3.2",
            library,
        )
        assert [result.metric_value for result in card.eval_results] == metrics(run, "val_loss")
        assert (run / name / "LICENSE.txt").read_text() == "The terms."
        assert not [f.name for f in (run / name).iterdir() if bytes(tmp_path) in f.read_bytes()]
    downloaded = shutil.copytree(run / "adapter", tmp_path / "elsewhere" / "adapter")
    main(["convert", str(downloaded), str(tmp_path / "merged"), "--to=hf"])
    merged, final = (open_source(str(folder)) for folder in (tmp_path / "merged", run / "final"))
    assert weights_fingerprint(merged) == weights_fingerprint(final)


def test_a_second_fine_tune_keeps_the_lineage_and_a_users_card_is_kept(release, tmp_path):
    data, first = write_receipts(tmp_path / "data", 2, question="?"), tmp_path / "first"
    run_recipe(overrides("org/tiny", data, first))
    run_recipe(overrides(first, data, tmp_path / "second"))
    card = ModelCard.load(tmp_path / "second/final/README.md").data
    assert (card.base_model, card.license) == ("org/tiny", "llama3.2")
    run_recipe(overrides("org/tiny", data, first, "train.steps=2"))
    assert "2 steps of 3" in (first / "final/README.md").read_text()
    (first / "final/README.md").write_text("Mine.")
    run_recipe(overrides("org/tiny", data, first, "train.steps=3"))
    assert (first / "final/README.md").read_text() == "Mine."

    run_recipe(overrides(shutil.copytree(release, tmp_path / "copy"), data, tmp_path / "third"))
    card = ModelCard.load(tmp_path / "third/final/README.md").data
    assert (card.base_model, card.license) == (None, "llama3.2")
