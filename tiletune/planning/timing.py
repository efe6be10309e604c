"""An estimate of a step's time, by formula from its work, its traffic and a GPU's figures."""

from collections.abc import Sequence
from dataclasses import dataclass

from tiletune.assembly.footprint import Footprint
from tiletune.families import architecture_of
from tiletune.model.flops import decoder_layer_weights, encoder_layer_products
from tiletune.parallel.parallelize import defers_all_reduce, gathers_once
from tiletune.planning import hardware
from tiletune.planning.workload import Row, samples_per_rank

_OPS_PER_LAYER_PASS, _OPS_PER_LORA_LAYER_PASS = 40, 70
_RESTORE_BYTES, _ADAMW_BYTES = 2.6, 28  # read and written, per value


@dataclass(frozen=True)
class Step:
    """Of one rank, on rows like these."""

    footprint: Footprint
    rows: Sequence[Row]
    ranks_per_node: int

    @property
    def samples(self) -> int:
        config = self.footprint.config
        return samples_per_rank(config.train.batch_size, self.footprint.ranks, config.mesh.tp)

    @property
    def rounds(self) -> int:
        return -(-self.samples // int(self.footprint.config.train.micro_batch_size))

    def flops(self) -> float:
        each = sum(map(self._sample_flops, self.rows)) / len(self.rows)
        return self.samples * each / self.footprint.config.mesh.tp

    def forward_share(self) -> float:
        """Of a step's work."""
        forward = sum(row.forward_flops for row in self.rows)
        return forward / sum(map(self._sample_flops, self.rows))

    def offload_bytes(self) -> dict[str, int]:
        on, mesh = self.footprint, self.footprint.config.mesh
        if not mesh.cpu_offload:
            return {}
        trained, parts = 4 * on.weights.trained, on.shards * mesh.tp
        return {
            "host_to_device": int(self._gathers * (on.weights.frozen_bytes + trained) / parts),
            "device_to_host": self.rounds * trained // parts,
        }

    def fsdp_bytes(self) -> float:
        """Of the whole tensors that are gathered and scattered."""
        on = self.footprint
        gradients = 4 * on.weights.trained / on.config.mesh.tp
        # The head stays gathered for backward, which never reaches a frozen embedding.
        skips_embedding = not (on.weights.head_trains or on.spec.tied_head or on.weights.packed)
        once = (1 + skips_embedding) * on.dtype.itemsize * on.weights.head / on.config.mesh.tp
        gathered = self._gathers * on.gathered_bytes - self._gathers // 2 * once
        return gathered + self.rounds * gradients

    def seconds(self, gpu: hardware.Gpu) -> dict[str, float]:
        """By what takes it. Launches and FSDP's traffic count only where they outlast the work."""
        on, mesh = self.footprint, self.footprint.config.mesh
        giga = 1e9 * hardware.SHARE_OF_PEAK_BANDWIDTH
        passes, layers = self.rounds * (2 + on.redoes_layers), self._layers
        rate = 1e12 * gpu.teraflops * hardware.SHARE_OF_PEAK_FLOPS
        restored = passes * _RESTORE_BYTES * on.weights.packed / mesh.tp
        work = self.flops() / rate + restored / (giga * gpu.memory_gb)
        ops = _OPS_PER_LORA_LAYER_PASS if on.config.lora.rank else _OPS_PER_LAYER_PASS
        launches = passes * layers * ops * hardware.SECONDS_PER_OP
        fsdp = self.fsdp_bytes() * self._seconds_per_gb(gpu, on.shards, mesh.tp) / giga
        trained = on.weights.trained / (on.shards * mesh.tp)
        exchanges = 1 if defers_all_reduce(mesh) else self.rounds
        between_replicas = self._seconds_per_gb(gpu, mesh.replicate, on.shards * mesh.tp)
        update_gb = hardware.HOST_MEMORY_GB if mesh.cpu_offload else gpu.memory_gb
        return {
            "compute": work + _ADAMW_BYTES * trained / (giga * update_gb),
            "launches": max(launches - work, 0),
            "fsdp": max(fsdp - max(work, launches), 0),
            "tp": 2 * self._tp_bytes() * self._seconds_per_gb(gpu, mesh.tp, 1) / giga,
            "replicas": 2 * exchanges * 4 * trained * between_replicas / giga,
            "offload": sum(self.offload_bytes().values()) / (giga * gpu.host_link_gb),
        }

    @property
    def _gathers(self) -> int:
        return 1 if gathers_once(self.footprint.config, self.footprint.shards) else 2 * self.rounds

    @property
    def _layers(self) -> int:
        spec = self.footprint.spec
        return spec.text.layers + architecture_of(spec).extent([]).encoder_layers

    def _seconds_per_gb(self, gpu: hardware.Gpu, group: int, stride: int) -> float:
        """Around a ring. Between nodes, it uses the adapters of all its ranks on each."""
        on_node = max(self.ranks_per_node // stride, 1)
        link = gpu.node_link_gb
        if group > on_node:
            link = min(link, on_node * gpu.network_gb)
        return (group - 1) / group / link

    def _tp_bytes(self) -> float:
        on, values = self.footprint, 0
        for row in self.rows:
            extent = architecture_of(on.spec).extent(row.canvases)
            values += extent.encoder_rows * extent.encoder_layers * on.spec.vision.width
            values += row.tokens * on.spec.text.layers * on.spec.text.width
        return (4 + on.redoes_layers) * on.dtype.itemsize * self.samples * values / len(self.rows)

    def _sample_flops(self, row: Row) -> float:
        on = self.footprint
        architecture, text, vision = architecture_of(on.spec), on.spec.text, on.spec.vision
        extent, trained = architecture.extent(row.canvases), on.weights.trained_in
        encoder_rows, tokens = extent.encoder_rows * extent.encoder_layers, row.tokens * text.layers
        linear = 2 * encoder_layer_products(vision, encoder_rows, 0)
        linear += 2 * tokens * sum(decoder_layer_weights(text))
        forward = row.forward_flops
        linear = min(linear, forward)  # which counts a pair's prompt once
        # Backward: the inputs' gradients, 2.5 times attention's work, and the trained weights'.
        flops = forward + linear + 2.5 * (forward - linear)
        flops += 2 * extent.encoder_rows * trained["encoder.layers"]
        flops += 2 * row.tokens * trained["decoder.layers"]
        reads_again = on.config.train.objective == "dpo"
        flops += (
            2 * row.supervised * on.weights.head * (2 + on.weights.head_trains * (1 + reads_again))
        )
        if on.redoes_layers:
            return flops + (linear if on.keeps_attention else forward)
        # Recomputation stops short of an MLP's last product, which backward does not need.
        mlps = encoder_rows * vision.width * vision.mlp_width
        mlps += 2 * tokens * text.width * text.mlp_width
        return flops + 2 * mlps * bool(on.config.train.activation_checkpointing)
