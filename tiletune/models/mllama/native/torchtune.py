"""torchtune's own format: the model's state dict in one file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.native import NativeFormat, weight_files
from checkpoint.keys import KeyTable, renamed
from checkpoint.source import Description, SegmentSource
from checkpoint.spec import RopeScaling
from checkpoint.storage.files import interpreting, read_settings
from checkpoint.storage.regions import Region, Segments, check_tensors
from checkpoint.storage.safetensors_file import read_safetensors
from checkpoint.storage.torch_file import create_torch_file, read_torch_file
from tiletune.models.mllama.assets import completed_assets
from tiletune.models.mllama.config import MllamaSpec, MllamaText, parse_config
from tiletune.models.mllama.keys import TILED_TABLE
from tiletune.models.mllama.native import common

_POSITIONS = "encoder.clip.token_pos_embedding"
_OUTSIDE_DECODER_LAYERS: KeyTable = {
    "encoder": "encoder.clip",
    "encoder.class_embedding": "encoder.clip.cls_token_embedding.weight",
    "encoder.positions.local": f"{_POSITIONS}.local_token_positional_embedding",
    "encoder.positions.tiled": f"{_POSITIONS}.global_token_positional_embedding",
    "encoder.positions.gate": f"{_POSITIONS}.gate",
    "encoder.pre_tile.table": "encoder.clip.pre_tile_pos_embed.embedding",
    "encoder.pre_tile.gate": "encoder.clip.pre_tile_pos_embed.gate",
    "encoder.post_tile.table": "encoder.clip.post_tile_pos_embed.embedding",
    "encoder.post_tile.gate": "encoder.clip.post_tile_pos_embed.gate",
    "encoder.global_layers": "encoder.projection.layers",
    "projector": "encoder.projection.output",
    "decoder": "decoder",
    "decoder.added_tokens": "decoder.tok_embeddings.fusion_embedding",
}


def describe_torchtune(folder: Path) -> Description:
    path, stored = _read_header(folder)
    spec = _stated_spec(folder) or spec_from_shapes(stored, path)
    key = torchtune_key(TILED_TABLE, spec)
    spec = common.with_stored_geometry(spec, key, stored.get(key))
    return Description(folder, "torchtune", spec, completed_assets(Assets.read(folder), spec))


def open_torchtune(description: Description) -> SegmentSource:
    path, stored = _read_header(description.folder)
    spec = MllamaSpec.of(description)
    expected = {
        torchtune_key(name, spec): shape for name, shape in common.native_shapes(spec).items()
    }
    check_tensors(stored, expected, path, "its folder")
    return SegmentSource(description, _segments(stored, spec))


def create_torchtune(
    folder: Path, spec: MllamaSpec, dtypes: Mapping[str, torch.dtype], _: int | None = None
) -> Segments:
    """Write the sidecar and the pickle, and return where the values belong."""
    common.write_sidecar(folder, spec)
    tensors = {
        torchtune_key(name, spec): (shape, common.native_dtype(name, dtypes))
        for name, shape in common.native_shapes(spec).items()
    }
    return _segments(create_torch_file(folder / "model.pt", tensors), spec)


def _read_header(folder: Path) -> tuple[Path, dict[str, Region]]:
    path, *others = weight_files(folder)
    if others:
        raise CheckpointError(
            f"{folder} holds both {path.name} and {others[0].name}. A torchtune checkpoint is one "
            "file, and Hugging Face shards need their model.safetensors.index.json."
        )
    stored = read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
    if not any(key.startswith("encoder.clip.") for key in stored):
        raise CheckpointError(
            f"{path} does not have torchtune's keys. Hugging Face weights need config.json, and "
            "must be named model.safetensors or be listed in model.safetensors.index.json."
        )
    return path, stored


def _stated_spec(folder: Path) -> MllamaSpec | None:
    """torchtune's checkpointer copies the settings of the checkpoint that it started from."""
    if spec := common.read_sidecar(folder):
        return spec
    if (path := folder / "config.json").exists():
        if (config := read_settings(path)).get("model_type") != "mllama":
            raise CheckpointError(f"{path} describes another model than the weights beside it.")
        with interpreting(path):
            (stated := parse_config(config)).check()
        return replace(stated, numerics="meta")
    if (path := folder / "params.json").exists():
        return common.spec_from_params(read_settings(path), path)
    return None


