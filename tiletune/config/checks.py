"""Refuses values that have the right type and still make no sense."""

import codecs
from dataclasses import fields, is_dataclass
from typing import Any

from tiletune.config.schema import Config, DpoConfig, LoraConfig, SourceConfig
from tiletune.data.formats.columns import plain_name
from tiletune.errors import UserError


def check_config(config: Config) -> None:
    _check_limits(config, "")
    _check_combinations(config)
    for key, source in config.data.sources().items():
        _check_limits(source, f"{key}.")
        _check_source(key, source)


def _check_limits(section: Any, prefix: str) -> None:
    for key in fields(section):
        name, given = prefix + key.name, getattr(section, key.name)
        if is_dataclass(given):
            _check_limits(given, f"{name}.")
        for accepts, wanted in key.metadata.get("limits", ()):
            if given == []:
                raise UserError(f"{name} is empty. Give {wanted}.")
            for value in given if isinstance(given, list) else [given]:
                if value is not None and not accepts(value):
                    raise UserError(f"{name} cannot be {value}. Give {wanted}.")


def _check_combinations(config: Config) -> None:
    validation = config.validation
    if len(config.optimizer.betas) != 2:
        raise UserError("optimizer.betas takes two numbers, such as [0.9,0.999].")
    if validation.path and validation.fraction:
        raise UserError("Give validation.path or validation.fraction, not both.")
    validates = validation.path or validation.fraction or validation.split
    if validation.metric != "loss" and not validates:
        raise UserError("validation.metric needs validation.path or validation.fraction. Set one.")
    if validation.column and not validates:
        raise UserError("validation.by needs validation.path or validation.fraction. Set one.")
    if (validation.keep_best or validation.patience) and not validates:
        raise UserError(
            "validation.keep_best and validation.patience need validation data. "
            "Set validation.path or validation.fraction."
        )
    if config.train.compile and config.train.activation_checkpointing == "keep_attention":
        raise UserError(
            "train.activation_checkpointing=keep_attention watches each op, and train.compile "
            "hides them. Use full or selective, or leave compilation off."
        )
    if config.distill.teacher and config.train.objective != "distill":
        raise UserError("distill.teacher needs train.objective=distill. Set that too.")
    if config.train.objective != "dpo":
        if config.dpo != DpoConfig():
            raise UserError(
                f"A dpo key is set, but train.objective is {config.train.objective}. "
                "Set train.objective=dpo."
            )
        if validation.metric == "accuracy":
            raise UserError(
                "validation.metric=accuracy is that of preference pairs. Use exact_match, or set "
                "train.objective=dpo."
            )
    if not config.lora.is_on and config.lora != LoraConfig():
        raise UserError("A lora key is set, but lora.rank is 0. Set lora.rank, such as 16.")


def _check_source(key: str, source: SourceConfig) -> None:
    if source.columns.messages and (source.columns.question or source.columns.answer):
        raise UserError(
            f"{key}.columns names both messages and a question or answer. Keep one of the two."
        )
    for purpose, name in vars(source.columns).items():
        if name and plain_name(name) in map(plain_name, source.ignore_columns):
            raise UserError(
                f"{name!r} is both {key}.columns.{purpose} and in {key}.ignore_columns. Keep one."
            )
    if source.encoding is not None:
        try:
            codecs.lookup(source.encoding)
        except LookupError:
            raise UserError(
                f"{key}.encoding is {source.encoding!r}, which Python does not know. "
                "Use a name such as cp1252, shift_jis or gb18030."
            ) from None
