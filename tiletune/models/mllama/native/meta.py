"""Meta's folders: params.json, and one consolidated.NN.pth for each tensor-parallel rank."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.native import SIDECAR, NativeFormat, numbered_shards, shard_files
from checkpoint.keys import KeyTable, renamed
from checkpoint.source import Description, SegmentSource
from checkpoint.storage.files import read_settings, settings_bytes
from checkpoint.storage.regions import Region, Segment, Segments, check_tensors
from checkpoint.storage.torch_file import create_torch_file, read_torch_file
from tiletune.distributed.shards import Shape, full_slices
from tiletune.models.mllama.assets import completed_assets
from tiletune.models.mllama.config import MllamaSpec
from tiletune.models.mllama.keys import TILED_TABLE
from tiletune.models.mllama.native import common

_ENCODER = "vision_model.vision_encoder"
_PROJECTIONS = {"q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "output_proj": "wo"}
_VISION_BLOCK: KeyTable = {
    **{f"attn.{ours}": f"attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    "mlp.w1": "mlp.c_fc",
    "mlp.w2": "mlp.c_proj",
    "sa_norm": "ln_1",
    "mlp_norm": "ln_2",
    "sa_scale.scale": "gate_attn",
    "mlp_scale.scale": "gate_ffn",
}
_TEXT_LAYER: KeyTable = {
    **{f"attn.{ours}": f"attention.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    "attn.q_norm.scale": "attention.q_norm.weight",
    "attn.k_norm.scale": "attention.k_norm.weight",
    "mlp": "feed_forward",
    "sa_norm.scale": "attention_norm.weight",
    "ca_norm.scale": "attention_norm.weight",
    "mlp_norm.scale": "ffn_norm.weight",
    "ca_scale.scale": "gate_attn",
    "mlp_scale.scale": "gate_ffwd",
}
_OUTSIDE_LAYERS: KeyTable = {
    "encoder": _ENCODER,
    "encoder.conv": f"{_ENCODER}.conv1._linear",
    "encoder.positions.local": f"{_ENCODER}.positional_embedding",
    "encoder.positions.tiled": f"{_ENCODER}.gated_positional_embedding",
    "encoder.positions.gate": f"{_ENCODER}.gated_positional_embedding_gate",
    "encoder.pre_tile.table": f"{_ENCODER}.pre_tile_pos_embed.embedding",
    "encoder.pre_tile.gate": f"{_ENCODER}.pre_tile_pos_embed.gate",
    "encoder.post_tile.table": f"{_ENCODER}.post_tile_pos_embed.embedding",
    "encoder.post_tile.gate": f"{_ENCODER}.post_tile_pos_embed.gate",
    "projector": "vision_model.vision_projection",
    "decoder": "text_model",
    "decoder.added_tokens": "text_model.learnable_embedding",
    "decoder.norm.scale": "text_model.norm.weight",
}
_CUT_BY_ROWS = {
    *("wq", "wk", "wv", "w1", "w3", "c_fc", "_linear", "vision_projection"),
    *("tok_embeddings", "learnable_embedding", "output"),
}
_CUT_BY_COLUMNS = {"wo", "w2", "c_proj"}
_CONV = "encoder.conv.weight"
_UNUSED_KEY = "text_model.rope.freqs"
# Meta cuts the 90B into 8 shards, and leaves the 11B whole.
_LARGEST_UNSHARDED = 40_000_000_000


def meta_key(name: str, spec: MllamaSpec) -> str:
    match name.split(".", 3):
        case ["encoder", "layers" | "global_layers" as stack, index, rest]:
            tower = stack.replace("layers", "transformer")
            return f"{_ENCODER}.{tower}.resblocks.{index}.{renamed(rest, _VISION_BLOCK)}"
        case ["decoder", "layers", index, rest]:
            earlier = common.self_layers_before(int(index), spec.text)
            layer = f"layers.{earlier}"
            if int(index) in spec.text.cross_layers:
                layer = f"cross_attention_layers.{int(index) - earlier}"
            return f"text_model.{layer}.{renamed(rest, _TEXT_LAYER)}"
    return renamed(name, _OUTSIDE_LAYERS)


def shard_dim(key: str) -> int | None:
    """None if every shard holds the whole tensor."""
    *_, module, parameter = key.split(".")
    if module in _CUT_BY_ROWS:
        return 0
    return 1 if module in _CUT_BY_COLUMNS and parameter == "weight" else None


def describe_meta(folder: Path) -> Description:
    path = folder / "params.json"
    spec = common.read_sidecar(folder) or common.spec_from_params(read_settings(path), path)
    if files := shard_files(folder):
        key = meta_key(TILED_TABLE, spec)
        spec = common.with_stored_geometry(spec, key, read_torch_file(files[0]).get(key))
    return Description(folder, "meta", spec, completed_assets(Assets.read(folder), spec))


def open_meta(description: Description) -> SegmentSource:
    folder, spec = description.folder, MllamaSpec.of(description)
    files = shard_files(folder) or numbered_shards(folder, 1)
    shards = [read_torch_file(path) for path in files]
    _check_none_missing(shards[0], len(shards), description)
    expected = {meta_key(name, spec): shape for name, shape in _shapes(spec, len(files)).items()}
    for path, shard in zip(files, shards, strict=True):
        shard.pop(_UNUSED_KEY, None)
        check_tensors(
            shard, expected, path, SIDECAR if (folder / SIDECAR).exists() else "params.json"
        )
    return SegmentSource(description, _segments(shards, spec))


def create_meta(
    folder: Path, spec: MllamaSpec, dtypes: Mapping[str, torch.dtype], shards: int | None
) -> Segments:
    """Write the settings and the pickles, and return where the values belong."""
    count = shard_count(spec, shards)
    (folder / "params.json").write_bytes(settings_bytes(common.params_from_spec(spec)))
    common.write_sidecar(folder, spec)
    tensors = {
        meta_key(name, spec): (shape, common.native_dtype(name, dtypes))
        for name, shape in _shapes(spec, count).items()
    }
    return _segments(
        [create_torch_file(path, tensors) for path in numbered_shards(folder, count)], spec
    )


def shard_count(spec: MllamaSpec, wanted: int | None) -> int:
    if wanted is None:
        parameters = sum(map(prod, common.native_shapes(spec).values()))
        wanted = 8 if parameters > _LARGEST_UNSHARDED else 1
    _shapes(spec, wanted)  # refuses a count that does not divide the model
    return wanted


def beyond_meta(spec: MllamaSpec) -> list[str]:
    """The fields of `spec` for which Meta's code hard-codes other values."""
    built = common.parse_params(common.params_from_spec(spec))
    return common.differing_fields(spec.text, built.text) + common.differing_fields(
        spec.vision, built.vision
    )


