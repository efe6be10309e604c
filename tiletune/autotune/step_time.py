"""An estimate of a step's time, by formula from its work, its traffic and a GPU's figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tiletune.autotune import hardware
from tiletune.autotune.memory import MemoryModel
from tiletune.autotune.step_config import GRAPH_PADDING, StepConfig
from tiletune.autotune.workload import Work, samples_per_rank
from tiletune.config.schema import Mode
from tiletune.distributed.parallelize import defers_all_reduce, gathers_once

# Of one layer's forward pass, by whether it has adapters. Backward takes half as many again.
_ENCODER_KERNELS, _DECODER_KERNELS = {False: 14, True: 28}, {False: 22, True: 35}
_BACKWARD_KERNELS = 1.5
_DEQUANTIZE_KERNELS, _FSDP_KERNELS = 13, 10  # of one pass over a layer
# Hidden states' worth of memory traffic in one pass over a layer: elementwise, and of the adapters.
_ELEMENTWISE_STATES, _LORA_STATES = 45, 28
_MLP_SHARE = 0.35  # of a layer's kernels and traffic
_DEQUANTIZE_BYTES, _ADAMW_BYTES = 2.6, 28  # read and written, per value
_FSDP_CAST_BYTES = 50  # the same for each micro-batch, where FSDP shards nothing


class _Part(NamedTuple):
    """The encoder's or the decoder's work in one step."""

    matmul_flops: float
    attention_flops: float
    traffic_bytes: float
    kernels: float
    launches: float  # the kernels, and what else takes the host as long


@dataclass(frozen=True)
class StepTime:
    """Of one rank."""

    setting: StepConfig
    work: Work  # of a typical row
    ranks_per_node: int

    @property
    def memory(self) -> MemoryModel:
        return self.setting.memory

    @property
    def samples(self) -> int:
        config = self.memory.config
        return samples_per_rank(config.train.batch_size, self.memory.ranks, config.mesh.tp)

    @property
    def rounds(self) -> int:
        return -(-self.samples // self.setting.micro_batch_size)

    def flops(self) -> float:
        return sum(part.matmul_flops + part.attention_flops for part in self._parts)

    def kernels(self) -> float:
        return sum(part.kernels for part in self._parts)

    def forward_share(self) -> float:
        """Of a step's work."""
        return self.samples * self.work.forward_flops / self.memory.config.mesh.tp / self.flops()

    def offload_bytes(self) -> dict[str, int]:
        on, mesh = self.memory, self.memory.config.mesh
        if not mesh.cpu_offload:
            return {}
        trained, parts = 4 * on.weights.trained, on.shards * mesh.tp
        return {
            "host_to_device": int(self._gathers * (on.weights.frozen_bytes + trained) / parts),
            "device_to_host": self.rounds * trained // parts,
        }

    def fsdp_bytes(self) -> dict[str, float]:
        """The sizes of the whole tensors that are gathered and scattered."""
        on, tp = self.memory, self.memory.config.mesh.tp
        # The head stays gathered for backward, which never reaches a frozen embedding.
        skips_embedding = not (on.weights.head_trains or on.spec.tied_head or on.weights.packed)
        once = (1 + skips_embedding) * on.dtype.itemsize * on.weights.head / tp
        return {
            "all_gather": self._gathers * on.gathered_bytes - self._gathers // 2 * once,
            "reduce_scatter": self.rounds * 4 * on.weights.trained / tp,
        }

    def traffic_bytes(self) -> dict[str, int]:
        on, mesh = self.memory, self.memory.config.mesh
        reduced = self._tp_bytes() * (mesh.tp > 1) + self._replica_bytes() * (mesh.replicate > 1)
        sizes = (self.fsdp_bytes() if on.shards > 1 else {}) | {"all_reduce": reduced}
        return {name: int(size) for name, size in sizes.items() if size} | self.offload_bytes()

    def _replica_bytes(self) -> float:
        exchanges = 1 if defers_all_reduce(self.memory.config.mesh) else self.rounds
        return exchanges * self.memory.state_by_kind()["gradients"]

    def seconds(self, gpu: hardware.Gpu) -> dict[str, float]:
        """By what takes it. Launches and FSDP's traffic count only where they outlast the work."""
        on, mesh = self.memory, self.memory.config.mesh
        giga = 1e9 * hardware.BANDWIDTH_SHARE
        padding = 1 + 0.7 * GRAPH_PADDING if self.setting.cuda_graphs else 1
        work = idle = 0.0
        # The host runs few layers ahead, so a slow encoder cannot hide the decoder's launches.
        for part in self._parts:
            flops = part.matmul_flops / hardware.MATMUL_SHARE
            flops += part.attention_flops / gpu.attention_share
            busy = flops / (1e12 * gpu.teraflops) + part.traffic_bytes / (giga * gpu.memory_gb)
            busy = padding * busy + part.kernels * hardware.SECONDS_PER_KERNEL
            work += busy
            if not self.setting.cuda_graphs:
                idle += max(part.launches * hardware.SECONDS_PER_LAUNCH - busy, 0)
        if on.uses_fsdp and on.shards == 1:
            cast = self.rounds * _FSDP_CAST_BYTES * on.weights.trained / mesh.tp
            work += cast / (giga * gpu.memory_gb)
        fsdp = (
            sum(self.fsdp_bytes().values()) * self._seconds_per_gb(gpu, on.shards, mesh.tp) / giga
        )
        trained = on.weights.trained / (on.shards * mesh.tp)
        between_replicas = self._seconds_per_gb(gpu, mesh.replicate, on.shards * mesh.tp)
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
        return 1 if gathers_once(self.memory.config, self.memory.shards) else 2 * self.rounds

    def _seconds_per_gb(self, gpu: hardware.Gpu, group: int, stride: int) -> float:
        """Around a ring. Between nodes, it uses the adapters of all its ranks on each."""
        on_node = max(self.ranks_per_node // stride, 1)
        link = gpu.node_link_gb
        if group > on_node:
            link = min(link, on_node * gpu.network_gb)
        return (group - 1) / group / link

    def _tp_bytes(self) -> float:
        on, work, values = self.memory, self.work, 0.0
        for modes, tokens, hidden_size in (
            (on.checkpointing.encoder, work.encoder_tokens, on.spec.vision.hidden_size),
            (on.checkpointing.decoder, work.tokens, on.spec.text.hidden_size),
        ):
            values += tokens * hidden_size * (4 * len(modes) + _redone(modes))
        return on.dtype.itemsize * self.samples * values

    @cached_property
    def _parts(self) -> tuple[_Part, _Part]:
        on, work = self.memory, self.work
        text, vision, weights = on.spec.text, on.spec.vision, on.weights
        is_lora = on.config.lora.is_on
        # Recomputation stops short of an MLP's last product, unless an adapter needs its input.
        encoder = self._part(
            on.checkpointing.encoder,
            work.encoder_tokens,
            vision.hidden_size,
            (work.encoder_matmuls, work.encoder_attention),
            redone_mlp_weights=(1 + is_lora) * vision.hidden_size * vision.intermediate_size,
            kernels=_ENCODER_KERNELS[is_lora],
            has_backward=on.encoder_trains,
            other_flops=2 * work.encoder_tokens * weights.trained_in["encoder.layers"],
            weight_bytes=0,  # beside so many tokens, reading them takes no time
        )
        head_passes = 2 + weights.head_trains * (2 if on.config.train.objective == "dpo" else 1)
        head = 2 * work.supervised * weights.head * head_passes
        decoder = self._part(
            on.checkpointing.decoder,
            work.tokens,
            text.hidden_size,
            (work.decoder_matmuls, work.decoder_attention),
            redone_mlp_weights=(2 + is_lora) * text.hidden_size * text.intermediate_size,
            kernels=_DECODER_KERNELS[is_lora],
            has_backward=True,
            other_flops=head + 2 * work.tokens * weights.trained_in["decoder.layers"],
            weight_bytes=on.gathered_bytes / 2
            + _DEQUANTIZE_BYTES * weights.packed / on.config.mesh.tp,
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
        weight_bytes: float,  # that one pass waits for
    ) -> _Part:
        on, layers, (matmuls, attention) = self.memory, len(modes), forward_flops
        passes = float(layers) if tokens else 0.0  # over single layers, counted as forward passes
        launches = passes
        if has_backward and tokens:
            redone, mlps = _redone(modes), modes.count("selective")
            matmuls = matmuls * (2 + redone / layers) + 2 * tokens * mlps * redone_mlp_weights
            attention *= 3.5 + modes.count("full") / layers
            passes += _BACKWARD_KERNELS * layers + redone + _MLP_SHARE * mlps
            # Keeping attention takes every op through Python, in both of its forward passes.
            launches = passes + 2 * modes.count("keep_attention")
        kernels += _DEQUANTIZE_KERNELS * bool(on.weights.packed) + _FSDP_KERNELS * on.uses_fsdp
        states = _ELEMENTWISE_STATES + _LORA_STATES * on.config.lora.is_on
        rows = self.samples / on.config.mesh.tp
        traffic = rows * tokens * states * hidden_size * on.dtype.itemsize
        return _Part(
            rows * (matmuls + other_flops),
            rows * attention,
            passes * (traffic + self.rounds * weight_bytes / layers),
            self.rounds * passes * kernels,
            self.rounds * launches * kernels,
        )


def _redone(modes: Sequence[Mode]) -> int:
    """How many layers run all their matmuls again."""
    return modes.count("keep_attention") + modes.count("full")
