"""Which layers LoRA adapts, which other tensors the adapter holds, and LoRA's initialization."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from checkpoint.adapter.lora import LoraLayers, LowRank, factor_names
from checkpoint.adapter.merge import Adapter
from checkpoint.spec import ModelSpec
from tiletune.config.schema import Config
from tiletune.distributed.shards import local_slices, local_tensor
from tiletune.errors import UserError
from tiletune.models.common.lora import choose_layers
from tiletune.models.registry import POSITION_TABLES, family_of, tensor_shapes


@dataclass(frozen=True)
class LoraPlan:
    layers: LoraLayers
    train_tables: bool
    # Tensors that differ from the base model's. The adapter stores them in full.
    full_weights: tuple[str, ...]
    start: Mapping[str, torch.Tensor] = field(repr=False)

    @property
    def factors(self) -> list[str]:
        return [name for layer in self.layers for name in factor_names(layer)]


def plan_lora(
    config: Config, spec: ModelSpec, base: ModelSpec, start: Adapter | None = None
) -> LoraPlan | None:
    settings = config.lora
    if start is not None:
        layers = start.layers
        for key, asked in (("rank", settings.rank), ("alpha", settings.alpha)):
            found = sorted({getattr(update, key) for update in layers.values()})
            if asked and found != [asked]:
                raise UserError(
                    f"lora.{key} is {asked}, but {start.folder} has {found}. Leave lora.{key} out."
                )
    elif settings.rank:
        update = LowRank(settings.rank, settings.alpha or 2.0 * settings.rank)
        part_of = family_of(spec).part_of
        names = (name for name in tensor_shapes(spec) if part_of(name) in config.train.trainable)
        layers = dict.fromkeys(choose_layers(names, settings.targets), update)
        if not layers:
            raise UserError(
                f"No layer of train.trainable={config.train.trainable} is among "
                f"lora.targets={settings.targets}. Widen one of the two."
            )
    else:
        return None
    full_weights = set(start.full_weights if start else ())
    # Compare in the HF layout, since an adapter may store its tables in another than its base.
    shapes, base_shapes = (tensor_shapes(family_of(s).in_hf_layout()) for s in (spec, base))
    own_tables = shapes != base_shapes or not full_weights.isdisjoint(POSITION_TABLES)
    train_tables = own_tables if settings.train_tables is None else settings.train_tables
    if own_tables or train_tables:
        full_weights.update(family_of(spec).table_modules)
    factors = start.factors if start else {}
    return LoraPlan(layers, train_tables, tuple(sorted(full_weights)), factors)


def initialize_factors(plan: LoraPlan, weights: Mapping[str, torch.Tensor], seed: int) -> None:
    """As in PEFT, A is uniform and B is zero. Drawn unsharded, so all meshes start the same."""
    for layer in plan.layers:
        a, b = factor_names(layer)
        bound = weights[a].shape[1] ** -0.5
        generator = torch.Generator().manual_seed(derived_seed(seed, layer))
        fresh = {
            a: torch.empty(weights[a].shape).uniform_(-bound, bound, generator=generator),
            b: torch.zeros(weights[b].shape),
        }
        for name, values in fresh.items():
            full = plan.start.get(name, values)
            local_tensor(weights[name]).copy_(full[local_slices(weights[name])])


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
