"""The date task, built from a clone of github.com/zzzDavid/ICDAR-2019-SROIE.

The receipts and their labels are those of the ICDAR 2019 SROIE competition. Some show people's
names, so nothing made here belongs in the repository.
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

QUESTION = "What is the date?"
_SIDE_PER_DATE_WIDTH = 2.4
_HELD_OUT = 100  # receipts, for validation and again for the test
# A larger shop would make up too much of a held-out split.
_LARGEST_HELD_OUT_SHOP = 10


@dataclass(frozen=True)
class _Receipt:
    scan: Path
    date: str
    box: tuple[float, float, float, float]  # of the date: left, top, right, bottom


def write_task(clone: Path, folder: Path, crops: int, width: float = _SIDE_PER_DATE_WIDTH) -> None:
    """train.jsonl, with `crops` views of each receipt, validation.jsonl and test.jsonl.

    unlabelled.jsonl has the training images alone. A crop is `width` times as wide as its date.
    """
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, receipts in _splits(clone / "data").items():
        lines = []
        for receipt in receipts:
            scan = Image.open(receipt.scan).convert("RGB")
            for view in range(crops if split == "train" else 1):
                name = f"images/{receipt.scan.stem}-{view}.png"
                _crop(scan, receipt, width, random.Random(name)).save(folder / name)
                row = {"image": name, "question": QUESTION, "answer": receipt.date}
                lines.append(json.dumps(row) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))
    images = (
        json.loads(line)["image"] for line in (folder / "train.jsonl").read_text().splitlines()
    )
    (folder / "unlabelled.jsonl").write_text("".join(f'{{"image": "{name}"}}\n' for name in images))


def _splits(data: Path) -> dict[str, list[_Receipt]]:
    """No shop is in two splits."""
    shops: dict[str, list[_Receipt]] = defaultdict(list)
    for shop, receipt in _receipts(data):
        shops[shop].append(receipt)
    splits: dict[str, list[_Receipt]] = {"test": [], "validation": [], "train": []}
    for shop in random.Random(0).sample(sorted(shops), len(shops)):
        own = shops[shop]
        with_room = (name for name, held in splits.items() if len(held) + len(own) <= _HELD_OUT)
        splits["train" if len(own) > _LARGEST_HELD_OUT_SHOP else next(with_room, "train")] += own
    return splits


def _receipts(data: Path) -> Iterator[tuple[str, _Receipt]]:
    """Each with its shop. Scans of one receipt count once, and a date needs a box."""
    seen = set()
    for path in sorted((data / "key").glob("*.json")):
        key = json.loads(path.read_bytes())
        # By its first letters, because branches and spellings of one name differ later on.
        shop = re.sub("[^A-Z0-9]", "", key["company"].upper().removeprefix("RESTORAN"))[:5]
        identity = shop, key["date"], re.sub(r"[^\d.]", "", key["total"])
        box = _date_box(data / "box" / f"{path.stem}.csv", key["date"])
        if box and identity not in seen:
            seen.add(identity)
            yield shop, _Receipt(data / "img" / f"{path.stem}.jpg", key["date"], box)


def _date_box(path: Path, date: str) -> tuple[float, float, float, float] | None:
    """Boxes hold whole lines, so the date's share is taken by its characters."""
    for line in path.read_text(errors="replace").splitlines():
        *corners, text = line.split(",", 8)
        if date and date in text:
            left, top, _, _, right, bottom, _, _ = map(int, corners)
            start, step = text.index(date), (right - left) / len(text)
            return left + start * step, top, left + (start + len(date)) * step, bottom
    return None


def _crop(scan: Image.Image, receipt: _Receipt, width: float, draws: random.Random) -> Image.Image:
    """A square that holds the date at a random place, on white where it overhangs the scan."""
    left, top, right, bottom = receipt.box
    side = round(width * (right - left))
    margin = 0.1 * side  # for the error of the date's box
    x = draws.uniform(right + margin - side, left - margin)
    y = draws.uniform(bottom + margin - side, top - margin)
    square = Image.new("RGB", (side, side), "white")
    square.paste(scan, (-round(x), -round(y)))
    return square
