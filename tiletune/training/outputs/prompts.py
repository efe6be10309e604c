"""Saves the training prompts with the model, as the defaults for inference."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from checkpoint.assets.bundle import DEFAULTS_FILE
from checkpoint.source import Description
from tiletune.config.schema import CAPTION_PROMPT, Config
from tiletune.data.conversation import BadRow, Conversation
from tiletune.inference.metrics import reply_limit
from tiletune.training.datasets import Split

_SAMPLED_ROWS = 200


def with_prompts(model: Description, config: Config, split: Split) -> Description:
    """Adds data.prompt and data.system, or else the prompts that all sampled rows share."""
    rows, samples = list[Conversation](), split.answered
    for index in samples[:: -(-len(samples) // _SAMPLED_ROWS)]:
        with suppress(BadRow):
            rows.append(split.dataset[index])
    stated: dict[str, Any] = {
        "prompt": config.data.prompt or _shared(rows, "user"),
        "system": config.data.system or _shared(rows, "system"),
    }
    if stated["prompt"] == CAPTION_PROMPT and not config.data.prompt:
        del stated["prompt"]
    stated = {
        name: text for name, text in stated.items() if text and config.checkpoint.save_prompts
    }
    limits = (reply_limit(split.processor.longest(row.answers)) for row in rows)
    stated["max_new_tokens"] = max(limits, default=0)
    return replace(model, assets=model.assets.with_settings({DEFAULTS_FILE: stated}))


def _shared(rows: list[Conversation], role: str) -> str | None:
    texts = {next((turn.text for turn in row.turns if turn.role == role), None) for row in rows}
    return texts.pop() if len(texts) == 1 and len(rows) > 1 else None
