"""A sample's device memory in training, by a formula that errs on the high side."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from checkpoint.spec import ModelSpec
from tiletune.config import Config
from tiletune.data.processing.sample import Canvas
from tiletune.families import architecture_of


@dataclass(frozen=True)
class Activations:
    config: Config
    spec: ModelSpec
    dtype: torch.dtype

    def sample_bytes(self, tokens: int, canvases: Sequence[Canvas]) -> float:
        """What backward needs of every layer, and the work on one of them."""
        text, vision, tp = self.spec.text, self.spec.vision, self.config.mesh.tp
        extent = architecture_of(self.spec).extent(canvases)
        kv_width = text.kv_heads * text.head_width
        encoder = self._layer(vision.width, 5.4 * vision.width / tp, 2 * vision.mlp_width / tp)
        decoder = self._layer(
            text.width, (3 * text.width + 2 * kv_width) / tp, 4 * text.mlp_width / tp
        )
        values = extent.encoder_rows * (extent.encoder_layers + 4) * encoder[0]
        values += tokens * (text.layers + 4) * decoder[0]
        values += extent.image_states * (extent.state_width + 2 * text.width)
        if not self.redoes_layers:
            values += extent.image_states * extent.cross_layers * 4 * kv_width / tp
        values += max(
            extent.encoder_rows * encoder[1],
            extent.image_states * 2 * extent.state_width,
            tokens * decoder[1],
        )
        pixels = sum(canvas.tiles for canvas in canvases) * 3 * vision.tile_size**2
        return self.dtype.itemsize * (values + pixels) + pixels

    @property
    def redoes_layers(self) -> bool:
        return self.config.train.activation_checkpointing in (True, "full", "keep_attention")

    @property
    def keeps_attention(self) -> bool:
        return self.config.train.activation_checkpointing not in (True, "full")

    def _layer(self, width: int, attention: float, mlp: float) -> tuple[float, float]:
        """Values per row: those that are kept, and those of its recomputation and backward."""
        dropped = 1.5 * (4 * width + attention / 4 + mlp / 4) * bool(self.config.lora.dropout)
        without_mlp = 4 * width + attention + dropped
        if self.redoes_layers:
            kept = 1.2 * width / self.config.mesh.tp * self.keeps_attention  # heads may be widened
            return width + kept, without_mlp + 1.5 * mlp
        if self.config.train.activation_checkpointing:
            return without_mlp, 1.5 * mlp + width
        return without_mlp + mlp, mlp / 2 + width
