"""model.quantize: which weights are quantized to 4 bits, and how they are held and loaded."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from checkpoint.quantization.bitsandbytes_folder import FourBitSource, is_four_bit
from checkpoint.quantization.load import (
    is_merged_into_four_bits,
    linear_weights,
    load_dequantized,
    load_packed,
)
from checkpoint.quantization.nf4 import QuantConfig, Quantized, nf4_of
from checkpoint.source import Description, Source
from checkpoint.spec import ModelSpec
from tiletune.config.schema import Config
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.shards import local_slices, local_tensor
from tiletune.distributed.tensor_parallel import is_rowwise
from tiletune.errors import UserError
from tiletune.models.common.decoder import HostEmbedding
from tiletune.models.common.frozen_linear import FourBitLinear
from tiletune.models.common.lora import LoraLinear
from tiletune.models.common.model import Model
from tiletune.models.registry import tensor_shapes

# Keyed by weight name.
QuantPlan = Mapping[str, QuantConfig]


def is_quantized(config: Config, source: Description) -> bool:
    asked = config.model.quantize
    return is_four_bit(source) if asked is None else asked == "nf4"


def check_trainable(config: Config, source: Description) -> None:
    if is_quantized(config, source) and not config.lora.is_on:
        cause = "model.quantize=nf4 asks for" if config.model.quantize else "checkpoint.path holds"
        raise UserError(
            f"{cause} 4-bit weights, which cannot train. Set lora.rank, such as 16, or "
            "model.quantize=none to train them at full precision."
        )


def plan_quantization(config: Config, base: Source, replaced: Collection[str]) -> QuantPlan:
    """A 4-bit source keeps its own quantization. `replaced` names the tensors an adapter holds."""
    if not is_quantized(config, base.description):
        return {}
    names = [name for name in linear_weights(base.description.spec) if name not in replaced]
    if isinstance(base, FourBitSource):
        return {name: base.matrices[name].quant for name in names if name in base.matrices}
    if is_merged_into_four_bits(base.description):
        raise UserError(
            f"{config.checkpoint.path} holds an update to a 4-bit base, and quantizing the sum "
            "would round it away. Give checkpoint.path=BASE lora.adapter=ADAPTER, or "
            "model.quantize=none."
        )
    return {name: nf4_of(base.dtypes[name]) for name in names}


def quantize_layers(model: Model, quantized: QuantPlan, tp: int) -> None:
    """A layer whose TP shards would split an NF4 block holds the dequantized values instead."""
    for name, quant in quantized.items():
        path = name.removesuffix(".weight")
        columns = quant.block * (tp if is_rowwise(model, path) else 1)
        if isinstance(model.get_submodule(path), LoraLinear):
            path += ".base"
        layer = model.get_submodule(path)
        assert isinstance(layer, nn.Linear)
        if layer.in_features % columns == 0:
            model.set_submodule(path, FourBitLinear(layer, quant))


def keep_embedding_on_host(model: Model, stored: torch.dtype, dtype: torch.dtype) -> None:
    if not model.spec.tied_head:
        vocab_size, hidden_size = model.decoder.tok_embeddings.weight.shape
        model.decoder.tok_embeddings = HostEmbedding(vocab_size, hidden_size, stored, dtype)


def unquantized(
    weights: Mapping[str, Tensor], spec: ModelSpec, quantized: QuantPlan
) -> dict[str, Tensor]:
    """The weights that are loaded as the checkpoint has them."""
    stored = tensor_shapes(spec).keys() - quantized.keys()
    return {name: weight for name, weight in weights.items() if name in stored}


def load_quantized(
    base: Source,
    quantized: QuantPlan,
    weights: Mapping[str, Tensor],
    device: torch.device,
    progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Collective. Quantization runs on `device`, even if the weights are offloaded."""
    shapes = tensor_shapes(base.description.spec)
    with all_or_none():
        for done, name in enumerate(quantized, start=1):
            local, slices = local_tensor(weights[name]), local_slices(weights[name])
            scales = weights.get(name.removesuffix("weight") + "scales")
            if scales is None:
                load_dequantized(base, name, shapes[name], slices, local, device)
            elif local.numel():
                columns = slice(2 * slices[1].start, 2 * slices[1].stop)  # two codes to a byte
                into = Quantized(local, local_tensor(scales).view(quantized[name].scale_dtype))
                load_packed(base, name, shapes[name], (slices[0], columns), into, device)
            progress(done)
