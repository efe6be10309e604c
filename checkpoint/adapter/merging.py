"""A LoRA adapter in memory, and a base model seen through one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from checkpoint.adapter.lora import LoraLayers, factor_names, merge
from checkpoint.adapter.settings import with_own_settings
from checkpoint.errors import CheckpointError
from checkpoint.families import family_of, tensor_shapes
from checkpoint.four_bit.loading import as_nf4, marked_as_merged
from checkpoint.four_bit.stored import is_four_bit
from checkpoint.ranks.boxes import Box, whole_box
from checkpoint.source import Description, Source
from checkpoint.spec import ModelSpec, Numerics


@dataclass(frozen=True)
class AdapterOrigin:
    """What an adapter was trained on. Other tools' adapters state only the location."""

    base: str  # empty if it is not known
    # Of each model that it fits: the run's source, and the resized copy if one was written.
    fingerprints: tuple[str, ...] = ()
    tile_size: int | None = None
    max_tiles: int | None = None
    numerics: Numerics | None = None
    quantize: str | None = None  # "nf4" if the base's linear weights were held in 4 bits

    @property
    def own_base(self) -> str:
        return "the adapter's own base" + (f", {self.base}" if self.base else "")

    def applied_to(self, base: ModelSpec) -> ModelSpec:
        return base.resized(self.tile_size, self.max_tiles, self.numerics)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    origin: AdapterOrigin
    layers: LoraLayers
    factors: Mapping[str, torch.Tensor] = field(repr=False)
    # Tensors that replace the base's. Tables are in Hugging Face's layout.
    whole: Mapping[str, torch.Tensor] = field(repr=False)


def described_with(base: Description, folder: Path, origin: AdapterOrigin) -> Description:
    """The base at the adapter's geometry, and with the settings that it was trained with."""
    return with_own_settings(replace(base, spec=origin.applied_to(base.spec)), folder)


def adapted(base: Source, fingerprint: str, adapter: Adapter, *, merged: bool) -> Source:
    """Collective. The base with the adapter's whole tensors and, if `merged`, its updates."""
    if adapter.origin.fingerprints and fingerprint not in adapter.origin.fingerprints:
        raise CheckpointError(
            f"The adapter {adapter.folder} was not trained on {base.description.folder}. "
            f"Use {adapter.origin.own_base}."
        )
    description = described_with(base.description, adapter.folder, adapter.origin)
    spec = description.spec
    whole, base_shapes = dict(adapter.whole), tensor_shapes(base.description.spec)
    family = family_of(spec)
    has_tables = any(name in whole for name in family.relaid_tables)
    if has_tables:
        spec = family.in_hf_layout(spec)
        for name in set(family.relaid_tables) - set(whole):
            whole[name] = family.to_hf_layout(base.read(name, whole_box(base_shapes[name])))
    layers = adapter.layers if merged else {}
    description = replace(description, spec=spec)
    if merged and (adapter.origin.quantize or is_four_bit(description)):
        description = marked_as_merged(description)
    if merged and adapter.origin.quantize:
        base = as_nf4(base, whole, torch.device("cpu"))
    source = _Adapted(description, base, replace(adapter, whole=whole, layers=layers))
    return family.compacted(source) if has_tables else source


@dataclass(frozen=True)
class _Adapted:
    description: Description
    base: Source
    adapter: Adapter

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return self.base.dtypes

    def read(self, name: str, box: Box) -> torch.Tensor:
        whole = self.adapter.whole.get(name)
        values = self.base.read(name, box) if whole is None else whole[box]
        layer = name.removesuffix(".weight")
        if layer not in self.adapter.layers:
            return values
        a, b = (self.adapter.factors[factor] for factor in factor_names(layer))
        return merge(values, box, a, b, self.adapter.layers[layer].scale)
