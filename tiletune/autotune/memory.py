"""A formula for a rank's device memory, used by `auto` and `tiletune plan`. It errs high."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Self, cast

import torch

from checkpoint.keys import EMBEDDING, HEAD
from checkpoint.spec import ModelSpec
from tiletune.autotune.workload import RowCost
from tiletune.builder.lora import LoraPlan
from tiletune.builder.quantize import QuantPlan
from tiletune.config.schema import Config, Mode
from tiletune.data.batching.micro_batches import MicroBatch
from tiletune.data.sample import Canvas
from tiletune.distributed.activation_checkpoint import Checkpointing
from tiletune.distributed.loss_parallel import BLOCK_LOGITS, CHUNK_LOGITS, vocabulary_block
from tiletune.distributed.parallelize import gathers_once, uses_fsdp
from tiletune.models.registry import family_of, tensor_shapes

# Activations saved outside the layers, in hidden states per token.
_OTHER_STATES = 6


def checkpointing_of(config: Config, spec: ModelSpec) -> Checkpointing:
    """train.activation_checkpointing, applied to every layer. `auto` starts from none."""
    key = config.train.activation_checkpointing
    mode = cast(Mode, "none" if key == "auto" else key)
    encoder = (mode,) * family_of(spec).image_sizes([]).encoder_layers
    return Checkpointing(encoder, (mode,) * spec.text.layers, config.lora.dropout > 0)


@dataclass(frozen=True)
class Activations:
    config: Config
    spec: ModelSpec
    dtype: torch.dtype
    checkpointing: Checkpointing
    encoder_trains: bool

    def sample_bytes(self, tokens: int, canvases: Sequence[Canvas]) -> float:
        """Peak activation bytes: what all layers save for backward, plus the largest temporary."""
        text, vision = self.spec.text, self.spec.vision
        sizes = family_of(self.spec).image_sizes(canvases)
        encoder_saved, encoder_temporary = self._encoder_values
        decoder_saved, decoder_temporary = self._decoder_values
        values = sizes.encoder_tokens * encoder_saved + tokens * decoder_saved
        values += sizes.image_states * (sizes.state_dim + 2 * text.hidden_size)
        # Cross-attention keys and values, both before their norm and gathered.
        cross_kv = sizes.image_states * 4 * text.kv_heads * text.head_dim / self.config.mesh.tp
        if {"none", "selective"} & set(self.checkpointing.decoder):
            values += sizes.cross_layers * cross_kv
        # The loss holds its logits in fp32 and twice in 16 bits. Every token may be a label.
        vocab_block = min(vocabulary_block(text.hidden_size), text.vocab_size)
        values += max(
            sizes.encoder_tokens * encoder_temporary,
            sizes.image_states * 2 * sizes.state_dim,
            tokens * decoder_temporary,
            4 * min(tokens * vocab_block, CHUNK_LOGITS),
        )
        pixels = sum(canvas.tiles for canvas in canvases) * 3 * vision.tile_size**2
        return self.dtype.itemsize * (values + pixels) + pixels

    def bytes_of(self, rows: RowCost | MicroBatch) -> float:
        return self.sample_bytes(rows.tokens, rows.canvases)

    @cached_property
    def _encoder_values(self) -> tuple[float, float]:
        hidden_size, mlp = self.spec.vision.hidden_size, 2 * self.spec.vision.intermediate_size
        if not self.encoder_trains:
            return 0, (_OTHER_STATES + 6) * hidden_size + mlp / self.config.mesh.tp
        return self._stack(self.checkpointing.encoder, hidden_size, 5.4 * hidden_size, mlp)

    @cached_property
    def _decoder_values(self) -> tuple[float, float]:
        text, modes = self.spec.text, self.checkpointing.decoder
        queries, keys = text.heads * text.head_dim, text.kv_heads * text.head_dim
        attention = 3 * queries + 2 * keys
        if text.has_qk_norm:
            attention += queries + keys
        if text.has_bidirectional_images:  # the second call, if nearly all tokens are of images
            attention += 2 * queries + 2 * keys
        if text.has_post_norms:  # their inputs, which TP does not split
            attention += 2 * text.hidden_size * self.config.mesh.tp
        return self._stack(modes, text.hidden_size, attention, 4 * text.intermediate_size)

    def _stack(
        self, modes: Sequence[Mode], hidden_size: int, attention: float, mlp: float
    ) -> tuple[float, float]:
        """Values per token: those that all layers save, and the largest layer's temporaries."""
        tp, counts = self.config.mesh.tp, Counter(modes)
        layers = {mode: self._layer(mode, hidden_size, attention / tp, mlp / tp) for mode in counts}
        saved = sum(count * layers[mode][0] for mode, count in counts.items())
        return _OTHER_STATES * hidden_size + saved, max(peak for _, peak in layers.values())

    def _layer(
        self, mode: Mode, hidden_size: int, attention: float, mlp: float
    ) -> tuple[float, float]:
        """One layer's values per token: those saved for backward, and the temporaries in it."""
        dropped = 1.5 * (4 * hidden_size + attention / 4 + mlp / 4) * self.checkpointing.has_dropout
        without_mlp = 4 * hidden_size + attention + dropped
        if mode == "none":
            return without_mlp + mlp, mlp / 2 + hidden_size
        if mode == "selective":
            return without_mlp, 1.5 * mlp + hidden_size
        output = 1.2 * hidden_size / self.config.mesh.tp  # attention's. Its heads may be padded
        return hidden_size + (output if mode == "keep_attention" else 0), without_mlp + 1.5 * mlp


