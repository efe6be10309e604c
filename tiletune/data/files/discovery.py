"""Finds the files that a data path means: one file, a glob's matches, or a folder's split."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tiletune.config.schema import SourceConfig
from tiletune.data.files.llama_factory import listed_files
from tiletune.data.files.same_name import are_captioned, natural_order
from tiletune.data.files.tar_shard import shards_or_rows
from tiletune.errors import UserError

CONTAINERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst)$")
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SPLITS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}


def container_of(name: str) -> str | None:
    return CONTAINERS.get(os.path.splitext(_COMPRESSED.sub("", name.lower()))[1])


def is_hub_id(path: str) -> bool:
    """Whether the path reads as owner/name, and nothing suggests a mistyped local path."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII) is not None
        and container_of(path) is None
        and not os.path.exists(path.split("/")[0])
    )


def find_files(key: str, config: SourceConfig) -> tuple[Path, list[Path]]:
    """The dataset's folder and its files in order: data files, or else images and captions."""
    path = os.path.expanduser(config.path)
    if not os.path.exists(path):
        path = path.replace("\\", "/")
    if os.path.isdir(path):
        folder = Path(os.path.abspath(path))
        return folder, _in_folder(key, config, folder)
    if os.path.isfile(path):
        files = [path]
    elif os.path.exists(path):
        raise UserError(f"{key}.path is {path!r}, a pipe or device. Save the data to a file first.")
    else:
        files = [name for name in glob.glob(path, recursive=True) if holds_rows(name)]
        if not files:
            raise UserError(f"{key}.path is {config.path!r}, which {_why_missing(path)}")
    paths = _preferred(sorted((Path(os.path.abspath(name)) for name in files), key=natural_order))
    folder = Path(os.path.commonpath([file.parent for file in paths]))
    # Ignoring a split that matches no file name could validate on the training data.
    return folder, _in_split(key, config.split, folder.parent, paths) if config.split else paths


def held_out_split(key: str, config: SourceConfig, preferred: Sequence[str]) -> str | None:
    """The first of these splits that a folder or a hub dataset has, under any of its names."""
    if is_hub_id(config.path):
        from tiletune.data.files.hub import split_names  # `datasets` takes seconds to import

        names = split_names(key, config)
        return next((n for split in preferred for n in names if n.lower() in _SPLITS[split]), None)
    for split in preferred if os.path.isdir(os.path.expanduser(config.path)) else ():
        if files := _files_of_split(key, config, split):
            _refuse_doubtful_split(key, config, split, files)
            return split
    return None


def _files_of_split(key: str, config: SourceConfig, split: str) -> list[str]:
    with suppress(UserError):
        folder, files = find_files(key, replace(config, split=split))
        return [str(file.relative_to(folder)).lower() for file in files]
    return []


def _refuse_doubtful_split(key: str, config: SourceConfig, split: str, files: list[str]) -> None:
    """blood_test.jsonl beside xray.jsonl may be no split at all."""
    others = _files_of_split(key, config, "train")
    starts_a_name = re.compile(rf"(^|/)({'|'.join(_SPLITS[split])})")
    if others and "train" not in others[0] and not starts_a_name.search(files[0]):
        raise UserError(
            f"{config.path} holds {files[0]} beside {others[0]}, and it may or may not be a "
            f"{split} split. Set {key}.split={split}, or read every file by a glob as {key}.path."
        )


def in_split_folders(key: str, split: str | None, folder: Path, files: list[Path]) -> list[Path]:
    """Among images, only folders mark splits: train_station.jpg is not the whole training set."""
    chosen = set(_in_split(key, split, folder, list({file.parent for file in files})))
    return [file for file in files if file.parent in chosen]


def _why_missing(path: str) -> str:
    if glob.has_magic(path):
        return f"matches no data file ({', '.join(CONTAINERS)})."
    if re.search(r"\{\d+\.\.\d+\}", path):
        return "does not exist. Write * in place of the range of numbers."
    folder, name = os.path.split(path)
    neighbours = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    for similar in difflib.get_close_matches(name, neighbours, n=1):
        return f"does not exist. Did you mean {os.path.join(folder, similar)}?"
    return f"does not exist (looked for {os.path.abspath(path)})."


def holds_rows(path: str) -> bool:
    name = os.path.basename(path)
    # datasets writes cache-*.arrow beside a saved dataset whenever it is mapped or shuffled.
    ignored = name in _NOT_ROWS or re.match(r"\.|~\$|cache-\w+\.arrow", name)
    return container_of(name) is not None and not ignored and not os.path.isdir(path)


def _preferred(files: list[Path]) -> list[Path]:
    kept = {file.with_name(f"{file.name}.zst") for file in files}  # zstd keeps what it compresses
    files = [file for file in files if file not in kept]
    return shards_or_rows(files, [file for file in files if container_of(file.name) == "tar"])


def _in_folder(key: str, config: SourceConfig, folder: Path) -> list[Path]:
    listed = listed_files(key, config, folder)
    if not listed and config.subset:
        folder /= config.subset
        if not folder.is_dir():
            raise UserError(f"{key}.subset is {config.subset!r}, but {folder} is not a folder.")
    files = _preferred([file for path in listed or [folder] for file in walk(path, holds_rows)])
    if not files:
        files = walk(folder, lambda path: not os.path.basename(path).startswith("."))
        if not are_captioned(files):
            raise UserError(
                f"{folder} holds no data file ({', '.join(CONTAINERS)}). Give each image a .txt "
                "of the same name, or add a metadata.csv with file_name and text columns."
            )
        chosen = in_split_folders(key, config.split, folder, files)
        return [file for file in chosen if not container_of(file.name)]
    if listed:
        return _in_split(key, config.split, folder, files) if config.split else files
    metadata = [file for file in files if file.name.lower().startswith("metadata.")]
    # Beside other data files, a metadata.json describes the dataset and holds no rows.
    image_folder = [file for file in metadata if container_of(file.name) != "json"]
    files = image_folder or [file for file in files if file not in metadata] or files
    return _in_split(key, config.split, folder, files)


def walk(path: Path, wanted: Callable[[str], bool]) -> list[Path]:
    if path.is_file():
        return [path]
    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(path, followlinks=True):
        if os.path.realpath(parent) in visited:  # links can form a loop
            folders.clear()
            continue
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        files += (Path(parent, name) for name in names if wanted(os.path.join(parent, name)))
    return sorted(files, key=natural_order)


def _in_split(key: str, split: str | None, folder: Path, files: list[Path]) -> list[Path]:
    def named(words: set[str]) -> list[Path]:
        pattern = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])")
        return [file for file in files if pattern.search(str(file.relative_to(folder)).lower())]

    found = {name: set(named(words)) for name, words in _SPLITS.items()}
    held_out = found["validation"] | found["test"]
    wanted = (split or "train").lower()
    if wanted in _SPLITS["train"]:
        chosen = [file for file in named(_SPLITS["train"]) or files if file not in held_out]
    else:
        synonyms = next((words for words in _SPLITS.values() if wanted in words), {wanted})
        chosen = named({wanted}) or named(synonyms)
    if not chosen:
        splits = ", ".join(name for name, members in found.items() if members) or "none"
        raise UserError(
            f"{folder} has no {wanted} split (found: {splits}). "
            f"Set {key}.split to one of them, or leave it unset and give files as {key}.path."
        )
    return chosen
