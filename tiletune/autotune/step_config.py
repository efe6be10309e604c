"""The choices that change a step's speed and memory, but not its result."""

from dataclasses import dataclass, replace

from tiletune.autotune.memory import MemoryModel
from tiletune.config.schema import Config
from tiletune.data.batching.bin_packing import Capacity
from tiletune.data.batching.micro_batches import MicroBatch, PackingConfig
from tiletune.distributed.activation_checkpoint import Checkpointing

# The fraction of a micro-batch's FLOPs that padding one of its dimensions may add, and on average a
# third of that. Eager kernels need only aligned shapes, while CUDA graphs need few distinct ones.
EAGER_PADDING, GRAPH_PADDING = 0.01, 0.11


@dataclass(frozen=True)
class StepConfig:
    memory: MemoryModel  # also holds the config and the activation checkpointing
    room: float  # bytes for the activations of one micro-batch
    micro_batch_size: int  # train.micro_batch_size, or with `auto` the typical rows that fit `room`
    cuda_graphs: bool
    row_flops: float  # of a typical row's forward pass

    @property
    def config(self) -> Config:
        return self.memory.config

    @property
    def packing(self) -> PackingConfig:
        memory, limit = self.memory, self.config.train.micro_batch_size
        capacity: int | Capacity = Capacity(memory.sample_bytes, self.room)
        if isinstance(limit, int):
            # A frozen encoder saves no activations, so rows that share an image free no memory.
            by_rows = Capacity(memory.sample_bytes, rows=limit)
            capacity = by_rows if memory.encoder_trains else limit
        padding = GRAPH_PADDING if self.cuda_graphs else EAGER_PADDING
        return PackingConfig(
            capacity, memory.uses_fsdp, padding, self.micro_batch_size * self.row_flops
        )

    def checkpointing_for(self, micro: MicroBatch) -> Checkpointing:
        return self.memory_for(self.memory.bytes_of(micro)).checkpointing

    def memory_for(self, activation_bytes: float) -> MemoryModel:
        """With `auto`, a micro-batch that exceeds `room` gets full activation checkpointing."""
        if activation_bytes <= self.room or self.config.train.activation_checkpointing != "auto":
            return self.memory
        return replace(self.memory, checkpointing=self.memory.checkpointing.everywhere("full"))
