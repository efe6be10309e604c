"""Adapters on disk: PEFT's folders, and the resumable checkpoints of a LoRA run."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from checkpoint.adapter.lora import LoraLayers, LowRank, factor_names, magnitude_name
from checkpoint.adapter.merge import Adapter, AdapterOrigin, write_settings
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import is_dcp, read_weights
from checkpoint.formats.dcp.manifest import read_manifest
from checkpoint.keys import EMBEDDING, HEAD
from checkpoint.run_layout import BASE, BASE_LOCATION, RECORD
from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from checkpoint.storage.files import read_settings
from tiletune.models.registry import family_of, tensor_shapes

FORMAT_VERSION = 2
_CONFIG, _WEIGHTS, _ORIGIN = "adapter_config.json", "adapter_model.safetensors", "tiletune.json"
_SIBLING_BASE = f"../{BASE}"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|magnitude_vector(?:\.weight)?)")
# adapter_config.json keys that are supported, or that do not change what the adapter computes.
_SUPPORTED_KEYS = frozenset(
    {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "bias"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"modules_to_save", "peft_type", "peft_version", "task_type", "auto_mapping", "revision"}
    | {"base_model_name_or_path", "inference_mode", "runtime_config", "eva_config"}
    | {"megatron_core", "qalora_group_size", "ensure_weight_tying", "init_lora_weights"}
    | {"use_dora"}
)
# Other values of init_lora_weights, such as PiSSA, also change the base weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def is_adapter(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() or _run_record(folder) is not None


def run_record(origin: AdapterOrigin, layers: LoraLayers) -> dict[str, Any]:
    """Stored under "lora" in a resumable checkpoint's progress, so that it opens as an adapter."""
    return {"origin": asdict(origin), "layers": {name: asdict(x) for name, x in layers.items()}}


def read_origin(folder: Path) -> AdapterOrigin:
    if record := _run_record(folder):
        return AdapterOrigin(**record["origin"])
    fields = read_settings(folder / _ORIGIN) if (folder / _ORIGIN).exists() else {}
    if fields.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise CheckpointError(f"{folder} was written by a newer tiletune. Upgrade to read it.")
    config, run = read_settings(folder / _CONFIG), folder.resolve().parent
    base, hub_id = config.get("base_model_name_or_path") or "", fields.pop("base", "")
    if config.get("revision") and not Path(base).exists():
        base += f"@{config['revision']}"
    if fields and (base in ("", _SIBLING_BASE) or not Path(base).exists()):
        if (run / BASE).is_dir() and (base or (run / RECORD).exists()):
            base = str(run / BASE)
        elif base in ("", _SIBLING_BASE):
            location = run / BASE_LOCATION
            base = hub_id or (os.fsdecode(location.read_bytes()) if location.exists() else "")
    return AdapterOrigin(base, **fields)


def read_adapter(folder: Path, base: ModelSpec) -> Adapter:
    if not is_adapter(folder):
        raise CheckpointError(f"{folder} has no {_CONFIG}. Give a PEFT adapter's folder.")
    origin = read_origin(folder)
    family = family_of(base)
    spec = family_of(origin.applied_to(base)).in_hf_layout()
    if record := _run_record(folder):
        tensors = read_weights(folder)
        tensors |= {
            n: family.to_hf_layout(tensors[n]) for n in family.hf_layout_tables if n in tensors
        }
        layers = {name: LowRank(**fields) for name, fields in record["layers"].items()}
    else:
        tensors, layers = _read_peft(folder, spec)
    return _checked(folder, origin, layers, tensors, spec)


