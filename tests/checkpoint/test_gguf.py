"""`convert --to gguf`, against what stock llama-server computes from it."""

import json
import shutil

import pytest
import torch
from gguf import GGUFReader
from PIL import Image

from benchmarks.llama_server import serving
from tests.support.idefics3 import VARIANTS, write_idefics3
from tests.support.oracle import load_transformers
from tests.support.receipts import asking
from tests.support.tiny import PHOTOS
from tiletune.cli import main

QUESTION = "Is 12 > 3,\n\nthen?"
EXACT = ("-t", "1", "-c", "512", "-np", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32")
MODELS = {
    "smolvlm": VARIANTS["smolvlm"],
    "docling": VARIANTS["docling"],
    "scaled rope": {key: value for key, value in VARIANTS["8b"].items() if key != "names"},
}


def convert(*arguments):
    main(["convert", *map(str, arguments)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("model", "tiles"), [("smolvlm", 1), ("docling", 4), ("scaled rope", 1)])
def test_llama_cpp_gives_a_resized_model_transformers_probabilities(
    program, tmp_path, model, tiles
):
    program("llama-server")
    source = write_idefics3(tmp_path / "source", **MODELS[model])
    for format in ("hf", "gguf"):
        convert(
            source, tmp_path / format, f"--to={format}", "--tile-size=24", f"--max-tiles={tiles}"
        )
    reference, processor = load_transformers(tmp_path / "hf")
    # Each runtime scales images in its own way, so neither is given one that scaling would change.
    photo = Image.open(PHOTOS[0]).resize((24, 24))
    image = photo if tiles == 1 else Image.new("RGB", (48, 24), (0, 255, 255))
    image.save(tmp_path / "image.png")
    with serving(tmp_path / "gguf", *EXACT, "--no-warmup") as server:
        replies = [
            server.ask(
                QUESTION, path, max_tokens=1, logprobs=True, top_logprobs=20, grammar='root ::= "a"'
            )
            for path in (tmp_path / "image.png", None)
        ]
    for reply, images in zip(replies, ([image], []), strict=True):
        prompt = processor.apply_chat_template(
            asking(QUESTION, len(images)), add_generation_prompt=True
        )
        if tiles == 1:  # llama.cpp writes this before the whole view even where no tile precedes it
            prompt = prompt.replace("<image>", "\n\n<image>")
        size = {"size": {"longest_edge": 24}} if tiles == 1 else {}
        inputs = processor(text=prompt, images=images or None, return_tensors="pt", **size)
        expected = reference(**inputs).logits[0, -1].log_softmax(0)
        assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
        found = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        assert found[0]["id"] == expected.argmax()
        torch.testing.assert_close(
            torch.tensor([token["logprob"] for token in found]),
            expected[[token["id"] for token in found]],
            atol=3e-3,  # llama.cpp looks GELU up in a table of fp16
            rtol=0,
        )


def test_two_ranks_write_the_same_files_and_matrices_take_the_dtype(ranks, idefics3, tmp_path):
    flags = ("--to=gguf", "--tile-size=24", "--dtype=bfloat16")
    convert(idefics3("smolvlm"), tmp_path / "one", "--to=gguf")
    convert(idefics3("smolvlm"), tmp_path / "one", *flags, "--overwrite")
    ranks(2).run(convert, idefics3("smolvlm"), tmp_path / "two", *flags)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    types = {t.name: t.tensor_type.name for t in GGUFReader(tmp_path / "one/mmproj.gguf").tensors}
    names = ("mm.model.fc.weight", "v.position_embd.weight", "v.post_ln.bias")
    assert [types[name] for name in names] == ["BF16", "F32", "F32"]


def test_what_llama_cpp_would_get_wrong_is_refused(tiny, idefics3, tmp_path, capsys):
    lowered = shutil.copytree(idefics3("smolvlm"), tmp_path / "lowered")
    tokenizer = json.loads((lowered / "tokenizer.json").read_text())
    (lowered / "tokenizer.json").write_text(
        json.dumps(tokenizer | {"normalizer": {"type": "Lowercase"}})
    )
    for source, named in (
        (tiny(), "The gguf format cannot hold"),
        (lowered, "splits text in a way"),
        (idefics3("8b"), "has no token <global-img>"),
    ):
        with pytest.raises(SystemExit, match="1"):
            convert(source, tmp_path / "out", "--to=gguf")
        assert named in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
