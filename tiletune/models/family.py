"""All that the rest of `checkpoint` asks of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from PIL import Image
from torch import Tensor

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.gguf.layout import Layout
from checkpoint.keys import UNUSED
from checkpoint.resize import Channels
from checkpoint.source import Description, Format, SegmentSource, Source
from checkpoint.spec import ModelSpec, ResizeRule
from checkpoint.storage.regions import Region, Segment, Segments
from tiletune.data.chat.template import ChatConventions
from tiletune.data.sample import Canvas, Normalization, Sample, TiledImage
from tiletune.distributed.shards import Shape, full_slices
from tiletune.models.common.flops import ImageSizes
from tiletune.models.common.model import Model
from tiletune.models.common.padding import Padding
from tiletune.models.common.rope import CosSin, llama_rope
from tiletune.models.common.sample_packing import PackedBatch

Spec = TypeVar("Spec", bound=ModelSpec)


class Family(ABC, Generic[Spec]):
    spec_class: type[Spec]
    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # as config.json states them
    formats: ClassVar[tuple[Format, ...]] = ("hf", "dcp")
    position_tables: ClassVar[tuple[str, ...]]
    # What an adapter holds whole after a resize: the tables, and all else in their modules.
    table_modules: ClassVar[tuple[str, ...]]
    resize_rules: ClassVar[tuple[ResizeRule, ...]] = ("bilinear",)
    shrinking_rule: ClassVar[ResizeRule] = "bilinear"  # the best of them for a smaller tile
    # For each value of data.image_fit, the image processor's settings. Training takes the first.
    image_fits: ClassVar[Mapping[str, dict[str, Any]]] = {}
    # By hub id, enough of config.json to plan a run before access is granted.
    gated_configs: ClassVar[Mapping[str, dict[str, Any]]] = {}
    # For a checkpoint that states none.
    usual_image_settings: ClassVar[dict[str, Any]]
    # The spec's own fields in a fingerprint. Stored runs know their model by it: never add one.
    fingerprinted: ClassVar[tuple[str, ...]]

    @abstractmethod
    def read_spec(self, config: dict[str, Any], assets: Assets) -> Spec:
        """From config.json. Raises ValueError for a value that it cannot take."""

    @abstractmethod
    def restated(self, assets: Assets, spec: Spec) -> Assets:
        """The source's settings, with the geometry of `spec` in every file that holds it."""

    @abstractmethod
    def tensor_shapes(self, spec: Spec) -> dict[str, Shape]:
        """By the names of the model's parameters, which every format maps to and from."""

    @abstractmethod
    def resize_table(
        self, name: str, table: Tensor, old: Spec, new: Spec, rule: ResizeRule, own: Channels
    ) -> Tensor:
        """`table` and the result are fp32, and hold only this rank's channels."""

    @abstractmethod
    def file_key(self, name: str, spec: Spec) -> str:
        """A tensor's key in a Hugging Face folder that every version of transformers loads."""

    def image_settings(self, assets: Assets) -> dict[str, Any]:
        """As an export states them."""
        return assets.image_settings() or self.usual_image_settings

    def image_fields(self, assets: Assets, tile_size: int) -> dict[str, Any]:
        """The fields of the vision spec that only the image processor's settings state."""
        return {}

    def with_image_settings(
        self, model: Description, images: dict[str, Any], path: Path
    ) -> Description:
        """`path` names the settings in messages."""
        stated = Assets(path.parent, {}).with_image_settings(images)
        fields = self.image_fields(stated, model.spec.vision.tile_size)
        spec = replace(model.spec, vision=replace(model.spec.vision, **fields))
        return replace(model, spec=spec, assets=model.assets.with_image_settings(images))

    def image_fit(self, spec: Spec) -> str | None:
        """Which of `image_fits` the model has."""
        return None

    def with_image_fit(self, model: Description, fit: str | None) -> Description:
        spec = cast(Spec, model.spec)
        if fit is None or fit == self.image_fit(spec):
            return model
        if fit not in self.image_fits:
            raise CheckpointError(
                f"data.image_fit is {fit}, and {self.title} models fit an image to their tiles in "
                "one way only. Leave the key out."
            )
        images = self.restated(model.assets, spec).image_settings()
        return self.with_image_settings(
            model, images | self.image_fits[fit], model.assets.image_settings_path()
        )

    def resize_rule(self, name: str | None, old: Spec, new: Spec) -> ResizeRule | None:
        """The rule that is named, or else the best one. None if no table changes its shape."""
        if name is not None and name not in self.resize_rules:
            raise CheckpointError(
                f"{self.title} models cannot be resized by the rule {name!r}. "
                f"Use {' or '.join(self.resize_rules)}."
            )
        before, after = self.tensor_shapes(old), self.tensor_shapes(new)
        if all(before[table] == after[table] for table in self.position_tables):
            return None
        shrinks = new.vision.tile_size < old.vision.tile_size
        return name or (self.shrinking_rule if shrinks else "bilinear")

    def module_key(self, name: str, spec: Spec) -> str:
        """Its key in the state dict of today's transformers."""
        return self.file_key(name, spec)

    def known_keys(self, name: str, spec: Spec) -> tuple[str, ...]:
        """Its key in each spelling that a model's or an adapter's file may have."""
        return self.file_key(name, spec), self.module_key(name, spec)

    def adapter_keys(self, key: str) -> tuple[str, ...]:
        """A module's key in each version of transformers that an adapter should load in."""
        return (key,)

    def peft_module(self, name: str, spec: Spec) -> str:
        """What `modules_to_save` must list for PEFT to load this tensor."""
        return self.module_key(name, spec).rpartition(".")[0]

    def facts(self, spec: Spec) -> dict[str, str]:
        """Its own lines of `tiletune convert --inspect`."""
        return {}

    def check_tables(self, spec: Spec, format: Format) -> None:
        """Refuse tables that one of the family's formats cannot hold."""
        return

    def gguf_layouts(self, spec: Spec, assets: Assets) -> dict[str, Layout]:
        """By file, if `formats` has gguf."""
        raise NotImplementedError

    def runtimes(self, spec: Spec) -> str:
        """Those that compute the function that this model is trained as."""
        return "transformers 5"

    def numerics_notice(self, spec: Spec, format: Format) -> str | None:
        """What to tell the user if the format's usual runtime computes another function."""
        return None

    # The rest is for tables that Hugging Face lays out otherwise than the model holds them.
    relaid_tables: ClassVar[tuple[str, ...]] = ()

    def in_hf_layout(self, spec: Spec) -> Spec:
        return spec

    def to_hf_layout(self, table: Tensor) -> Tensor:
        return table

    def compacted(self, source: Source, *, lossy: bool = False) -> Source:
        """Collective. Back from Hugging Face's layout, if that changes nothing or is `lossy`."""
        return source

    def hf_segments(self, regions: Mapping[str, Region], spec: Spec) -> Segments:
        """From each tensor's place in a Hugging Face file, by its name."""
        return {name: [Segment(full_slices(at.shape), (at,))] for name, at in regions.items()}

    def hf_source(self, description: Description, regions: Mapping[str, Region]) -> Source:
        """Collective."""
        assert isinstance(description.spec, self.spec_class)
        return SegmentSource(description, self.hf_segments(regions, description.spec))


class CrossKV(NamedTuple):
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
        """Of the `distinct_images`, and with the rows of `token_indices`.

        With `force_encoder`, samples without images still run every module, on a blank image
        that adds nothing. Ranks that share weights must all run the same ones.
        With `padding`, every size is rounded up, and the loss and its gradients stay the same.
        """

    def pack_prompts(
        self, prompts: Sequence[Sample], normalization: Normalization
    ) -> tuple[PackedBatch, Sequence[CrossKV | None]]:
        return self.pack(prompts, normalization), [None] * len(prompts)

    def cross_for_decoding(self, cross_kvs: Mapping[int, CrossKV | None]) -> Any:
        """PackedBatch.cross for the next token of each of these slots."""
        return None

    @abstractmethod
    def extent(self, canvases: Sequence[Canvas]) -> ImageSizes:
        """What one sample's images run through."""

    @abstractmethod
    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        """The matrix work of one sample's forward pass, short of the LM head."""
