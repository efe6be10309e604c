"""The list of model families. All other code finds a family here, by its spec."""

from typing import Any

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.native import NativeFormat
from checkpoint.quantization.bitsandbytes_folder import states_four_bits
from checkpoint.source import Format
from checkpoint.spec import ModelSpec
from checkpoint.storage.files import interpreting
from tiletune.distributed.shards import Shape
from tiletune.models.family import Family
from tiletune.models.gemma3.family import Gemma3
from tiletune.models.idefics3.family import Idefics3
from tiletune.models.llava.family import Llava
from tiletune.models.mllama.family import Mllama
from tiletune.models.mllama.native.meta import META
from tiletune.models.mllama.native.torchtune import TORCHTUNE
from tiletune.models.qwen3_vl.family import Qwen3VL

_FAMILIES: dict[str, type[Family[Any]]] = {
    family.spec_class.family: family for family in (Mllama, Idefics3, Llava, Gemma3, Qwen3VL)
}
NATIVE_FORMATS: dict[Format, NativeFormat] = {"meta": META, "torchtune": TORCHTUNE}
POSITION_TABLES = frozenset(name for f in _FAMILIES.values() for name in f.position_tables)
GATED_CONFIGS = {name: c for f in _FAMILIES.values() for name, c in f.gated_configs.items()}


def family_of(spec: ModelSpec) -> Family[Any]:
    return _FAMILIES[spec.family](spec)


def tensor_shapes(spec: ModelSpec) -> dict[str, Shape]:
    return family_of(spec).shapes


def spec_from_json(stated: dict[str, Any]) -> ModelSpec:
    name = stated.get("family", "mllama")  # the first release had no other
    if name not in _FAMILIES:
        raise CheckpointError(f"This tiletune has no family {name!r}. Upgrade it.")
    return _FAMILIES[name].spec_class.from_json(stated)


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
