"""An adapter in memory, and its base model with the adapter's weights and settings applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from checkpoint.adapter.lora import LoraLayers, factor_names, magnitude_name, merge, with_magnitudes
from checkpoint.assets.bundle import DEFAULTS_FILE, GENERATION_FILE, TEMPLATE_FILE, Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import describe_dcp, is_dcp
from checkpoint.quantization.bitsandbytes_folder import is_four_bit
from checkpoint.quantization.load import as_nf4, marked_as_merged
from checkpoint.scale_factor import opened_at
from checkpoint.source import Description, Source
from checkpoint.spec import ModelSpec, Numerics
from tiletune.distributed.shards import Slices, full_slices
from tiletune.models.registry import family_of, tensor_shapes

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_WRITTEN = (GENERATION_FILE, DEFAULTS_FILE, "preprocessor_config.json")


@dataclass(frozen=True)
class AdapterOrigin:
    """What an adapter was trained on. Other tools' adapters state only the location."""

    base: str  # a path or a hub id. Empty if unknown.
    # The models that the adapter fits: the run's source, and its resized copy if one was written.
    fingerprints: tuple[str, ...] = ()
    tile_size: int | None = None
    max_tiles: int | None = None
    numerics: Numerics | None = None
    quantize: str | None = None  # "nf4" if the base's linear weights were held in 4 bits
    scale_factor: int | None = None
    max_pixels: int | None = None

    @property
    def own_base(self) -> str:
        return "the adapter's own base" + (f", {self.base}" if self.base else "")

    def applied_to(self, base: ModelSpec) -> ModelSpec:
        base = base.with_scale_factor(self.scale_factor) if self.scale_factor else base
        return base.resized(self.tile_size, self.max_tiles, self.numerics, self.max_pixels)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    origin: AdapterOrigin
    layers: LoraLayers
    factors: Mapping[str, torch.Tensor] = field(repr=False)
    # Fully trained tensors (PEFT's modules_to_save). Position tables are in Hugging Face's layout.
    full_weights: Mapping[str, torch.Tensor] = field(repr=False)
    magnitudes: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)  # of DoRA


def adapted(base: Source, fingerprint: str, adapter: Adapter, *, merged: bool) -> Source:
    """Collective. The base with the adapter's full tensors and, if `merged`, its LoRA updates."""
    if adapter.origin.fingerprints and fingerprint not in adapter.origin.fingerprints:
        raise CheckpointError(
            f"The adapter {adapter.folder} was not trained on {base.description.folder}. "
            f"Use {adapter.origin.own_base}."
        )
    if adapter.magnitudes and not merged:
        raise CheckpointError(
            f"{adapter.folder} is a DoRA adapter, which tiletune can only merge into its base. To "
            f"train from the merged model, give checkpoint.path={adapter.folder} and no "
            "lora.adapter. To predict with it, set model.quantize=none."
        )
    base = opened_at(base, adapter.origin.scale_factor)
    description = described_with(base.description, adapter.folder, adapter.origin)
    spec = description.spec
    full_weights, base_shapes = dict(adapter.full_weights), tensor_shapes(base.description.spec)
    family = family_of(spec)
    has_tables = any(name in full_weights for name in family.hf_layout_tables)
    if has_tables:
        spec = family.in_hf_layout()
        for name in set(family.hf_layout_tables) - set(full_weights):
            table = base.read(name, full_slices(base_shapes[name]))
            full_weights[name] = family.to_hf_layout(table)
    layers = adapter.layers if merged else {}
    description = replace(description, spec=spec)
    if merged and (adapter.origin.quantize or is_four_bit(description)):
        description = marked_as_merged(description)
    if merged and adapter.origin.quantize:
        base = as_nf4(base, full_weights, torch.device("cpu"))
    applied = replace(adapter, full_weights=full_weights, layers=layers)
    source = _Adapted(description, base.dtypes, base, applied)
    return family.compacted(source) if has_tables else source


@dataclass(frozen=True)
class _Adapted:
    description: Description
    dtypes: Mapping[str, torch.dtype]
    base: Source
    adapter: Adapter

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        magnitudes = self.adapter.magnitudes.get(magnitude_name(name.removesuffix(".weight")))
        if magnitudes is None:
            return self._with_update(name, slices)
        rows, columns = slices  # a row's norm needs all its columns, also those of other ranks
        width = tensor_shapes(self.description.spec)[name][1]
        merged = self._with_update(name, (rows, slice(0, width)))
        return with_magnitudes(merged, magnitudes[rows])[:, columns].contiguous()

    def _with_update(self, name: str, slices: Slices) -> torch.Tensor:
        stored = self.adapter.full_weights.get(name)
        values = self.base.read(name, slices) if stored is None else stored[slices]
        layer = name.removesuffix(".weight")
        if layer not in self.adapter.layers:
            return values
        a, b = (self.adapter.factors[factor] for factor in factor_names(layer))
        return merge(values, slices, a, b, self.adapter.layers[layer].scale)


def described_with(base: Description, folder: Path, origin: AdapterOrigin) -> Description:
    """The base at the adapter's geometry, with the settings in `folder` replacing its own."""
    model = replace(base, spec=origin.applied_to(base.spec))
    own, assets = _assets_in(folder), model.assets
    template = _template(own, assets)
    names = [GENERATION_FILE, DEFAULTS_FILE]
    if "tokenizer.json" in own.files and _added_tokens(own) != _added_tokens(assets):
        names += _TOKENIZER_FILES
    files = {name: own.files[name] for name in names if name in own.files}
    assets = replace(assets, files={**assets.files, **files})
    if template and template != assets.chat_template():
        assets = assets.with_chat_template(template)
    model = replace(model, assets=assets)
    if images := own.image_settings():
        return family_of(model.spec).with_image_settings(model, images, own.image_settings_path())
    return model


def write_settings(folder: Path, model: Description) -> None:
    assets = family_of(model.spec).updated_assets(model.assets)
    files = {name: assets.files[name] for name in _WRITTEN if name in assets.files}
    if isinstance(template := assets.chat_template(), str):
        files[TEMPLATE_FILE] = template.encode()
    replace(assets, files=files).without_local_paths().write(folder)


def _assets_in(folder: Path) -> Assets:
    if not is_dcp(folder):
        return Assets.read(folder)
    stored = describe_dcp(folder)
    return family_of(stored.spec).updated_assets(stored.assets)


def _template(own: Assets, base: Assets) -> str | None:
    """Ignore a template that only repeats the base tokenizer's: the base processor's may differ."""
    template = own.chat_template()
    has_file = not own.files.keys().isdisjoint((TEMPLATE_FILE, "chat_template.json"))
    for_text = base.settings("tokenizer_config.json").get("chat_template")
    return template if has_file or template != for_text else base.chat_template()


def _added_tokens(assets: Assets) -> dict[str, int]:
    added = assets.settings("tokenizer.json").get("added_tokens", ())
    return {token["content"]: token["id"] for token in added}
