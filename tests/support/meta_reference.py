"""Meta's reference model on the CPU in fp32, loaded strictly from a Meta-format folder.

    with meta_model(write_meta(tiny(), tmp_path / "meta")) as model:
        logits = meta_logits(model, token_ids, images)

In a process group, each rank loads its own consolidated.NN.pth, as Meta's code does.
"""

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from fairscale.nn.model_parallel import initialize as model_parallel
from llama_models.llama3.args import ModelArgs
from llama_models.llama3.chat_format import create_vision_mask
from llama_models.llama3.multimodal import model as reference

from checkpoint.convert import convert
from checkpoint.open import open_source
from tiletune.models.mllama.native.common import read_sidecar, self_layers_before
from tiletune.models.mllama.native.meta import beyond_meta


def write_meta(source, folder, **options):
    convert(open_source(str(source)), Path(folder), "meta", **options)
    return Path(folder)


@contextmanager
def model_parallel_group():
    """Meta's layers need a process group even when they run alone."""
    with ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        model_parallel.initialize_model_parallel(dist.get_world_size())
        stack.callback(model_parallel.destroy_model_parallel)
        if dist.get_world_size() == 1:  # these collectives have no backward pass
            for verb in ("reduce", "gather"):
                name = f"{verb}_from_tensor_model_parallel_region"
                stack.enter_context(patch.object(reference, name, torch.clone))
        yield


def build_meta_model(params, spec, max_seq_len=256):
    """From params.json, with the sizes that Meta hard-codes taken from `spec`."""
    vision, text = spec.vision, spec.text
    stock_encoder = reference.VisionEncoder

    def encoder(**arguments):
        sizes = {
            "width": vision.hidden_size,
            "layers": vision.layers,
            "heads": vision.heads,
            "mlp_ratio": (vision.intermediate_size + 0.5) / vision.hidden_size,  # Meta rounds down
            "n_global_layers": vision.global_layers,
            "return_intermediate": list(vision.taps),
            "patch_size": vision.patch_size,
            "max_num_tiles": vision.max_tiles,
        }
        return stock_encoder(**arguments | sizes)

    with ExitStack() as stack:
        stack.enter_context(patch.object(reference, "VisionEncoder", encoder))
        if "text.cross_layers" in beyond_meta(spec):
            hosts = [self_layers_before(index, text) for index in text.cross_layers]
            decoder = reference.CrossAttentionTransformerText
            stack.enter_context(patch.object(decoder, "_init_fusion_schedule", lambda *_: hosts))
        arguments = ModelArgs(max_seq_len=max_seq_len, max_batch_size=1, **params)
        model = reference.CrossAttentionTransformer(arguments)
    model.vision_model.patch_size = vision.patch_size
    model.vision_model.vision_projection = reference.ColumnParallelLinear(
        vision.output_dim, text.hidden_size
    )
    return model


@contextmanager
def meta_model(folder, max_seq_len=256):
    with model_parallel_group():
        params = json.loads((folder / "params.json").read_text())
        model = build_meta_model(params, read_sidecar(folder), max_seq_len)
        shard = folder / f"consolidated.{dist.get_rank():02}.pth"
        state = torch.load(shard, weights_only=True)
        state.pop("text_model.rope.freqs", None)  # in the release, but no longer in Meta's model
        model.load_state_dict(state, strict=True)
        yield model


def meta_logits(model, token_ids, images=()):
    """[tokens, vocabulary], with a graph if gradients are on and there is one rank.

    An image is a PIL image, which Meta's code tiles, or a pair of normalized tiles
    [rows * columns, 3, side, side] and (rows, columns).
    """
    token_ids = torch.as_tensor(token_ids)
    cpu, length = torch.device("cpu"), len(token_ids)
    model.setup_cache(1, cpu, torch.float32)
    if not images:
        text = model.text_model
        states = text.get_partially_trainable_embedding(token_ids[None])
        return text(torch.arange(length), states, None, None, None, text_only_inference=True)[0]

    tile = model.image_transform
    spans = create_vision_mask(token_ids.tolist(), model.params.vocab_size)
    with patch.object(model, "image_transform", lambda x: x if isinstance(x, tuple) else tile(x)):
        caches, mask, rows = model.compute_vision_tokens_masks([list(images)], [spans], length, cpu)
    return model(torch.arange(length), token_ids[None], mask, rows, caches)[0]
