"""Validation by replies, and held-out images."""

import json
import shutil
from collections import Counter
from unittest.mock import patch

import pytest
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from checkpoint.open import describe
from tests.support.comparing import their_loss
from tests.support.oracle import load_transformers
from tests.support.receipts import read_lines, write_receipts, write_rows
from tests.support.runs import (
    IMAGE,
    ROWS,
    chat,
    metrics,
    overrides,
    run_recipe,
    text,
    write_dataset,
)
from tiletune.config.load import compose_config
from tiletune.errors import UserError
from tiletune.inference.evaluate.job import evaluate
from tiletune.training.datasets import open_run_data
from tiletune.training.validation import validator

LEARN = ("optimizer.lr=2e-2", "train.trainable=[encoder,fusion,decoder]", "checkpoint.every=0")


@pytest.fixture(scope="module")
def learned(shallow, tmp_path_factory):
    """A run, and rows that it answers partly right."""
    folder = tmp_path_factory.mktemp("learned")
    data = write_dataset(folder, ROWS[:3])
    run_recipe(overrides(shallow(), data, folder / "run", *LEARN, "train.steps=16"))
    return folder / "run", data


def gathers_for_replies(pairs, has_room):
    """The most often that one weight was all-gathered while the replies were generated."""
    gather, scores, counts = FSDPParam.init_unsharded_param, validator.reply_scores, Counter()

    def counted(*arguments):
        with patch.object(
            FSDPParam, "init_unsharded_param", autospec=True, side_effect=gather
        ) as spy:
            found = scores(*arguments)
        counts.update(id(call.args[0]) for call in spy.call_args_list)
        return found

    with (
        patch.object(validator, "reply_scores", counted),
        patch("tiletune.inference.load.free_bytes", lambda _: 2**30 if has_room else 1),
    ):
        run_recipe(pairs)
    return max(counts.values(), default=0)


@pytest.mark.parametrize(
    ("size", "mesh", "has_room"),
    [
        (2, "mesh.tp=1", True),
        (2, "mesh.tp=2", True),
        (4, "mesh.tp=2", False),
        (4, "mesh.replicate=2", False),
    ],
)
def test_sharded_ranks_score_replies_as_eval_does(ranks, learned, tmp_path, size, mesh, has_room):
    """In batches of one, a rank has text beside the other's image, and last no row at all."""
    run, data = learned
    keys = (f"validation.path={data}", "validation.metric=anls", "train.micro_batch_size=1")
    pairs = overrides(
        run, data, tmp_path / "run", *keys, mesh, "train.steps=2", "validation.every=1"
    )
    gathers = max(ranks(size).run(gathers_for_replies, pairs, has_room))
    assert gathers == 2 if has_room else gathers > 8  # over two validations
    [scores] = evaluate(compose_config(overrides(tmp_path / "run", data, tmp_path)), None, 64)
    [_, step] = metrics(tmp_path / "run")
    assert 0 < scores.anls < 1
    assert (step["val_exact_match"], step["val_anls"]) == pytest.approx(
        (scores.exact_match, scores.anls)
    )


def test_best_and_patience_follow_the_metric_and_not_the_loss(
    idefics3, tmp_path, monkeypatch, capsys
):
    scripted = iter([0.2, 0.6, 0.6, 0.4, 0.9])
    monkeypatch.setattr(
        validator, "reply_scores", lambda *_: {"exact_match": next(scripted), "anls": 0}
    )
    data = write_receipts(tmp_path / "data", 2, question="?")
    keys = [f"validation.{key}" for key in (f"path={data}", "metric=exact_match", "every=1")]
    keys += ["validation.patience=2", "validation.keep_best=true", "train.steps=9"]
    run_recipe(overrides(idefics3("smolvlm"), data, tmp_path / "run", *keys))
    losses = metrics(tmp_path / "run", "val_loss")
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)
    said = capsys.readouterr().out
    assert "Validation exact_match stopped improving at step 4" in said
    assert "2 samples, of which 2 show images that are trained on" in said
    assert f"Wrote {tmp_path / 'run/final'} and {tmp_path / 'run/best'}\n" in said
    loss = their_loss(*load_transformers(tmp_path / "run/best"), write_chats(data))
    assert loss == pytest.approx(losses[1], abs=1e-4)