def _segments(stored: Mapping[str, Region], spec: MllamaSpec) -> Segments:
    names = common.native_shapes(spec)
    segments = {name: [common.whole_segment(stored[torchtune_key(name, spec)])] for name in names}
    return common.joined_segments(segments, spec.text)


def torchtune_key(name: str, spec: MllamaSpec) -> str:
    if not name.startswith("decoder.layers."):
        return renamed(name, _OUTSIDE_DECODER_LAYERS)
    _, _, number, rest = name.split(".", 3)
    index, text = int(number), spec.text
    host = common.self_layers_before(index, text)
    if index not in text.cross_layers:
        return f"decoder.layers.{host}.{rest}"
    # torchtune allows one cross layer before each self layer. Any further ones are numbered.
    earlier = sum(
        common.self_layers_before(i, text) == host for i in text.cross_layers if i < index
    )
    return f"decoder.layers.{host}.fusion_layer{earlier or ''}.{rest}"


def spec_from_shapes(stored: Mapping[str, Region], path: Path) -> MllamaSpec:
    """Shapes give neither vision heads nor taps, so the encoder must be the released one."""
    try:
        text = _text_from_shapes(stored)
        hidden_size = stored["encoder.clip.cls_token_embedding.weight"].shape[0]
    except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
        raise CheckpointError(
            f"{path} is not a whole Llama 3.2 Vision state dict ({error!r}). "
            "Save the full model, with any adapter merged."
        ) from error
    layers = len(_numbers(stored, r"encoder\.clip\.layers\.(\d+)\."))
    if (hidden_size, layers) != (common.RELEASED_VISION.hidden_size, common.RELEASED_VISION.layers):
        raise CheckpointError(
            f"{path} holds a vision encoder of another size than the released one, and torchtune's "
            "files do not state its heads or taps. Put the model's config.json beside it."
        )
    return MllamaSpec(text, common.RELEASED_VISION, image_token_id=text.vocab_size, numerics="meta")


def _text_from_shapes(stored: Mapping[str, Region]) -> MllamaText:
    hosts = _numbers(stored, r"decoder\.layers\.(\d+)\.fusion_layer\.")
    cross = f"decoder.layers.{min(hosts, default=0)}.fusion_layer"
    vocab_size, hidden_size = stored["decoder.output.weight"].shape
    [head_dim] = stored[f"{cross}.attn.q_norm.scale"].shape
    return MllamaText(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=stored[f"{cross}.mlp.w1.weight"].shape[0],
        heads=hidden_size // head_dim,
        kv_heads=stored[f"{cross}.attn.k_proj.weight"].shape[0] // head_dim,
        layers=len(_numbers(stored, r"decoder\.layers\.(\d+)\.")) + len(hosts),
        cross_layers=common.cross_layer_numbers(hosts),
        norm_eps=1e-5,
        rope_theta=500000.0,
        rope_scaling=RopeScaling(),
        max_positions=common.RELEASED_POSITIONS,
    )


def _numbers(stored: Mapping[str, Region], pattern: str) -> list[int]:
    return sorted({int(match[1]) for key in stored if (match := re.match(pattern, key))})


def beyond_torchtune(spec: MllamaSpec) -> list[str]:
    """The fields of `spec` that torchtune's encoder and decoder builders have no argument for."""
    text, vision = spec.text, spec.vision
    interval = common.self_layers_before(min(text.cross_layers, default=text.layers), text) + 1
    hosts = range(interval - 1, text.layers - len(text.cross_layers), interval)
    built_text = replace(
        text,
        cross_layers=common.cross_layer_numbers(hosts),
        norm_eps=1e-5,
        rope_scaling=RopeScaling(),
    )
    built_vision = replace(vision, intermediate_size=4 * vision.hidden_size, norm_eps=1e-5)
    return common.differing_fields(text, built_text) + common.differing_fields(vision, built_vision)


TORCHTUNE = NativeFormat(
    describe_torchtune, partial(common.open_with, open_torchtune), create_torchtune
)
