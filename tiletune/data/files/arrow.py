"""Arrow and Parquet files, mapped into memory so that only the rows in use are read."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tiletune.data.conversation import RowProblem
from tiletune.data.files.unpack import converted, damaged
from tiletune.data.formats.cells import parse_json

_TOOL_USE = re.compile(r"^(tools|functions) |\b(tool_calls|function_call): ")
_ROWS_AT_ONCE = 64  # rows may hold images, so only a few are converted to Python at a time


class ArrowTable:
    def __init__(self, load: Callable[[], Iterable[pa.RecordBatch]], is_version_1: bool) -> None:
        self._load = load
        self._starts = [0, *accumulate(len(batch) for batch in self._batches)]
        schema = self._batches[0].schema if self._batches else pa.schema([])
        # A float32 goes through text, so that 0.1 does not become 0.10000000149011612.
        self._casts = {
            f.name: (_float32_as(pa.string(), f.type), _float32_as(pa.float64(), f.type))
            for f in schema
            if not is_version_1 and _float32_as(pa.string(), f.type) != f.type
        }
        self._classes = _class_names(schema)
        self._json_columns = {f.name: f.type for f in schema if "arrow.json" in str(f.type)}
        self._tool_columns = [f.name for f in schema if _TOOL_USE.search(f"{f.name} {f.type}")]

    @cached_property
    def _batches(self) -> list[pa.RecordBatch]:
        return [batch for batch in self._load() if len(batch)]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_batches"}

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        while start < stop:
            batch = bisect_right(self._starts, start) - 1
            count = min(stop - start, _ROWS_AT_ONCE)
            rows = self._batches[batch].slice(start - self._starts[batch], count)
            yield from self._values(rows)
            start += len(rows)

    def _values(self, batch: pa.RecordBatch) -> list[Any]:
        try:
            shown = batch
            for name, (as_text, as_double) in self._casts.items():
                floats = batch[name].cast(as_text).cast(as_double)
                shown = shown.set_column(batch.schema.get_field_index(name), name, floats)
            rows: list[Any] = shown.to_pylist()
        except (ValueError, OverflowError, pa.ArrowException) as error:
            if len(batch) == 1:
                return [RowProblem(f"a cell cannot be read ({error})")]
            return [row for i in range(len(batch)) for row in self._values(batch.slice(i, 1))]
        for row in rows:
            for column, names in self._classes.items():
                row[column] = names.get(row[column])
            for column in self._tool_columns:
                row[column] = _without_nulls(row[column])
            for column, kind in self._json_columns.items():
                row[column] = _decode_json(row[column], kind)
        return rows


def _float32_as(other: pa.DataType, kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([f.with_type(_float32_as(other, f.type)) for f in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        items = _float32_as(other, kind.value_type)
        return kind if items == kind.value_type else pa.large_list(items)
    return other if kind == pa.float32() else kind


def _without_nulls(value: Any) -> Any:
    """Arrow gives each tool a null for every parameter of the other tools."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _decode_json(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores a field as JSON text if its type varies, as a message's content does."""
    if isinstance(value, dict):
        return {name: _decode_json(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode_json(item, kind.value_type) for item in value]
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        with suppress(RowProblem):  # `datasets` leaves some strings, such as 007, unquoted
            return parse_json(value)
    return value


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as a number, and the names in the schema."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in (info.get("features") or {}).items()
        if column in schema.names
        and isinstance(feature, dict)
        and feature.get("_type") == "ClassLabel"
    }


def open_arrow(path: Path, is_version_1: bool) -> ArrowTable:
    def write(target: BinaryIO) -> None:
        with pa.ipc.new_stream(target, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    try:
        schema, batches = _read(path)
        # Parquet decodes a whole row group to reach one row, so it is unpacked once instead.
        mappable = path if _is_mappable(path) else converted(path, "arrow", write)
        return ArrowTable(partial(_map, mappable), is_version_1)
    except (pa.ArrowException, OSError) as error:
        raise damaged(path, error) from error


def _read(path: Path) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    options, content = pa.ipc.IpcReadOptions(use_threads=False), pa.memory_map(str(path))
    magic = content.read_at(min(4, content.size()), 0)
    if magic == b"PAR1":
        parquet = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        return parquet.schema_arrow, parquet.iter_batches(4 * _ROWS_AT_ONCE, use_threads=False)
    if magic == b"ARRO":
        file = pa.ipc.open_file(content, options=options)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    stream = pa.ipc.open_stream(content, options=options)
    return stream.schema, iter(stream)


def _is_mappable(path: Path) -> bool:
    """Whether the file is uncompressed Arrow, whose buffers are views of the read-only map."""
    _, batches = _read(path)
    if isinstance(batches, Generator):  # Parquet, where looking at a buffer would decode rows
        return False
    buffers = (
        b for first in islice(batches, 1) for column in first.columns for b in column.buffers()
    )
    return not any(buffer is not None and buffer.size and buffer.is_mutable for buffer in buffers)


def _map(path: Path) -> Iterator[pa.RecordBatch]:
    return _read(path)[1]
