"""Idefics3 as the two GGUF files that llama.cpp serves."""

from collections.abc import Collection

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.gguf.layout import DECODER_FILE, ENCODER_FILE, Layout, Stored, llama_layout
from checkpoint.formats.gguf.siglip import siglip_layout
from checkpoint.formats.gguf.tokenizer import ChatTokens
from tiletune.data.images import pixel_statistics
from tiletune.models.idefics3.config import Idefics3Spec
from tiletune.models.idefics3.llama_cpp import longest_edge

# llama.cpp looks each up as one token. The last is two newlines, as the vocabulary spells them.
_AROUND_IMAGES = ("<fake_token_around_image>", "<global-img>", "\u010a\u010a")
_CHAT = ChatTokens("<end_of_utterance>", "<image>")
_PROJECTOR = {"projector.weight": Stored("mm.model.fc.weight")}


def gguf_layouts(spec: Idefics3Spec, names: Collection[str], assets: Assets) -> dict[str, Layout]:
    text = llama_layout(spec, names, assets, _CHAT)
    for token in _AROUND_IMAGES:
        if token not in text.settings["tokenizer.ggml.tokens"]:
            raise CheckpointError(
                f"The tokenizer in {assets.origin} has no token {token}, without which llama.cpp "
                "fails on every image. Use --to hf, and serve it with another runtime."
            )
    statistics = pixel_statistics(assets.image_settings())
    encoder = siglip_layout(
        spec, names, statistics, "idefics3", _PROJECTOR, preproc_image_size=longest_edge(spec)
    )
    return {DECODER_FILE: text, ENCODER_FILE: encoder}
