"""A conversation as tokens, labels and tiles, equal to what transformers' processor gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from checkpoint.source import Description
from tiletune.data.config import DataConfig
from tiletune.data.processing.chat_tokenizer import ChatTokenizer
from tiletune.data.processing.decoding import decode, upright_size
from tiletune.data.processing.sample import Sample, TiledImage
from tiletune.data.processing.tiling import Canvas, choose_canvas, tile
from tiletune.data.rows.conversation import BadRow, Conversation, ImageRef, RowProblem, Turn

Channels = tuple[float, float, float]

_RELEASED_IMAGE_SETTINGS: dict[str, Any] = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_REMEMBERED_OUTLINES = 10_000


@dataclass(frozen=True)
class Prepared:
    """All of a sample but its pixels."""

    origin: str
    tokens: list[int]
    supervised: list[bool]
    images: list[ImageRef]
    canvases: list[Canvas]
    truncated: bool

    @property
    def layouts(self) -> list[tuple[int, int]]:
        return [(canvas.rows, canvas.columns) for canvas in self.canvases]


class Processor:
    def __init__(self, description: Description, config: DataConfig, date: str) -> None:
        spec = description.spec
        self._tokenizer = ChatTokenizer(description.assets, spec.image_token_id, date)
        self._spec = spec
        self._max_tokens = min(config.max_tokens, spec.text.max_positions)
        self._drops_overlong = config.overlong == "drop"
        self._last_turn_only = config.supervise == "last"
        self._checked_outlines: set[tuple[object, ...]] = set()
        settings = description.assets.image_settings() or _RELEASED_IMAGE_SETTINGS
        self._resample = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
        self.normalization = _normalization(settings)  # input = uint8 * scale + shift
        self.stop_tokens = self._tokenizer.stop_tokens

    def check(self, conversation: Conversation) -> None:
        """Raise BadRow if the template refuses such turns. Cheap: each outline is tried once."""
        outline = tuple([(role, *map(type, parts)) for role, parts, _ in conversation.turns])
        if outline not in self._checked_outlines:
            self._encode(conversation, generation_prompt=False)
            if len(self._checked_outlines) < _REMEMBERED_OUTLINES:
                self._checked_outlines.add(outline)

    def prepare(
        self, conversation: Conversation, *, generation_prompt: bool = False
    ) -> Prepared | None:
        """Tokenize, and read image headers. None if it is dropped for length; a prompt never is."""
        origin = conversation.origin
        tokens, supervised = self._encode(conversation, generation_prompt)
        if generation_prompt and len(tokens) >= self._spec.text.max_positions:
            limit = self._spec.text.max_positions
            raise BadRow(origin, f"{len(tokens):,} tokens fill the model's context of {limit:,}")
        if not generation_prompt and not any(supervised):
            raise BadRow(origin, "no assistant turn to train on")

        truncated = not generation_prompt and len(tokens) > self._max_tokens
        if truncated:
            kept = [index for index in range(self._max_tokens) if supervised[index]]
            if self._drops_overlong or not kept:
                return None
            tokens, supervised = tokens[: kept[-1] + 1], supervised[: kept[-1] + 1]
        images = conversation.images[: tokens.count(self._spec.image_token_id)]
        try:
            canvases = [self._canvas(upright_size(image)) for image in images]
        except RowProblem as problem:
            raise BadRow(origin, str(problem)) from None
        return Prepared(origin, tokens, supervised, images, canvases, truncated)

    def load(self, prepared: Prepared) -> Sample:
        """Decode and tile the images."""
        try:
            images = list(map(self._tile, prepared.images, prepared.canvases))
        except RowProblem as problem:
            raise BadRow(prepared.origin, str(problem)) from None
        return Sample(prepared.tokens, prepared.supervised, images)

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        return self._tokenizer.decode(ids, keep_special=keep_special)

    def _encode(
        self, conversation: Conversation, generation_prompt: bool
    ) -> tuple[list[int], list[bool]]:
        turns = conversation.turns
        trained = [] if generation_prompt else [i for i, t in enumerate(turns) if t.supervised]
        trained = trained[-1:] if self._last_turn_only else trained
        marked = [Turn(role, parts, i in trained) for i, (role, parts, _) in enumerate(turns)]
        try:
            return self._tokenizer.encode(marked, generation_prompt)
        except RowProblem as problem:
            raise BadRow(conversation.origin, str(problem)) from None

    def _canvas(self, size: tuple[int, int]) -> Canvas:
        return choose_canvas(*size, self._spec.vision.tile_size, self._spec.vision.max_tiles)

    def _tile(self, reference: ImageRef, canvas: Canvas) -> TiledImage:
        image = decode(reference)
        if self._canvas(image.size) != canvas:
            raise RowProblem(f"image {reference.name} does not have the size that its header gave")
        return tile(image, canvas, self._spec.vision.tile_size, self._resample)


def _normalization(settings: dict[str, Any]) -> tuple[Channels, Channels]:
    """Absent settings have the defaults of transformers' image processor."""

    def channels(name: str, off: float) -> list[float]:
        value = settings.get(name, 0.5) if settings.get("do_normalize", True) else off
        return [value] * 3 if isinstance(value, int | float) else list(value)

    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = channels("image_mean", off=0), channels("image_std", off=1)
    scale = (factor / std[0], factor / std[1], factor / std[2])
    return scale, (-mean[0] / std[0], -mean[1] / std[1], -mean[2] / std[2])
