"""Activation checkpointing, layer by layer. It can change between micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Self, get_args

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tiletune.config.schema import Mode
from tiletune.models.common.model import Model

MODES: tuple[Mode, ...] = get_args(Mode)

_ATTENTION_KERNELS = [
    torch.ops.torch_attn._varlen_attn.default,
    *(
        getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention{device}").default
        for kind, device in (("flash", ""), ("flash", "_for_cpu"), ("efficient", ""), ("cudnn", ""))
    ),
]


@dataclass(frozen=True)
class Checkpointing:
    """The mode of each layer, in the order they run."""

    encoder: tuple[Mode, ...]
    decoder: tuple[Mode, ...]
    has_dropout: bool = False  # if so, recomputation must restore the RNG state

    def everywhere(self, mode: Mode) -> Self:
        return replace(
            self, encoder=(mode,) * len(self.encoder), decoder=(mode,) * len(self.decoder)
        )

    def __str__(self) -> str:
        if len(modes := {*self.encoder, *self.decoder}) == 1:
            return modes.pop()
        parts = (
            " and ".join(f"{mode} in {len(list(same))}" for mode, same in groupby(own))
            + f" {name} layers"
            for name, own in (("encoder", self.encoder), ("decoder", self.decoder))
        )
        return ", ".join(parts)


def apply_checkpointing(model: Model, checkpointing: Checkpointing) -> None:
    """Replacing `forward`, unlike a wrapper module, keeps parameter names and FSDP's hooks."""
    if getattr(model, "checkpointing", None) == checkpointing:
        return
    model.checkpointing = checkpointing  # type: ignore[assignment]
    modes = (*checkpointing.encoder, *checkpointing.decoder)
    for block, mode in zip(model.blocks(), modes, strict=True):
        for module in (block, block.mlp):
            if isinstance(module.forward, _Checkpointed):
                module.forward = module.forward.function
        options: dict[str, Any] = {"preserve_rng_state": checkpointing.has_dropout}
        if mode == "keep_attention":
            keep = partial(create_selective_checkpoint_contexts, _ATTENTION_KERNELS)
            options["context_fn"] = keep
        if mode != "none":
            # An MLP holds half of a block's activations, and is the cheapest part to redo.
            module = block.mlp if mode == "selective" else block
            module.forward = _Checkpointed(module.forward, options)


@dataclass(frozen=True)
class _Checkpointed:
    function: Callable[..., Any]
    options: dict[str, Any]

    def __call__(self, *inputs: Any) -> Any:
        return checkpoint(self.function, *inputs, use_reentrant=False, **self.options)
