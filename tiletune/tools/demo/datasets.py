"""The demos' datasets: sheets stamped with one tiny handwritten digit, and made-up receipts.

The digits are the test set of UCI's "Optical Recognition of Handwritten Digits", collected by
E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SHEET_SIZE, _STAMP = 112, 7
_HELD_OUT = 300
QUESTION = "What is the total?"
_SIDE, _LINE = 512, 58
_SHOPS = ("CORNER CAFE", "GREEN MARKET", "NORTH BAKERY", "CITY DELI", "HARBOUR STORE")
_GOODS = ("Coffee", "Bread", "Apples", "Milk", "Rice", "Cheese", "Tea", "Soap", "Eggs", "Juice")


def write_split(
    folder: Path, split: str, question: str, rows: Iterable[tuple[Image.Image, str]]
) -> Path:
    """Writes SPLIT.jsonl, and its images to the folder SPLIT."""
    (folder / split).mkdir(parents=True, exist_ok=True)
    lines = []
    for index, (image, answer) in enumerate(rows):
        name = f"{split}/{index}.png"
        image.save(folder / name)
        lines.append(json.dumps({"image": name, "question": question, "answer": answer}) + "\n")
    path = folder / f"{split}.jsonl"
    path.write_text("".join(lines))
    return path


def write_sheets(folder: Path) -> None:
    """Writes train.jsonl and test.jsonl."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    rows = [(_sheet(digits.images[index]), NAMES[digits.target[index]]) for index in order]
    write_split(folder, "test", "Digit?", rows[:_HELD_OUT])
    write_split(folder, "train", "Digit?", rows[_HELD_OUT:])


def _sheet(digit: NDArray[np.float64]) -> Image.Image:
    """Repeats the digit over a sheet. At a quarter of the size, each copy is under 2 x 2 pixels."""
    stamp = Image.fromarray((255 - digit * 255 / 16).astype(np.uint8)).resize((_STAMP, _STAMP))
    return Image.fromarray(np.tile(np.asarray(stamp), (SHEET_SIZE // _STAMP,) * 2))


def draw_receipts(count: int, seed: int) -> Iterator[tuple[Image.Image, str]]:
    return ((image, prices["TOTAL"]) for image, prices in draw_priced_receipts(count, seed))


def draw_priced_receipts(count: int, seed: int) -> Iterator[tuple[Image.Image, dict[str, str]]]:
    draws = Random(seed)
    return (_receipt(draws) for _ in range(count))


def _receipt(draws: Random) -> tuple[Image.Image, dict[str, str]]:
    cents = {name: draws.randint(100, 2999) for name in draws.sample(_GOODS, draws.randint(2, 4))}
    cents["TOTAL"] = sum(cents.values())
    prices = {name: f"{amount / 100:.2f}" for name, amount in cents.items()}
    image = Image.new("L", (_SIDE, _SIDE), draws.randint(225, 255))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(draws.randint(36, 44))
    left, right, top = draws.randint(25, 70), _SIDE - draws.randint(25, 70), draws.randint(15, 60)
    pen.text((_SIDE / 2, top), draws.choice(_SHOPS), fill=0, font=font, anchor="ma")
    for line, (name, price) in enumerate(prices.items(), start=2):
        pen.text((left, top + line * _LINE), name, fill=0, font=font)
        pen.text((right, top + line * _LINE), price, fill=0, font=font, anchor="ra")
    return image, prices
