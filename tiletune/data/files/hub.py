"""Datasets on the Hugging Face Hub, which `datasets` downloads and keeps as Arrow files."""

from functools import partial
from typing import Any

import datasets
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from tiletune.data.config import SourceConfig
from tiletune.data.files.arrow_table import ArrowTable
from tiletune.errors import UserError

_TIMEOUT_SECONDS = 5


def open_hub(key: str, config: SourceConfig) -> ArrowTable:
    missing = f"{key}.path is {config.path!r}, which is no file or folder here"
    was_offline = datasets.config.HF_HUB_OFFLINE
    # Left to itself, `datasets` retries for minutes before it turns to its cache.
    offline = datasets.config.HF_HUB_OFFLINE = was_offline or not _hub_answers(config.path, missing)
    try:
        dataset = datasets.load_dataset(config.path, config.subset, split=config.split or "train")
    except Exception as error:  # its builders raise many kinds
        if offline and isinstance(error, ConnectionError | FileNotFoundError):
            raise UserError(
                f"{missing}. The Hugging Face Hub is out of reach, and no copy is cached. "
                "Check the path or the connection."
            ) from error
        raise UserError(
            f"Cannot load {config.path} from the Hugging Face Hub: {error.__cause__ or error}\n"
            f"{key}.subset chooses a configuration, and {key}.split a split."
        ) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    return ArrowTable(partial(_arrow_table, dataset.data))


def _hub_answers(repository: str, missing: str) -> bool:
    try:
        HfApi().dataset_info(repository, timeout=_TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            raise UserError(
                f"{missing}, and no dataset that you can read on the Hugging Face Hub. "
                "Check the spelling. For a private dataset, run `hf auth login`."
            ) from error
        return False
    except Exception:  # which errors a dead connection gives depends on the hub's HTTP library
        return False
    return True


def _arrow_table(data: Any) -> Any:
    """`data` pickles as the names of its files, where its table would pickle whole."""
    return data.table
