"""Sheets that are stamped all over with one tiny handwritten digit.

The digits are the test set of UCI's "Optical Recognition of Handwritten Digits", collected by
E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tiletune.demo.rows import write_split

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SHEET_SIZE, _STAMP = 112, 7
_HELD_OUT = 300


def write_sheets(folder: Path) -> None:
    """train.jsonl and test.jsonl."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    rows = [(_sheet(digits.images[index]), NAMES[digits.target[index]]) for index in order]
    write_split(folder, "test", "Digit?", rows[:_HELD_OUT])
    write_split(folder, "train", "Digit?", rows[_HELD_OUT:])


def _sheet(digit: NDArray[np.float64]) -> Image.Image:
    """A tile of a quarter of the sheet's size leaves each stamp less than 2 x 2 pixels."""
    stamp = Image.fromarray((255 - digit * 255 / 16).astype(np.uint8)).resize((_STAMP, _STAMP))
    return Image.fromarray(np.tile(np.asarray(stamp), (SHEET_SIZE // _STAMP,) * 2))
