"""A sample's device memory in training, by a formula that errs on the high side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from checkpoint.spec import ModelSpec
from tiletune.batching.rank_batches import MicroBatch
from tiletune.config import Config
from tiletune.data.processing.sample import Canvas
from tiletune.families import architecture_of
from tiletune.parallel.activation_checkpoint import Checkpointing, Mode
from tiletune.parallel.loss import CHUNK_LOGITS, vocabulary_block
from tiletune.tuning.workload import Row

# What lies outside of the layers keeps as much as so many more of their inputs.
_OTHER_STATES = 6


def checkpointing_of(config: Config, spec: ModelSpec) -> Checkpointing:
    """What the key names, in every layer. `auto` starts from none."""
    key = config.train.activation_checkpointing
    modes: dict[object, Mode] = {"auto": "none", False: "none", True: "full"}
    mode: Mode = modes.get(key, key)  # type: ignore[arg-type]
    encoder = (mode,) * architecture_of(spec).extent([]).encoder_layers
    return Checkpointing(encoder, (mode,) * spec.text.layers, config.lora.dropout > 0)


@dataclass(frozen=True)
class Activations:
    config: Config
    spec: ModelSpec
    dtype: torch.dtype
    checkpointing: Checkpointing
    encoder_trains: bool

    def sample_bytes(self, tokens: int, canvases: Sequence[Canvas]) -> float:
        """What backward needs of every layer, and the work on one of them."""
        text, vision = self.spec.text, self.spec.vision
        extent = architecture_of(self.spec).extent(canvases)
        (encoder_kept, encoder_work), (decoder_kept, decoder_work) = self._values_per_token
        values = extent.encoder_rows * encoder_kept + tokens * decoder_kept
        values += extent.image_states * (extent.state_width + 2 * text.width)
        # Keys and values, before their norm and gathered.
        cross_kv = extent.image_states * 4 * text.kv_heads * text.head_dim / self.config.mesh.tp
        if {"none", "selective"} & set(self.checkpointing.decoder):
            values += extent.cross_layers * cross_kv
        values += max(
            extent.encoder_rows * encoder_work,
            extent.image_states * 2 * extent.state_width,
            tokens * decoder_work,
            # The loss's logits, in fp32 and twice in 16 bits, if every token is a label.
            4 * min(tokens * min(vocabulary_block(text.width), text.vocab_size), CHUNK_LOGITS),
        )
        pixels = sum(canvas.tiles for canvas in canvases) * 3 * vision.tile_size**2
        return self.dtype.itemsize * (values + pixels) + pixels

    def bytes_of(self, rows: Row | MicroBatch) -> float:
        return self.sample_bytes(rows.tokens, rows.canvases)

    @cached_property
    def _values_per_token(self) -> list[tuple[float, float]]:
        """For the encoder and the decoder: those that all layers keep, and one layer's work."""
        text, vision, tp = self.spec.text, self.spec.vision, self.config.mesh.tp
        kv_width, checkpointing = text.kv_heads * text.head_dim, self.checkpointing
        parts = (
            (checkpointing.encoder, vision.width, 5.4 * vision.width, 2 * vision.mlp_width),
            (checkpointing.decoder, text.width, 3 * text.width + 2 * kv_width, 4 * text.mlp_width),
        )
        found = []
        for modes, width, attention, mlp in parts:
            layers = [
                (count, *self._layer(mode, width, attention / tp, mlp / tp))
                for mode, count in Counter(modes).items()
            ]
            kept = _OTHER_STATES * width + sum(count * own for count, own, _ in layers)
            found.append((kept, max(work for *_, work in layers)))
        if not self.encoder_trains:
            found[0] = 0, (_OTHER_STATES + 6) * vision.width + 2 * vision.mlp_width / tp
        return found

    def _layer(self, mode: Mode, width: int, attention: float, mlp: float) -> tuple[float, float]:
        """Values per token: those that are kept, and those of its recomputation and backward."""
        dropped = 1.5 * (4 * width + attention / 4 + mlp / 4) * self.checkpointing.has_dropout
        without_mlp = 4 * width + attention + dropped
        if mode == "none":
            return without_mlp + mlp, mlp / 2 + width
        if mode == "selective":
            return without_mlp, 1.5 * mlp + width
        output = 1.2 * width / self.config.mesh.tp  # of attention, whose heads may be widened
        return width + (output if mode == "keep_attention" else 0), without_mlp + 1.5 * mlp
