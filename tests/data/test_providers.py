"""The formats of the providers' tuning services give the conversation that TRL's format gives."""

import base64

import pytest

from tests.data.rows import load, outline, refusal, table, write
from tests.data.test_accounting import DOG
from tests.data.test_meaning import opened, texts
from tests.data.test_shapes import arrow
from tiletune.config.schema import Columns
from tiletune.data.formats.preference import PairReader
from tiletune.errors import UserError


def gemini(part, answer=({"text": "A"},)):
    turns = [
        {"role": "user", "parts": [part, {"text": "Q"}]},
        {"role": "model", "parts": [*answer]},
    ]
    return {"systemInstruction": {"role": "system", "parts": [{"text": "S"}]}, "contents": turns}


def bedrock(part, answer=({"text": "A"},)):
    asked = {"role": "user", "content": [part, {"text": "Q"}]}
    turns = [asked, {"role": "assistant", "content": [*answer]}]
    return {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}],
        "messages": turns,
    }


def anthropic(part):
    asked = {"role": "user", "content": [part, {"type": "text", "text": "Q"}]}
    return {"system": "S", "messages": [asked, {"role": "assistant", "content": "A"}]}


ROWS = {
    "Gemini, a bucket": lambda _: gemini(
        {"fileData": {"mimeType": "image/jpeg", "fileUri": f"gs://bucket/{DOG}"}}
    ),
    "Gemini, inline": lambda data: gemini(
        {"inline_data": {"mime_type": "image/jpeg", "data": data}}
    ),
    "Bedrock, a bucket": lambda _: bedrock(
        {"image": {"format": "jpeg", "source": {"s3Location": {"uri": f"s3://bucket/{DOG}"}}}}
    ),
    "Bedrock, inline": lambda data: bedrock(
        {"image": {"format": "jpeg", "source": {"bytes": data}}}
    ),
    "Anthropic": lambda data: anthropic(
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
    ),
}


@pytest.mark.parametrize("form", ROWS)
def test_parts_images_and_the_system_prompt_are_read(form, folder):
    dog = (folder / DOG).read_bytes()
    rows = [ROWS[form](base64.b64encode(dog).decode())]
    write(folder / "a.jsonl", rows)
    write(folder / "a.csv", table(rows))
    arrow(rows).to_parquet(folder / "a.parquet")
    for name in ("a.jsonl", "a.csv", "a.parquet"):
        (row,) = load(folder / name)
        assert outline(row) == [("system", "S"), ("user", dog, "Q"), ("assistant", "A")], name
        assert [turn.supervised for turn in row.turns] == [False, False, True]


def test_geminis_contents_may_be_named(folder):
    path = write(folder / "a.jsonl", [gemini({"fileData": {"fileUri": DOG}})])
    assert texts(load(path, columns=Columns(messages="contents"))) == [["S", "Q", "A"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (gemini({"fileData": {"mimeType": "video/mp4", "fileUri": "a.mp4"}}), "type 'video'"),
        (gemini({"text": ""}, [{"functionCall": {"name": "f", "args": {}}}]), "type 'tool_use'"),
        (gemini({"text": ""}, [{"text": "Hm", "thought": True}, {"text": "A"}]), "'reasoning'"),
        (gemini({"text": ""}, [{"executableCode": {"code": "1"}}]), "type 'tool_use'"),
        (bedrock({"video": {"source": {"bytes": "AAAA"}}}), "type 'video'"),
        (bedrock({"text": ""}, [{"reasoningContent": {"reasoningText": {}}}]), "'reasoning'"),
        (bedrock({"text": ""}, [{"toolUse": {"name": "f"}}]), "type 'tool_use'"),
        (gemini({"fileData": {"fileUri": "gs://bucket/a/b.jpg"}}), "a/b.jpg is missing"),
    ],
)
def test_a_part_that_cannot_be_read_is_never_learned_as_json(row, cause, tmp_path):
    assert cause in refusal(write(tmp_path / "a.jsonl", [row]))


def scored(*scores):
    answers = ({"role": "model", "parts": [{"text": text}]} for text in "BA")
    return {
        "system_instruction": {"parts": [{"text": "S"}]},
        "contents": [{"role": "user", "parts": [{"text": "Q"}]}],
        "completions": [
            {"score": s, "completion": a} for s, a in zip(scores, answers, strict=True)
        ],
    }


CANDIDATES = [
    {"content": [{"text": "B"}], "preferenceLabel": "non-preferred"},
    {"content": [{"text": "A"}], "preferenceLabel": "preferred"},
]
PAIRS = {
    "OpenAI": {
        "input": {
            "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}],
            "tools": [],
        },
        "preferred_output": [{"role": "assistant", "content": "A"}],
        "non_preferred_output": [{"role": "assistant", "content": "B"}],
    },
    "Gemini": scored(0, 1.0),
    "Bedrock": {
        "system": [{"text": "S"}],
        "messages": [
            {"role": "user", "content": [{"text": "Q"}]},
            {"role": "assistant", "candidates": CANDIDATES},
        ],
    },
}


@pytest.mark.parametrize("form", PAIRS)
def test_a_providers_pair_is_read_by_dpo_and_refused_by_sft(form, tmp_path):
    path = write(tmp_path / "a.jsonl", [PAIRS[form]])
    assert texts(opened(path, PairReader)) == [["S", "Q", "A", "B"]]
    assert "it is a preference pair" in refusal(path)


def test_two_answers_with_one_score_are_no_pair(tmp_path):
    with pytest.raises(UserError, match="one preferred answer"):
        opened(write(tmp_path / "a.jsonl", [scored(1, 1)]), PairReader)
