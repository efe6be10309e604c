"""A very small model with known values, and ways to damage a checkpoint of it."""

import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from checkpoint.assets.bundle import Assets
from checkpoint.source import Description
from checkpoint.spec import RopeScaling
from tiletune.models.mllama.config import MllamaSpec, MllamaText, MllamaVision
from tiletune.models.registry import tensor_shapes

SPEC = MllamaSpec(
    MllamaText(11, 8, 6, 4, 2, 2, 1e-5, 500000.0, RopeScaling(), 64, cross_layers=(1,)),
    MllamaVision(
        4, 6, 2, 1, 1e-5, patch_size=2, tile_size=4, max_tiles=2, global_layers=1, taps=(0,)
    ),
    image_token_id=11,
    numerics="transformers",
)
SHAPES = tensor_shapes(SPEC)
ASSET_FILES = {"tokenizer.json": b'{"model": {}}'}
DESCRIPTION = Description(Path("origin"), "hf", SPEC, Assets(Path("origin"), ASSET_FILES))
FP32 = dict.fromkeys(SHAPES, torch.float32)
BF16 = dict.fromkeys(SHAPES, torch.bfloat16)


def known_weights():
    """Values that depend on the name and position alone, not on any random generator."""
    return {
        name: (torch.arange(torch.Size(shape).numel()) + zlib.crc32(name.encode()) % 999)
        .view(shape)
        .div(64)
        for name, shape in SHAPES.items()
    }


def sharded(tensors):
    """Over all ranks, on the first and the last dim by turns: many shards are uneven or empty."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(tensor, mesh, [Shard(index % 2 * (tensor.ndim - 1))])
        for index, (name, tensor) in enumerate(tensors.items())
    }


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-5])


def replace_with_lfs_pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")


# The word that the message must use for each kind of damage.
DAMAGE = {
    "corrupt": flip_bit,
    "truncated": truncate,
    "missing": Path.unlink,
    "Git LFS pointer": replace_with_lfs_pointer,
}
