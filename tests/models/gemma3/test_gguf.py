"""Gemma 3's GGUF export, against what stock llama-server computes from it."""

import base64
import json
import re
import shutil

import pytest
import torch
import transformers
from PIL import Image

from benchmarks.llama_server import serving
from checkpoint.open import describe
from tests.support.comparing import our_samples, their_inputs
from tests.support.llama_cpp import (
    BUILDS,
    EXACT,
    assert_same_probabilities,
    convert,
    likeliest,
    tensor_types,
    write_photo,
)
from tests.support.oracle import load_transformers, normalized
from tests.support.receipts import write_rows
from tests.support.runs import IMAGE, chat, overrides, run_recipe, text, write_dataset

# Wide, tall, enlarged, exactly one tile, and a strip that shrinks to one line of pixels.
SIZES = ((301, 97), (53, 170), (19, 11), (56, 56), (400, 3))
PHOTOS = [f"{width}x{height}.png" for width, height in SIZES]
TEXT_ALONE = chat("Is 12 > 3,\n\nthen?  It goes on for longer than the window. 7 €", "a")
ROWS = [
    *(chat([IMAGE, text("What is it?")], "a", images=[name]) for name in PHOTOS),
    chat([text("Look: "), IMAGE, IMAGE, text(" Same?")], "a", images=PHOTOS[:2]),
    chat([IMAGE], "A dog.", [text("And this"), IMAGE], "a", images=PHOTOS[1:3]),
    TEXT_ALONE,
]
ROWS.append(ROWS[0] | {"messages": [{"role": "system", "content": "Be it."}, *ROWS[0]["messages"]]})
# Longer runs of spaces come first, as in the release. "x" + "y" has a lower rank than "y" + "z".
MERGES = (("▁▁", "▁"), ("▁", "▁▁"), ("▁", "▁"), ("д", "а"), ("猫", "犬"), ("y", "z"), ("x", "y"))  # noqa: RUF001


@pytest.fixture(params=BUILDS)
def numerics(request):
    return request.param


@pytest.fixture
def serve(numerics, program):
    return lambda folder, *flags: serving(folder, *EXACT, *flags, program=program(BUILDS[numerics]))


def edited(source, folder, file, edit):
    path = shutil.copytree(source, folder) / file
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    return folder


def with_layer_types(source, folder, *sliding):
    kinds = ["sliding_attention" if each else "full_attention" for each in sliding]
    return edited(
        source, folder, "config.json", lambda c: c["text_config"].update(layer_types=kinds)
    )


def served_reply(server, row, folder):
    """The prompt's length, and four tokens. A random model's own choice may be no valid UTF-8."""
    files = (base64.b64encode((folder / name).read_bytes()).decode() for name in row["images"])

    def part(given):
        if given != IMAGE:
            return given
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{next(files)}"}}

    messages = [
        turn
        if isinstance(turn["content"], str)
        else turn | {"content": [*map(part, turn["content"])]}
        for turn in row["messages"][:-1]
    ]
    settings = {"max_tokens": 4, "grammar": "root ::= [a-z]{30}", "cache_prompt": False}
    settings |= {"logprobs": True, "top_logprobs": 20}
    reply = server.request("v1/chat/completions", {"messages": messages} | settings)
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]["content"]


@torch.no_grad()
def assert_served_as_trained(server, checkpoint, rows):
    """The oracle is transformers, on its own tokens and tiletune's pixels."""
    folder = checkpoint.parent
    for name, size in zip(PHOTOS, SIZES, strict=True):
        write_photo(folder / name, size)
    model, theirs = load_transformers(checkpoint)
    processor, samples = our_samples(checkpoint, write_rows(folder / "rows.jsonl", rows), True)
    for row, sample in zip(rows, samples, strict=True):
        blanks = [Image.new("RGB", (8, 8))] * len(row["images"])
        prompt = their_inputs(theirs, row["messages"][:-1], blanks, True)["input_ids"][0].tolist()
        length, steps = served_reply(server, row, folder)
        assert (length, len(steps), sample.tokens) == (len(prompt), 4, prompt)
        ids = torch.tensor([prompt + [step["id"] for step in steps]])
        pixels = [normalized(image, processor.normalization)[0] for image in sample.images]
        logits = model(
            input_ids=ids,
            token_type_ids=(ids == model.config.image_token_id).long(),
            pixel_values=torch.cat(pixels) if pixels else None,
        ).logits[0]
        for step, expected in zip(steps, logits[length - 1 : -1], strict=True):
            assert_same_probabilities(likeliest(step), expected)


def export(source, folder, numerics, *flags):
    convert(source, folder / "hf", "--to=hf", f"--numerics={numerics}", *flags)
    convert(folder / "hf", folder / "gguf", "--to=gguf")
    return folder / "hf", folder / "gguf"


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ({}, ()),
        ({"tied": False, "window": 1024}, ("--tile-size=84",)),
        ({}, ("--scale-factor=1",)),  # an image that is longer than the window
        ({}, ("--tile-size=84", "--scale-factor=3")),
    ],
)
def test_llama_cpp_computes_what_training_does(gemma3, serve, numerics, tmp_path, kind, flags):
    checkpoint, files = export(gemma3(**kind), tmp_path, numerics, *flags)
    with serve(files) as server:
        assert_served_as_trained(server, checkpoint, ROWS)


