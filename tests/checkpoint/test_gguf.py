"""`convert --to gguf`, against what stock llama-server computes from it."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from gguf import GGUFReader
from PIL import Image

from benchmarks.llama_server import serving
from checkpoint.open import describe
from tests.support.idefics3 import VARIANTS, write_idefics3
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
from tests.support.receipts import asking, write_rows
from tests.support.runs import overrides, run_recipe, write_dataset
from tiletune.config.schema import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor

QUESTION = "Is 12 > 3,\n\nthen?"
# Wide, tall, enlarged and exactly one tile. In fp32, 179 * (24 / 179) is more than 24.
SIZES = ((301, 97), (53, 170), (19, 11), (24, 24), (179, 179))
MODELS = {
    "smolvlm": VARIANTS["smolvlm"],
    "docling": VARIANTS["docling"],
    "scaled rope": {key: value for key, value in VARIANTS["8b"].items() if key != "names"},
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=BUILDS)
def build(request, program):
    """A llama-server, and the numerics that follow it."""
    return program(BUILDS[request.param]), request.param


def first_token(server, image):
    """The length of the prompt, and the 20 likeliest tokens with their log-probabilities."""
    reply = server.ask(
        QUESTION, image, max_tokens=1, logprobs=True, top_logprobs=20, grammar='root ::= "a"'
    )
    [step] = reply["choices"][0]["logprobs"]["content"]
    return reply["usage"]["prompt_tokens"], likeliest(step)


def our_inputs(checkpoint, image):
    """The tokens and pixels that tiletune makes of the question, as transformers takes them."""
    row = {"messages": asking(QUESTION, int(bool(image))), "images": [str(image)] if image else []}
    row["messages"].append({"role": "assistant", "content": "a"})
    config = DataConfig(path=str(write_rows(checkpoint.parent / "row.jsonl", [row])))
    processor = Processor(describe(str(checkpoint)), config, "26 Jul 2024")
    conversation = open_dataset(config)[0]
    question = replace(conversation, turns=conversation.turns[:-1])
    sample = processor.load(processor.prepare_prompt(question))
    inputs = {"input_ids": torch.tensor([sample.tokens])}
    for tiled in sample.images:
        inputs["pixel_values"] = normalized(tiled, processor.normalization)[0][None]
    return inputs


def assert_served_as(served, model, inputs):
    length, found = served
    assert length == inputs["input_ids"].shape[1]
    assert_same_probabilities(found, model(**inputs).logits[0, -1])


@pytest.mark.parametrize(("model", "tiles"), [("smolvlm", 1), ("docling", 4), ("scaled rope", 9)])
def test_llama_cpp_lays_out_images_as_its_numerics_do(build, tmp_path, model, tiles):
    server_program, numerics = build
    source = write_idefics3(tmp_path / "source", **MODELS[model])
    geometry = ("--tile-size=24", f"--max-tiles={tiles}")
    convert(source, tmp_path / "hf", "--to=hf", *geometry, f"--numerics={numerics}")
    convert(tmp_path / "hf", tmp_path / "gguf", "--to=gguf")
    reference, _ = load_transformers(tmp_path / "hf")
    images = [write_photo(tmp_path / f"{w}x{h}.png", (w, h)) for w, h in SIZES]
    with serving(tmp_path / "gguf", *EXACT, program=server_program) as server:
        for image in (*images, None):
            inputs = our_inputs(tmp_path / "hf", image)
            assert_served_as(first_token(server, image), reference, inputs)
            assert not image or inputs["pixel_values"].shape[1] <= tiles + 1


def test_llama_cpp_gives_transformers_probabilities_for_whole_tiles(build, idefics3, tmp_path):
    for format in ("hf", "gguf"):
        flags = (f"--to={format}", "--tile-size=24", "--max-tiles=4")
        convert(idefics3("docling"), tmp_path / format, *flags)
    reference, processor = load_transformers(tmp_path / "hf")
    # Each runtime scales images in its own way, so neither is given one that scaling would change.
    image = Image.new("RGB", (48, 24), (0, 255, 255))
    image.save(tmp_path / "image.png")
    prompt = processor.apply_chat_template(asking(QUESTION), add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    with serving(tmp_path / "gguf", *EXACT, program=build[0]) as server:
        assert_served_as(first_token(server, tmp_path / "image.png"), reference, inputs)


def test_a_one_tile_export_cuts_no_photo_into_many_tiles(build, idefics3, tmp_path):
    convert(idefics3("smolvlm"), tmp_path / "gguf", "--to=gguf", "--max-tiles=1")
    sizes = GGUFReader(tmp_path / "gguf/mmproj.gguf").fields
    assert sizes["clip.vision.preproc_image_size"].contents() == 16  # 0 would mean no limit
    small, large = (write_photo(tmp_path / f"{w}.jpg", (w, w * 3 // 4)) for w in (16, 4032))
    with serving(tmp_path / "gguf", *EXACT, program=build[0]) as server:
        assert first_token(server, large)[0] == first_token(server, small)[0]


@pytest.mark.parametrize(
    ("numerics", "tiles", "differing"),
    [
        ("transformers", 1, {"llama.cpp f5e6915c2", "llama.cpp b9222"}),
        ("transformers", 4, {"llama.cpp b9222"}),
        ("llama.cpp", 1, {"transformers 5", "llama.cpp b9222"}),
        ("llama.cpp", 4, {"llama.cpp b9222"}),
        ("llama.cpp-b9222", 4, {"transformers 5", "llama.cpp f5e6915c2"}),
    ],
)
def test_convert_names_the_runtimes_with_another_layout(
    idefics3, tmp_path, capsys, numerics, tiles, differing
):
    flags = (f"--numerics={numerics}", f"--max-tiles={tiles}")
    convert(idefics3("smolvlm"), tmp_path / "hf", "--to=hf", *flags)
    # The flag records other numerics, but cannot change the layout that the model was trained in.
    convert(tmp_path / "hf", tmp_path / "gguf", "--to=gguf", "--numerics=llama.cpp")
    said = " ".join(capsys.readouterr().out.split())
    assert set(re.findall(r"warning: (\S+ \S+)", said)) == differing


def test_a_run_and_its_exports_remember_the_layout(ranks, idefics3, tmp_path):
    data, run = write_dataset(tmp_path), tmp_path / "run"
    keys = ("model.numerics=llama.cpp", "model.max_tiles=1", "lora.rank=2", "train.steps=1")
    ranks(1).run(run_recipe, overrides(idefics3("smolvlm"), data, run, *keys))
    for name in ("final", "adapter"):
        assert describe(str(run / name)).spec.numerics == "llama.cpp"
        assert "transformers 5 shows an image once" in (run / name / "README.md").read_text()
    convert(run, tmp_path / "back", "--to=hf", "--numerics=transformers")
    assert describe(str(tmp_path / "back")).spec.numerics == "transformers"


def test_q8_0_is_what_llama_quantize_writes_and_llama_cpp_serves_it(build, program, tmp_path):
    widths = {"hidden_size": 96, "intermediate_size": 64}
    source = write_idefics3(tmp_path / "source", widths=widths)
    for dtype in ("float32", "q8_0"):
        convert(source, tmp_path / dtype, "--to=gguf", f"--dtype={dtype}")
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "q8_0/model.gguf"
    command = [program("llama-quantize"), tmp_path / "float32/model.gguf", theirs, "q8_0", "1"]
    subprocess.run(command, check=True, capture_output=True)
    found, expected = (
        {t.name: (t.tensor_type.name, t.data.tobytes()) for t in GGUFReader(path).tensors}
        for path in (ours, theirs)
    )
    assert found == expected
    assert tensor_types(tmp_path / "q8_0/mmproj.gguf")["v.blk.0.attn_q.weight"] == "Q8_0"
    image, tokens = write_photo(tmp_path / "photo.png", (40, 30)), []
    for dtype in ("float32", "q8_0"):
        with serving(tmp_path / dtype, *EXACT, program=build[0]) as server:
            tokens.append(set(first_token(server, image)[1]))
    # Quantization reorders a random model's near ties. By chance, one or two of 20 would be shared.
    assert len(tokens[0] & tokens[1]) >= 15


def test_q8_0_leaves_rows_of_no_whole_blocks_alone_and_needs_gguf(idefics3, tmp_path, capsys):
    convert(idefics3("smolvlm"), tmp_path / "gguf", "--to=gguf", "--dtype=q8_0")
    types = tensor_types(tmp_path / "gguf/mmproj.gguf")
    # Their rows have 96 and 24 values.
    assert [types["mm.model.fc.weight"], types["v.blk.0.attn_q.weight"]] == ["Q8_0", "F32"]
    with pytest.raises(SystemExit, match="1"):
        convert(idefics3("smolvlm"), tmp_path / "hf", "--to=hf", "--dtype=q8_0")
    assert "Only GGUF holds q8_0" in capsys.readouterr().err


def test_two_ranks_write_the_same_files_and_matrices_take_the_dtype(ranks, idefics3, tmp_path):
    flags = ("--to=gguf", "--tile-size=24", "--dtype=bfloat16")
    convert(idefics3("smolvlm"), tmp_path / "one", "--to=gguf")
    convert(idefics3("smolvlm"), tmp_path / "one", *flags, "--overwrite")
    ranks(2).run(convert, idefics3("smolvlm"), tmp_path / "two", *flags)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    types = tensor_types(tmp_path / "one/mmproj.gguf")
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
