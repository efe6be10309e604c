"""How a run's steps are taken: what changes their speed and memory, and not their result."""

from dataclasses import dataclass, replace

from tiletune.autotune.memory import MemoryModel
from tiletune.config.schema import Config
from tiletune.data.batching.bin_packing import Capacity
from tiletune.data.batching.micro_batches import MicroBatch, PackingConfig
from tiletune.distributed.activation_checkpoint import Checkpointing

# The share of a micro-batch's FLOPs that rounding up one of its sizes may add. On average it adds
# about a third of that. Eager kernels need only aligned shapes, and graphs need few of them.
EAGER_PADDING, GRAPH_PADDING = 0.01, 0.11


@dataclass(frozen=True)
class StepConfig:
    memory: MemoryModel  # with the config and the checkpointing
    room: float  # bytes for the activations of one micro-batch
    micro_batch_size: int  # the key's number, or with `auto` how many typical rows fit the room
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
            # An encoder that keeps nothing for backward frees no room by running less often.
            by_rows = Capacity(memory.sample_bytes, rows=limit)
            capacity = by_rows if memory.encoder_trains else limit
        padding = GRAPH_PADDING if self.cuda_graphs else EAGER_PADDING
        return PackingConfig(
            capacity, memory.uses_fsdp, padding, self.micro_batch_size * self.row_flops
        )

    def checkpointing_for(self, micro: MicroBatch) -> Checkpointing:
        return self.memory_for(self.memory.bytes_of(micro)).checkpointing

    def memory_for(self, activation_bytes: float) -> MemoryModel:
        """With `auto`, a micro-batch that outgrows the room recomputes everything."""
        if activation_bytes <= self.room or self.config.train.activation_checkpointing != "auto":
            return self.memory
        return replace(self.memory, checkpointing=self.memory.checkpointing.everywhere("full"))
