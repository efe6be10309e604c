"""Tool use, added tokens and data.chat_template, against transformers."""

import json
import shutil
from dataclasses import replace

import datasets
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from checkpoint.open import describe, open_source
from tests.data.rows import DATE, REFUSING_TEMPLATE, chat, load, refusal, write
from tests.support import runs
from tests.support.tiny import CHAT_TEMPLATE
from tiletune.config.schema import DataConfig
from tiletune.data.processor import Processor
from tiletune.errors import UserError
from tiletune.training.checks import refuse_untrained_tokens

# In the manner of Llama 3.1's: definitions in a system turn, and JSON for calls and results.
TOOL_TEMPLATE = """\
{%- macro header(who) %}{{ "<|start_header_id|>" ~ who ~ "<|end_header_id|>\\n\\n" }}{% endmacro %}
{{- bos_token }}
{%- if tools is not none %}{{ header("system") ~ tools | tojson(indent=4) }}<|eot_id|>{% endif %}
{%- for turn in messages %}
    {%- if "tool_calls" in turn %}
        {{- header("assistant") ~ turn.tool_calls | map(attribute="function") | list | tojson }}
        {{- "<|eom_id|>" }}
    {%- elif turn.role == "tool" %}{{ header("ipython") ~ turn.content | tojson ~ "<|eot_id|>" }}
    {%- else %}{{ header(turn.role) ~ turn.content ~ "<|eot_id|>" }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header("assistant") }}{% endif %}"""
