"""SigLIP, and the pixel shuffle that follows it."""

from torch import Tensor

from tiletune.models.common.vit import Siglip


class Encoder(Siglip):
    def merge(self, squares: Tensor) -> Tensor:
        shuffled = squares.transpose(1, 2).flatten(2).flatten(0, 1)
        return shuffled.clone()  # FSDP warns about returned views
