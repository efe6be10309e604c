"""Rows and images that are in memory, as the files that everything else reads."""

import base64
import io
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from tiletune.errors import UserError

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def save_rows(key: str, rows: Any, folder: Path) -> Path:
    """A datasets.Dataset, or any iterable of rows, of PIL images or of their paths."""
    stem = folder / key.removesuffix(".path")
    datasets = sys.modules.get("datasets")  # whoever has such a dataset has imported it
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return _save_arrow(rows, stem.with_suffix(".arrow"))
    if isinstance(rows, Mapping):
        raise UserError(f"{key} has the parts {', '.join(map(str, rows))}. Give one of them.")
    if hasattr(rows, "itertuples"):  # a DataFrame would give the names of its columns
        rows = rows.to_dict("records")
    if not isinstance(rows, Iterable | Image.Image):
        raise UserError(
            f"{key} is {rows!r:.60}. Give a path, a datasets.Dataset or a list of rows."
        )
    path = stem.with_suffix(".jsonl")
    with path.open("w") as file:
        for number, row in enumerate([rows] if isinstance(rows, Image.Image) else rows, start=1):
            is_image = isinstance(row, Image.Image | str | os.PathLike)
            try:
                print(json.dumps({"image": row} if is_image else row, default=_plain), file=file)
            except (TypeError, ValueError, OSError) as error:
                raise UserError(f"Row {number} of {key} cannot be read: {error}.") from error
    return path


def image_bytes(image: Image.Image) -> bytes:
    """Without loss, and upright as its file would be read."""
    content = io.BytesIO()
    image = ImageOps.exif_transpose(image) or image
    if image.mode in _PNG_MODES:
        image.save(content, "PNG", compress_level=1)
    else:
        (image if image.mode[0] in "IF" else image.convert("RGBA")).save(content, "TIFF")
    return content.getvalue()


def _save_arrow(dataset: Any, path: Path) -> Path:
    import pyarrow as pa

    with pa.ipc.new_stream(str(path), dataset.features.arrow_schema) as writer:
        for table in dataset.with_format("arrow").iter(batch_size=256):
            writer.write_table(table)
    return path


def _plain(cell: Any) -> Any:
    if isinstance(cell, Image.Image | bytes):
        content = cell if isinstance(cell, bytes) else image_bytes(cell)
        return f"data:image/*;base64,{base64.b64encode(content).decode()}"
    if isinstance(cell, os.PathLike):
        return os.path.abspath(cell)
    if hasattr(cell, "isoformat"):
        return str(cell)
    if hasattr(cell, "tolist"):
        return cell.tolist()
    raise TypeError(f"it holds a {type(cell).__name__}. Give text, numbers, lists or PIL images")
