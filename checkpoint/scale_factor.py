"""Opens a model at another scale factor, which sets how many patches make one image token."""

from dataclasses import dataclass, replace

import torch

from checkpoint.errors import CheckpointError
from checkpoint.quantization.bitsandbytes_folder import is_four_bit
from checkpoint.source import Description, Source, WrappedSource
from tiletune.distributed.shards import Slices
from tiletune.models.registry import family_of, tensor_shapes


def described_at(model: Description, scale_factor: int | None) -> Description:
    """None keeps the model's own."""
    if scale_factor in (None, model.spec.scale_factor):
        return model
    assert scale_factor
    spec = model.spec.with_scale_factor(scale_factor)
    if is_four_bit(model) and tensor_shapes(spec) != tensor_shapes(model.spec):
        raise CheckpointError(
            f"{model.folder} holds 4-bit weights, so its scale factor cannot change. Use the "
            "unquantized model, with model.quantize=nf4."
        )
    return replace(model, spec=spec)


def opened_at(source: Source, scale_factor: int | None) -> Source:
    description = described_at(source.description, scale_factor)
    return source if description is source.description else _Rescaled(source, description)


@dataclass(frozen=True)
class _Rescaled(WrappedSource):
    rescaled: Description

    @property
    def description(self) -> Description:
        return self.rescaled

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        old, new = self.base.description.spec, self.rescaled.spec
        if (shape := tensor_shapes(old)[name]) == tensor_shapes(new)[name]:
            return self.base.read(name, slices)
        rows = self.base.read(name, (slices[0], slice(0, shape[1])))
        resized = family_of(new).resize_projector(rows.double(), old)
        # Rounded here, so that training and a converted copy start from the same values.
        return resized[:, slices[1]].to(rows.dtype)