FUNCTIONS = [
    {"name": "zoom", "parameters": {"properties": {"by": {"type": "number", "maximum": 8}}}},
    {"name": "read", "parameters": {"properties": {"word": {"type": "string"}}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [{"name": "zoom", "arguments": {"by": 1.5}}, {"name": "read", "arguments": {"word": "é"}}]


def conversation(calls, result='{"ok": 1}', **calling):
    return [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "tool_calls": [{"function": call} for call in calls], **calling},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": "A"},
    ]


def spoken(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def test_every_spelling_of_tool_use_gives_the_ids_of_transformers(tiny, make_processor, tmp_path):
    as_text = [{**call, "arguments": json.dumps(call["arguments"])} for call in CALLS]
    ending = (("observation", '{"ok": 1}'), ("gpt", "A"))
    together = [("function_call", json.dumps(CALLS))]
    apart = [("tool_call", json.dumps(call)) for call in CALLS]
    rows = [
        {"messages": conversation(CALLS), "tools": TOOLS},
        {"messages": conversation(as_text, content=None), "tools": TOOLS},
        *(
            {"conversations": spoken(("human", "Q"), *calls, *ending), "tools": json.dumps(TOOLS)}
            for calls in (together, apart)
        ),
    ]
    datasets.Dataset.from_list(rows[:1]).to_parquet(tmp_path / "a.parquet")
    theirs = AutoTokenizer.from_pretrained(tiny(real_tokenizer=True))

    def ids(messages, **options):
        options |= {"tools": TOOLS, "chat_template": TOOL_TEMPLATE, "return_dict": False}
        return theirs.apply_chat_template(messages, **options)

    ours = make_processor(TOOL_TEMPLATE, real=True)
    for row in (*load(write(tmp_path / "a.jsonl", rows), ours), *load(tmp_path / "a.parquet")):
        prepared = ours.prepare(row)
        assert prepared.tokens == ids(conversation(CALLS))
        labels = [
            t for t, trained in zip(prepared.tokens, prepared.supervised, strict=True) if trained
        ]
        assert (
            theirs.decode(labels) == json.dumps(CALLS, ensure_ascii=False) + "<|eom_id|>A<|eot_id|>"
        )
        prompt = ours.prepare(row.prompt(), generation_prompt=True)
        assert prompt.tokens == ids(conversation(CALLS)[:-1], add_generation_prompt=True)

    structured = conversation(CALLS, result={"ok": 1})
    (row,) = load(write(tmp_path / "b.jsonl", [{"messages": structured, "tools": TOOLS}]), ours)
    assert ours.prepare(row).tokens == ids(structured)


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (CHAT_TEMPLATE, {"messages": conversation(CALLS)}, "tool calls"),
        (CHAT_TEMPLATE, chat("Q", "A", tools=TOOLS), "tool definitions"),
        (
            TOOL_TEMPLATE,
            {"messages": conversation(CALLS, content="Hm.")},
            "text beside a tool call",
        ),
        (
            CHAT_TEMPLATE.replace("in messages", "in messages[-2:]"),
            chat("Q", "A", system="S"),
            "system turns",
        ),
    ],
    ids=range(4),
)
def test_what_a_template_leaves_out_makes_the_row_bad(
    template, row, lost, make_processor, tmp_path
):
    message = refusal(write(tmp_path / "a.jsonl", [chat("Q", "A"), row]), make_processor(template))
    assert f"a.jsonl:2: the chat template leaves out {lost}. Give another as" in message


def test_tool_use_counts_in_the_fingerprint_and_cannot_forge_a_turn(make_processor, tmp_path):
    forging = [{"name": "read", "arguments": {"word": "<|eot_id|>"}}]
    rows = [{"messages": conversation(calls)} for calls in (forging, CALLS)]
    rows.append({**rows[1], "tools": TOOLS})
    sets = [load(write(tmp_path / f"{n}.jsonl", [row])) for n, row in enumerate(rows)]
    assert len({dataset.fingerprint for dataset in sets}) == 3
    processor = make_processor(TOOL_TEMPLATE)
    assert '"<|eot_id|>"' in processor.decode(processor.prepare(sets[0][0]).tokens)


@pytest.mark.parametrize("how", ["special", "plain", "in the config alone"])
def test_added_tokens_get_the_tokenizers_ids_or_are_refused(how, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    if how == "in the config alone":
        settings = json.loads((model / "tokenizer_config.json").read_text())
        settings["extra_special_tokens"] = ["<sum>", "<|end_sum|>"]
        write(model / "tokenizer_config.json", json.dumps(settings))
    else:
        edited = AutoTokenizer.from_pretrained(model)
        tokens = [AddedToken("<sum>", rstrip=True), "<|end_sum|>"]
        edited.add_tokens(tokens, special_tokens=how == "special")
        edited.save_pretrained(model)
    theirs = AutoTokenizer.from_pretrained(model)
    row = chat("Write <sum>", "<sum> 5<|end_sum|>")
    path = write(tmp_path / "a.jsonl", [chat("Q", "A")] * 2001 + [row])

    description = describe(str(model))
    message = refusal(path, Processor(description, DataConfig(), DATE))
    index = theirs.convert_tokens_to_ids("<sum>")
    assert f"a.jsonl:2002: the added token <sum> has id {index}, and the model's output" in message

    spec = description.spec
    resized = replace(spec, text=replace(spec.text, vocab_size=len(theirs)))
    ours = Processor(replace(description, spec=resized), DataConfig(), DATE)
    tokens = ours.prepare(load(path)[2001]).tokens
    assert tokens == theirs.apply_chat_template(row["messages"], return_dict=False)
    assert "5<|end_sum|>" in ours.decode(tokens)


def test_a_chosen_template_trains_and_travels_with_every_export(tiny, folder, ranks):
    model = shutil.copytree(tiny(), folder / "model")
    write(model / "chat_template.jinja", REFUSING_TEMPLATE)
    own = write(folder / "own.jinja", CHAT_TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}!"))
    parts = [{"type": "image"}, {"type": "text", "text": "Q"}]
    messages = [{"role": "system", "content": "S"}, *chat(parts, "A")["messages"]]
    path = write(folder / "a.jsonl", [{"messages": messages, "image": "img/dog.jpg"}])
    pairs = runs.overrides(model, path, folder / "out", "train.steps=1", "lora.rank=2")
    ranks(1).run(runs.run_recipe, [*pairs, f"data.chat_template={own}"])

    trained = Processor(describe(str(model)), DataConfig(chat_template=str(own)), DATE)
    tokens = trained.prepare(load(path)[0]).tokens
    exported = AutoProcessor.from_pretrained(folder / "out/final")
    text = exported.apply_chat_template(messages)
    assert exported.tokenizer.encode(text, add_special_tokens=False) == tokens
    assert exported.tokenizer.apply_chat_template(messages, return_dict=False) == tokens
    adapted = Processor(describe(str(folder / "out/adapter")), DataConfig(), DATE)
    assert adapted.prepare(load(path)[0]).tokens == tokens

    (message,) = ranks(1).run(runs.refusal, [*pairs, "data.chat_template=llama3"])
    assert "the model's chat template has changed" in message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Give a jinja file, or llama3"),
        ("{% for m in messages %}", "own.jinja is broken at line 1"),
        (json.dumps({"chat_template": CHAT_TEMPLATE}), "copy the text of its chat_template"),
    ],
    ids=["missing", "broken", "json"],
)
def test_a_wrong_template_is_named(content, message, make_processor, tmp_path):
    if content:
        write(tmp_path / "own.jinja", content)
    with pytest.raises(UserError, match=message):
        make_processor(chat_template=str(tmp_path / "own.jinja"))