@dataclass(frozen=True)
class Weights:
    """Parameter counts of the whole model, before sharding."""

    frozen_bytes: float  # as they are held on the device
    frozen_in_fp32: int
    trained: int
    packed: int  # in 4 bits
    trained_in: Counter[str]  # under "encoder.layers" and "decoder.layers", without LoRA factors
    largest_layer: int
    head: int
    head_trains: bool
    encoder_trains: bool

    @classmethod
    def of(
        cls,
        config: Config,
        spec: ModelSpec,
        lora: LoraPlan | None,
        quantized: QuantPlan,
        dtype: torch.dtype,
        stored: torch.dtype,
    ) -> "Weights":
        held = dtype.itemsize if lora or stored == dtype else 4  # bytes per unquantized value
        shapes, part_of = tensor_shapes(spec), family_of(spec).part_of
        sizes = {name: prod(shape) for name, shape in shapes.items()}
        if lora:
            trained = set(family_of(spec).table_modules if lora.train_tables else ())
            factors = sum(u.rank * sum(shapes[f"{n}.weight"]) for n, u in lora.layers.items())
        else:
            trained, factors = {n for n in sizes if part_of(n) in config.train.trainable}, 0
        on_host = {EMBEDDING} if quantized and not spec.tied_head else set()
        plain = sizes.keys() - trained - quantized.keys() - on_host
        packed, head = sum(sizes[name] for name in quantized), EMBEDDING if spec.tied_head else HEAD
        frozen = sum(sizes[name] for name in plain)
        layers, trained_in = Counter[str](), Counter[str]()
        for name, size in sizes.items():
            if "layers." in name:
                layers[".".join(name.split(".")[:3])] += size
                trained_in[f"{name.partition('.')[0]}.layers"] += size * (name in trained)
        return cls(
            frozen_bytes=held * frozen
            + sum(sizes[name] * quant.bytes_per_value for name, quant in quantized.items()),
            frozen_in_fp32=frozen * (held == 4),
            trained=sum(sizes[name] for name in trained) + factors,
            packed=packed,
            trained_in=trained_in,
            largest_layer=max(layers.values()),
            head=sizes[head],
            head_trains=head in trained,
            encoder_trains=any(
                name.startswith("encoder.") for name in (*trained, *(lora.layers if lora else ()))
            ),
        )


@dataclass(frozen=True)
class MemoryModel(Activations):
    """The memory of one rank."""

    weights: Weights
    ranks: int

    @classmethod
    def of(
        cls, config: Config, spec: ModelSpec, dtype: torch.dtype, weights: Weights, ranks: int
    ) -> Self:
        checkpointing = checkpointing_of(config, spec)
        return cls(config, spec, dtype, checkpointing, weights.encoder_trains, weights, ranks)

    @property
    def uses_fsdp(self) -> bool:
        return uses_fsdp(self.config, self.ranks, self.dtype)

    @property
    def shards(self) -> int:
        return self.ranks // (self.config.mesh.replicate * self.config.mesh.tp)

    @property
    def gathered_bytes(self) -> float:
        """The bytes of this TP rank's weights, once FSDP has gathered and cast them all."""
        weights = self.weights
        return (weights.frozen_bytes + self.dtype.itemsize * weights.trained) / self.config.mesh.tp

    def fixed_bytes(self) -> float:
        return sum(self.fixed_by_kind().values())

    def state_by_kind(self) -> dict[str, float]:
        """The bytes of this rank's shard of the training state, on the GPU or offloaded."""
        parts, frozen = self.shards * self.config.mesh.tp, self.weights.frozen_bytes
        fp32 = 4 * self.weights.trained / parts
        return {"parameters": frozen / parts + fp32, "gradients": fp32, "optimizer": 2 * fp32}

    def fixed_by_kind(self) -> dict[str, float]:
        """Bytes that do not grow with the micro-batch. `communication` covers all temporaries."""
        mesh, weights, size = self.config.mesh, self.weights, self.dtype.itemsize
        layer, head = weights.largest_layer / mesh.tp, weights.head / mesh.tp
        moves_frozen = self.shards > 1 or mesh.cpu_offload
        buffers = size * layer / 3 if weights.packed else 0.0
        if gathers_once(self.config, self.shards):
            cast = weights.trained + weights.frozen_in_fp32 * (size < 4)
            buffers += self.gathered_bytes if moves_frozen else size * cast / mesh.tp
        if moves_frozen or (self.uses_fsdp and not self.config.lora.is_on):
            # Two gathered layers and an all-gather buffer, or the head and its buffer.
            buffers += size * (2 * layer + max(layer, head) + head / 2)
        if not self.config.lora.is_on:
            # A gradient in the compute dtype, and twice in fp32 where FSDP or the loss sums it.
            summed = max(layer * self.uses_fsdp, head * weights.head_trains)
            buffers += max((size + 4 + 4 / self.shards) * summed, size * layer)
        logits = CHUNK_LOGITS if weights.head_trains else BLOCK_LOGITS
        state = {} if mesh.cpu_offload else self.state_by_kind()
        return state | {"communication": buffers + 8 * min(logits, head)}
