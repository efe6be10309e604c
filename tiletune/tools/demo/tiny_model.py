"""A randomly initialized Mllama, small enough to train on two cores."""

import base64
from pathlib import Path
from typing import Any

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import SPECIAL_TOKENS
from checkpoint.export import save_checkpoint
from checkpoint.source import Description
from tiletune.models.mllama.assets import completed_assets
from tiletune.models.mllama.config import MllamaSpec, MllamaText, MllamaVision
from tiletune.models.registry import POSITION_TABLES, tensor_shapes

_WORDS = ("user", "assistant", "Digit", "\n\n")


def write_tiny_model(folder: Path, tile_size: int, words: tuple[str, ...]) -> None:
    """Collective. Its tokenizer has the 256 bytes, `words` and Llama 3's special tokens."""
    pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in _WORDS + words]
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(p), rank) for rank, p in enumerate(pieces))
    vocab_size = len(pieces) + len(SPECIAL_TOKENS) - 1
    sizes: dict[str, Any] = dict(hidden_size=48, intermediate_size=96, heads=4, norm_eps=1e-5)  # noqa: C408
    rope: dict[str, Any] = {"rope_theta": 500000.0, "rope_scaling": None, "max_positions": 1024}
    tiles: dict[str, Any] = {"patch_size": 14, "tile_size": tile_size, "max_tiles": 1}
    text = MllamaText(
        vocab_size=vocab_size, kv_heads=2, layers=2, cross_layers=(1,), **sizes, **rope
    )
    vision = MllamaVision(layers=1, global_layers=1, taps=(0,), **sizes, **tiles)
    spec = MllamaSpec(text, vision, image_token_id=vocab_size, numerics="transformers")
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: _initial(name, shape, generator) for name, shape in tensor_shapes(spec).items()
    }
    assets = completed_assets(Assets(folder, {"tokenizer.model": ranks}), spec)
    dtypes = dict.fromkeys(tensors, torch.float32)
    save_checkpoint(tensors, Description(folder, "hf", spec, assets), dtypes, folder, "hf")


def _initial(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    if shape == (1,):  # a closed gate would hide the image
        return torch.full(shape, 0.5)
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith(("bias", "embedding")) else torch.ones(shape)
    values = torch.randn(shape, generator=generator)
    return values * (0.5 if name in POSITION_TABLES else 0.5 * values[0].numel() ** -0.5)
