"""The protocol of a model family. docs/contributing.md says how to add a family."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast, get_args

import torch
from PIL import Image
from torch import Tensor

from checkpoint.assets.bundle import Assets
from checkpoint.formats.gguf.layout import Layout
from checkpoint.formats.hf.config import OWN_KEY, Settings
from checkpoint.keys import POSITIONS, UNUSED, KeyTable, renamed
from checkpoint.resize import Channels, resize_grid
from checkpoint.source import Description, Format, SegmentSource, Source
from checkpoint.spec import ImageFit, ModelSpec, ResizeRule
from checkpoint.storage.files import interpreting
from checkpoint.storage.regions import Region, Segment, Segments
from tiletune.data.chat.template import ChatConventions
from tiletune.data.sample import Canvas, Normalization, Sample, TiledImage
from tiletune.distributed.shards import Shape, full_slices
from tiletune.models.common.flops import ImageSizes, count_flops
from tiletune.models.common.model import Model
from tiletune.models.common.padding import Padding
from tiletune.models.common.rope import CosSin, llama_rope
from tiletune.models.common.sample_packing import PackedBatch
from tiletune.models.common.tp_plan import TpPlan

Spec = TypeVar("Spec", bound=ModelSpec)


class CrossKV(NamedTuple):
    """The image states that some text reads through cross-attention."""

    states: Tensor  # indices into the batch's image states
    sees_image: bool  # False for text before its first image, which skips the block's MLP


class Family(ABC, Generic[Spec]):
    """All that tiletune needs from a model family. An instance is bound to one spec."""

    spec_class: ClassVar[type[ModelSpec]]
    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # as config.json states them
    formats: ClassVar[tuple[Format, ...]] = ("hf", "dcp")
    hf_keys: ClassVar[KeyTable]  # from our tensor names to the keys in Hugging Face's files
    tp_plan: ClassVar[TpPlan]
    chat: ClassVar[ChatConventions]
    position_tables: ClassVar[tuple[str, ...]] = (POSITIONS,)
    # What an adapter stores in full after a resize: the tables, and all else in their modules.
    table_modules: ClassVar[tuple[str, ...]] = (POSITIONS,)
    # The best rules for a smaller and a larger tile. Only real weights can tell.
    shrinking_rule: ClassVar[ResizeRule] = "bilinear"
    enlarging_rule: ClassVar[ResizeRule] = "bilinear"
    usual_image_settings: ClassVar[Settings]  # for a checkpoint that states none
    max_aspect_ratio: ClassVar[float] = math.inf  # a longer image is a bad row
    overflows_fp16: ClassVar[bool] = False  # its activations do
    # By hub id, enough of config.json to plan a run before access is granted.
    gated_configs: ClassVar[Mapping[str, Settings]] = {}
    # The family's own spec fields in the fingerprint. Adding one stops stored runs from resuming.
    fingerprinted: ClassVar[tuple[str, ...]]

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    # Config files

    @staticmethod
    @abstractmethod
    def read_spec(config: Settings, assets: Assets) -> Spec:
        """Parse config.json. Raises ValueError for a value that is not supported."""

    @abstractmethod
    def updated_assets(self, assets: Assets) -> Assets:
        """The checkpoint's config files, updated with this spec's geometry."""

    def facts(self) -> dict[str, str]:
        """The family's own lines of `tiletune convert --inspect`."""
        return {}

    def runtimes(self) -> str:
        """The runtimes that compute the same function as training does."""
        return "transformers 5"

    # The model

    @abstractmethod
    def build(self) -> Model: ...

    def build_for_shapes(self) -> Model:
        """Override this if `build` has a slow import, which `convert` would not need."""
        return self.build()

    @property
    def shapes(self) -> dict[str, Shape]:
        """By parameter name. Every checkpoint format maps its keys to and from these names."""
        return _shapes(type(self), self.spec)

    def part_of(self, name: str) -> str:
        """The part that a module or parameter belongs to: encoder, fusion, decoder or unused."""
        first = "unused" if name.startswith(UNUSED) else name.partition(".")[0]
        return "fusion" if first == "projector" else first

    def position_ids(self, sample: Sample) -> Tensor:
        """[..., tokens], as `rope` takes them."""
        return torch.arange(len(sample.tokens))

    def rope(self, position_ids: Tensor, is_sliding: bool) -> CosSin:
        """For the layers with a sliding window, or for the others."""
        return llama_rope(self.spec.text, position_ids)

    @abstractmethod
    def image_sizes(self, canvases: Sequence[Canvas]) -> ImageSizes:
        """The sizes of one sample's images in the model. FLOPs and memory follow from them."""

    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        """The FLOPs of one sample's forward pass, without the LM head."""
        return sum(count_flops(self.spec, tokens, self.image_sizes(canvases)))

    # Position tables

    def resize_table(
        self, name: str, table: Tensor, old: Spec, rule: ResizeRule, channels: Channels
    ) -> Tensor:
        """Resize from `old` to this spec. Both tables are fp32, with only this rank's channels."""
        return resize_grid(table, self.spec.vision.patches_per_side, rule, channels)

    def resize_rule(self, name: str | None, old: Spec) -> ResizeRule | None:
        """The rule that is named, or else the best one. None if no table changes its shape."""
        before = type(self)(old).shapes
        if all(before[table] == self.shapes[table] for table in self.position_tables):
            return None
        shrinks = self.spec.vision.tile_size < old.vision.tile_size
        return cast(ResizeRule, name) or (self.shrinking_rule if shrinks else self.enlarging_rule)

    def resize_projector(self, rows: Tensor, old: Spec) -> Tensor:
        """Rows of the projector's weight, from `old`'s scale factor to this spec's."""
        raise NotImplementedError

    # Image processing

    @property
    @abstractmethod
    def image_fits(self) -> Mapping[str, Settings]:
        """The values of data.image_fit that the stock image processor applies, with its settings.

        Training takes the first.
        """

    @abstractmethod
    def canvas(self, width: int, height: int) -> Canvas:
        """The arrangement of tiles for an image of this size."""

    def fullest_canvas(self, most_tokens: int | None = None) -> Canvas:
        """The arrangement with the most tiles. If small images get few, within `most_tokens`."""
        return self.canvas(1, 1)

    @abstractmethod
    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        """[3, height, width] -> [canvas.tiles, 3, tile, tile], both uint8."""

    def image_text(self, canvas: Canvas) -> str:
        """The text that replaces the chat template's one image token."""
        return self.chat.image_token

    def image_settings(self, assets: Assets) -> Settings:
        """The image processor's settings, as an export states them."""
        return assets.image_settings() or self.usual_image_settings

    def image_fields(self, assets: Assets) -> Settings:
        """The fields of the vision spec that only the image processor's settings state."""
        return {}

    def stock_fit(self) -> str:
        """Which of `image_fits` this spec has."""
        return next(iter(self.image_fits))

    def image_fit(self, assets: Assets) -> str:
        return added_fit(assets) or self.stock_fit()

    def with_image_settings(self, model: Description, images: Settings, path: Path) -> Description:
        """`path` names the settings in error messages."""
        fields = self.image_fields(Assets(path.parent, {}).with_image_settings(images))
        spec = replace(model.spec, vision=replace(model.spec.vision, **fields))
        return replace(model, spec=spec, assets=model.assets.with_image_settings(images))

    def with_image_fit(self, model: Description, fit: str | None) -> Description:
        if fit is None or fit == self.image_fit(model.assets):
            return model
        images = dict(self.updated_assets(model.assets).image_settings())
        images.pop(OWN_KEY, None)
        images |= self.image_fits.get(fit, {OWN_KEY: {"image_fit": fit}})
        return self.with_image_settings(model, images, model.assets.image_settings_path())

    # Batches

    @abstractmethod
    def pack_images(self, images: Sequence[TiledImage], normalization: Normalization) -> Any:
        """The encoder's input: pixel_values, and whatever else it needs."""

    @abstractmethod
    def pack(
        self,
        samples: Sequence[Sample],
        normalization: Normalization,
        force_encoder: bool = False,
        padding: Padding | None = None,
    ) -> PackedBatch:
        """Collate samples by sample packing. An image that several show is encoded once.

        With `force_encoder`, a batch without images gets a blank one that changes no result,
        because FSDP needs every rank to run the same modules. `padding` rounds every size up.
        """

    def image_kind(self, canvas: Canvas) -> Hashable:
        """Images of one kind give the encoder the same shapes, so they can share a CUDA graph."""
        return None

    def pack_prompts(
        self, prompts: Sequence[Sample], normalization: Normalization
    ) -> tuple[PackedBatch, Sequence[CrossKV | None]]:
        """The batch for a prefill, and what each prompt's new tokens will cross-attend to."""
        return self.pack(prompts, normalization), [None] * len(prompts)

    def cross_for_decoding(self, cross_kvs: Mapping[int, CrossKV | None]) -> Any:
        """PackedBatch.cross for a decode step of these slots of the KV cache."""
        return None

    # Checkpoint keys and formats

    def file_key(self, name: str) -> str:
        """A tensor's key in a Hugging Face folder that every version of transformers loads."""
        return renamed(name, self.hf_keys)

    def module_key(self, name: str) -> str:
        """A tensor's key in the state dict of transformers 5, which PEFT's adapters use."""
        return self.file_key(name)

    def known_keys(self, name: str) -> tuple[str, ...]:
        """A tensor's key in each spelling that a model's or an adapter's file may have."""
        return self.file_key(name), self.module_key(name)

    def adapter_keys(self, key: str) -> tuple[str, ...]:
        """A module's key in each version of transformers that an adapter should load in."""
        return (key,)

    def peft_module(self, name: str) -> str:
        """What `modules_to_save` must list for PEFT to load this tensor."""
        return self.module_key(name).rpartition(".")[0]

    def export_notices(self, format: Format, assets: Assets) -> list[str]:
        """Warnings if the format's usual runtime would not run this model as it was trained."""
        if not (fit := added_fit(assets)):
            return self.runtime_notices(format)
        return [
            f"This model needs data.image_fit={fit}, which only tiletune applies. Give any other "
            f'runtime `tiletune.fit_image(image, "{fit}")` in place of each image.',
            *self.runtime_notices(format),
        ]

    def runtime_notices(self, format: Format) -> list[str]:
        """The family's own part of `export_notices`."""
        return []

    def gguf_layouts(self, assets: Assets) -> dict[str, Layout]:
        """By file name. Only a family with gguf among its `formats` needs it."""
        raise NotImplementedError

    # The rest is for tables that Hugging Face lays out differently from our model, as in Mllama.
    hf_layout_tables: ClassVar[tuple[str, ...]] = ()  # their names

    def in_hf_layout(self) -> Spec:
        return self.spec

    def to_hf_layout(self, table: Tensor) -> Tensor:
        return table

    def compacted(self, source: Source, *, lossy: bool = False) -> Source:
        """Collective. The source with its tables in our smaller layout, if exact or `lossy`."""
        return source

    def hf_segments(self, regions: Mapping[str, Region]) -> Segments:
        """`regions` are the tensors' places in Hugging Face's files, by our names."""
        return {name: [Segment(full_slices(at.shape), (at,))] for name, at in regions.items()}

    def hf_source(self, description: Description, regions: Mapping[str, Region]) -> Source:
        """Collective."""
        return SegmentSource(description, self.hf_segments(regions))


def added_fit(assets: Assets) -> str | None:
    """The model's image fit, if a stock image processor cannot apply it."""
    with interpreting(assets.image_settings_path()):
        fit: str | None = assets.image_settings().get(OWN_KEY, {}).get("image_fit")
        if fit not in (None, *get_args(ImageFit)):
            raise ValueError(f"image_fit is {fit!r}, which this tiletune does not know")
    return fit


@lru_cache(maxsize=64)
def _shapes(family: type[Family[Any]], spec: ModelSpec) -> dict[str, Shape]:
    with torch.device("meta"):
        return {n: tuple(p.shape) for n, p in family(spec).build_for_shapes().named_parameters()}
