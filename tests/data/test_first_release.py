"""Runs of releases 0.1.0 and 002c9a1 resume on rows that are now refused, or read another way."""

import pytest

from tests.data.rows import load, write
from tests.data.test_accounting import BAD_ROWS, DOG, IMAGE, PASTA, answered, chat, flat, text
from tests.data.test_templates import CALLS, TOOLS, conversation
from tiletune.config.schema import DataConfig
from tiletune.data.formats.preference import READERS
from tiletune.errors import UserError
from tiletune.migrations.rows_v1 import reopen_dataset

HARMLESS = [flat(image=DOG, weight=2.5, video="a.mp4"), chat("Q", "A", tools=TOOLS)]
READ_ANOTHER_WAY = [
    flat(image_id="img/dog"),
    flat(answer="B", options=["red", "teal"]),
    flat("Is <image 2> tasty?", image_1=DOG, image_2=PASTA),
    chat(f"<img>{DOG}</img>Q", "A"),
    chat([IMAGE, text("<image>\nQ")], "A", image=DOG),
    {"texts": [{"user": "Q", "assistant": "A", "weight": 0, "system": "S"}]},
    {"messages": [*answered(train=False)["messages"], *answered(weight=0)["messages"]]},
    {"messages": conversation(CALLS)},
    flat(answer={"total": 1}),
    {"question": "Q", "output": ["cat", "dog"]},
    flat(video="a"),
]
# Each with the fingerprint that release 0.1.0 gives it.
DATASETS = {
    "harmless": (HARMLESS, "stop", "a0e977975e68c8f0345dca63544eb312"),
    "read another way": (READ_ANOTHER_WAY, "skip", "1fa64dd426856cd434f0a465e557f45c"),
    "refused": ([row for row, _ in BAD_ROWS[:49]], "skip", "4fa9aa2eeff548effaa386cfa723c9f9"),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_run_gets_the_samples_that_it_started_with(name, folder):
    rows, bad_rows, recorded = DATASETS[name]
    config = DataConfig(str(write(folder / "a.jsonl", rows)), bad_rows=bad_rows)
    dataset = reopen_dataset(config, None, [recorded])
    assert dataset.fingerprint == recorded
    assert "read as release 0.1.0 did" in dataset.summary()


@pytest.mark.parametrize("recorded", [[], ["of other data"]])
def test_no_other_run_is_read_that_way(recorded, folder):
    with pytest.raises(UserError, match="ignore_columns"):
        reopen_dataset(DataConfig(str(write(folder / "a.jsonl", HARMLESS))), None, recorded)
    path = write(folder / "b.jsonl", READ_ANOTHER_WAY[:2])
    assert (
        reopen_dataset(DataConfig(str(path)), None, recorded).fingerprint == load(path).fingerprint
    )


BEFORE_WEAK_GUESSING = {
    "sft": [
        {"image": DOG, "text": "Is it a dog?", "label": "yes"},
        {"image": DOG, "text": '{"chosen": "A", "rejected": "B"}'},
        flat(answer="A<|im_end|>", image=DOG, source="a.pdf", clip="a.mp4"),
        flat(answer="['a', 'b']", image=DOG, meta={"view": PASTA}),
        *[flat(answer=1, choices=["2", "1"]), flat(answer=0, choices=["red", "teal"])] * 2,
        {"image": DOG, "dog": 1, "cat": 0},
        {"contents": [{"role": r, "parts": [{"text": "A"}]} for r in ("user", "model")]},
        chat("Q", [{"toolUse": {"name": "f"}}]),
        chat("Q", "A", system=[{"text": "S"}]),
        flat(scan="b.png"),
    ],
    "dpo": [
        {"prompt": "User: Q<|im_end|>", "chosen": "Assistant: A", "rejected": "Assistant: B"},
        {"text": '{"question": "Q", "chosen": "A", "rejected": "B"}'},
    ],
}


@pytest.mark.parametrize(
    ("objective", "name", "content", "recorded"),  # each fingerprint is release 002c9a1's
    [
        ("sft", "a.jsonl", BEFORE_WEAK_GUESSING["sft"], "ede130a957b85bee5e8324d331d48031"),
        ("dpo", "a.jsonl", BEFORE_WEAK_GUESSING["dpo"], "128346570b3ecd339ab3fd13109c7222"),
        ("sft", "a.csv", 'question,answer\nQ,"[""a""]"\n', "a9434620681d5ccc8a7a85221753986c"),
        (
            "sft",
            "a.csv",
            f"Of a.jpg\nimage,text\n{DOG},A\n,B\n",
            "310f37c55fa0cf87dfff67d656f89977",
        ),
    ],
)
def test_a_run_of_002c9a1_gets_its_samples_too(objective, name, content, recorded, folder):
    config = DataConfig(str(write(folder / name, content)), bad_rows="skip")
    dataset = reopen_dataset(config, None, [recorded], READERS[objective])
    assert dataset.fingerprint == recorded
    assert "read as the run's release did" in dataset.summary()
