"""The model of every family: a vision encoder, a projector and a decoder."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.keys import UNUSED
from checkpoint.spec import ModelSpec
from tiletune.models.common.block import Block
from tiletune.models.common.decoder import Decoder, HostEmbedding, LossHead
from tiletune.models.common.sample_packing import PackedBatch


class Model(nn.Module):
    """Parameters start uninitialized. Build it on the meta device and load a checkpoint."""

    def __init__(
        self, spec: ModelSpec, encoder: nn.Module, projector: nn.Module, decoder: Decoder
    ) -> None:
        super().__init__()
        self.spec = spec
        self.encoder, self.projector, self.decoder = encoder, projector, decoder

    def forward(self, batch: PackedBatch, loss_head: LossHead = F.linear) -> Tensor:
        """By default, the logits at batch.logits_to_keep."""
        image_states = self.encode(batch.images) if batch.images else batch.image_states
        output: Tensor = self.decoder(batch, image_states, loss_head)
        return output

    def encode(self, images: object) -> Tensor:
        states: Tensor = self.projector(self.encoder(images))
        return states

    def embed_on_host(self, batch: PackedBatch) -> PackedBatch:
        """Look up a HostEmbedding before the batch goes to the GPU, so that forward never syncs."""
        embedding = self.decoder.tok_embeddings
        if not isinstance(embedding, HostEmbedding):
            return batch
        return replace(batch, inputs_embeds=embedding.forward(batch.input_ids))

    def allocate(self, device: torch.device | str) -> None:
        self.to_empty(device=device)
        for weight in self.host_weights():
            on_host = torch.empty_like(weight, device="cpu")
            self.decoder.tok_embeddings.weight = nn.Parameter(on_host, requires_grad=False)

    def host_weights(self) -> list[nn.Parameter]:
        """The parameters that stay in host memory, unsharded."""
        embedding = self.decoder.tok_embeddings
        return list(embedding.parameters()) if isinstance(embedding, HostEmbedding) else []

    def blocks(self) -> list[Block]:
        """Every transformer layer, in the order they run."""
        used = (module for name, module in self.named_modules() if not name.startswith(UNUSED))
        return [module for module in used if isinstance(module, Block)]

    def weights(self) -> dict[str, nn.Parameter]:
        """Parameters under their checkpoint names, which LoRA's wrapping does not change."""
        return {name.replace(".base.", "."): p for name, p in self.named_parameters()}
