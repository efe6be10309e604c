"""Python values as what the commands take: KEY=VALUE pairs, and rows and images in files."""

import base64
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image, ImageOps

from checkpoint.spec import ImageFit
from tiletune.config.overrides import kind_of, override_of
from tiletune.config.schema import RowsInMemory
from tiletune.data.conversation import ImageRef, RowProblem
from tiletune.data.files.image_file import decode
from tiletune.data.files.pages import image_at, pages_of
from tiletune.data.image_fit import fitted
from tiletune.errors import UserError
from tiletune.migrations.frames_v1 import with_stored_values

Picture = Image.Image | str | os.PathLike[str]

IN_MEMORY = "(rows in memory)"
_PAIR = re.compile(r"[+~]*[\w./]+=")
_DATA_PATHS = ("data.path", "validation.path")
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def as_overrides(given: Sequence[str | Mapping[str, Any]]) -> tuple[list[str], dict[str, Any]]:
    """With the rows that are in memory, by their key. A bare path is the checkpoint's."""
    overrides, in_memory = [], {}
    for keys in given:
        if isinstance(keys, str) and _PAIR.match(keys) and not os.path.exists(keys):
            overrides.append(keys)
            continue
        for key, value in _flat(keys if isinstance(keys, Mapping) else {"checkpoint": keys}, ""):
            if key in _DATA_PATHS and not isinstance(value, str | os.PathLike | None):
                in_memory[key], value = value, IN_MEMORY
            if key == "validation.metric" and callable(value):
                value = _importable_name(value)
            overrides.append(override_of(key, value))
    return overrides, in_memory


def saved_rows(key: str, rows: Any, scratch: Path, output: Path) -> RowsInMemory:
    path = RowsInMemory(IN_MEMORY)
    path.file = str(save_rows(key, with_stored_values(rows, output), scratch))
    return path


def _flat(keys: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in keys.items():
        key = f"{prefix}{name}"
        is_splits = type(value).__name__.endswith("DatasetDict")
        if isinstance(value, Mapping) and is_dataclass(kind_of(key)) and not is_splits:
            yield from _flat(value, f"{key}.")
        else:
            yield f"{key}.path" if kind_of(f"{key}.path") else key, value


def function_name(function: Callable[..., object]) -> str:
    """MODULE:FUNCTION. A callable object is named by its class."""
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def _importable_name(function: Callable[..., object]) -> str:
    """A run stores its metric by name, so the name must lead back to the function."""
    module, _, name = function_name(function).partition(":")
    if getattr(sys.modules.get(module), name, None) is not function:
        raise UserError(
            f"validation.metric is {function!r:.60}, which cannot be imported by name. Define it "
            "with def, at the top level of a module or a notebook."
        )
    return f"{module}:{name}"


def predictions_file(predictions: Any, folder: Path) -> Path:
    """A path as it is. Replies in memory, as text or as rows, are saved in `folder`."""
    if isinstance(predictions, str | os.PathLike):
        return Path(predictions)
    is_table = isinstance(predictions, Mapping) or hasattr(predictions, "itertuples")
    if isinstance(predictions, Iterable) and not is_table:
        predictions = [{"prediction": one} if isinstance(one, str) else one for one in predictions]
    return save_rows("predictions", predictions, folder)


def save_rows(key: str, rows: Any, folder: Path) -> Path:
    """A datasets.Dataset, or any iterable of rows, of PIL images or of their paths."""
    stem = folder / key.removesuffix(".path")
    datasets = sys.modules.get("datasets")  # whoever has such a dataset has imported it
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return _save_arrow(rows, stem.with_suffix(".arrow"))
    if isinstance(rows, Mapping):
        raise UserError(f"{key} has the parts {', '.join(map(str, rows))}. Give one of them.")
    if hasattr(rows, "itertuples"):  # a DataFrame would give the names of its columns
        rows = _as_shown(rows)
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


def _as_shown(frame: Any) -> list[dict[str, Any]]:
    """A DataFrame's rows, without what its types add to the values that were put in."""
    columns = {}
    for name, column in frame.items():
        kind, gaps = column.dtype.kind, column.isna().tolist()
        # pandas writes a time of day only if some date has one.
        cells = (column.astype(str) if kind == "M" else column).array
        were_integers = kind == "f" and any(gaps) and (column.dropna() % 1 == 0).all()
        shown = int if were_integers else _short
        columns[name] = [None if gap else shown(c) for c, gap in zip(cells, gaps, strict=True)]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _short(cell: Any) -> Any:
    """The float32 0.1 is not the float 0.1, but both are written 0.1."""
    if isinstance(cell, np.floating | np.ndarray) and cell.dtype in (np.float16, np.float32):
        return np.asarray(cell).astype(str).astype(float).tolist()
    return cell


def image_reference(image: Picture) -> ImageRef:
    if isinstance(image, Image.Image):
        return ImageRef("in memory", image_bytes(image))
    if not isinstance(image, str | os.PathLike):
        raise UserError(f"An image is a {type(image).__name__}. Give a PIL image or a path.")
    return image_at(os.fspath(image))


def fitted_picture(image: Picture, fit: str) -> Image.Image:
    if fit not in get_args(ImageFit):
        raise UserError(f"The fit is {fit!r:.60}. Use one of: {', '.join(get_args(ImageFit))}.")
    try:
        if len(pages := pages_of(image_reference(image))) > 1:
            raise UserError(f"The image has {len(pages):,} pages. Pick one, as in scan.tif#page=2.")
        return fitted(decode(pages[0]), fit)
    except RowProblem as problem:
        raise UserError(f"{problem}.") from None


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
