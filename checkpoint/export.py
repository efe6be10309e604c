"""Exports a sharded model. Rank 0 creates the files, and every rank writes its shards into them."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import torch

from checkpoint.assets.bundle import DEFAULTS_FILE, Assets
from checkpoint.assets.tokenizer_files import TOKENIZER_CLASS, derive_tokenizer_model
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import check_names, check_shape, write_dcp
from checkpoint.formats.hf.config import with_dtype
from checkpoint.formats.hf.folder import create_hf
from checkpoint.formats.native import CHECKLIST, checklist_line
from checkpoint.rounding import stochastic_round
from checkpoint.source import Description, Format
from checkpoint.spec import ModelSpec
from checkpoint.storage.durable import staged, sync
from checkpoint.storage.files import settings_bytes
from checkpoint.storage.regions import Segment, Segments, write_slices
from checkpoint.storage.torch_file import write_checksums
from tiletune.distributed.collectives import (
    all_gather_objects,
    all_or_none,
    from_rank_zero,
    rank_and_size,
)
from tiletune.distributed.shards import (
    Shape,
    local_slices,
    local_tensor,
    relative_slices,
    shape_of,
    sharded_like,
    unique_slices,
)
from tiletune.models.registry import NATIVE_FORMATS, family_of, tensor_shapes

# Ranks check for errors once per batch of tensors. A barrier per tensor would slow them all down.
_TENSORS_PER_BARRIER = 64


@dataclass(frozen=True)
class LazyTensors(Mapping[str, torch.Tensor]):
    """Computes each tensor on lookup, so that an export holds only one at a time."""

    names: Collection[str]
    make: Callable[[str], torch.Tensor]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@torch.no_grad()
def save_checkpoint(
    tensors: Mapping[str, torch.Tensor],
    description: Description,
    dtypes: Mapping[str, torch.dtype],
    destination: Path,
    format: Format,
    *,
    overwrite: bool = False,
    progress: Callable[[int], None] | None = None,
    meta_shards: int | None = None,
    q8_0: bool = False,
    superseded: Collection[str] = ("model-*-of-*.safetensors", "model.safetensors.index.json"),
) -> None:
    """Collective if there is a process group. `destination` is written atomically.

    Every rank looks up every tensor once, in the same order, so a lookup may run collectives.
    Replicas of a shard must hold the same values. By default, Meta's format gets as many shards as
    Meta's release of that model size. `q8_0` quantizes a GGUF file's weight matrices.
    """
    spec = description.spec
    shapes = tensor_shapes(spec)
    with all_or_none():
        check_format(spec, format, meta_shards)
        check_names(f"The model to be written to {destination}", list(tensors), shapes)
        if rank_and_size()[0] == 0 or format == "gguf":
            description = replace(description, assets=exported_assets(description, dtypes, format))
    tensors = LazyTensors(shapes, partial(_in_dtype, tensors, dtypes))
    with staged(destination, overwrite, superseded=(*superseded, DEFAULTS_FILE)) as folder:
        with all_or_none():
            _check_disk(folder, sum(prod(shapes[n]) * dtypes[n].itemsize for n in shapes))
        if format == "dcp":
            write_dcp(folder, tensors, description, dtypes, progress)
            return
        if format == "gguf":
            from checkpoint.formats.gguf.writer import write_gguf  # only GGUF needs its imports

            layouts = family_of(spec).gguf_layouts(description.assets)
            write_gguf(folder, layouts, tensors, shapes, dtypes, q8_0, progress)
            return

        def create_files() -> Segments:
            description.assets.write(folder)
            if format in NATIVE_FORMATS:
                return NATIVE_FORMATS[format].create(folder, spec, dtypes, meta_shards)
            return create_hf(folder, spec, dtypes)

        segments = from_rank_zero(create_files)
        _write_tensors(tensors, shapes, segments, progress)
        files = {copy.path for parts in segments.values() for part in parts for copy in part.copies}
        _finish(folder, sorted(files), format)


def check_format(spec: ModelSpec, format: Format, meta_shards: int | None = None) -> None:
    """Refuse a family or a size that the format cannot hold."""
    family = family_of(spec)
    if format not in family.formats:
        raise CheckpointError(
            f"The {format} format cannot hold {family.title} models. "
            f"Use {' or '.join(family.formats)}."
        )
    if format in NATIVE_FORMATS:
        NATIVE_FORMATS[format].check_shards(spec, meta_shards)


def _in_dtype(
    tensors: Mapping[str, torch.Tensor], dtypes: Mapping[str, torch.dtype], name: str
) -> torch.Tensor:
    tensor, dtype = tensors[name], dtypes[name]
    if tensor.dtype == dtype:
        return tensor
    local = local_tensor(tensor)
    check_shape(f"This rank's part of {name}", tuple(local.shape), shape_of(local_slices(tensor)))
    values = stochastic_round(local, dtype, name, local_slices(tensor))
    ends = values.aminmax() if dtype == torch.float16 and values.numel() else ()
    if any(end.isinf() for end in ends):
        raise CheckpointError(
            f"{name} has values too large for float16. Use `tiletune convert` with "
            "--dtype bfloat16, on the source or on the run's folder."
        )
    return sharded_like(tensor, values)


def _check_disk(folder: Path, needed: int) -> None:
    if not folder.is_dir():
        raise CheckpointError(
            f"Rank {rank_and_size()[0]} cannot see {folder.parent}. "
            "Write to a file system that all nodes share."
        )
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # some network file systems report no size
        raise CheckpointError(
            f"The checkpoint needs {needed / 1e9:.1f} GB, and the disk of {folder.parent} has "
            f"{disk.free / 1e9:.1f} GB free. Make room, or write elsewhere."
        )


def _write_tensors(
    tensors: Mapping[str, torch.Tensor],
    shapes: Mapping[str, Shape],
    segments: Segments,
    progress: Callable[[int], None] | None,
) -> None:
    names = list(shapes)
    for start in range(0, len(names), _TENSORS_PER_BARRIER):
        batch = names[start : start + _TENSORS_PER_BARRIER]
        written: dict[str, int] = {}
        failures: list[Exception] = []
        with all_or_none():
            for done, name in enumerate(batch, start=start + 1):
                try:
                    written[name] = _write_local(name, tensors[name], shapes[name], segments[name])
                    if progress is not None:
                        progress(done)
                except Exception as error:  # go on, or the others hang in the next lookup
                    failures.append(error.with_traceback(None) if failures else error)
            if failures:
                raise failures[0]
        counts = all_gather_objects(written)
        for name in batch:
            if sum(count[name] for count in counts) != prod(shapes[name]):
                raise CheckpointError(f"The ranks' parts of {name} do not make up the whole.")


def _write_local(name: str, tensor: torch.Tensor, shape: Shape, segments: Sequence[Segment]) -> int:
    """Write the slice that only this rank is responsible for. Returns its number of elements."""
    check_shape(name, tuple(tensor.shape), shape)
    held, local = local_slices(tensor), local_tensor(tensor)
    check_shape(f"This rank's part of {name}", tuple(local.shape), shape_of(held))
    unique = unique_slices(tensor)
    write_slices(segments, unique, local[relative_slices(unique, held)])
    return prod(shape_of(unique))


def _finish(folder: Path, files: list[Path], format: Format) -> None:
    rank, size = rank_and_size()
    with all_or_none():
        for path in files:
            sync(path)  # on a network file system, only the node that wrote can flush
    if format == "hf":
        return
    with all_or_none():
        for path in files[rank::size]:
            write_checksums(path)
            sync(path)
    if format == "meta":
        with all_or_none():
            listed = [*files, folder / "params.json"][rank::size]
            lines = {path: checklist_line(path) for path in listed}
        lines = {path: line for part in all_gather_objects(lines) for path, line in part.items()}
        if rank == 0:
            (folder / CHECKLIST).write_text("".join(lines[path] for path in sorted(lines)))


def exported_assets(
    description: Description, dtypes: Mapping[str, torch.dtype], format: Format
) -> Assets:
    """The source's assets, updated with the export's geometry, dtype and numerics."""
    family = family_of(description.spec)
    assets = family.updated_assets(description.assets)
    [(dtype, _)] = Counter(dtypes.values()).most_common(1)
    settings = {"config.json": with_dtype(assets.settings("config.json"), dtype)}
    settings["config.json"].pop("quantization_config", None)  # exports are dequantized
    tokenizer = assets.settings("tokenizer_config.json")
    # transformers 4 lacks TokenizersBackend. With GPT2's, 5 ignores tokenizer.json's pre-tokenizer.
    classes = ("TokenizersBackend", "GPT2Tokenizer", "GPT2TokenizerFast")
    if tokenizer.get("tokenizer_class") in classes:
        settings["tokenizer_config.json"] = tokenizer | TOKENIZER_CLASS
    if template := assets.settings("chat_template.json").get("chat_template"):
        # transformers' tokenizer, unlike its processor, ignores chat_template.json.
        files = {"chat_template.jinja": template.encode(), **assets.files}
    else:
        files = dict(assets.files)
    if jinja := assets.files.get("chat_template.jinja"):
        # Before transformers 4.52, the processor ignores chat_template.jinja.
        files.setdefault("chat_template.json", settings_bytes({"chat_template": jinja.decode()}))

    # In a family that has Meta's format, tokenizer.model holds tiktoken's ranks.
    if format == "hf" and "tokenizer.model" in files and "meta" in family.formats:
        files["tokenizer.json"] = assets.tokenizer_json().encode()
        del files["tokenizer.model"]  # transformers takes this name for a SentencePiece model
    elif format in ("meta", "torchtune") and "tokenizer.json" in files:
        assets.settings("tokenizer.json")  # names the file if it is damaged
        if ranks := files.get("tokenizer.model") or derive_tokenizer_model(assets.tokenizer_json()):
            files["tokenizer.model"] = ranks
    return replace(assets, files=files).with_settings(settings).without_local_paths()
