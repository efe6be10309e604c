"""A whole model, in the three parts that every family has."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.families.layers import UNUSED
from checkpoint.spec import ModelSpec
from tiletune.model.decoder import Decoder, HostEmbedding, ReadOut
from tiletune.model.inputs import Inputs


class Model(nn.Module):
    """Parameters start uninitialized. Build it on the meta device and load a checkpoint."""

    def __init__(
        self, spec: ModelSpec, encoder: nn.Module, projector: nn.Module, decoder: Decoder
    ) -> None:
        super().__init__()
        self.spec = spec
        self.encoder, self.projector, self.decoder = encoder, projector, decoder

    def forward(self, inputs: Inputs, read_out: ReadOut = F.linear) -> Tensor:
        """By default, the logits at inputs.read_rows."""
        image_states = self.encode(inputs.images) if inputs.images else inputs.image_states
        output: Tensor = self.decoder(inputs, image_states, read_out)
        return output

    def encode(self, images: object) -> Tensor:
        states: Tensor = self.projector(self.encoder(images))
        return states

    def allocate(self, device: torch.device | str) -> None:
        self.to_empty(device=device)
        for weight in self.host_weights():
            on_host = torch.empty_like(weight, device="cpu")
            self.decoder.tok_embeddings.weight = nn.Parameter(on_host, requires_grad=False)

    def host_weights(self) -> list[nn.Parameter]:
        """Those that are never sharded and never moved."""
        embedding = self.decoder.tok_embeddings
        return list(embedding.parameters()) if isinstance(embedding, HostEmbedding) else []

    def blocks(self) -> list[nn.Module]:
        """Every transformer layer, in the order they run. Each has an `attn` and an `mlp`."""
        used = (module for name, module in self.named_modules() if not name.startswith(UNUSED))
        return [module for module in used if hasattr(module, "attn")]

    def weights(self) -> dict[str, nn.Parameter]:
        """Parameters under their checkpoint names, which LoRA's wrapping does not change."""
        return {name.replace(".base.", "."): p for name, p in self.named_parameters()}
