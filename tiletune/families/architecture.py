"""All that the rest of tiletune asks of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from PIL import Image
from torch import Tensor

from checkpoint.spec import ModelSpec
from tiletune.data.processing.chat_template import ChatConventions
from tiletune.data.processing.sample import Canvas, Normalization, Sample
from tiletune.model.flops import Extent
from tiletune.model.inputs import Inputs
from tiletune.model.whole import Model

Spec = TypeVar("Spec", bound=ModelSpec)
# From the prompts that are still being answered to Inputs.cross for their next tokens.
CrossPlanner = Callable[[Sequence[int]], Any]


class Architecture(ABC, Generic[Spec]):
    """A family's model at one spec."""

    chat: ClassVar[ChatConventions]

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def build(self) -> Model:
        """Its parameters have the names and shapes of `tensor_shapes`."""

    def part_of(self, name: str) -> str:
        """Whether a module or parameter belongs to the encoder, the fusion or the decoder."""
        first = name.partition(".")[0]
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

    @abstractmethod
    def pack(
        self, samples: Sequence[Sample], normalization: Normalization, force_encoder: bool = False
    ) -> Inputs:
        """With `force_encoder`, samples without images still run every module, on a blank image
        that adds nothing. Ranks that share weights must all run the same ones.
        """

    def pack_prompts(
        self, prompts: Sequence[Sample], normalization: Normalization
    ) -> tuple[Inputs, CrossPlanner]:
        return self.pack(prompts, normalization), lambda _: None

    @abstractmethod
    def extent(self, canvases: Sequence[Canvas]) -> Extent:
        """What one sample's images run through."""

    @abstractmethod
    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        """The matrix work of one sample's forward pass, short of the LM head."""
