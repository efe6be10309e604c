import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.data.rows import FLAT, chat, facts, jsonl, load, outline, refusal, seeded, write
from tiletune.config.load import compose_config
from tiletune.config.schema import Columns, SourceConfig
from tiletune.data import scan
from tiletune.data.dataset import Mixture, open_dataset
from tiletune.data.workers import in_workers
from tiletune.errors import UserError

BAD = {0, 1, 40, 1023, 1024, 2999, *range(2000, 2030)}


def numbered(path, count, bad=(), prefix=""):
    return write(path, [chat("Q") if n in bad else chat("Q", f"{prefix}{n}") for n in range(count)])


def answers(dataset):
    return [row.answers[0] for row in dataset]


def verdicts(path):
    skipping = load(path, bad_rows="skip")
    return refusal(path), skipping.skipped, skipping.fingerprint, answers(skipping)


def refusal_with_own_path(paths):
    return refusal(paths[dist.get_rank()])


def test_bad_rows_stop_the_run_or_are_skipped_and_counted(tmp_path):
    message, skipped, _, kept = verdicts(numbered(tmp_path / "train.jsonl", 3000, BAD))
    assert message.splitlines()[:-1] == [
        "36 of 3,000 rows cannot be trained on:",
        "  train.jsonl:1: no assistant turn (36 rows, also train.jsonl:2, 41, 1024, ...)",
    ]
    assert "data.bad_rows=skip" in message
    assert skipped == 36
    assert kept == [str(n) for n in range(3000) if n not in BAD]


def test_skipping_every_row_is_an_error(tmp_path):
    assert "leaves no row" in refusal(numbered(tmp_path / "a.jsonl", 1, {0}), bad_rows="skip")


def test_ranks_and_forks_find_what_one_process_finds(tmp_path, ranks, monkeypatch):
    path = numbered(tmp_path / "train.jsonl", 3000, BAD)
    alone = verdicts(path)
    assert ranks(2).run(verdicts, path) == [alone] * 2
    monkeypatch.setattr(scan, "RANGES_TO_SHARE", 1)
    monkeypatch.setattr(scan, "RANGES_PER_PROCESS", 1)
    monkeypatch.setattr(scan, "spare_cores", lambda: 3)
    assert verdicts(path) == alone


def test_a_failure_on_one_rank_reaches_all(tmp_path, ranks):
    whole, short = numbered(tmp_path / "a.jsonl", 3), numbered(tmp_path / "b.jsonl", 2)
    first, second = ranks(2).run(refusal_with_own_path, [whole, tmp_path / "gone.jsonl"])
    assert first == second
    assert "gone.jsonl" in first
    for message in ranks(2).run(refusal_with_own_path, [whole, short]):
        assert "Give every node the same files" in message


def test_a_worker_has_the_environment_of_its_own_start(monkeypatch):
    for proxy in ("first", "second"):
        monkeypatch.setenv("SOME_PROXY", proxy)
        assert list(in_workers(os.getenv, ["SOME_PROXY"] * 2, workers=2)) == [proxy] * 2


def test_a_killed_worker_is_reported():
    with pytest.raises(UserError, match="was killed"):
        list(in_workers(os._exit, [1], workers=1))


def test_the_fingerprint_follows_content_and_not_place(folder, tmp_path_factory):
    path = write(folder / "a.jsonl", FLAT)
    original = load(path).fingerprint
    moved = shutil.copytree(
        folder, tmp_path_factory.mktemp("moved") / "x", copy_function=shutil.copy
    )
    assert load(write(moved / "b.jsonl", jsonl(FLAT, ensure_ascii=True))).fingerprint == original
    assert load(path, workers=7, bad_rows="skip").fingerprint == original

    others = [load(write(moved / "b.jsonl", FLAT[::-1]))]
    others.append(load(write(moved / "b.jsonl", jsonl(FLAT).replace("007", "008"))))
    write(folder / "img/dog.jpg", b"another image")
    others.append(load(path))
    assert len({original, *(other.fingerprint for other in others)}) == 4


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_dataset_works_in_workers_and_pickles_without_its_rows(name, folder):
    rows = [{**row, "note": "x" * 100_000} for row in FLAT]
    write(folder / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    dataset = load(folder / name)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=outline)
    assert list(loader) == facts(folder)
    assert len(pickle.dumps(dataset)) < 10_000
    assert list(map(outline, pickle.loads(pickle.dumps(dataset)))) == facts(folder)


