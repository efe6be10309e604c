"""File handling for Meta's and torchtune's formats. The model family defines their contents."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from checkpoint.errors import CheckpointError
from checkpoint.source import Description, Source
from checkpoint.storage.files import read_file
from checkpoint.storage.regions import Segments
from checkpoint.storage.torch_file import read_torch_file

SIDECAR = "tiletune.json"
CHECKLIST = "checklist.chk"
_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
_NOT_THE_MODEL = ("adapter", "recipe_state", "training_args", "optimizer", "scheduler", "rng_state")


class NativeFormat(NamedTuple):
    describe: Callable[[Path], Description]
    open: Callable[[Description], Source]  # collective
    # Creates the given number of shard files, and returns where the tensors' values belong.
    create: Callable[[Path, Any, Mapping[str, torch.dtype], int | None], Segments]
    # Refuses a number of shards that does not suit the spec.
    check_shards: Callable[[Any, int | None], object] = lambda *_: None


def shard_files(folder: Path) -> list[Path]:
    """The numbered shards, or the one file of a hub's original/ or of torchtune's Meta output."""
    numbered = sorted(folder.glob("consolidated.[0-9][0-9].pth"))
    if numbered:
        return numbered_shards(folder, int(numbered[-1].name.split(".")[1]) + 1)
    paths = folder.glob("model-00001-of-00001.bin")
    renamed = (p for p in paths if any(key.startswith("text_model.") for key in read_torch_file(p)))
    return list(folder.glob("consolidated.pth")) or list(renamed)


def numbered_shards(folder: Path, count: int) -> list[Path]:
    return [folder / f"consolidated.{index:02}.pth" for index in range(count)]


def checklist_line(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return f"{digest.hexdigest()}  {path.name}\n"


def verify_checklist(folder: Path, lines: slice) -> None:
    for line in read_file(folder / CHECKLIST).decode(errors="replace").splitlines()[lines]:
        digest, _, name = line.partition(" ")
        path = folder / name.strip(" *")
        # A hub repository's original/ keeps the list, but renames or omits some of its files.
        if path.is_file() and not checklist_line(path).startswith(f"{digest} "):
            raise CheckpointError(f"{path} does not match its sum in {CHECKLIST}. Copy it again.")


def weight_files(folder: Path) -> list[Path]:
    """Found by suffix, because torchtune's format has no fixed file name."""
    paths = (path for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES)
    return [path for path in paths if not path.name.startswith((".", *_NOT_THE_MODEL))]
