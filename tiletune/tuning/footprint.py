"""A run's device memory by formula, which is instant and errs on the high side.

It sizes `auto` micro-batches and sorts the planner's candidates. The planner's own figures are
simulated, and the tests hold the two together.
"""

from collections import Counter
from dataclasses import dataclass
from math import prod
from typing import Self

import torch

from checkpoint.families import family_of, tensor_shapes
from checkpoint.families.layers import EMBEDDING, HEAD
from checkpoint.spec import ModelSpec
from tiletune.assembly.lora_plan import LoraPlan
from tiletune.assembly.quantizing import Rounded
from tiletune.config import Config
from tiletune.families import architecture_of
from tiletune.parallel.loss import BLOCK_LOGITS, CHUNK_LOGITS
from tiletune.parallel.parallelize import gathers_once, uses_fsdp
from tiletune.tuning.activations import Activations, checkpointing_of


@dataclass(frozen=True)
class Weights:
    """Of the whole model."""

    frozen_bytes: float  # as they are held on the device
    frozen_in_fp32: int
    trained: int
    packed: int
    trained_in: Counter[str]  # of the base's own values: encoder.layers and decoder.layers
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
        rounded: Rounded,
        dtype: torch.dtype,
        stored: torch.dtype,
    ) -> "Weights":
        held = dtype.itemsize if lora or stored == dtype else 4  # of a frozen value, if not packed
        shapes, part_of = tensor_shapes(spec), architecture_of(spec).part_of
        sizes = {name: prod(shape) for name, shape in shapes.items()}
        if lora:
            trained = set(family_of(spec).table_modules if lora.train_tables else ())
            factors = sum(u.rank * sum(shapes[f"{n}.weight"]) for n, u in lora.layers.items())
        else:
            trained, factors = {n for n in sizes if part_of(n) in config.train.trainable}, 0
        on_host = {EMBEDDING} if rounded and not spec.tied_head else set()
        plain = sizes.keys() - trained - rounded.keys() - on_host
        packed, head = sum(map(sizes.__getitem__, rounded)), EMBEDDING if spec.tied_head else HEAD
        frozen = sum(map(sizes.__getitem__, plain))
        layers, trained_in = Counter[str](), Counter[str]()
        for name, size in sizes.items():
            if "layers." in name:
                layers[".".join(name.split(".")[:3])] += size
                trained_in[f"{name.partition('.')[0]}.layers"] += size * (name in trained)
        return cls(
            frozen_bytes=held * frozen
            + sum(sizes[name] * packing.bytes_per_value for name, packing in rounded.items()),
            frozen_in_fp32=frozen * (held == 4),
            trained=sum(map(sizes.__getitem__, trained)) + factors,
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
class Footprint(Activations):
    """Of one rank."""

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
        """The whole model as it computes, less what the other ranks of a TP group hold."""
        weights = self.weights
        return (weights.frozen_bytes + self.dtype.itemsize * weights.trained) / self.config.mesh.tp

    def state_bytes(self) -> float:
        """Weights, gradients and Adam's moments."""
        mesh, weights = self.config.mesh, self.weights
        whole = 0 if mesh.cpu_offload else weights.frozen_bytes + 16 * weights.trained
        return whole / (self.shards * mesh.tp)

    def fixed_bytes(self) -> float:
        """All that does not grow with the micro-batch."""
        mesh, weights, size = self.config.mesh, self.weights, self.dtype.itemsize
        layer, head = weights.largest_layer / mesh.tp, weights.head / mesh.tp
        moves_frozen = self.shards > 1 or mesh.cpu_offload
        passing = size * layer / 3 * bool(weights.packed)
        if gathers_once(self.config, self.shards):
            cast = weights.trained + weights.frozen_in_fp32 * (size < 4)
            passing += self.gathered_bytes if moves_frozen else size * cast / mesh.tp
        if moves_frozen or (self.uses_fsdp and not self.config.lora.is_on):
            # Two layers and a gather's buffer, or the head and its buffer.
            passing += size * (2 * layer + max(layer, head) + head / 2)
        if not self.config.lora.is_on:
            # A gradient in the compute dtype, and twice in fp32 where FSDP or the loss sums it.
            summed = max(layer * self.uses_fsdp, head * weights.head_trains)
            passing += max((size + 4 + 4 / self.shards) * summed, size * layer)
        logits = CHUNK_LOGITS if weights.head_trains else BLOCK_LOGITS
        return self.state_bytes() + passing + 8 * min(logits, head)
