"""What each family of models stores. All else finds a family here, by its spec."""

from importlib import import_module
from typing import Any

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.quantization.bitsandbytes_folder import states_four_bits
from checkpoint.spec import ModelSpec
from checkpoint.storage.files import interpreting
from tiletune.distributed.shards import Shape
from tiletune.models.family import Architecture, Family
from tiletune.models.idefics3.family import Idefics3
from tiletune.models.llava.family import Llava
from tiletune.models.mllama.family import Mllama

_FAMILIES: dict[str, Family[Any]] = {
    f.spec_class.family: f for f in (Mllama(), Idefics3(), Llava())
}
POSITION_TABLES = frozenset(name for f in _FAMILIES.values() for name in f.position_tables)
GATED_CONFIGS = {name: c for f in _FAMILIES.values() for name, c in f.gated_configs.items()}
_SHARED_FINGERPRINTED = (
    *("text.vocab_size", "text.width", "text.mlp_width", "text.heads", "text.kv_heads"),
    *("text.layers", "text.norm_eps", "text.rope_theta", "text.rope_scaling", "text.max_positions"),
    *("vision.width", "vision.mlp_width", "vision.heads", "vision.layers", "vision.norm_eps"),
    *("vision.patch_size", "vision.tile_size", "vision.max_tiles", "image_token_id", "numerics"),
)


def family_of(spec: ModelSpec) -> Family[Any]:
    return _FAMILIES[spec.family]


def tensor_shapes(spec: ModelSpec) -> dict[str, Shape]:
    return family_of(spec).tensor_shapes(spec)


def spec_from_json(stated: dict[str, Any]) -> ModelSpec:
    name = stated.get("family", "mllama")  # the first release had no other
    if name not in _FAMILIES:
        raise CheckpointError(f"This tiletune has no family {name!r}. Upgrade it.")
    spec: ModelSpec = _FAMILIES[name].spec_class.from_json(stated)
    return spec


def spec_from_config(config: dict[str, Any], assets: Assets) -> ModelSpec:
    path, kind = assets.origin / "config.json", config.get("model_type")
    family = next((f for f in _FAMILIES.values() if kind in f.model_types), None)
    if family is None:
        known = (f"{f.title} ({' or '.join(map(repr, f.model_types))})" for f in _FAMILIES.values())
        raise CheckpointError(
            f"{path} describes a model of type {kind!r}. Use one of: {', '.join(known)}."
        )
    if config.get("quantization_config") and not states_four_bits(config):
        raise CheckpointError(
            f"{path} describes a model that is quantized otherwise than to bitsandbytes' 4 bits. "
            "Use the unquantized one."
        )
    with interpreting(path):
        spec: ModelSpec = family.read_spec(config, assets)
        spec.check()
    return spec


def fingerprinted_sizes(spec: ModelSpec) -> dict[str, Any]:
    """Chosen by name, so that a field which a spec gains leaves every fingerprint as it was."""
    stated, chosen = spec.to_json(), dict[str, Any]()
    for path in (*_SHARED_FINGERPRINTED, *family_of(spec).fingerprinted):
        part, _, name = path.rpartition(".")
        (chosen.setdefault(part, {}) if part else chosen)[name] = stated.get(part, stated)[name]
    return chosen


def architecture_of(spec: ModelSpec) -> Architecture[Any]:
    module = import_module(f"tiletune.models.{spec.family}.family")
    architecture: Architecture[Any] = module.ARCHITECTURE(spec)
    return architecture
