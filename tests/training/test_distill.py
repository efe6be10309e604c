"""train.objective=distill, against transformers' replies and plain training on them."""

import json
import shutil
from unittest.mock import patch
from weakref import ref

import pytest
import torch
from PIL import Image

import tiletune
from checkpoint.open import describe
from checkpoint.run_layout import TEACHER_REPLIES
from tests.support.oracle import load_transformers
from tests.support.receipts import asking, their_reply, write_rows
from tests.support.runs import metrics, overrides, refusal, run_recipe, stored_tensors
from tiletune.cli import main
from tiletune.config.schema import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.formats.preference import READERS
from tiletune.data.processor import Processor
from tiletune.inference import load
from tiletune.inference.engine import Engine
from tiletune.recipes import finetune as recipe
from tiletune.training.objectives import distill
from tiletune.training.objectives.cache_file import read_records

QUESTION, IMAGES = "Total?", 6
SMALLER = {
    "idefics3": ("model.tile_size=8", "model.max_tiles=1", "data.image_fit=stretch"),
    "llava": ("model.tile_size=14",),
    "gemma3": ("model.tile_size=28",),
    "qwen3_vl": ("model.max_pixels=384",),
    "mllama": ("model.tile_size=14", "model.max_tiles=1"),
}
ALL_PARTS = "train.trainable=[encoder,fusion,decoder]"


def distilling(checkpoint, scans, output, *more, family="idefics3"):
    keys = ("train.objective=distill", f"data.prompt={QUESTION}", ALL_PARTS, *SMALLER[family])
    return overrides(checkpoint, scans, output, *keys, *more)


def stored_replies(run):
    """In the order of the rows."""
    _, *records = (record for _, record in read_records(run / TEACHER_REPLIES))
    return [record["reply"] for record in sorted(records, key=lambda record: record["row"])]


def images_in(scans):
    return sorted(scans.iterdir(), key=lambda path: int(path.stem))


