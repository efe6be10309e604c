"""Replaces the checkpoint's chat template by `data.chat_template`, or by the family's."""

from dataclasses import replace
from pathlib import Path

from checkpoint.assets.bundle import Assets
from checkpoint.source import Description
from tiletune.config.schema import DataConfig
from tiletune.data.chat.template import EXCHANGE, ChatConventions, ChatTemplate, syntax_fault, today
from tiletune.data.conversation import ImageRef, RowProblem, Turn
from tiletune.data.files.unpack import encoding_of
from tiletune.errors import UserError
from tiletune.models.registry import family_of

_LARGEST_TEMPLATE = 2**20


def with_chosen_template(description: Description, config: DataConfig) -> Description:
    chat, choice = family_of(description.spec).chat, config.chat_template or ""
    named, path = chat.named_templates, Path(choice).expanduser()
    if not choice:
        if not (chat.template and chat.mends_endings and _lacks_endings(description.assets, chat)):
            return description
        template = chat.template
    elif choice in named:
        template = named[choice]
    elif not path.is_file():
        names = "".join(f", or {name}" for name in named)
        raise UserError(
            f"data.chat_template is {choice!r}, which is no file and no template of this model. "
            f"Give a jinja file{names}."
        )
    else:
        template = _read(path)
    return replace(description, assets=description.assets.with_chat_template(template))


def _lacks_endings(assets: Assets, chat: ChatConventions) -> bool:
    assert chat.template
    with_image = Turn("user", ("<", ImageRef("a.png", b""), ">"))
    turns = (Turn("system", (".",)), with_image, EXCHANGE[1], *EXCHANGE, EXCHANGE[0])
    try:
        theirs, ours = (
            ChatTemplate(own, chat, today()).render(turns, generation_prompt=True)
            for own in (assets, assets.with_chat_template(chat.template))
        )
    except RowProblem:
        return False
    return theirs == ours.replace(chat.stop_tokens[0], " ")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_TEMPLATE + 1)
        template = content.decode(encoding_of(content, None))
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read data.chat_template {path} as UTF-8 text: {error}.") from error
    is_json = template.lstrip().removeprefix("{").lstrip().startswith('"')
    if is_json or "messages" not in template or len(content) > _LARGEST_TEMPLATE:
        raise UserError(
            f"data.chat_template {path} is no chat template. Give a jinja file that loops over "
            "`messages`. From a JSON file, copy the text of its chat_template."
        )
    if fault := syntax_fault(template):
        raise UserError(f"data.chat_template {path} {fault} Repair it.")
    return template
