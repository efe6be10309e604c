"""The numerics for other runtimes than today's transformers."""

import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from checkpoint.open import describe
from tests.checkpoint.weights import converted, edit_json
from tests.support.local_model import all_logits, load_model
from tests.support.oracle import encode, load_transformers, our_samples, read_rows
from tests.support.runs import run_command, write_dataset
from tiletune.models.mllama.runtimes import numerics_notice

OLD_TRANSFORMERS = Path(sys.prefix) / "transformers-4.54"
PROGRAM = """
import json, sys, pathlib, torch
sys.modules["kernels"] = sys.modules["peft"] = None  # those installed need a later hub client
import transformers
from PIL import Image
assert transformers.__version__.startswith("4.54")
folder, data, result = map(pathlib.Path, sys.argv[1:])
model = transformers.MllamaForConditionalGeneration.from_pretrained(folder)
processor = transformers.AutoProcessor.from_pretrained(folder)
logits = []
for row in map(json.loads, data.read_text().splitlines()):
    images = [Image.open(data.parent / name) for name in row["images"]]
    text = processor.apply_chat_template(row["messages"])
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    inputs = processor([images] if images else None, text, **options)
    logits.append(model(**inputs).logits[0].detach())
torch.save(logits, result)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Of whole tiles, since 4.54 scales with Pillow, and a pixel may then differ by a level."""
    path = write_dataset(tmp_path_factory.mktemp("data"), tile_size=42)
    for file in path.parent.glob("*.png"):
        rows, columns = map(int, file.stem.split("x"))
        Image.open(file).resize((42 * columns, 42 * rows)).save(file)
    return path


@pytest.fixture
def export(tiny, tmp_path):
    source = tiny(vision={"num_hidden_layers": 4, "intermediate_layers_indices": [1, 2]})
    return lambda numerics: converted(
        source, tmp_path / numerics, "hf", numerics=numerics, tile_size=42
    )


def our_logits(folder, data):
    return list(all_logits(load_model(folder), *our_samples(folder, data)))


def lower_the_taps(folder):
    edit_json(
        folder / "config.json",
        lambda config: config["vision_config"].update(intermediate_layers_indices=[0, 1]),
    )


@pytest.mark.skipif(not OLD_TRANSFORMERS.is_dir(), reason=".ci/run installs transformers 4.54")
def test_an_export_for_transformers_4_54_gives_its_logits_there(export, data, tmp_path):
    folder, result = export("transformers-4.54"), tmp_path / "logits.pt"
    command = [sys.executable, "-c", PROGRAM, folder, data, result]
    done = run_command(["env", f"PYTHONPATH={OLD_TRANSFORMERS}", *command])
    assert done.returncode == 0, done.stderr
    expected = torch.load(result)
    torch.testing.assert_close(our_logits(folder, data), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_following_the_export_notice_gives_one_function_here_and_in_transformers(export, data):
    folder = export("transformers-4.54")
    before = our_logits(folder, data)
    assert "indices to [0, 1]" in numerics_notice(describe(str(folder)).spec, "hf")
    lower_the_taps(folder)
    torch.testing.assert_close(our_logits(folder, data), before, atol=0, rtol=0)
    model, processor = load_transformers(folder)
    theirs = [model(**encode(processor, *row)).logits[0] for row in read_rows(data)]
    torch.testing.assert_close(before, theirs, atol=1e-5, rtol=0)


@torch.no_grad()
def test_sglangs_function_is_that_of_transformers_with_earlier_taps_and_no_mask(export, data):
    folder = export("sglang")
    ours = our_logits(folder, data)
    lower_the_taps(folder)
    model, processor = load_transformers(folder)
    for logits, row in zip(ours, read_rows(data), strict=True):
        inputs = encode(processor, *row)
        if "cross_attention_mask" in inputs:
            inputs["cross_attention_mask"].fill_(1)
        torch.testing.assert_close(logits, model(**inputs).logits[0], atol=1e-5, rtol=0)
