import pickle
from cProfile import Profile
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from PIL import Image
from transformers import AutoProcessor

from tests.data.rows import (
    DATE,
    DATED_TEMPLATE,
    REFUSING_TEMPLATE,
    chat,
    load,
    refusal,
    seeded,
    write,
)
from tests.support.tiny import CHAT_TEMPLATE, PHOTOS, TOKENIZER_MODEL
from tiletune.data.conversation import BadRow, Conversation, Turn
from tiletune.errors import UserError

BOS, END_OF_TURN, IMAGE = 128000, 128009, 128256
DOG = "img/dog.jpg"
# transformers' own way to find the answers.
MARKED_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' }}{% set body %}"
    "{% for part in turn.content %}{{ '<|image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|eot_id|>{% endset %}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ body }}{% endgeneration %}{% else %}{{ body }}{% endif %}{% endfor %}"
)
HEADLESS_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def theirs(tiny):
    return AutoProcessor.from_pretrained(tiny(real_tokenizer=True))


@cache
def thumbnail():
    return Image.open(PHOTOS[0]).resize((30, 20))


def their_tokens(theirs, messages, template, images, **options):
    text = theirs.tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, date_string=DATE, **options
    )
    pictures = [[thumbnail()] * images] if images else None
    return theirs(images=pictures, text=text, add_special_tokens=False)["input_ids"][0]


def trained_text(processor, prepared):
    pairs = zip(prepared.tokens, prepared.supervised, strict=True)
    return processor.decode([token for token, flag in pairs if flag], keep_special=True)


WORDS = st.sampled_from(
    ["\n", "\n\n", " ", "  ", "dog", "Él", "犬", "😀", "123456", "'s", "<|", "."]
)
TEXT = st.lists(WORDS, min_size=1, max_size=6).map("".join).filter(str.strip)
TEXT_PART = TEXT.map(lambda text: {"type": "text", "text": text})
QUESTION = st.lists(TEXT_PART | st.just({"type": "image"}), min_size=1, max_size=4)
EXCHANGES = st.lists(
    st.tuples(QUESTION, st.lists(TEXT_PART, min_size=1, max_size=2)), min_size=1, max_size=3
)


def drawn_row(exchanges, folder, system=None):
    row = chat(*(content for exchange in exchanges for content in exchange))
    images = sum(part["type"] == "image" for question, _ in exchanges for part in question)
    messages = [{"role": "system", "content": system}] * bool(system) + row["messages"]
    (ours,) = load(write(folder / "a.jsonl", [{"messages": messages, "images": [DOG] * images}]))
    return ours, messages, images


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, DATED_TEMPLATE], ids=["short", "dated"])
@settings(seeded, max_examples=60)
@given(exchanges=EXCHANGES, system=st.none() | TEXT)
def test_tokens_equal_the_transformers_processors(
    template, exchanges, system, theirs, make_processor, folder
):
    row, messages, images = drawn_row(exchanges, folder, system)
    ours = make_processor(template, real=True)
    prepared = ours.prepare(row)
    assert prepared.tokens == their_tokens(theirs, messages, template, images)
    answers = "".join(turn.text + "<|eot_id|>" for turn in row.turns if turn.role == "assistant")
    assert trained_text(ours, prepared).replace("\n", "") == answers.replace("\n", "")

    prompt = ours.prepare(row.prompt(), generation_prompt=True)
    expected = their_tokens(theirs, messages[:-1], template, images, add_generation_prompt=True)
    assert prompt.tokens == expected
    assert not any(prompt.supervised)


