"""The files that an export writes beside its weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import TOKENIZER_CLASS, derive_tokenizer_model
from checkpoint.formats.hf.config import with_dtype
from checkpoint.source import Description, Format
from checkpoint.storage.files import settings_bytes
from tiletune.models.registry import family_of


def exported_assets(
    description: Description, dtypes: Mapping[str, torch.dtype], format: Format
) -> Assets:
    """The source's files, restating the geometry, dtype and numerics of the export."""
    assets = family_of(description.spec).restated(description.assets)
    [(dtype, _)] = Counter(dtypes.values()).most_common(1)
    settings = {"config.json": with_dtype(assets.settings("config.json"), dtype)}
    settings["config.json"].pop("quantization_config", None)  # exports hold restored weights
    tokenizer = assets.settings("tokenizer_config.json")
    # transformers 4 does not know the first. For the others, 5 drops tokenizer.json's own splits.
    classes = ("TokenizersBackend", "GPT2Tokenizer", "GPT2TokenizerFast")
    if tokenizer.get("tokenizer_class") in classes:
        settings["tokenizer_config.json"] = tokenizer | TOKENIZER_CLASS
    if template := assets.settings("chat_template.json").get("chat_template"):
        # transformers' tokenizer, unlike its processor, ignores chat_template.json.
        files = {"chat_template.jinja": template.encode(), **assets.files}
    else:
        files = dict(assets.files)
    if jinja := assets.files.get("chat_template.jinja"):
        # Before 4.52, its processor ignores chat_template.jinja.
        files.setdefault("chat_template.json", settings_bytes({"chat_template": jinja.decode()}))

    if format == "hf" and "tokenizer.model" in files:
        files["tokenizer.json"] = assets.tokenizer_json().encode()
        del files["tokenizer.model"]  # transformers takes this name for a SentencePiece model
    elif format in ("meta", "torchtune") and "tokenizer.json" in files:
        assets.settings("tokenizer.json")  # names the file if it is damaged
        if ranks := files.get("tokenizer.model") or derive_tokenizer_model(assets.tokenizer_json()):
            files["tokenizer.model"] = ranks
    return replace(assets, files=files).with_settings(settings).without_local_paths()
