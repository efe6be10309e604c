"""The whole model, and the three parts that a user chooses to train."""

import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.spec import ModelSpec
from tiletune.families.mllama.encoder import Encoder
from tiletune.model.decoder import Decoder, ReadOut
from tiletune.model.inputs import Inputs


class Mllama(nn.Module):
    """Parameters start uninitialized. Build it on the meta device and load a checkpoint."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = Encoder(spec)
        self.projector = nn.Linear(spec.vision.output_width, spec.text.width)
        self.decoder = Decoder(spec.text)

    def forward(self, inputs: Inputs, read_out: ReadOut = F.linear) -> Tensor:
        """By default, the logits at inputs.read_rows."""
        image_states = self.projector(self.encoder(inputs.images)) if inputs.images else None
        output: Tensor = self.decoder(inputs, image_states, read_out)
        return output

    def blocks(self) -> list[nn.Module]:
        """Every transformer layer, in the order they run."""
        return [*self.encoder.layers, *self.encoder.global_layers, *self.decoder.layers]

    def weights(self) -> dict[str, nn.Parameter]:
        """Parameters under their checkpoint names, which LoRA's wrapping does not change."""
        return {name.replace(".base.", "."): p for name, p in self.named_parameters()}


def part_of(name: str, spec: ModelSpec) -> str:
    """Whether a module or parameter belongs to the encoder, the fusion or the decoder."""
    match name.split("."):
        case ["encoder", *_]:
            return "encoder"
        case ["projector", *_]:
            return "fusion"
        case ["decoder", "layers", index, *_] if int(index) in spec.text.cross_layers:
            return "fusion"
    return "decoder"