def test_datasets_are_mixed_from_the_command_line(tmp_path):
    first = numbered(tmp_path / "a.jsonl", 6, prefix="a")
    second = write(tmp_path / "b.csv", "q,a\nQ,b0\nQ,b1\n")
    entry = f"{{path:'{second}',columns:{{question:q,answer:a}}}}"
    keys = [f"data.path={first}", f"data.mix=[{entry}]"]
    joined = open_dataset(compose_config(keys).data)
    assert answers(joined) == ["a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1"]

    mixed = open_dataset(compose_config([*keys, "data.weight=2"]).data)
    assert answers(mixed) == ["a0", "a1", "b0", "a2", "a3", "b1", "a4", "a5", "b0"]
    assert [mixed.row_id(index) for index in range(9)] == [0, 1, 6, 2, 3, 7, 4, 5, 6]
    assert "b.csv (33% of an epoch)" in mixed.summary()
    assert mixed.fingerprint != joined.fingerprint


@seeded
@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.1, 2)), min_size=1, max_size=4))
def test_an_epoch_holds_every_row_in_the_stated_proportions(sources):
    sizes, weights = zip(*sources, strict=True)
    mixture = Mixture.of(sizes, weights)
    drawn = Counter(mixture.locate(index) for index in range(len(mixture)))
    for source, (size, weight) in enumerate(sources):
        times = [drawn[source, row] for row in range(size)]
        assert 1 <= min(times) >= max(times) - 1
        assert abs(sum(times) - len(mixture) * weight / sum(weights)) <= len(sources) / 2 + 0.5
    assert any(drawn[source, size - 1] == 1 for source, size in enumerate(sizes))


def test_a_folder_gives_one_split_and_a_glob_its_matches(tmp_path):
    for name in (
        "data/train-2",
        "data/train-10",
        "data/val",
        "test/a",
        ".cache/train",
        "data/latest",
    ):
        write(tmp_path / f"{name}.jsonl", [chat("Q", name)])
    assert answers(load(tmp_path)) == ["data/train-2", "data/train-10"]
    assert answers(load(tmp_path, split="validation")) == ["data/val"]
    assert answers(load(tmp_path, split="test")) == ["test/a"]
    assert answers(load(tmp_path / "*/*a*l*.jsonl")) == ["data/val"]
    assert load(tmp_path)[1].origin == "data/train-10.jsonl:1"
    assert "has no extra split (found: train, validation, test)" in refusal(tmp_path, split="extra")
    assert "has no test split" in refusal(tmp_path / "data/val.jsonl", split="test")


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("data/trian.jsonl", {}, "Did you mean data/train.jsonl?"),
        ("data/trian", {}, "does not exist"),
        ("dta/train.jsonl", {}, "does not exist"),
        ("data/*.csv", {}, "matches no data file"),
        ("empty", {}, "holds no data file"),
        ("data", {"image_root": "nowhere"}, "data.image_root is 'nowhere'"),
        ("data", {"mix": [SourceConfig("nowhere")]}, "data.mix.0.path is 'nowhere'"),
        ("data", {"mix": [SourceConfig("data", weight=0)]}, "data.mix.0.weight cannot be 0"),
        ("data", {"mix": [SourceConfig("data", weight=1e-30)]}, "Raise the smallest weight"),
        ("data", {"bad_rows": "ignore"}, "Give one of: stop, skip"),
        ("data", {"encoding": "ansi-ish"}, "data.encoding is 'ansi-ish'"),
        ("data", {"max_tokens": 0}, "data.max_tokens cannot be 0"),
        ("data", {"columns": Columns(messages="m", answer="a")}, "Keep one of the two"),
    ],
)
def test_a_wrong_path_or_key_is_named(path, keys, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered(Path("data/train.jsonl"), 1)
    Path("empty").mkdir()
    assert message in refusal(path, **keys)
