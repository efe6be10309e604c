"""All that the rest of tiletune asks of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor

from checkpoint.families.layers import UNUSED
from checkpoint.spec import ModelSpec
from tiletune.data.processing.chat_template import ChatConventions
from tiletune.data.processing.sample import Canvas, Normalization, Sample, TiledImage
from tiletune.model.flops import Extent
from tiletune.model.packed_batch import PackedBatch
from tiletune.model.padding import Padding
from tiletune.model.rope import CosSin, llama_rope
from tiletune.model.whole import Model

Spec = TypeVar("Spec", bound=ModelSpec)


class Sight(NamedTuple):
    """What the tokens of a reply read through cross layers."""

    states: Tensor  # rows of the image states
    sees_image: bool  # and does not only attend to it


class Architecture(ABC, Generic[Spec]):
    """A family's model at one spec."""

    chat: ClassVar[ChatConventions]

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def build(self) -> Model:
        """Its parameters have the names and shapes of `tensor_shapes`."""

    def part_of(self, name: str) -> str:
        """Whether a module or parameter belongs to the encoder, fusion or decoder, or is unused."""
        first = "unused" if name.startswith(UNUSED) else name.partition(".")[0]
        return "fusion" if first == "projector" else first

    @abstractmethod
    def canvas(self, width: int, height: int) -> Canvas:
        """For an image of this size."""

    @abstractmethod
    def fullest_canvas(self) -> Canvas: ...

    @abstractmethod
    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        """[3, height, width] -> [canvas.tiles, 3, tile, tile], both uint8."""

    def image_text(self, canvas: Canvas) -> str:
        """What the template's one image token becomes."""
        return self.chat.image_token

    def position_ids(self, sample: Sample) -> Tensor:
        """[..., tokens], as `rope` takes them."""
        return torch.arange(len(sample.tokens))

    def rope(self, position_ids: Tensor) -> CosSin:
        return llama_rope(self.spec.text, position_ids)

    @abstractmethod
    def pack_images(self, images: Sequence[TiledImage], normalization: Normalization) -> Any:
        """What the encoder takes."""

    def image_kind(self, canvas: Canvas) -> Hashable:
        """The encoder's shapes depend on how many tiles there are of each kind of image."""
        return None

    def joined_states(self, images: Sequence[TiledImage], states: Sequence[Tensor]) -> Tensor:
        """From each image's states, found alone, those of the images packed together."""
        return torch.cat(list(states))

    @abstractmethod
    def pack(
        self,
        samples: Sequence[Sample],
        normalization: Normalization,
        force_encoder: bool = False,
        padding: Padding | None = None,
    ) -> PackedBatch:
        """Of the `distinct_images`, and with the rows of `sample_rows`.

        With `force_encoder`, samples without images still run every module, on a blank image
        that adds nothing. Ranks that share weights must all run the same ones.
        With `padding`, every size is rounded up, and the loss and its gradients stay the same.
        """

    def pack_prompts(
        self, prompts: Sequence[Sample], normalization: Normalization
    ) -> tuple[PackedBatch, Sequence[Sight | None]]:
        return self.pack(prompts, normalization), [None] * len(prompts)

    def cross_for_decoding(self, sights: Mapping[int, Sight | None]) -> Any:
        """PackedBatch.cross for the next token of each of these slots."""
        return None

    @abstractmethod
    def extent(self, canvases: Sequence[Canvas]) -> Extent:
        """What one sample's images run through."""

    @abstractmethod
    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        """The matrix work of one sample's forward pass, short of the LM head."""
