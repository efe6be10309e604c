"""Forms on which one small handwritten digit is all that differs.

The digits are the test set of UCI's "Optical Recognition of Handwritten Digits", collected by
E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from tiletune.demo.rows import write_split

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FORM_SIZE = 112
_HELD_OUT = 300


def write_forms(folder: Path) -> None:
    """train.jsonl and test.jsonl."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    rows = [(_form(digits.images[index]), NAMES[digits.target[index]]) for index in order]
    write_split(folder, "test", "Digit?", rows[:_HELD_OUT])
    write_split(folder, "train", "Digit?", rows[_HELD_OUT:])


def _form(digit: NDArray[np.float64]) -> Image.Image:
    """The digit keeps its 8 x 8 pixels, so a tile of a quarter of the form's size leaves 2 x 2."""
    form = Image.new("L", (FORM_SIZE, FORM_SIZE), 128)
    for line in range(20, 70, 14):
        ImageDraw.Draw(form).line((14, line, 97, line), fill=96)
    form.paste(Image.fromarray((255 - digit * 255 / 16).astype(np.uint8)), (88, 88))
    return form
