"""COCO captions, same-name text files, Label Studio exports and WebDataset shards."""

import io
import json
import pickle
import tarfile
import urllib.parse

import datasets
import pytest

from tests.data.rows import FACTS, chat, facts, load, outline, refusal, samples, write
from tests.support.runs import metrics, overrides, run_recipe
from tiletune.config.schema import Columns
from tiletune.errors import UserError

CAPTIONS = [(image, answer) for image, _, answer in FACTS]


def save_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def same_name_files(folder, encoding="utf-8", ending=""):
    files = {}
    for number, (image, caption) in enumerate(CAPTIONS, start=8):
        files[f"{number}.jpg"] = (folder / image).read_bytes()
        files[f"{number}.txt"] = (caption + ending).encode(encoding)
    return files


def save_coco(folder):
    for image, _ in CAPTIONS:
        write(folder / "coco/train2017" / image, (folder / image).read_bytes())
    ids = {image: number for number, image in enumerate(dict(CAPTIONS))}
    document = {
        "info": {"year": 2017},
        "licenses": [{"id": 1}],
        "annotations": [{"image_id": ids[image], "caption": text} for image, text in CAPTIONS],
        "images": [{"id": number, "file_name": image} for image, number in ids.items()][::-1],
    }
    return write(folder / "coco/annotations/captions_train2017.json", json.dumps(document))


def save_folder(folder):
    for name, content in same_name_files(folder, "utf-16", "\r\n").items():
        write(folder / "captioned/train" / name, content)
        write(folder / "captioned/test" / name, content)
    write(folder / "captioned/train/README.txt", "Not a caption.")
    return folder / "captioned"


def task(image, *results, **fields):
    annotations = [{"result": [result], **fields} for result in results]
    return {"id": 1, "data": {"captioning": image}, "annotations": annotations}


def typed(words):
    return {"from_name": "caption", "type": "textarea", "value": {"text": [words]}}


def save_label_studio(folder):
    served = [(f"/data/local-files/?d={urllib.parse.quote(i)}", c) for i, c in CAPTIONS]
    tasks = [task(image, typed(caption)) for image, caption in served]
    tasks[0]["annotations"].append({"result": [typed("Skipped")], "was_cancelled": True})
    return write(folder / "export.json", json.dumps(tasks))


def save_shards(folder):
    members = list(same_name_files(folder, ending="\n").items())
    write(folder / "shards/0_stats.json", "{}")
    save_tar(folder / "shards/0.tar", [("./._8.jpg", b"x"), *members[:2]])
    save_tar(folder / "shards/1.tar.gz", members[2::2] + members[3::2], "w:gz")
    return folder / "shards"


@pytest.mark.parametrize("save", [save_coco, save_folder, save_label_studio, save_shards])
def test_every_layout_gives_the_tokens_and_pixels_of_plain_rows(save, folder, make_processor):
    plain = write(folder / "a.jsonl", [chat("P", text, image=image) for image, text in CAPTIONS])
    dataset = pickle.loads(pickle.dumps(load(save(folder), prompt="P")))
    assert samples(dataset, make_processor()) == samples(load(plain), make_processor())


def test_a_shard_has_the_samples_that_datasets_finds_and_is_read_in_place(folder, cache_folder):
    members = {}
    for number, (image, question, answer) in enumerate(FACTS):
        members[f"a.b/{number}.json"] = json.dumps(chat(question, answer))
        members[f"a.b/{number}.jpg"] = (folder / image).read_bytes()
    path = save_tar(folder / "a.tar", members)
    theirs = datasets.load_dataset(
        "webdataset", data_files=str(path), split="train", cache_dir=str(folder / "hf")
    ).cast_column("jpg", datasets.Image(decode=False))
    expected = [
        [("user", row["jpg"]["bytes"], asked["content"]), ("assistant", answered["content"])]
        for row in theirs
        for asked, answered in [row["json"]["messages"]]
    ]
    assert list(map(outline, load(path))) == expected == facts(folder)
    assert sum(file.stat().st_size for file in cache_folder.glob("*/*/*")) < 1000


