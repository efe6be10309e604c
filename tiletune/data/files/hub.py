"""Datasets on the Hugging Face Hub, which `datasets` downloads and keeps as Arrow files."""

from typing import Any

import datasets
from datasets.exceptions import DatasetNotFoundError

from tiletune.config.schema import SourceConfig
from tiletune.data.files.arrow import ArrowTable
from tiletune.distributed.heartbeat import without_timeout
from tiletune.errors import UserError


def open_hub(key: str, config: SourceConfig) -> ArrowTable:
    # `data` pickles as file names, whereas its Arrow table would be copied whole.
    return ArrowTable(_load(key, config, config.split or "train").data.to_batches)


def split_names(key: str, config: SourceConfig) -> list[str]:
    with without_timeout():
        return list(_load(key, config, None))


def _load(key: str, config: SourceConfig, split: str | None) -> Any:
    missing = f"{key}.path is {config.path!r}, which is no file or folder here"
    try:
        return datasets.load_dataset(config.path, config.subset, split=split)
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
