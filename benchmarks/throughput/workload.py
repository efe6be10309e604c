"""A model with the 11B's proportions or the released SmolVLM, and datasets for them."""

import json
from collections.abc import Iterable
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import torch
from PIL import Image

from checkpoint.assets.bundle import Assets
from checkpoint.convert import convert
from checkpoint.open import open_source
from checkpoint.source import Description, Format
from checkpoint.spec import RopeScaling
from tiletune.distributed.shards import Slices, shape_of
from tiletune.models.mllama.assets import completed_assets
from tiletune.models.mllama.config import MllamaSpec, MllamaText
from tiletune.models.mllama.native.common import RELEASED_VISION
from tiletune.models.registry import tensor_shapes

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The images' rows x columns of tiles, and the questions about each.
MIXES = {
    "1 tile": ([(1, 1)], 1),
    "4 tiles": ([(2, 2)], 1),
    "mixed": ([(1, 1), (1, 2), (2, 2)], 1),
    "4 questions": ([(2, 2)], 4),
}
QUESTION = "Look closely at this picture, and tell me in a sentence or two what you can see in it."
ANSWERS = {
    "short": "A dog on a skateboard.",
    "long": "A small dog stands on a skateboard in the middle of a quiet street. It looks straight "
    "at the camera, and there are parked cars and a green door behind it.",
}
Asked = tuple[Image.Image, str]
_META = files("llama_models")
TOKENIZER = str(_META / "llama3" / "tokenizer.model")


def scaled_spec(scale: int) -> MllamaSpec:
    """Widths and tokens per tile over `scale`, depth over at most 4. Heads keep their width."""
    shallower = min(scale, 4)
    layers = 40 // shallower
    text = MllamaText(
        vocab_size=128256,
        hidden_size=4096 // scale,
        intermediate_size=14336 // scale,
        heads=32 // scale,
        kv_heads=8 // scale,
        layers=layers,
        cross_layers=tuple(range(3, layers, 5)),
        norm_eps=1e-5,
        rope_theta=500000.0,
        rope_scaling=RopeScaling(),
        max_positions=131072,
    )
    vision = replace(
        RELEASED_VISION,
        hidden_size=1280 // scale,
        intermediate_size=5120 // scale,
        heads=16 // scale,
        layers=32 // shallower,
        global_layers=8 // shallower,
        taps=tuple(tap // shallower for tap in RELEASED_VISION.taps),
        tile_size=14 * round(40 / scale**0.5),
        all_cells_known=False,
    )
    return MllamaSpec(text, vision, image_token_id=128256, numerics="transformers")


class _RandomWeights:
    def __init__(self, description: Description, dtype: torch.dtype) -> None:
        self.description = description
        self.dtypes = dict.fromkeys(tensor_shapes(description.spec), dtype)

    def read(self, name: str, box: Slices) -> torch.Tensor:
        shape = shape_of(box)
        if len(shape) == 1:
            return torch.full(shape, 0.5)
        device = "cuda" if torch.cuda.is_available() else "cpu"  # a core takes minutes for the 11B
        return torch.randn(shape, device=device).mul_(0.02).to(self.dtypes[name]).cpu()


def write_model(folder: Path, scale: int, dtype: torch.dtype, formats: Iterable[Format]) -> None:
    """The same random weights in each of folder/FORMAT."""
    spec, origin = scaled_spec(scale), folder / "random"
    assets = completed_assets(
        Assets(origin, {"tokenizer.model": Path(TOKENIZER).read_bytes()}), spec
    )
    source = _RandomWeights(Description(origin, "hf", spec, assets), dtype)
    for format in formats:
        torch.manual_seed(0)
        convert(source, folder / format, format)
    torch.cuda.empty_cache()  # other processes are about to use the GPU


def write_smolvlm(folder: Path, tile_size: int, dtype: torch.dtype) -> None:
    """In folder/hf, with 2 x 2 tiles and the whole view."""
    convert(
        open_source(SMOLVLM), folder / "hf", "hf", tile_size=tile_size, max_tiles=4, dtype=dtype
    )


def write_data(folder: Path, mix: str, rows: int, tile_size: int, answer: str) -> Path:
    """At least so many rows. No two images are the same, and nor are one image's questions."""
    photo, (layouts, questions) = Image.open(str(_META / "resources" / "dog.jpg")), MIXES[mix]
    lines: list[str] = []
    for image in range(-(-rows // questions)):
        height, width = layouts[image % len(layouts)]
        name = f"{height}x{width}-{image}.jpg"
        photo.rotate(image / 2).resize((width * tile_size, height * tile_size)).save(folder / name)
        asked = (f"{number}. {QUESTION}" for number in range(questions))  # all of one length
        lines += (
            json.dumps({"image": name, "question": q, "answer": answer}) + "\n" for q in asked
        )
    path = folder / f"{mix}, {rows} rows.jsonl"
    path.write_text("".join(lines))
    return path


def rows_of(path: Path) -> list[Asked]:
    rows = map(json.loads, path.read_text().splitlines())
    return [(Image.open(path.parent / r["image"]).convert("RGB"), r["question"]) for r in rows]
