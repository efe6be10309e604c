"""Datasets on the Hugging Face Hub, which `datasets` downloads and keeps as Arrow files."""

from pathlib import Path
from typing import Any, BinaryIO

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetNotFoundError

from tiletune.config.schema import SourceConfig
from tiletune.data.files.arrow import ArrowTable, open_arrow
from tiletune.data.files.unpack import cached_file
from tiletune.distributed.heartbeat import without_timeout
from tiletune.errors import UserError


def open_hub(key: str, config: SourceConfig) -> ArrowTable:
    split = config.split or "train"
    dataset = _load(key, config, split)
    if config.has_version_1_files or not _is_from_csv(dataset):
        # `data` pickles as file names, whereas its Arrow table would be copied whole.
        return ArrowTable(dataset.data.to_batches, config.has_version_1_files)

    def write_as_text(target: BinaryIO) -> None:
        """pandas takes 007 for 7, and NA for a gap."""
        text, features = datasets.Value("string"), dataset.features.items()
        kinds = {name: text if isinstance(f, datasets.Value) else f for name, f in features}
        options = {"keep_default_na": False} if dataset.info.builder_name == "csv" else {}
        table = _load(key, config, split, features=datasets.Features(kinds), **options).data.table
        with pa.ipc.new_stream(target, table.schema) as writer:
            writer.write_table(table)

    # Offline, `datasets` does not find a copy that it made with other features.
    name = f"{config.path} {config.subset or ''} {split}"
    copy = cached_file(name, str(dataset.cache_files), write_as_text)
    return open_arrow(copy, is_version_1=False)


def _is_from_csv(dataset: Any) -> bool:
    if dataset.info.builder_name != "imagefolder" or "image" not in dataset.features:
        return bool(dataset.info.builder_name == "csv")
    paths = (image["path"] or "" for image in dataset.data["image"][:1].to_pylist() if image)
    return any((folder / "metadata.csv").is_file() for p in paths for folder in Path(p).parents)


def split_names(key: str, config: SourceConfig) -> list[str]:
    with without_timeout():
        return list(_load(key, config, None))


def _load(key: str, config: SourceConfig, split: str | None, **options: Any) -> Any:
    missing = f"{key}.path is {config.path!r}, which is no file or folder here"
    try:
        return datasets.load_dataset(config.path, config.subset, split=split, **options)
    except DatasetNotFoundError as error:
        raise UserError(
            f"{missing}, and no dataset that you can read on the Hugging Face Hub. {error}\n"
            "Check the spelling. For a private or gated dataset, run `hf auth login`."
        ) from error
    except ConnectionError as error:
        raise UserError(
            f"{missing}. The Hugging Face Hub is out of reach, and no copy is cached. "
            "Check the path or the connection."
        ) from error
    except Exception as error:  # its builders raise many kinds
        raise UserError(
            f"Cannot load {config.path} from the Hugging Face Hub: {error.__cause__ or error}\n"
            f"{key}.subset chooses a configuration, and {key}.split a split."
        ) from error