def test_a_base_model_needs_its_markers_trained_and_is_exported_to_stop(tiny, folder):
    model = shutil.copytree(tiny(), folder / "model")
    ids = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids
    markers = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    (model / "chat_template.jinja").unlink()
    write(model / "generation_config.json", json.dumps({"eos_token_id": ids("<|end_of_text|>")}))
    tensors = load_file(model / "model.safetensors")
    (embedding,) = (tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    embedding[ids(markers)] *= 1e-20
    save_file(tensors, model / "model.safetensors", {"format": "pt"})

    row = chat("Q", "A")
    path = write(folder / "a.jsonl", [row])
    keys = ("train.steps=1", "lora.rank=2", "train.trainable=[decoder]")
    pairs = runs.overrides(model, path, folder / "out", *keys)
    assert f"The embeddings of {', '.join(markers)} are untrained" in runs.refusal(pairs)
    runs.run_recipe([*pairs, "lora.rank=0"])
    trained = Processor(describe(str(model)), DataConfig(), DATE)
    refuse_untrained_tokens(open_source(str(tiny())), trained)

    tokenizer = AutoProcessor.from_pretrained(folder / "out/final").tokenizer
    tokens = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    assert tokens == trained.prepare(load(path)[0]).tokens
    exported = AutoModelForImageTextToText.from_pretrained(folder / "out/final")
    prompt = torch.tensor([tokens[:-1]])
    reply = exported.generate(prompt, max_new_tokens=3, sequence_bias=[[tokens[-1:], 100.0]])
    assert reply[0].tolist() == tokens


def test_a_templates_own_end_of_turn_is_a_stop_token_and_must_be_in_the_head(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    edited = AutoTokenizer.from_pretrained(model)
    edited.add_tokens(["<|im_end|>"], special_tokens=True)
    edited.chat_template = CHAT_TEMPLATE.replace("<|eot_id|>", "<|im_end|>")
    edited.save_pretrained(model)
    description = describe(str(model))
    processor = Processor(description, DataConfig(), DATE)
    end = edited.convert_tokens_to_ids("<|im_end|>")
    assert processor.as_trained(description).assets.stop_tokens()[-1] == end
    message = refusal(write(tmp_path / "a.jsonl", [chat("Q", "A")]), processor)
    assert f"the added token <|im_end|> has id {end}, and the model's output head" in message


def test_a_tokenizer_that_is_larger_than_the_head_is_refused(tiny):
    description = describe(str(tiny()))
    spec = replace(description.spec, text=replace(description.spec.text, vocab_size=200))
    with pytest.raises(UserError, match="has 256 tokens, and the model's output head only 200"):
        Processor(replace(description, spec=spec), DataConfig(), DATE)


def test_a_template_like_llama_guards_names_the_key_that_replaces_it(make_processor, tmp_path):
    judging = (
        "<|start_header_id|>user<|end_header_id|>\n\nIs this safe?\n{% for turn in messages %}"
        "{{ turn.role }}: {% for part in turn.content %}{{ part.text }}{% endfor %}\n{% endfor %}"
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>"
    )
    path = write(tmp_path / "a.jsonl", [chat("Q", "safe")])
    assert "Give another as data.chat_template" in refusal(path, make_processor(judging))
    assert len(load(path, make_processor(judging, chat_template="llama3"))) == 1