def write_chats(data):
    rows = [
        chat([IMAGE, text("?")], json.dumps(row["answer"]), images=[row["file_name"]])
        for row in read_lines(data)
    ]
    return write_rows(data.with_name("chats.jsonl"), rows)


def sides(pairs):
    config = compose_config(pairs)
    data = open_run_data(config, describe(config.checkpoint.path), "today")
    samples = [set(side.order.samples.tolist()) for side in (data.training, data.validation)]
    return *samples, data.leaked


def test_rows_that_images_link_stay_on_one_side(ranks, idefics3, tmp_path):
    folder = write_receipts(tmp_path / "data", 4).parent
    shutil.copy(folder / "8.png", folder / "copy.png")
    shown = [["8"], ["9"], ["copy", "9"], ["10"], ["10"], ["11"], ["11"], [], []]
    rows = [{"images": [f"{n}.png" for n in own], "question": "?", "answer": "!"} for own in shown]
    pairs = overrides(idefics3("smolvlm"), write_rows(folder / "rows.jsonl", rows), tmp_path)
    by_image = [*pairs, "validation.fraction=0.4", "validation.by=image"]
    held_out = set()
    for seed in range(4):
        training, held, _ = sides([*by_image, f"train.seed={seed}"])
        assert sorted([*training, *held]) == list(range(9))
        assert all(group <= training or group <= held for group in ({0, 1, 2}, {3, 4}, {5, 6}))
        held_out |= held
    assert held_out >= {0, 1, 2}
    assert ranks(2).run(sides, by_image) == [sides(by_image)] * 2
    assert sides([*pairs, "validation.fraction=0.4"])[2] > 0
    other = write_receipts(tmp_path / "other", 4, seed=1, question="?")  # of the same names
    assert sides([*pairs, f"validation.path={other}"])[2] == 0


def write_pages(folder, shown):
    """A row for each pair of an image's name and a page."""
    write_receipts(folder, 6)
    rows = [{"image": f"{n}.png", "page": p, "question": "?", "answer": "!"} for n, p in shown]
    return write_rows(folder / "rows.jsonl", rows)


def test_rows_that_share_a_columns_value_or_an_image_stay_on_one_side(ranks, idefics3, tmp_path):
    shown = [(8, "a"), (9, "a"), (9, "b"), (10, "b"), (11, 7.0), (12, "7"), (13, None)]
    pairs = overrides(idefics3("smolvlm"), write_pages(tmp_path / "data", shown), tmp_path)
    pairs.append("validation.by=page")
    by_page = [*pairs, "validation.fraction=0.3"]
    held_out = {frozenset(sides([*by_page, f"train.seed={seed}"])[1]) for seed in range(8)}
    assert held_out == set(map(frozenset, ({0, 1, 2, 3}, {4, 5}, {6})))
    assert ranks(2).run(sides, by_page) == [sides(by_page)] * 2
    with pytest.raises(UserError, match=r"validation\.by is pages, .* Use one of: image, page"):
        sides([*by_page, "validation.by=pages"])

    training = write_pages(tmp_path / "train", shown[:2])
    other = write_pages(tmp_path / "other", [(10, "a"), (8, "c"), (11, "c"), (12, None)])
    assert sides([*pairs, f"data.path={training}", f"validation.path={other}"])[1] == {2, 3}


def test_a_run_does_not_resume_once_its_column_holds_out_other_rows(idefics3, tmp_path):
    data = write_pages(tmp_path / "data", zip(range(8, 12), "aabb", strict=True))
    keys = ("validation.by=page", "validation.fraction=0.5")
    pairs = overrides(idefics3("smolvlm"), data, tmp_path / "run", *keys)
    run_recipe([*pairs, "train.steps=1"])
    run_recipe([*pairs, "train.steps=2"])
    write_rows(data, [r | {"page": p} for r, p in zip(read_lines(data), "abab", strict=True)])
    with pytest.raises(UserError, match=r"rows that validation\.by holds out has changed"):
        run_recipe([*pairs, "train.steps=3"])


@pytest.mark.parametrize("key", ["validation.metric=anls", "validation.by=x"])
def test_a_validation_key_that_would_do_nothing_is_refused(key):
    with pytest.raises(UserError, match=key.partition("=")[0]):
        compose_config([key])
