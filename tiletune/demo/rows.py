"""The demos' datasets on disk."""

import json
from collections.abc import Iterable
from pathlib import Path

from PIL import Image


def write_split(
    folder: Path, split: str, question: str, rows: Iterable[tuple[Image.Image, str]]
) -> Path:
    """SPLIT.jsonl, and its images in a folder of that name."""
    (folder / split).mkdir(parents=True, exist_ok=True)
    lines = []
    for index, (image, answer) in enumerate(rows):
        name = f"{split}/{index}.png"
        image.save(folder / name)
        lines.append(json.dumps({"image": name, "question": question, "answer": answer}) + "\n")
    path = folder / f"{split}.jsonl"
    path.write_text("".join(lines))
    return path