def _check_none_missing(first: Mapping[str, Region], found: int, description: Description) -> None:
    spec = MllamaSpec.of(description)
    head = first.get(meta_key("decoder.output.weight", spec))
    rows = head.shape[0] if head and head.shape else 0
    if rows and spec.text.vocab_size % rows == 0 and spec.text.vocab_size // rows > found:
        files = numbered_shards(description.folder, spec.text.vocab_size // rows)
        raise CheckpointError(
            f"{files[found]} is missing: this checkpoint has {len(files)} shards. Copy them all."
        )


def _shapes(spec: MllamaSpec, count: int) -> dict[str, Shape]:
    """Each tensor's shape in one of `count` shards."""
    shapes = common.native_shapes(spec)
    shapes[_CONV] = (shapes[_CONV][0], prod(shapes[_CONV][1:]))
    dims = {name: dim for name in shapes if (dim := shard_dim(meta_key(name, spec))) is not None}
    sizes = {"the key-value heads": spec.text.kv_heads, "the vision heads": spec.vision.heads}
    for what, size in (sizes | {name: shapes[name][dim] for name, dim in dims.items()}).items():
        if count < 1 or size % count:
            raise CheckpointError(
                f"{count} Meta shards do not divide {what} ({size}). Use a number that does."
            )
    for name, dim in dims.items():
        shape = shapes[name]
        shapes[name] = (*shape[:dim], shape[dim] // count, *shape[dim + 1 :])
    return shapes


def _segments(shards: Sequence[Mapping[str, Region]], spec: MllamaSpec) -> Segments:
    segments: dict[str, list[Segment]] = {}
    for name, shape in common.native_shapes(spec).items():
        key = meta_key(name, spec)
        regions = [shard[key] for shard in shards]
        if name == _CONV:
            regions = [region.unflattened((region.shape[0], *shape[1:])) for region in regions]
        if (dim := shard_dim(key)) is None:
            segments[name] = [common.whole_segment(*regions)]
            continue
        whole, size = full_slices(shape), regions[0].shape[dim]
        segments[name] = [
            Segment((*whole[:dim], slice(i * size, (i + 1) * size), *whole[dim + 1 :]), (region,))
            for i, region in enumerate(regions)
        ]
    return common.joined_segments(segments, spec.text)


META = NativeFormat(describe_meta, partial(common.open_with, open_meta), create_meta, shard_count)
