"""Files as people and their programs save them."""

import bz2
import gzip
import json
import lzma
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.rows import (
    FACTS,
    FLAT,
    chat,
    facts,
    jsonl,
    load,
    outline,
    refusal,
    seeded,
    table,
    write,
)
from tiletune.data.files import line_index
from tiletune.errors import UserError

CLEAN = {
    "a.jsonl": jsonl(FLAT),
    "a.json": json.dumps(FLAT, indent=2, ensure_ascii=False),
    "a.csv": table(FLAT),
}
RESAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n\n{text}\n \n",
    "no last newline": str.rstrip,
    "column case": lambda text: text.replace("question", "Question").replace("image", "IMAGE"),
    "decomposed names": lambda text: text.replace(
        "pâtes à", unicodedata.normalize("NFD", "pâtes à")
    ),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}
SPEAKING_LOUDLY = [
    {
        "Messages": [
            {"Role": "USER", "Content": [{"Type": "Image"}, {"Type": "Text", "Text": q}]},
            {"role": "Assistant", "content": a},
        ],
        "Images": [i],
    }
    for i, q, a in FACTS
]
REARRANGED = {
    "semicolons.csv": table(FLAT, delimiter=";"),
    "tabs.csv": table(FLAT, delimiter="\t"),
    "sep.csv": "sep=;\n" + table(FLAT, delimiter=";"),
    "title.csv": "Conversations\nExported, by me\n,,\n" + table(FLAT),
    "empty rows.csv": table(FLAT[:2]) + ",,\n\n" + table(FLAT[2:]),
    "index.csv": table([{"": n, **row} for n, row in enumerate(FLAT)]),
    "spaced.csv": table(FLAT, delimiter="~").replace("~", ", "),
    "pandas.csv": table(
        [{"messages": repr(chat(q, a)["messages"]), "images": repr([i])} for i, q, a in FACTS]
    ),
    "table.txt": table(FLAT, delimiter="\t"),
    "backslashes.jsonl": jsonl([{**row, "image": row["image"].replace("/", "\\")} for row in FLAT]),
    "number.jsonl": jsonl(FLAT).replace('"1.50"', "1.50"),
    "joined.jsonl": "\ufeff" + jsonl(FLAT[:2]) + "\ufeff" + jsonl(FLAT[2:]),
    "letter case.jsonl": jsonl(SPEAKING_LOUDLY),
    "indented.jsonl": jsonl(FLAT, indent=2),
    "one line.jsonl": jsonl(FLAT).replace("\n", ""),
    "spaced.jsonl": jsonl(FLAT).replace("\n", " "),
    "list.jsonl": json.dumps(FLAT),
    "lines.json": jsonl([{"annotations": [1], **row} for row in FLAT]),
    "wrapped.json": json.dumps({"version": 2, "data": FLAT}, indent=1),
    "described.json": json.dumps({"info": {"tags": [1]}, "data": FLAT, "license": None}),
    "not a number.json": json.dumps([{**row, "note": float("nan")} for row in FLAT])[:-1] + ",]",
    "unpacked by a browser.jsonl.gz": jsonl(FLAT),
    "bare turns.jsonl": jsonl(
        [chat([{"image": i}, {"text": q}], a)["messages"] for i, q, a in FACTS]
    ),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("change", RESAVED)
def test_a_file_saved_again_reads_the_same(name, change, folder):
    path = write(folder / name, RESAVED[change](CLEAN[name]))
    assert list(map(outline, load(path))) == facts(folder)


@pytest.mark.parametrize("name", REARRANGED)
def test_a_file_laid_out_another_way_reads_the_same(name, folder):
    assert list(map(outline, load(write(folder / name, REARRANGED[name])))) == facts(folder)


@pytest.mark.parametrize("name", CLEAN)
def test_a_legacy_encoding_is_asked_for_and_never_guessed(name, folder):
    path = write(folder / name, CLEAN[name].encode("cp1252"))
    assert "data.encoding=cp1252" in refusal(path)
    assert list(map(outline, load(path, encoding="cp1252"))) == facts(folder)


GOOD = json.dumps(chat("Q", "A"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"messages": [\n{GOOD}\n', "a.jsonl:3: bad JSON"),
        ("a.jsonl", f'{{"messages": [\n{GOOD}\n{GOOD}\n', "1 of 3 rows"),
        ("a.jsonl", f"{GOOD}\n{'[' * 100_000}\n", "a.jsonl:2: the row is nested deeper"),
        ("a.json", f"[{GOOD},\n{GOOD},\n\n{{'a': 1}}]", "a.json:3: bad JSON"),
        ("a.json", f"[{GOOD},\n{GOOD},\n\n{{'a': 1}}]", "on line 4"),
        ("a.json", f"[{GOOD},\n{GOOD}", "a.json:3: bad JSON: the row is cut short"),
        ("a.json", f"[{GOOD}], []", "More follows the list"),
        ("a.json", f"{{oops\n{GOOD}\n", "call the file .jsonl"),
        ("a.json", f'{{"train": [{GOOD}], "test": []}}', "holds the lists train, test"),
        ("a.json", f"[{GOOD}, {{}}]", "a.json:2: no messages and no answer"),
        ("a.csv", 'question,answer\n"Q\nQ",A\nQ,yes, sir\n', "a.csv:4: 3 cells"),
        ("a.csv", 'question,answer\n"Q,A\nQ,A\nQ,A\n', "1 of 3 rows"),
        ("a.csv", 'question,answer\n"Q,A\nQ,A\n', "a.csv:2: a quotation mark is not closed"),
        ("a.csv", "question,answer,answer\nQ,A,B\n", "two columns are called 'answer'"),
        ("a.csv", "img/dog.jpg,Q,A\n", "data.columns.image=0"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-9], "is damaged"),
        ("a.parquet", b"PAR1 and no more", "is damaged or cut short"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "damaged or no .xlsx workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0\x00", "save it as .xlsx"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_gets_a_message_that_names_the_cause(name, content, message, tmp_path):
    assert message in refusal(write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_row_over_the_size_limit_is_refused_and_the_next_is_read(name, tmp_path, monkeypatch):
    monkeypatch.setattr(line_index, "MAX_ROW_BYTES", 1000)
    rows = [{"question": "Q", "answer": answer} for answer in ("a", "b" * 5000, "c")]
    path = write(tmp_path / name, table(rows) if name == "a.csv" else rows)
    assert "over the limit" in refusal(path)
    assert [row.answers for row in load(path, bad_rows="skip")] == [("a",), ("c",)]


def test_numbers_in_a_json_list_stay_as_typed(tmp_path):
    numbers = ["1e-05", "0.0000001", "1.50", "-0", "9" * 5000]
    rows = ",".join(f'{{"question": "Q", "answer": {number}}}' for number in numbers)
    assert [row.answers[0] for row in load(write(tmp_path / "a.json", f"[{rows}]"))] == numbers


@pytest.mark.parametrize("name", [*CLEAN, *REARRANGED])
def test_fingerprints_are_those_of_the_first_release(name, folder):
    # Of FACTS, as release 0.1.0 computes it. Its runs resume only while these stay.
    expected = (
        "8eace20c2cbd77727a065e2c6dc7b5f7"
        if name == "backslashes.jsonl"
        else "7ca6fd03ddd7103a65ac8c7bf4ad44f5"
    )
    assert load(write(folder / name, (CLEAN | REARRANGED)[name])).fingerprint == expected


def test_brackets_and_accents_inside_a_json_lists_strings_do_not_shift_its_rows(tmp_path):
    answers = [f"{n} " + 'é\\"]}' * size for n, size in enumerate([7] * 90 + [2000, 7])]
    rows = [{"question": "Q", "answer": answer, "n": [1.5, None, True]} for answer in answers]
    path = write(tmp_path / "a.json", json.dumps(rows, ensure_ascii=False))
    assert [row.answers[0] for row in load(path)] == answers


def test_a_file_that_is_edited_during_the_run_is_not_misread(tmp_path):
    dataset = load(write(tmp_path / "a.jsonl", [chat("Q", "yes")]))
    write(tmp_path / "a.jsonl", [chat("Q", "non")])
    with pytest.raises(UserError, match="edited during the run"):
        dataset[0]


def test_an_unpacked_copy_follows_its_source_and_replaces_the_last(tmp_path, cache_folder):
    path = tmp_path / "a.parquet"
    for answer in ("old", "newer"):
        pq.write_table(pa.table({"question": ["Q"], "answer": [answer]}), path)
        assert load(path)[0].answers == (answer,)
    assert list(tmp_path.iterdir()) == [path]
    assert len(list(cache_folder.glob("*/*/*"))) == 1


def test_an_unwritable_cache_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(GOOD.encode()))
    monkeypatch.setenv("TILETUNE_CACHE", str(path / "below a file"))
    assert "Set TILETUNE_CACHE" in refusal(path)


AWKWARD = st.sampled_from([*",;\t|\"'\\\n []{}é\u2028\x85\ufeff", "007", "NA", "null", "1e3", "😀"])
TEXTS = (
    st.lists(AWKWARD | st.characters(codec="utf-8", exclude_characters="\r\x1a"), max_size=8)
    .map("".join)
    .filter(str.strip)
)
WRITERS = {
    "a.jsonl": jsonl,
    "a.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "b.json": lambda rows: json.dumps(rows, indent=1),
    "a.csv": table,
    "b.csv": lambda rows: table(rows, delimiter=";", quoting=1),
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
}


@settings(seeded, max_examples=150)
@given(
    pairs=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5),
    name=st.sampled_from(list(WRITERS)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_what_pythons_writers_save_is_read_back_exactly(pairs, name, encoding, newline, tmp_path):
    content = WRITERS[name]([{"id": 1, "question": q, "answer": a} for q, a in pairs])
    path = write(tmp_path / name, content.replace("\n", newline).encode(encoding))
    assert [tuple(turn.text for turn in row.turns) for row in load(path)] == pairs


FIELDS = st.sampled_from(
    [
        *("messages", "role", "content", "type", "text", "image", "images", "image_url", "url"),
        *("bytes", "path", "from", "value", "question", "answer", "answers", "prompt", "input"),
        *("completion", "history", "system", "weight", "user", "assistant", "captions"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | FIELDS | st.sampled_from(["", "<image>", "[]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=8,
)


@settings(seeded, max_examples=150)
@given(field=FIELDS, value=VALUES)
def test_any_json_row_is_read_or_counted_as_bad(field, value, tmp_path):
    turn = {"role": "assistant", "content": "A"}
    rows = [
        chat("Q", "A"),
        value,
        {**chat("Q", "A"), field: value},
        {"question": "Q", "answer": "A", field: value},
        {"messages": [{**turn, "role": "user", field: value}, turn]},
        chat([{"type": "image", field: value}, {"type": "text", field: value}], "A"),
    ]
    dataset = load(write(tmp_path / "a.jsonl", rows), bad_rows="skip")
    assert len(list(dataset)) + dataset.skipped == len(rows)


@settings(seeded, max_examples=200)
@given(name=st.sampled_from(list(CLEAN)), at=st.integers(0, 400), junk=st.binary(max_size=3))
def test_damage_anywhere_gives_rows_or_one_message(name, at, junk, folder):
    content = CLEAN[name].encode()
    path = write(folder / name, content[:at] + junk + content[at + 2 :])
    try:
        dataset = load(path)
    except UserError as error:
        assert name in str(error)
    else:
        assert len(list(dataset)) == len(dataset) > 0
