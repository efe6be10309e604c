"""Small datasets, and ways to write and read them."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tiletune.config.checks import check_config
from tiletune.config.schema import Config, DataConfig, OptimizerConfig
from tiletune.data.dataset import open_dataset
from tiletune.errors import UserError

DATE = "03 Feb 2031"
ACCENTED = "img/pâtes à l'ail.jpeg"
FACTS = [
    ("img/dog.jpg", 'Which "animal", roughly;\nbe brief?', "A café's dog"),
    (ACCENTED, "Which agent?", "007"),
    ("img/dog.jpg", "Which region?", "NA"),
    (ACCENTED, "Which price?", "1.50"),
]
FLAT = [{"image": i, "question": q, "answer": a} for i, q, a in FACTS]

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

# Like the long templates of the Instruct models: a dated system turn, unless there are images.
DATED_TEMPLATE = """\
{{- bos_token }}
{%- set today = date_string if date_string is defined else strftime_now("%d %b %Y") %}
{%- set stated = messages[0].role == "system" %}
{%- set seen = namespace(image=false) %}
{%- for turn in messages if turn.content is not string %}
    {%- for part in turn.content if part.type == "image" %}{% set seen.image = true %}{% endfor %}
{%- endfor %}
{#- REFUSAL #}
{%- if stated or not seen.image %}
    {{- "<|start_header_id|>system<|end_header_id|>\\n\\n" }}
    {{- "Cutting Knowledge Date: December 2023\\n" }}
    {{- "Today Date: " + today + "\\n\\n" + (messages[0].content | trim if stated else "") }}
    {{- "<|eot_id|>" }}
{%- endif %}
{%- for turn in messages[1 if stated else 0:] %}
    {{- "<|start_header_id|>" + turn.role + "<|end_header_id|>\\n\\n" }}
    {%- if turn.content is string %}{{ turn.content }}{% else %}
        {%- for part in turn.content %}
            {{- part.text if part.type == "text" else "<|image|>" }}
        {%- endfor %}
    {%- endif %}
    {{- "<|eot_id|>" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|start_header_id|>assistant<|end_header_id|>\\n\\n" }}
{%- endif %}
"""
REFUSING_TEMPLATE = DATED_TEMPLATE.replace(
    "{#- REFUSAL #}",
    '{%- if stated and seen.image %}{{ raise_exception("No system prompt here.") }}{% endif %}',
)


def chat(*texts, **columns):
    """A row whose texts alternate between the user and the assistant."""
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": turns, **columns}


def jsonl(rows, **options):
    return "".join(json.dumps(row, **{"ensure_ascii": False, **options}) + "\n" for row in rows)


def table(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **options})
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})
    return text.getvalue()


def write(path, content):
    content = jsonl(content) if isinstance(content, list) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(path, processor=None, **keys):
    config = Config(data=DataConfig(path=str(path), **keys), optimizer=OptimizerConfig(lr=0))
    check_config(config)
    return open_dataset(config.data, processor)


def refusal(path, processor=None, **keys):
    with pytest.raises(UserError) as caught:
        load(path, processor, **keys)
    return str(caught.value)


def outline(conversation):
    """Each turn's role and parts, with an image as its bytes."""

    def plain(part):
        if isinstance(part, str):
            return part
        if isinstance(part.source, str):
            return Path(part.source).read_bytes()
        return part.source if isinstance(part.source, bytes) else part.source.read()

    return [(turn.role, *map(plain, turn.parts)) for turn in conversation.turns]


def facts(folder):
    """The outlines that FACTS should give."""
    return [[("user", (folder / i).read_bytes(), q), ("assistant", a)] for i, q, a in FACTS]


def samples(dataset, processor):
    loaded = (processor.load(processor.prepare(row)) for row in dataset)
    return [
        (
            s.tokens,
            s.supervised,
            [(i.rows, i.columns, i.pixels.numpy().tobytes()) for i in s.images],
        )
        for s in loaded
    ]