@pytest.mark.parametrize(
    "family, method",
    [
        ("idefics3", ()),
        ("llava", ("lora.rank=2",)),
        ("mllama", ()),
        ("idefics3", ("lora.rank=2",)),
        ("gemma3", ("lora.rank=2",)),
        ("qwen3_vl", ()),
    ],
)
def test_the_student_learns_what_transformers_replies_before_the_resize(
    teachers, scans, tmp_path, family, method
):
    teacher, run = teachers(family), tmp_path / "run"
    run_recipe(distilling(teacher, scans, run, *method, family=family))
    reference = load_transformers(teacher)
    replies = [
        their_reply(reference, asking(QUESTION), [Image.open(image)], 16).strip()
        for image in images_in(scans)
    ]
    assert stored_replies(run) == replies
    assert all(replies)

    rows = [{"image": str(i), "answer": r} for i, r in zip(images_in(scans), replies, strict=True)]
    labelled = write_rows(tmp_path / "rows.jsonl", rows)
    plain = distilling(teacher, labelled, tmp_path / "sft", *method, family=family)
    run_recipe([*plain, "train.objective=sft"])
    assert metrics(run, "loss") == metrics(tmp_path / "sft", "loss")
    found, expected = (stored_tensors(tmp_path / name / "final") for name in ("run", "sft"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def run_without_room(pairs):
    with patch.object(load, "free_bytes", return_value=0):
        run_recipe(pairs)


@pytest.mark.parametrize(
    "size, run, mesh",
    [
        (2, run_recipe, ()),
        (2, run_without_room, ()),
        (4, run_without_room, ("mesh.tp=2",)),
        (2, run_recipe, ("mesh.replicate=2", "lora.rank=2", "model.quantize=nf4")),
        (2, run_without_room, ("lora.rank=2", "model.quantize=nf4")),
        (1, run_without_room, ("mesh.cpu_offload=true",)),
    ],
)
def test_every_mesh_distills_as_one_rank_does(ranks, teachers, scans, tmp_path, size, run, mesh):
    def keys(name, *more):  # in folders of their own, so that neither takes the other's replies
        output = tmp_path / name / "run"
        return distilling(teachers("idefics3"), scans, output, "validation.fraction=0.3", *more)

    run_recipe(keys("alone", *(key for key in mesh if not key.startswith("mesh."))))
    ranks(size).run(run, keys("mesh", *mesh))
    found, expected = tmp_path / "mesh" / "run", tmp_path / "alone" / "run"
    assert stored_replies(found) == stored_replies(expected)
    for key in ("loss", "val_loss", "val_exact_match"):
        assert metrics(found, key) == pytest.approx(metrics(expected, key), abs=1e-4, rel=0)
        assert metrics(found, key)


def test_the_teacher_is_freed_before_the_student_is_built(teachers, scans, tmp_path):
    loaded, alive = [], []

    def loading(*args, **options):
        loaded.append(ref(model := load.load_for_inference(*args, **options)))
        return model

    def building(run, build=recipe.build_run_model):
        alive.extend(model() for model in loaded)
        return build(run)

    with (
        patch.object(distill, "load_for_inference", loading),
        patch.object(recipe, "build_run_model", building),
    ):
        run_recipe(distilling(teachers("idefics3"), scans, tmp_path / "run"))
    assert alive == [None]


def rows_answered(pairs):
    with patch.object(Engine, "reply", autospec=True, side_effect=Engine.reply) as reply:
        run_recipe(pairs)
    return reply.call_count


def test_each_row_is_answered_once_however_the_run_is_resumed(teachers, scans, tmp_path):
    run = tmp_path / "run"
    keys = distilling(teachers("idefics3"), scans, run, "optimizer.schedule=constant")
    assert rows_answered([*keys, "train.steps=1"]) == 3  # only those that it reaches
    assert rows_answered([*keys, "train.steps=3"]) == 3
    whole = stored_replies(run)
    file = run / TEACHER_REPLIES
    file.write_bytes(file.read_bytes()[:-9])  # as a kill leaves it
    assert rows_answered([*keys, "train.steps=4"]) == 1
    assert stored_replies(run) == whole
    assert rows_answered([*keys, "train.precision=bf16", "train.steps=5"]) == 0
    other = f"distill.teacher={teachers('llava')}"
    assert "the teacher (distill.teacher) has changed" in refusal([*keys, other, "train.steps=6"])


def test_a_sweep_asks_its_teacher_once_but_again_for_a_changed_image(
    teachers, scans, tmp_path, capsys
):
    scans = shutil.copytree(scans, tmp_path / "scans")
    for image in scans.iterdir():  # so that a change keeps the file's size
        Image.open(image).save(image, "BMP")

    def keys(name, *more):
        output = tmp_path / "sweep" / name
        return distilling(teachers("idefics3"), scans, output, "validation.fraction=0.3", *more)

    validated = 2
    assert rows_answered(keys("8")) == IMAGES + validated
    assert rows_answered(keys("16", "model.tile_size=16")) == validated
    Image.open(scans / "8.png").rotate(180).save(scans / "8.png", "BMP")
    assert rows_answered(keys("24", "model.tile_size=24")) == 1 + validated
    Image.open(scans / "9.png").rotate(180).save(scans / "9.png", "BMP")
    assert rows_answered(keys("24", "model.tile_size=24", "train.epochs=2")) == 1 + validated
    assert rows_answered(keys("other", "data.prompt=Shop?", "train.steps=1")) > validated

    capsys.readouterr()
    main(["compare", str(tmp_path / "sweep")])
    assert "agreement with the teacher" in capsys.readouterr().out
    card = (tmp_path / "sweep" / "8" / "final" / "README.md").read_text()
    assert "validation exact match against the teacher" in card
    assert "model-index" not in card
    assert str(tmp_path) not in card


def test_another_family_teaches_with_its_own_question(teachers, idefics3, scans, tmp_path):
    teacher, run = teachers("llava"), tmp_path / "run"
    keys = distilling(idefics3("smolvlm"), scans, run, f"distill.teacher={teacher.parent}")
    run_recipe([key for key in keys if not key.startswith("data.prompt")])
    answered = tiletune.predict(teacher, data=scans)
    assert stored_replies(run) == [row["prediction"].strip() for row in answered]
    assert json.loads((run / "final" / "tiletune_defaults.json").read_text())["prompt"] == QUESTION


def test_a_reply_that_never_ends_is_not_learned(teachers, idefics3, scans, tmp_path, capsys):
    def cutting(engine, generation, reply=Engine.reply):
        return reply(engine, generation)._replace(is_cut=generation.key[0] == 2, is_looped=True)

    with patch.object(Engine, "reply", cutting):
        run_recipe(distilling(teachers("idefics3"), scans, tmp_path / "run"))
    assert sum(metrics(tmp_path / "run", "samples")) == IMAGES - 1
    assert "Left out 1 row to which" in capsys.readouterr().out
    babbling = distilling(idefics3("smolvlm"), scans, tmp_path / "none", "data.max_tokens=160")
    assert "The teacher finished no reply" in refusal(babbling)


def test_a_teacher_whose_images_exceed_the_students_token_limit_still_answers(
    teachers, scans, tmp_path
):
    def trained(name, *more):
        run_recipe(
            distilling(
                teachers("qwen3_vl"), scans, tmp_path / name / "run", *more, family="qwen3_vl"
            )
        )
        return stored_replies(tmp_path / name / "run"), metrics(tmp_path / name / "run", "loss")

    expected = trained("free")
    teacher = Processor(describe(str(teachers("qwen3_vl"))), DataConfig(), "26 Jul 2024")
    rows = open_dataset(DataConfig(path=str(scans), prompt=QUESTION), teacher, READERS["distill"])
    limit = max(len(teacher.prepare_prompt(rows[n].prompt()).tokens) for n in range(IMAGES)) - 1
    assert trained("limited", f"data.max_tokens={limit}") == expected


def test_a_long_reply_gets_more_tokens(teachers, scans, tmp_path):
    run_recipe(distilling(teachers("idefics3"), scans, tmp_path / "a" / "run"))
    with patch.object(distill, "default_max_new_tokens", return_value=1):
        run_recipe(distilling(teachers("idefics3"), scans, tmp_path / "b" / "run"))
    assert metrics(tmp_path / "b" / "run", "loss") == metrics(tmp_path / "a" / "run", "loss")


def test_the_test_images_of_a_folder_are_not_trained_on(teachers, scans, tmp_path):
    for index, image in enumerate(images_in(scans)):
        (folder := tmp_path / "data" / ("train" if index < 4 else "test")).mkdir(0o777, True, True)
        shutil.copy(image, folder)
    keys = distilling(teachers("idefics3"), tmp_path / "data", tmp_path / "run")
    run_recipe([*keys, "validation.split=test"])
    assert sum(metrics(tmp_path / "run", "samples")) == 4
    assert metrics(tmp_path / "run", "val_samples") == [2]


def test_mistakes_are_refused_and_lose_nothing(teachers, scans, tmp_path):
    keys = distilling(teachers("idefics3"), scans, tmp_path)
    assert "needs train.objective=distill" in refusal(
        [*keys, "train.objective=sft", "distill.teacher=x"]
    )
    assert "does not exist" in refusal([*keys, f"distill.teacher={tmp_path / 'nowhere'}"])
    assert "output_dir is within data.path" in refusal([*keys, f"output_dir={scans / 'out'}"])
    (tmp_path / TEACHER_REPLIES).write_text("my notes")
    assert "would write to" in refusal(keys)
    assert (tmp_path / TEACHER_REPLIES).read_text() == "my notes"


def test_a_mistyped_launch_loses_no_reply(teachers, scans, tmp_path):
    keys = distilling(teachers("idefics3"), scans, tmp_path / "run")
    with patch.object(recipe, "build_run_model", side_effect=KeyboardInterrupt):
        for prompt in (QUESTION, "Totl?"):
            with pytest.raises(KeyboardInterrupt):
                run_recipe([*keys, f"data.prompt={prompt}"])
    assert rows_answered([*keys, "data.max_tokens=999"]) == 0


def test_a_reply_too_long_for_the_student_is_dropped(teachers, scans, tmp_path):
    def wordy(engine, generation, reply=Engine.reply):
        found = reply(engine, generation)
        return found._replace(text="ab" * 200) if generation.key[0] == 2 else found

    with patch.object(Engine, "reply", wordy):
        run_recipe(distilling(teachers("idefics3"), scans, tmp_path / "a", "data.max_tokens=300"))
    assert sum(metrics(tmp_path / "a", "dropped")) == 1


def test_a_teacher_never_gets_stretched_images_unasked(teachers, tmp_path, capsys):
    (lines := tmp_path / "lines").mkdir()
    Image.new("RGB", (64, 8), "teal").save(lines / "1.png")
    teacher = tmp_path / "teacher"
    main(["convert", str(teachers("idefics3")), str(teacher), "--to=hf", "--max-tiles=1"])
    (teacher / "tiletune_defaults.json").unlink()  # as a released model has none
    keys = ("train.objective=distill", f"distill.teacher={teacher}", f"data.prompt={QUESTION}")
    keys = overrides(teachers("idefics3"), lines, tmp_path / "run", *keys)
    assert "the median 8.0 times" in refusal(keys)
    run_recipe([*keys, "data.image_fit=fold"])
    assert "with the image fit fold" in capsys.readouterr().out
