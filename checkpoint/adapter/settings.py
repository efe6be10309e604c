"""The template, image settings and stop tokens that an adapter was trained with."""

from dataclasses import replace
from pathlib import Path

from checkpoint.assets.bundle import DEFAULTS_FILE, GENERATION_FILE, TEMPLATE_FILE, Assets
from checkpoint.families import family_of
from checkpoint.formats.dcp.folder import describe_dcp, is_dcp
from checkpoint.source import Description

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_WRITTEN = (GENERATION_FILE, DEFAULTS_FILE, "preprocessor_config.json")


def with_own_settings(model: Description, folder: Path) -> Description:
    """`model` is the base at the adapter's geometry. The files in `folder` replace its own."""
    own, assets = _assets_in(folder), model.assets
    template = _template(own, assets)
    names = [GENERATION_FILE, DEFAULTS_FILE]
    if "tokenizer.json" in own.files and _added_tokens(own) != _added_tokens(assets):
        names += _TOKENIZER_FILES
    files = {name: own.files[name] for name in names if name in own.files}
    assets = replace(assets, files={**assets.files, **files})
    if template and template != assets.chat_template():
        assets = assets.with_chat_template(template)
    model = replace(model, assets=assets)
    if images := own.image_settings():
        return family_of(model.spec).with_image_settings(model, images, own.image_settings_path())
    return model


def write_settings(folder: Path, model: Description) -> None:
    assets = family_of(model.spec).restated(model.assets, model.spec)
    files = {name: assets.files[name] for name in _WRITTEN if name in assets.files}
    if isinstance(template := assets.chat_template(), str):
        files[TEMPLATE_FILE] = template.encode()
    replace(assets, files=files).without_local_paths().write(folder)


def _assets_in(folder: Path) -> Assets:
    if not is_dcp(folder):
        return Assets.read(folder)
    stored = describe_dcp(folder)
    return family_of(stored.spec).restated(stored.assets, stored.spec)


def _template(own: Assets, base: Assets) -> str | None:
    """A saved tokenizer repeats the base's template for text, which may not be its processor's."""
    template = own.chat_template()
    has_file = not own.files.keys().isdisjoint((TEMPLATE_FILE, "chat_template.json"))
    for_text = base.settings("tokenizer_config.json").get("chat_template")
    return template if has_file or template != for_text else base.chat_template()


def _added_tokens(assets: Assets) -> dict[str, int]:
    added = assets.settings("tokenizer.json").get("added_tokens", ())
    return {token["content"]: token["id"] for token in added}
