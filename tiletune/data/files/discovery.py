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
from tiletune.data.files.class_folders import class_images
from tiletune.data.files.llama_factory import listed_files
from tiletune.data.files.same_name import are_captioned, natural_order
from tiletune.errors import UserError

CONTAINERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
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


def local_path(config: SourceConfig) -> str:
    path = os.path.expanduser(config.path)
    return path if os.path.exists(path) else path.replace("\\", "/")


def find_files(key: str, config: SourceConfig) -> tuple[Path, list[Path]]:
    """The dataset's folder and its files in order: data files, or else images and captions."""
    path = local_path(config)
    if os.path.isdir(path):
        folder = Path(os.path.abspath(path))
        return folder, _in_folder(key, config, folder)
    if os.path.isfile(path):
        files = [path]
    elif os.path.exists(path):
        raise UserError(f"{key}.path is {path!r}, a pipe or device. Save the data to a file first.")
    else:
        matches = map(Path, glob.glob(path, recursive=True))
        files = list(map(str, tables_among(list(matches), config)))
        if not files:
            raise UserError(f"{key}.path is {config.path!r}, which {_why_missing(path)}")
    paths = _preferred(sorted((Path(os.path.abspath(name)) for name in files), key=natural_order))
    folder = Path(os.path.commonpath([file.parent for file in paths]))
    # Ignoring a split that matches no file name could validate on the training data.
    return folder, _in_split(key, config.split, folder.parent, paths) if config.split else paths


def held_out_split(
    key: str, config: SourceConfig, preferred: Sequence[str], of_classes: bool = True
) -> str | None:
    """The first of these splits that a folder or a hub dataset has, under any of its names.

    Without `of_classes`, folders of images alone have no splits.
    """
    if is_hub_id(config.path):
        from tiletune.data.files.hub import split_names  # `datasets` takes seconds to import

        names = split_names(key, config)
        return next((n for split in preferred for n in names if n.lower() in _SPLITS[split]), None)
    for split in preferred if os.path.isdir(os.path.expanduser(config.path)) else ():
        files = _files_of_split(key, config, split)
        if files and (of_classes or container_of(files[0]) or are_captioned(files)):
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


def is_visible(path: str) -> bool:
    return not os.path.basename(path).startswith(".")


def tables_among(files: list[Path], config: SourceConfig) -> list[Path]:
    """The data files. Beside others, or beside captions, a workbook is probably a report."""
    tables = [file for file in files if holds_rows(str(file))]
    others = [file for file in tables if container_of(file.name) != "workbook"]
    if others or config.has_version_1_files or not tables or are_captioned(files):
        return others
    return tables


def _shards_or_rows(files: list[Path], shards: list[Path]) -> list[Path]:
    """Prefer other data files to tar files, which then only hold images.

    img2dataset's _stats.json and .parquet logs do not count as data files.
    """
    others = set(files).difference(shards)
    for shard in shards:
        if (log := shard.with_name(f"{shard.stem}_stats.json")) in others:
            others -= {log, shard.with_suffix(".parquet")}
    return [file for file in files if file in others] or shards


def _preferred(files: list[Path]) -> list[Path]:
    kept = {file.with_name(f"{file.name}.zst") for file in files}  # zstd keeps what it compresses
    files = [file for file in files if file not in kept]
    return _shards_or_rows(files, [file for file in files if container_of(file.name) == "tar"])


def _in_folder(key: str, config: SourceConfig, folder: Path) -> list[Path]:
    listed = listed_files(key, config, folder)
    if not listed and config.subset:
        folder /= config.subset
        if not folder.is_dir():
            raise UserError(f"{key}.subset is {config.subset!r}, but {folder} is not a folder.")
    files = [file for path in listed or [folder] for file in walk(path, holds_rows)]
    if not listed and all(container_of(file.name) == "workbook" for file in files):
        files = walk(folder, is_visible)
    if not (tables := _preferred(tables_among(files, config))):
        files = [file for file in files if not container_of(file.name)]
        if are_captioned(files):
            return in_split_folders(key, config.split, folder, files)
        return _in_class_folders(key, config.split, folder, files)
    files = tables
    if listed:
        return _in_split(key, config.split, folder, files) if config.split else files
    metadata = [file for file in files if file.name.lower().startswith("metadata.")]
    # Beside other data files, a metadata.json describes the dataset and holds no rows.
    image_folder = [file for file in metadata if container_of(file.name) != "json"]
    files = image_folder or [file for file in files if file not in metadata] or files
    return _in_split(key, config.split, folder, files)


def _in_class_folders(key: str, split: str | None, folder: Path, files: list[Path]) -> list[Path]:
    """The split's images, and the other files among them."""
    by_split = class_images(folder, files, set().union(*_SPLITS.values()))
    if not by_split:
        raise UserError(
            f"{folder} holds no data file ({', '.join(CONTAINERS)}). Give each image a .txt of the "
            "same name, add a metadata.csv with file_name and text columns, or put each image "
            "right in a folder that is named after its class."
        )
    chosen = _in_split(key, split, folder, [folder / name for name in by_split])
    folders = {i.parent for name in by_split if folder / name in chosen for i in by_split[name]}
    return [file for file in files if file.parent in folders]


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
