"""`data.chat_template`, which takes the place of the checkpoint's template."""

from dataclasses import replace
from pathlib import Path

from checkpoint.source import Description
from tiletune.data.config import DataConfig
from tiletune.data.files.unpacking import encoding_of
from tiletune.data.processing.chat_template import syntax_fault
from tiletune.errors import UserError
from tiletune.families import architecture_of

_LARGEST_TEMPLATE = 2**20


def with_chosen_template(description: Description, config: DataConfig) -> Description:
    if not (choice := config.chat_template):
        return description
    named = architecture_of(description.spec).chat.named_templates
    path = Path(choice).expanduser()
    if choice in named:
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