def test_a_samples_images_stand_in_the_order_that_its_json_names(tmp_path):
    row = chat("<image>or<image>", "A", images=["b.png", "0.a.png"])
    path = save_tar(tmp_path / "a.tar", {"0.a.png": "a", "0.b.png": "b", "0.json": json.dumps(row)})
    assert outline(load(path)[0])[0] == ("user", b"b", "or", b"a")


def test_a_run_on_shards_resumes_exactly(folder, tiny, ranks):
    shards = save_shards(folder)
    keys = ("train.batch_size=1", "optimizer.schedule=constant", "optimizer.warmup=0")
    for output, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        pairs = overrides(tiny(), shards, folder / output, *keys, f"train.steps={steps}")
        ranks(1).run(run_recipe, pairs)
    assert len(set(metrics(folder / "whole", "loss"))) == 3
    assert metrics(folder / "resumed", "loss") == metrics(folder / "whole", "loss")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"1.jpg": "x"}, "has no .txt file of the same name"),
        ({"1.jpg": "x", "1.txt": "A", "1.wav": "x"}, "has audio"),
        ({"1.jpg": "x", "1.txt": b"caf\xe9"}, "data.encoding=cp1252"),
    ],
)
def test_an_incomplete_sample_is_bad_in_a_folder_and_in_a_shard(members, cause, tmp_path):
    members = {"0.jpg": "x", "0.txt": "A", **members}
    for name, content in members.items():
        write(tmp_path / "loose" / name, content)
    for path in (tmp_path / "loose", save_tar(tmp_path / "a.tar", members)):
        assert refusal(path).startswith("1 of 2 rows")
        assert cause in refusal(path)


def test_a_text_without_an_image_is_reported(folder):
    assert (
        "ignored 1 text with no image (first: train/README.txt)"
        in load(save_folder(folder)).columns
    )
    assert "has no image of the same name" in refusal(save_tar(folder / "a.tar", {"0.txt": "A"}))


@pytest.mark.parametrize("size", [700, 1024, 2048, 2100])
def test_a_shard_that_is_cut_short_is_refused(size, tmp_path):
    path = save_tar(tmp_path / "a.tar", {"0.jpg": "x", "0.txt": "A", "1.jpg": "x", "1.txt": "B"})
    assert "damaged or cut short" in refusal(write(path, path.read_bytes()[:size]))


def test_captions_that_are_edited_during_the_run_are_not_misread(folder):
    loose, packed = load(save_folder(folder)), load(save_shards(folder))
    write(folder / "captioned/train/8.txt", "Another")
    save_tar(folder / "shards/0.tar", {"8.txt": "Another"})
    for dataset in (loose, packed):
        with pytest.raises(UserError, match="edited during the run"):
            dataset[0]


def test_an_archive_beside_rows_is_not_taken_for_a_shard(tmp_path):
    write(tmp_path / "a.jsonl", [chat("Q", "A")])
    write(tmp_path / "a.jsonl.zst", "its compressed copy")
    save_tar(tmp_path / "a.tar", {"0.jpg": "x"})
    assert [row.origin for row in load(tmp_path)] == ["a.jsonl:1"]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"images": [], "annotations": [{"image_id": 7, "caption": "A"}]}, "7 has no file_name"),
        ({"images": [], "annotations": [{"image_id": 7, "bbox": [1]}]}, "with no caption"),
        ([task("img/dog.jpg")], "no submitted annotation"),
        ([task("img/dog.jpg", typed("A"), typed("B"))], "annotations differ"),
        ([task("img/dog.jpg", {"type": "rectanglelabels", "value": {}})], "'rectanglelabels'"),
        ([task("/data/upload/3/ab-dog.jpg", typed("A"))], "Set data.image_root"),
    ],
)
def test_annotations_that_hold_no_answer_are_named(document, cause, folder):
    assert cause in refusal(write(folder / "a.json", json.dumps(document)))


def test_a_label_studio_control_is_a_column(folder):
    picked = {"from_name": "kind", "type": "choices", "value": {"choices": ["dog", "pet"]}}
    path = write(folder / "a.json", json.dumps([task("/data/upload/3/dog.jpg", picked)]))
    (row,) = load(path, columns=Columns(answer="kind"), image_root=str(folder / "img"))
    assert (len(row.images), row.answers) == (1, ("dog, pet",))