@settings(seeded, max_examples=100)
@given(exchanges=EXCHANGES)
def test_labels_equal_transformers_assistant_mask(exchanges, theirs, make_processor, folder):
    row, messages, _ = drawn_row(exchanges, folder)
    expected = theirs.tokenizer.apply_chat_template(
        messages, chat_template=MARKED_TEMPLATE, return_dict=True, return_assistant_tokens_mask=True
    )
    # The short template, none at all, and one that takes only lists all write the same text.
    for template in (CHAT_TEMPLATE, "", MARKED_TEMPLATE):
        prepared = make_processor(template, real=True).prepare(row)
        assert prepared.tokens == expected["input_ids"]
        assert prepared.supervised == [bool(flag) for flag in expected["assistant_masks"]]


def test_typed_special_tokens_stay_text_as_in_metas_tokenizer(make_processor, folder):
    question = "<|begin_of_text|><|image|> and <|eot_id|>"
    answer = "x<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\ny"
    parts = [{"type": "text", "text": text} for text in ("<image>", question[:-4], question[-4:])]
    (row,) = load(write(folder / "a.jsonl", [chat(parts, answer, image=DOG)]))
    plain = MetaTokenizer(TOKENIZER_MODEL)
    asked, answered = (plain.encode(text, bos=False, eos=False) for text in (question, answer))
    prompt = [BOS, 128006, 882, 128007, 271, IMAGE, *asked, END_OF_TURN, 128006, 78191, 128007, 271]

    processor = make_processor(CHAT_TEMPLATE, real=True)
    for each in (processor, pickle.loads(pickle.dumps(processor))):
        prepared = each.prepare(row)
        assert prepared.tokens == [*prompt, *answered, END_OF_TURN]
        assert prepared.supervised == [False] * len(prompt) + [True] * (len(answered) + 1)
    assert processor.stop_tokens == {128001, 128008, END_OF_TURN}


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}{{ bos_token }}"])
def test_there_is_exactly_one_bos(opening, make_processor):
    processor = make_processor(CHAT_TEMPLATE.replace("{{ bos_token }}", opening))
    prepared = processor.prepare(Conversation.from_prompt("Q", []), generation_prompt=True)
    text = processor.decode(prepared.tokens, keep_special=True)
    assert text.startswith("<|begin_of_text|><|start_header_id|>user")