def write_adapter(adapter: Adapter, model: Description, dropout: float, own_base: bool) -> None:
    """Write into adapter.folder, with the keys of transformers 4.52 and later.

    The folder is meant for upload, so `origin.base` is a hub id or empty, never a local path. With
    `own_base`, the config points at the run's base/ folder instead.
    """
    spec, family = model.spec, family_of(model.spec)
    base, _, revision = (_SIBLING_BASE if own_base else adapter.origin.base).partition("@")
    modules = {n: family.module_key(f"{n}.weight").removesuffix(".weight") for n in adapter.layers}
    tensors = {
        f"{_PREFIX}{modules[layer]}.lora_{letter}.weight": adapter.factors[name]
        for layer in adapter.layers
        for letter, name in zip("AB", factor_names(layer), strict=True)
    }
    for name, tensor in adapter.full_weights.items():
        is_table = name in family.hf_layout_tables
        stored = family.to_hf_layout(tensor).flatten(1) if is_table else tensor
        tensors[_PREFIX + family.module_key(name)] = stored
    modules_to_save = {family.peft_module(name) for name in adapter.full_weights}
    usual = Counter(adapter.layers.values()).most_common(1)[0][0]
    unusual = {modules[name]: update for name, update in adapter.layers.items() if update != usual}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base or None,
        "revision": revision or None,
        "auto_mapping": {"base_model_class": _model_class(model), "parent_library": "transformers"},
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "lora_dropout": dropout,
        "rank_pattern": {module: update.rank for module, update in unusual.items()},
        "alpha_pattern": {module: update.alpha for module, update in unusual.items()},
        "target_modules": _target_modules(modules.values(), spec),
        "modules_to_save": sorted(modules_to_save) or None,
        "inference_mode": True,
    }
    origin = {"format_version": FORMAT_VERSION, **asdict(adapter.origin)}
    write_settings(adapter.folder, model)
    contiguous = {
        spelling: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
        for spelling in family.adapter_keys(key)
    }
    (adapter.folder / _WEIGHTS).write_bytes(save(contiguous, metadata={"format": "pt"}))
    for name, content in ((_CONFIG, config), (_ORIGIN, origin)):
        (adapter.folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _target_modules(adapted: Collection[str], spec: ModelSpec) -> list[str]:
    """For each module, the shortest name suffix that PEFT would match to no unadapted module."""

    def endings(module: str) -> list[str]:
        parts = module.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    keys = (family_of(spec).module_key(name) for name in tensor_shapes(spec))
    others = {key.rpartition(".")[0] for key in keys}.difference(adapted)
    taken = {ending for module in others for ending in endings(module)}
    return sorted({next(e for e in endings(module) if e not in taken) for module in adapted})


def _model_class(model: Description) -> str:
    config = family_of(model.spec).updated_assets(model.assets).settings("config.json")
    return str((config.get("architectures") or ["AutoModelForImageTextToText"])[0])


def _run_record(folder: Path) -> dict[str, Any] | None:
    return (read_manifest(folder).progress or {}).get("lora") if is_dcp(folder) else None


def _read_peft(folder: Path, spec: ModelSpec) -> tuple[dict[str, torch.Tensor], dict[str, LowRank]]:
    config = read_settings(folder / _CONFIG)
    unsupported = [key for key, value in config.items() if value and key not in _SUPPORTED_KEYS]
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_INITS:
        unsupported.append(f"init_lora_weights={start}")
    if config.get("peft_type") != "LORA" or unsupported:
        raise CheckpointError(
            f"{folder / _CONFIG} asks for {', '.join(unsupported) or config.get('peft_type')}, and "
            "only LoRA and DoRA are supported. Merge it with PEFT, and pass that as "
            "checkpoint.path."
        )
    path, stored = _read_weights(folder)
    family, shapes = family_of(spec), tensor_shapes(spec)
    names = {key: name for name in shapes for key in family.known_keys(name)}
    tensors, layers = {}, dict[str, LowRank]()
    # Sorted, because safetensors' order varies and all ranks must run collectives in one order.
    for full_key, tensor in sorted(stored.items()):
        key = full_key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        factor = _FACTOR.fullmatch(key)
        name = names.get(f"{factor[1]}.weight" if factor else key)
        unties = spec.tied_head and name == EMBEDDING  # PEFT would not update the tied head
        if name is None or unties or (factor and not _takes_lora(name, shapes[name])):
            raise CheckpointError(
                f"{path} {_diagnose(key)} ({full_key}), which tiletune cannot apply to this model. "
                "Check the base model, or merge the adapter with PEFT first."
            )
        if not factor:
            fits = name in family.hf_layout_tables and tensor.numel() == math.prod(shapes[name])
            tensors[name] = tensor.view(shapes[name]) if fits else tensor
            continue
        layer = name.removesuffix(".weight")
        a, b = factor_names(layer)
        tensors[{"A": a, "B": b, None: magnitude_name(layer)}[factor[2]]] = tensor
        layers.setdefault(layer, _low_rank(config, factor[1]))
    is_dora = bool(config.get("use_dora"))
    if any((magnitude_name(layer) in tensors) != is_dora for layer in layers):
        raise CheckpointError(
            f"{path} {'lacks' if is_dora else 'has'} DoRA's magnitude vectors, and use_dora is "
            f"{json.dumps(is_dora)} in {_CONFIG}. Save the adapter again."
        )
    return tensors, layers


def _read_weights(folder: Path) -> tuple[Path, dict[str, torch.Tensor]]:
    path, pickled = folder / _WEIGHTS, folder / "adapter_model.bin"
    try:
        if pickled.exists() and not path.exists():
            path = pickled
            return path, dict(torch.load(path, map_location="cpu", weights_only=True))
        return path, load(path.read_bytes())  # load_file takes only names in UTF-8
    except (OSError, SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise CheckpointError(
            f"Cannot read {path}: {str(error).partition('. ')[0]}. It may be missing, cut short, a "
            "Git LFS pointer, or hold more than tensors. Download or save it again."
        ) from error


def _diagnose(key: str) -> str:
    if "lora_embedding_" in key:
        return "has LoRA on an embedding"
    if "lm_head" in key or "embed_tokens" in key:
        return "changes the LM head or the embedding"
    return "has a tensor of another layer or model"


def _takes_lora(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and (".attn." in name or ".mlp." in name or name.startswith("projector"))


def _low_rank(config: Mapping[str, Any], module: str) -> LowRank:
    def setting(key: str, patterns: str) -> Any:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return config.get(key, 8)  # PEFT's default for both

    update = LowRank(setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern"))
    if config.get("use_rslora"):
        return replace(update, alpha=update.alpha * math.sqrt(update.rank))
    return update


def _checked(
    folder: Path,
    origin: AdapterOrigin,
    layers: LoraLayers,
    tensors: dict[str, torch.Tensor],
    spec: ModelSpec,
) -> Adapter:
    shapes = tensor_shapes(spec)
    factor_shapes: dict[str, tuple[int, ...]] = {}
    magnitude_shapes: dict[str, tuple[int, ...]] = {}
    for layer, update in layers.items():
        rows, columns = shapes.get(f"{layer}.weight", (0, 0))
        a, b = factor_names(layer)
        factor_shapes |= {a: (update.rank, columns), b: (rows, update.rank)}
        if magnitude_name(layer) in tensors:
            magnitude_shapes[magnitude_name(layer)] = (rows,)
    lora_shapes = factor_shapes | magnitude_shapes
    full_weights = {name: tensor for name, tensor in tensors.items() if name not in lora_shapes}
    expected = lora_shapes | {name: shapes.get(name, ()) for name in full_weights}
    for name, shape in expected.items():
        if name not in tensors or tensors[name].shape != shape:
            found = list(tensors[name].shape) if name in tensors else "nothing"
            has_more_tokens = name in (EMBEDDING, HEAD) and found[1:] == [*shape[1:]]
            remedy = (
                "It was trained with added tokens, or another vocabulary. Merge it with PEFT, "
                "after resize_token_embeddings, and pass that as checkpoint.path"
                if has_more_tokens
                else f"Use {origin.own_base}"
            )
            raise CheckpointError(
                f"The adapter {folder} has {found} for {name}, where the base model needs "
                f"{list(shape)}. {remedy}."
            )
    if not layers:
        raise CheckpointError(f"The adapter {folder} has no LoRA weights. Copy it again.")
    factors = {name: tensors[name] for name in factor_shapes}
    magnitudes = {name: tensors[name] for name in magnitude_shapes}
    return Adapter(folder, origin, layers, factors, full_weights, magnitudes)
