"""A model's fingerprint. Runs and adapters store it, so its definition must never change."""

import hashlib
import json
from fnmatch import fnmatchcase
from typing import Any

import torch

from checkpoint.source import Source
from checkpoint.spec import ModelSpec
from checkpoint.storage.regions import raw_bytes
from tiletune.distributed.shards import Shape
from tiletune.models.registry import family_of, tensor_shapes

_SAMPLED_VALUES = 32
_SPEC_FIELDS = (
    *("text.vocab_size", "text.width", "text.mlp_width", "text.heads", "text.kv_heads"),
    *("text.layers", "text.norm_eps", "text.rope_theta", "text.rope_scaling", "text.max_positions"),
    *("vision.width", "vision.mlp_width", "vision.heads", "vision.layers", "vision.norm_eps"),
    *("vision.patch_size", "vision.tile_size", "vision.max_tiles", "image_token_id", "numerics"),
)
_MODULE_ORDER = (
    *("encoder.class_embedding", "encoder.conv", "encoder.class_token", "encoder.positions"),
    *("encoder.pre_tile", "encoder.post_tile", "encoder.ln_", "encoder.unused.ln_post"),
    *("encoder.layers", "encoder.global_layers", "encoder", "projector", "decoder.tok_embeddings"),
    *("decoder.layers", ""),
)
# Within a layer. Tensors that match the same pattern keep the model's order.
_LAYER_ORDER = ("*_proj.weight", "*_proj.bias", "*.mlp.*", "decoder.*.mlp_norm.*", "*")


def weights_fingerprint(source: Source) -> str:
    """Identifies a model by its spec and a few values of every tensor. It is not a checksum."""
    spec = source.description.spec
    digest = hashlib.sha256(json.dumps(_sizes(spec), sort_keys=True).encode())
    for name, (*leading, last) in sorted(tensor_shapes(spec).items(), key=_sort_key):
        count = min(last, _SAMPLED_VALUES)
        for halves in range(3):  # the start, the middle and the end
            rows = [(size - 1) * halves // 2 for size in leading]
            start = (last - count) * halves // 2
            slices = (*(slice(row, row + 1) for row in rows), slice(start, start + count))
            digest.update(raw_bytes(source.read(name, slices).to(torch.float64).contiguous()))
    return digest.hexdigest()[:32]


def _sizes(spec: ModelSpec) -> dict[str, Any]:
    """Only the listed fields, so that adding a field to a spec changes no fingerprint."""
    stated, chosen = spec.to_json(), dict[str, Any]()
    for path in (*_SPEC_FIELDS, *family_of(spec).fingerprinted):
        part, _, name = path.rpartition(".")
        (chosen.setdefault(part, {}) if part else chosen)[name] = stated.get(part, stated)[name]
    return chosen


def _sort_key(tensor: tuple[str, Shape]) -> tuple[int, list[int], int]:
    name, _ = tensor
    return (
        next(i for i, prefix in enumerate(_MODULE_ORDER) if name.startswith(prefix)),
        [int(part) for part in name.split(".") if part.isdigit()],
        next(i for i, pattern in enumerate(_LAYER_ORDER) if fnmatchcase(name, pattern)),
    )