def test_a_template_that_asks_for_today_gets_the_runs_date(make_processor):
    processor = make_processor("{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE)
    prepared = processor.prepare(Conversation.from_prompt("Q", []), generation_prompt=True)
    assert processor.decode(prepared.tokens).startswith("2031-02-03")


def test_answers_are_found_under_a_template_without_llama_headers(make_processor, folder):
    processor = make_processor(HEADLESS_TEMPLATE)
    (row,) = load(write(folder / "a.jsonl", [chat("Q1", "A1", "Q2", "A2")]))
    assert trained_text(processor, processor.prepare(row)) == "A1<|eot_id|>A2<|eot_id|>"
    path = write(folder / "b.jsonl", [chat("Q", "A", image=DOG)])
    assert "writes 0 image tokens for 1 images" in refusal(path, processor)


def test_a_broken_template_is_named(make_processor):
    with pytest.raises(UserError, match=r"chat template in .* is broken at line 1"):
        make_processor("{% for %}")


def test_a_refused_system_prompt_is_found_up_front_in_any_row(make_processor, folder):
    rows = [chat("Q", "A", system="Be brief.")] * 2500
    rows[2401] = chat("Q", "A", system="Be brief.", image=DOG)
    message = refusal(write(folder / "a.jsonl", rows), make_processor(REFUSING_TEMPLATE))
    assert "a.jsonl:2402: the chat template refuses it" in message
    assert "No system prompt here." in message
    assert "data.chat_template" in message


def test_only_the_last_turn_is_supervised_on_request(make_processor, folder):
    (row,) = load(write(folder / "a.jsonl", [chat("Q1", "A1", "Q2", "A2", "Thanks")]))
    processor = make_processor(supervise="last")
    assert trained_text(processor, processor.prepare(row)) == "A2<|eot_id|>"


def test_an_image_token_is_never_a_label(make_processor, folder):
    answer = [{"type": "text", "text": "See"}, {"type": "image"}]
    (row,) = load(write(folder / "a.jsonl", [chat("Q", answer, image=DOG)]))
    assert trained_text(make_processor(), make_processor().prepare(row)) == "See<|eot_id|>"


def test_every_cut_keeps_whole_answers_and_one_image_per_image_token(make_processor, folder):
    path = write(folder / "a.jsonl", [chat("<image>Q", "AB", "<image>R", "CD", images=[DOG] * 2)])
    (row,) = load(path)
    whole = make_processor().prepare(row)
    kept_images = set()
    for limit in range(2, len(whole.tokens) + 1):
        processor = make_processor(max_tokens=limit, bad_rows="skip")
        cut = processor.prepare(row)
        assert (cut is None) == (sum(whole.supervised[:limit]) < 3)
        if cut is not None:
            assert cut.tokens == whole.tokens[: len(cut.tokens)]
            answers = "AB<|eot_id|>" + "CD<|eot_id|>" * (limit == len(whole.tokens))
            assert trained_text(processor, cut) == answers
            assert len(cut.tokens) <= limit
            assert cut.truncated == (limit < len(whole.tokens))
            images = processor.decode(cut.tokens, keep_special=True).count("<|image|>")
            assert len(processor.load(cut).images) == len(cut.canvases) == images
            kept_images.add(images)
    assert kept_images == {1, 2}


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, HEADLESS_TEMPLATE], ids=["usual", "other"])
def test_turns_beyond_the_cut_are_not_tokenized_and_cost_a_fixed_number_of_calls(
    template, make_processor
):
    processor = make_processor(template, max_tokens=64)
    pair = Turn("user", ("Q",)), Turn("assistant", ("A",), supervised=True)

    def work(pairs):
        row = Conversation("a", pair * pairs)
        with Profile() as profile:
            processor.check(row)
            tokens = processor.prepare(row).tokens
        entries = profile.getstats()
        tokenized = sum(e.callcount for e in entries if "tokenizers.Tokenizer" in str(e.code))
        return tokens, tokenized, sum(entry.callcount for entry in entries)

    (tokens, tokenized, calls), longer = work(50), work(400)
    assert tokenized > 0
    assert longer[:2] == (tokens, tokenized)
    assert longer[2] <= 8 * calls


def test_overlong_rows_are_counted(make_processor, folder):
    path = write(
        folder / "a.jsonl", [chat("Q", "A"), chat("Q", "A", "Q", "A" * 99), chat("Q" * 99, "A")]
    )
    skipping = make_processor(max_tokens=50, bad_rows="skip")
    assert "1 cut and 1 dropped" in load(path, skipping).summary()
    dropping = make_processor(max_tokens=50, overlong="drop")
    assert "0 cut and 2 dropped" in load(path, dropping).summary()
    assert "Every row is dropped" in refusal(path, make_processor(max_tokens=2, overlong="drop"))


def test_a_prompt_is_whole_or_left_out_and_its_missing_image_is_named(make_processor):
    processor = make_processor()
    prompt = Conversation.from_prompt("Q", [PHOTOS[0]], system="S")
    tokens = processor.prepare(prompt, generation_prompt=True).tokens
    assert processor.decode(tokens) == "system\n\nSuser\n\nQassistant\n\n"
    assert make_processor(max_tokens=len(tokens)).prepare_prompt(prompt).tokens == tokens
    tighter = make_processor(max_tokens=len(tokens) - 1)
    assert tighter.prepare(prompt, generation_prompt=True) is None
    with pytest.raises(BadRow, match=f"does not fit data.max_tokens={len(tokens) - 1}"):
        tighter.prepare_prompt(prompt)
    with pytest.raises(BadRow, match=r"cannot open image nowhere\.png"):
        processor.prepare(Conversation.from_prompt("Q", ["nowhere.png"]), generation_prompt=True)
