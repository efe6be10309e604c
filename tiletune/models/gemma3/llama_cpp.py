"""How llama.cpp prepares an image for Gemma 3, and how that differs from transformers."""

from PIL import Image
from torch import Tensor

from checkpoint.source import Format
from tiletune.data.sample import Canvas
from tiletune.models.common import llama_cpp
from tiletune.models.gemma3.config import Gemma3Spec

IMAGE_LAYOUTS: llama_cpp.ImageLayouts = {
    "transformers": "stretches an image to a square",
    "llama.cpp": "pads an image to a square, and scales it with antialiasing",
    llama_cpp.B9222: "pads an image to a square, and scales it without antialiasing",
}
_DEFAULT_UBATCH_SIZE = 512


def tile(pixels: Tensor, canvas: Canvas, spec: Gemma3Spec) -> Tensor:
    if spec.numerics == llama_cpp.B9222:
        fitted = llama_cpp.b9222_bilinear(pixels, canvas.width, canvas.height)
    else:
        fitted = llama_cpp.antialiased(
            pixels, canvas.width, canvas.height, Image.Resampling.BILINEAR
        )
    return llama_cpp.centred_on_black(fitted, canvas, spec.vision.tile_size)


def notices(spec: Gemma3Spec, format: Format) -> list[str]:
    found = llama_cpp.layout_notices(IMAGE_LAYOUTS, spec.numerics, format)
    if format == "gguf" and (tokens := spec.vision.text_tokens_per_tile) > _DEFAULT_UBATCH_SIZE:
        found.append(
            f"An image's {tokens} tokens all attend to each other, so they must fit in one batch. "
            f"Give llama-server -b {tokens} -ub {tokens}, or it aborts on the first image."
        )
    return found
