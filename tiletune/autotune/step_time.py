"""Estimates a step's time from its FLOPs, its traffic and the GPU's specifications."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from checkpoint.spec import TextSpec
from tiletune.autotune import hardware
from tiletune.autotune.memory import MemoryModel
from tiletune.autotune.step_config import GRAPH_PADDING, StepConfig
from tiletune.autotune.workload import Work, samples_per_rank
from tiletune.config.schema import Mode
from tiletune.distributed.parallelize import defers_all_reduce, gathers_once

# Kernels in one layer's forward pass, without and with LoRA. Backward launches 1.5 times as many.
_ENCODER_KERNELS, _DECODER_KERNELS = {False: 14, True: 28}, {False: 22, True: 35}
_BACKWARD_KERNELS = 1.5
_DEQUANTIZE_KERNELS, _FSDP_KERNELS = 13, 10  # of one pass over a layer
# Memory traffic of one pass over a layer, in hidden states: of elementwise ops, and of LoRA.
_ELEMENTWISE_STATES, _LORA_STATES = 45, 28
_MLP_SHARE = 0.35  # of a layer's kernels and traffic
_DEQUANTIZE_BYTES, _ADAMW_BYTES = 2.6, 28  # read and written, per value
_FSDP_CAST_BYTES = 50  # likewise, per micro-batch, when FSDP has a single shard


class _Part(NamedTuple):
    """The encoder's or the decoder's work in one step."""

    matmul_flops: float
    attention_flops: float
    traffic_bytes: float
    kernels: float
    launches: float  # the kernels, plus other host overhead in units of one launch


@dataclass(frozen=True)
class StepTime:
    """The time of one rank's step."""

    step_config: StepConfig
    work: Work  # of a typical row
    ranks_per_node: int

    @property
    def memory(self) -> MemoryModel:
        return self.step_config.memory

    @property
    def samples(self) -> int:
        config = self.memory.config
        return samples_per_rank(config.train.batch_size, self.memory.ranks, config.mesh.tp)

    @property
    def micro_batches(self) -> int:
        return -(-self.samples // self.step_config.micro_batch_size)

    def flops(self) -> float:
        return sum(part.matmul_flops + part.attention_flops for part in self._parts)

    def kernels(self) -> float:
        return sum(part.kernels for part in self._parts)

    def forward_share(self) -> float:
        """The forward pass's fraction of a step's FLOPs."""
        return self.samples * self.work.forward_flops / self.memory.config.mesh.tp / self.flops()

    def offload_bytes(self) -> dict[str, int]:
        memory, mesh = self.memory, self.memory.config.mesh
        if not mesh.cpu_offload:
            return {}
        trained, parts = 4 * memory.weights.trained, memory.shards * mesh.tp
        return {
            "host_to_device": int(self._gathers * (memory.weights.frozen_bytes + trained) / parts),
            "device_to_host": self.micro_batches * trained // parts,
        }

    def fsdp_bytes(self) -> dict[str, float]:
        """The unsharded bytes that FSDP all-gathers and reduce-scatters in one step."""
        memory, weights, tp = self.memory, self.memory.weights, self.memory.config.mesh.tp
        # The head stays gathered for backward, which never reaches a frozen embedding.
        skips_embedding = not (weights.head_trains or memory.spec.tied_head or weights.packed)
        once = (1 + skips_embedding) * memory.dtype.itemsize * weights.head / tp
        return {
            "all_gather": self._gathers * memory.gathered_bytes - self._gathers // 2 * once,
            "reduce_scatter": self.micro_batches * 4 * weights.trained / tp,
        }

    def traffic_bytes(self) -> dict[str, int]:
        memory, mesh = self.memory, self.memory.config.mesh
        reduced = self._tp_bytes() * (mesh.tp > 1) + self._replica_bytes() * (mesh.replicate > 1)
        sizes = (self.fsdp_bytes() if memory.shards > 1 else {}) | {"all_reduce": reduced}
        return {name: int(size) for name, size in sizes.items() if size} | self.offload_bytes()

    def _replica_bytes(self) -> float:
        exchanges = 1 if defers_all_reduce(self.memory.config.mesh) else self.micro_batches
        return exchanges * self.memory.state_by_kind()["gradients"]

    def seconds(self, gpu: hardware.Gpu) -> dict[str, float]:
        """By cause. Launches and FSDP's traffic count only where compute cannot hide them."""
        memory, mesh = self.memory, self.memory.config.mesh
        giga = 1e9 * hardware.BANDWIDTH_SHARE
        padding = 1 + 0.7 * GRAPH_PADDING if self.step_config.cuda_graphs else 1
        work = idle = 0.0
        # The host queues only a few layers ahead, so a slow encoder hides no decoder launches.
        for part in self._parts:
            flops = part.matmul_flops / hardware.MATMUL_SHARE
            flops += part.attention_flops / gpu.attention_share
            busy = flops / (1e12 * gpu.teraflops) + part.traffic_bytes / (giga * gpu.memory_gb)
            busy = padding * busy + part.kernels * hardware.SECONDS_PER_KERNEL
            work += busy
            if not self.step_config.cuda_graphs:
                idle += max(part.launches * hardware.SECONDS_PER_LAUNCH - busy, 0)
        if memory.uses_fsdp and memory.shards == 1:
            cast = self.micro_batches * _FSDP_CAST_BYTES * memory.weights.trained / mesh.tp
            work += cast / (giga * gpu.memory_gb)
        between_shards = self._seconds_per_gb(gpu, memory.shards, mesh.tp)
        fsdp = sum(self.fsdp_bytes().values()) * between_shards / giga
        trained = memory.weights.trained / (memory.shards * mesh.tp)
        between_replicas = self._seconds_per_gb(gpu, mesh.replicate, memory.shards * mesh.tp)
        update_gb = hardware.HOST_MEMORY_GB if mesh.cpu_offload else gpu.memory_gb
        return {
            "compute": work + _ADAMW_BYTES * trained / (giga * update_gb),
            "launches": idle,
            "fsdp": max(fsdp - work - idle, 0),
            "tp": 2 * self._tp_bytes() * self._seconds_per_gb(gpu, mesh.tp, 1) / giga,
            "replicas": 2 * self._replica_bytes() * between_replicas / giga,
            "offload": sum(self.offload_bytes().values()) / (giga * gpu.host_link_gb),
        }

    def total_seconds(self, gpu: hardware.Gpu) -> float:
        return sum(self.seconds(gpu).values())

    @property
    def _gathers(self) -> int:
        return 1 if gathers_once(self.memory.config, self.memory.shards) else 2 * self.micro_batches

    def _seconds_per_gb(self, gpu: hardware.Gpu, group: int, stride: int) -> float:
        """For a ring of `group` ranks. Between nodes it uses the network adapter of each member."""
        on_node = max(self.ranks_per_node // stride, 1)
        link = gpu.node_link_gb
        if group > on_node:
            link = min(link, on_node * gpu.network_gb)
        return (group - 1) / group / link

    def _tp_bytes(self) -> float:
        memory, work, values = self.memory, self.work, 0.0
        for modes, tokens, hidden_size in (
            (memory.checkpointing.encoder, work.encoder_tokens, memory.spec.vision.hidden_size),
            (memory.checkpointing.decoder, work.tokens, memory.spec.text.hidden_size),
        ):
            values += tokens * hidden_size * (4 * len(modes) + _redone(modes))
        return memory.dtype.itemsize * self.samples * values

    @cached_property
    def _parts(self) -> tuple[_Part, _Part]:
        memory, work = self.memory, self.work
        text, vision, weights = memory.spec.text, memory.spec.vision, memory.weights
        is_lora = memory.config.lora.is_on
        # Recomputation skips an MLP's last matmul, unless a LoRA factor needs its input.
        encoder = self._part(
            memory.checkpointing.encoder,
            work.encoder_tokens,
            vision.hidden_size,
            (work.encoder_matmuls, work.encoder_attention),
            redone_mlp_weights=(1 + is_lora) * vision.hidden_size * vision.intermediate_size,
            kernels=_ENCODER_KERNELS[is_lora],
            has_backward=memory.encoder_trains,
            other_flops=2 * work.encoder_tokens * weights.trained_in["encoder.layers"],
            weight_bytes=0,  # negligible beside the encoder's many tokens
        )
        head_passes = 2 + weights.head_trains * (2 if memory.config.train.objective == "dpo" else 1)
        head = 2 * work.supervised * weights.head * head_passes
        decoder = self._part(
            memory.checkpointing.decoder,
            work.tokens,
            text.hidden_size,
            (work.decoder_matmuls, work.decoder_attention),
            redone_mlp_weights=(2 + is_lora) * text.hidden_size * text.intermediate_size,
            kernels=_DECODER_KERNELS[is_lora] + _more_kernels(text),
            has_backward=True,
            other_flops=head + 2 * work.tokens * weights.trained_in["decoder.layers"],
            weight_bytes=memory.gathered_bytes / 2
            + _DEQUANTIZE_BYTES * weights.packed / memory.config.mesh.tp,
        )
        return encoder, decoder

    def _part(
        self,
        modes: Sequence[Mode],
        tokens: float,
        hidden_size: int,
        forward_flops: tuple[float, float],  # of a row's matmuls and of its attention
        *,
        redone_mlp_weights: int,
        kernels: float,
        has_backward: bool,
        other_flops: float,
        weight_bytes: float,  # read in each pass
    ) -> _Part:
        memory, layers, (matmuls, attention) = self.memory, len(modes), forward_flops
        passes = float(layers) if tokens else 0.0  # over one layer, in forward-pass equivalents
        launches = passes
        if has_backward and tokens:
            redone, mlps = _redone(modes), modes.count("selective")
            matmuls = matmuls * (2 + redone / layers) + 2 * tokens * mlps * redone_mlp_weights
            attention *= 3.5 + modes.count("full") / layers
            passes += _BACKWARD_KERNELS * layers + redone + _MLP_SHARE * mlps
            # keep_attention dispatches every op through Python, in both forward passes.
            launches = passes + 2 * modes.count("keep_attention")
        kernels += _DEQUANTIZE_KERNELS if memory.weights.packed else 0
        kernels += _FSDP_KERNELS if memory.uses_fsdp else 0
        states = _ELEMENTWISE_STATES + _LORA_STATES * memory.config.lora.is_on
        rows = self.samples / memory.config.mesh.tp
        traffic = rows * tokens * states * hidden_size * memory.dtype.itemsize
        return _Part(
            rows * (matmuls + other_flops),
            rows * attention,
            passes * (traffic + self.micro_batches * weight_bytes / layers),
            self.micro_batches * passes * kernels,
            self.micro_batches * launches * kernels,
        )


def _more_kernels(text: TextSpec) -> int:
    """What a decoder layer's forward pass launches beyond Llama's."""
    options = (text.has_qk_norm, 5), (text.has_post_norms, 6), (text.has_bidirectional_images, 10)
    return sum(kernels for is_on, kernels in options if is_on)


def _redone(modes: Sequence[Mode]) -> int:
    """How many layers run all their matmuls again."""
    return modes.count("keep_attention") + modes.count("full")