def test_62_layers_keep_their_attention_scale(gemma3, serve, numerics, tmp_path):
    """llama.cpp takes them for the 27B, and derives its scale from other sizes."""
    checkpoint, files = export(gemma3(layers=62), tmp_path, numerics)
    with serve(files) as server:
        assert_served_as_trained(server, checkpoint, [TEXT_ALONE])


def test_a_model_may_have_no_sliding_window(gemma3, serve, numerics, tmp_path):
    source = with_layer_types(gemma3(), tmp_path / "source", False, False, False)
    checkpoint, files = export(source, tmp_path, numerics)
    with serve(files) as server:
        assert_served_as_trained(server, checkpoint, [ROWS[0], TEXT_ALONE])


def test_a_large_image_runs_with_the_flags_that_convert_names(
    gemma3, serve, numerics, tmp_path, capsys
):
    checkpoint, files = export(gemma3(), tmp_path, numerics, "--tile-size=322", "--scale-factor=1")
    said = " ".join(capsys.readouterr().out.split())
    [flags] = re.findall(r"-b \d+ -ub \d+", said)
    with serve(files, "-c", "1024", *flags.split()) as server:
        assert_served_as_trained(server, checkpoint, ROWS[:1])


def test_llama_cpp_tokenizes_as_transformers_does(gemma3, serve, tmp_path):
    convert(source := gemma3(more_merges=MERGES), tmp_path / "gguf", "--to=gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts = ["a user on it", " a", "xyz", "да, 猫犬 犬 é 🙂\t", "<0x41>", "<start_of_turn>user\n a"]
    texts += [f"a{space * count}on" for space in " \n" for count in range(1, 13)]
    texts += ["<start_of_image><image_soft_token><end_of_image> <end_of_turn>"]
    with serve(tmp_path / "gguf") as server:
        for words in texts:
            ids = server.request("tokenize", {"content": words, "add_special": True})["tokens"]
            assert ids == tokenizer.encode(words)
            assert server.request("detokenize", {"tokens": ids[1:]})["content"] == words
        bias = {tokenizer.convert_tokens_to_ids("<end_of_turn>"): 100}
        [reply] = server.ask("?", None, max_tokens=3, logit_bias=bias)["choices"]
    assert (reply["finish_reason"], reply["message"]["content"]) == ("stop", "")


@pytest.mark.parametrize(("dtype", "stored"), [("q8_0", "Q8_0"), ("bfloat16", "BF16")])
def test_llama_cpp_serves_smaller_dtypes(gemma3, serve, tmp_path, dtype, stored):
    write_photo(tmp_path / PHOTOS[0], SIZES[0])
    tokens = []
    for each in ("float32", dtype):
        convert(gemma3(), tmp_path / each, "--to=gguf", f"--dtype={each}")
        with serve(tmp_path / each) as server:
            tokens.append(set(likeliest(served_reply(server, ROWS[0], tmp_path)[1][0])))
    # Rounding reorders a random model's near ties. By chance, one or two of 20 would be shared.
    assert len(tokens[0] & tokens[1]) >= 15
    types = tensor_types(tmp_path / dtype / "model.gguf")
    types |= tensor_types(tmp_path / dtype / "mmproj.gguf")
    names = ("token_embd", "v.blk.0.ffn_up", "blk.0.attn_norm", "mm.input_projection")
    assert [types[f"{name}.weight"] for name in names] == [stored, stored, "F32", "F32"]


@pytest.mark.parametrize(
    ("trained", "differing"),
    [
        ("transformers", ["llama.cpp f5e6915c2", "llama.cpp b9222"]),
        ("llama.cpp", ["transformers 5", "llama.cpp b9222"]),
        ("llama.cpp-b9222", ["transformers 5", "llama.cpp f5e6915c2"]),
    ],
)
def test_convert_names_the_runtimes_that_differ(gemma3, tmp_path, capsys, trained, differing):
    export(gemma3(), tmp_path, trained)
    said = " ".join(capsys.readouterr().out.split())
    assert re.findall(r"warning: (\S+ \S+)", said) == differing


def test_a_run_and_its_model_card_remember_the_numerics(ranks, gemma3, tmp_path):
    data, run = write_dataset(tmp_path), tmp_path / "run"
    keys = ("model.numerics=llama.cpp", "lora.rank=2", "train.steps=1")
    ranks(1).run(run_recipe, overrides(gemma3(), data, run, *keys))
    for name in ("final", "adapter"):
        assert describe(str(run / name)).spec.numerics == "llama.cpp"
        card = (run / name / "README.md").read_text()
        assert "transformers 5 stretches an image" in card
        assert re.search(r"image fit *\| *pad", card)


def test_what_llama_cpp_would_get_wrong_is_refused(gemma3, tmp_path, capsys):
    def tokenizer(name, edit):
        return edited(gemma3(), tmp_path / name, "tokenizer.json", edit)

    config = transformers.Gemma3Config.from_pretrained(gemma3())
    config.vision_config.intermediate_size = config.vision_config.hidden_size
    square = shutil.copytree(gemma3(), tmp_path / "square")
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(square)
    for source, named in (
        (square, "would swap the two layers"),
        (with_layer_types(gemma3(), tmp_path / "first", False, True, True), "layer_types"),
        (with_layer_types(gemma3(), tmp_path / "none", True, True, True), "layer_types"),
        (tokenizer("merge", lambda t: t["model"]["merges"].pop()), "splits text in a way"),
        (tokenizer("bytes", lambda t: t["model"].update(byte_fallback=False)), "splits text"),
    ):
        with pytest.raises(SystemExit, match="1"):
            convert(source, tmp_path / "out", "--to=gguf")
        assert named in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
