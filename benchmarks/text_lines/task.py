"""The line task, built from a clone of github.com/HTR-United/tapuscorpus.

Alix Chagué transcribed that corpus, and published it under CC BY 4.0.
"""

import json
import random
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

QUESTION = "Transcribe this line."
_HELD_OUT_LINES = 150  # for validation and again for the test
_LINES_PER_HELD_OUT_PAGE = 10
# The corpus marks handwriting, underlining, superscripts and deletions with these.
_MARKUP = frozenset("~_^⟦⟧")
_SHORTEST_LINE = 20  # characters. Page numbers and titles would flatter the score.


def write_task(clone: Path, folder: Path) -> None:
    """train.jsonl, validation.jsonl and test.jsonl. No page is in two splits."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    splits: dict[str, list[str]] = {"test": [], "validation": [], "train": []}
    pages = sorted(clone.glob("data/*/*.xml"))
    for number, page in random.Random(0).sample(list(enumerate(pages)), len(pages)):
        rows = []
        for index, (image, text) in enumerate(_lines(page)):
            image.save(folder / (name := f"images/{number}-{index}.png"), compress_level=1)
            rows.append(json.dumps({"image": name, "question": QUESTION, "answer": text}) + "\n")
        split = next((s for s in ("test", "validation") if len(splits[s]) < _HELD_OUT_LINES), None)
        if split and len(rows) >= _LINES_PER_HELD_OUT_PAGE:
            splits[split] += random.Random(number).sample(rows, _LINES_PER_HELD_OUT_PAGE)
        else:
            splits["train"] += rows
    for split, rows in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(rows))


def _lines(page: Path) -> Iterator[tuple[Image.Image, str]]:
    """The bounding boxes of an ALTO file's lines, with their text."""
    alto = ElementTree.parse(page)
    path = page.with_name(alto.findtext(".//{*}fileName", ""))
    if not path.is_file():
        return
    scan = Image.open(path).convert("RGB")
    for line in alto.iterfind(".//{*}TextLine"):
        text = " ".join(word.get("CONTENT", "") for word in line.iterfind("{*}String"))
        text = unicodedata.normalize("NFC", " ".join(text.split()))
        left, top, width, height = (
            round(float(line.get(name, 0))) for name in ("HPOS", "VPOS", "WIDTH", "HEIGHT")
        )
        if len(text) >= _SHORTEST_LINE and _MARKUP.isdisjoint(text) and width > height > 0:
            yield scan.crop((left, top, left + width, top + height)), text
