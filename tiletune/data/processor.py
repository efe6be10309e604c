"""Turns a conversation into input_ids, labels and tiles, as transformers' processor does."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from PIL import Image
from torch import Tensor

from checkpoint.keys import EMBEDDING
from checkpoint.source import Description
from tiletune.config.schema import DataConfig
from tiletune.data.chat.template_choice import with_chosen_template
from tiletune.data.chat.tokenizer import ChatTokenizer
from tiletune.data.conversation import (
    BadRow,
    Conversation,
    ImageRef,
    RowProblem,
    Turn,
    as_bad_row,
    message_column,
)
from tiletune.data.files.image_file import DecodeOptions, content_of, decode, upright_size
from tiletune.data.image_fit import Size, fitted, fitted_size
from tiletune.data.images import pixel_statistics, pixels_of
from tiletune.data.sample import Canvas, Sample, TiledImage
from tiletune.errors import UserError
from tiletune.models.family import added_fit
from tiletune.models.registry import family_of, tensor_shapes

REMEMBERED_IMAGES = 8
_REMEMBERED_OUTLINES = 10_000
_TOKENS_AROUND_A_TURN = 32
# A PDF's page then takes about 2,100 tokens. At the released max_pixels, it would take 16,000.
_PATCH_GRID_DPI = 150
_REASONING = "reasoning_content"  # a message's field, which thinking models' templates write


@dataclass(frozen=True)
class Prepared:
    """A tokenized sample whose images are not decoded yet."""

    origin: str
    tokens: list[int]
    supervised: list[bool]
    images: list[ImageRef]
    canvases: list[Canvas]
    truncated: bool
    contents: tuple[int, ...] = ()  # the images' digests, which `identified` fills in


class Processor:
    def __init__(
        self,
        description: Description,
        config: DataConfig,
        date: str,
        *,
        for_inference: bool = False,
    ) -> None:
        given, description = description, with_chosen_template(description, config)
        self._replaces_template = description is not given
        spec = description.spec
        self.family = family_of(spec)
        self.added_fit = added_fit(description.assets)
        self.decoding = DecodeOptions(
            config.pdf_dpi,
            self.family.canvas,
            config.has_version_1_files,
            _PATCH_GRID_DPI if spec.vision.is_patch_grid else math.inf,
            self.added_fit,
        )
        chat = self.family.chat
        self._tokenizer = ChatTokenizer(description.assets, chat, spec.image_token_id, date)
        self._spec = spec
        self._embedded_tokens = tensor_shapes(spec)[EMBEDDING][0]
        if (ordinary := self._tokenizer.ordinary_tokens) > spec.text.vocab_size:
            raise UserError(
                f"The tokenizer in {description.assets.origin} has {ordinary:,} tokens, and the "
                f"model's output head only {spec.text.vocab_size:,} rows. Copy the tokenizer files "
                "from the model's release."
            )
        words = self._tokenizer.added_words
        beyond = [re.escape(word) for i, word in words.items() if i >= spec.text.vocab_size]
        self._word_beyond_head = re.compile("|".join(beyond), re.IGNORECASE) if beyond else None
        self._max_tokens = min(config.max_tokens, spec.text.max_positions)
        self._drops_overlong = config.overlong == "drop"
        self._allows_open_endings, self.for_inference = config.allows_open_endings, for_inference
        # Overlong rows are dropped at their step, so tile size never changes the validation split.
        goes_on = self._drops_overlong or config.bad_rows == "skip" or config.allows_open_endings
        is_lenient = config.allows_open_endings or for_inference
        self._drops_equal_pairs = is_lenient
        self._refuses_overlong = not (goes_on or for_inference)
        self._refuses_reasoning = _REASONING in self._tokenizer.template_source and not is_lenient
        fullest = self.family.image_text(self.family.fullest_canvas())
        self.most_image_tokens = len(self._tokenizer.encode_markup(fullest))
        self._last_turn_only = config.supervise == "last"
        self._checked_outlines: set[tuple[object, ...]] = set()
        self._image_tokens: dict[tuple[int, int], list[int]] = {}
        settings = self.family.image_settings(description.assets)
        self.image_fit = self.family.image_fit(description.assets)
        usual = self.family.usual_image_settings
        self.resample = Image.Resampling((usual | settings)["resample"])
        factor, mean, std = pixel_statistics(settings)
        shift = tuple(-m / s for m, s in zip(mean, std, strict=True))
        self.normalization = tuple(factor / s for s in std), shift  # input = uint8 * scale + shift
        self.stop_tokens = self._tokenizer.stop_tokens
        self.turn_markers = self._tokenizer.turn_markers

    def as_trained(self, description: Description) -> Description:
        """The description to export: with this chat template, stop tokens and greedy decoding."""
        assets = description.assets.with_greedy_decoding(self.stop_tokens)
        if self._replaces_template or not assets.chat_template():
            assets = assets.with_chat_template(self._tokenizer.template_source)
        return replace(description, assets=assets)

    def check_endings(self) -> None:
        if not (self._tokenizer.ends_answers or self._allows_open_endings):
            raise UserError(
                "The chat template ends an answer with no stop token, so the model would never "
                "learn to stop. Give one as data.chat_template that writes {{ eos_token }} there."
            )

    def longest(self, texts: Sequence[str]) -> int:
        """The token count of the longest text."""
        return max(map(self._tokenizer.count, texts), default=0)

    def may_be_refused_as_long(self, row: Conversation) -> bool:
        """A cheap upper bound on the row's length, which counts one token per byte."""
        if not self._refuses_overlong:
            return False
        tokens = len(row.tools)
        for turn in row.turns + row.rejected:
            tokens += _TOKENS_AROUND_A_TURN + len(turn.tool_use)
            for part in turn.parts:
                if isinstance(part, str):
                    tokens += len(part.encode(errors="replace"))
                else:
                    tokens += self.most_image_tokens
        return tokens > self._max_tokens

    def check(self, conversation: Conversation) -> None:
        """Raise BadRow if the template refuses the turns. Each turn structure is rendered once."""
        if self._refuses_reasoning and message_column(_REASONING) in conversation.columns:
            raise BadRow(
                conversation.origin,
                f"a message has {_REASONING}, which the chat template expects and tiletune does "
                "not read. Move it to the start of the answer, as <think>...</think>",
            )
        for side in conversation.sides():
            self._check_side(side)
        if conversation.rejected and _letters(conversation.turns) == _letters(
            conversation.rejected
        ):
            self.prepare_samples(conversation)  # a template or a tokenizer may drop the difference

    def prepare_samples(self, row: Conversation, sizes: Sequence[Size] = ()) -> list[Prepared]:
        """The row's one sample, or chosen and rejected. Empty if any is dropped as too long."""
        if row.is_dropped:
            return []
        sides = [self.prepare(side, sizes=sizes) for side in row.sides()]
        whole = list(filter(None, sides)) if all(sides) else []
        for chosen, rejected in pairwise(whole):
            is_refused = not (chosen.truncated or rejected.truncated or self._drops_equal_pairs)
            if is_refused and chosen.tokens == rejected.tokens:
                raise BadRow(row.origin, "the chosen and the rejected answer have the same tokens")
            # Truncation may leave the sides equal, or remove an image from only one of them.
            if chosen.tokens == rejected.tokens or chosen.canvases != rejected.canvases:
                return []
        return whole

    def _check_side(self, conversation: Conversation) -> None:
        turns, tools, beyond = conversation.turns, conversation.tools, self._word_beyond_head
        if beyond and beyond.search(tools + "".join(t.text + t.tool_use for t in turns)):
            self._encode(conversation, generation_prompt=False)
        outline: list[object] = [not tools]
        for role, parts, _, tool_use in turns:
            outline += (role, tool_use and tool_use.count('"function": '), *map(type, parts))
        if tuple(outline) not in self._checked_outlines:
            self._encode(conversation, generation_prompt=False)
            with as_bad_row(conversation.origin):
                self._tokenizer.check(turns, tools)
            if len(self._checked_outlines) < _REMEMBERED_OUTLINES:
                self._checked_outlines.add(tuple(outline))

    def prepare(
        self,
        conversation: Conversation,
        *,
        generation_prompt: bool = False,
        sizes: Sequence[Size] = (),
    ) -> Prepared | None:
        """Tokenize, and read the header of each image whose size is not given.

        An overlong sample is truncated after an answer, or is None. A prompt is never truncated.
        """
        origin = conversation.origin
        tokens, supervised = self._encode(conversation, generation_prompt)
        limit = self._max_tokens
        if not generation_prompt and len(tokens) <= limit and not any(supervised):
            raise BadRow(origin, "no assistant turn to train on")
        with as_bad_row(origin):
            placed = self._place_images(tokens, supervised, conversation.images, sizes)
        if generation_prompt and len(tokens) >= self._spec.text.max_positions:
            return None

        truncated = len(tokens) > limit
        if truncated:
            kept = [index for index in range(limit) if supervised[index]]
            if not self._allows_open_endings:
                kept = [index for index in kept if tokens[index] in self.stop_tokens]
            if self._refuses_overlong and not kept and not generation_prompt:
                cause = f"its first answer does not end within {self._limit_and_remedy()}"
                raise BadRow(origin, f"{cause}, or set data.overlong=drop")
            if self._drops_overlong or not kept:
                return None
            tokens, supervised = tokens[: kept[-1] + 1], supervised[: kept[-1] + 1]
        canvases = [canvas for start, canvas in placed if start < len(tokens)]
        images = conversation.images[: len(canvases)]
        return Prepared(origin, tokens, supervised, images, canvases, truncated)

    def prepare_prompt(self, question: Conversation) -> Prepared:
        """Like `prepare` for generation, but an overlong prompt raises BadRow."""
        if prepared := self.prepare(question, generation_prompt=True):
            return prepared
        raise BadRow(question.origin, f"it does not fit {self._limit_and_remedy()}")

    def _limit_and_remedy(self) -> str:
        smaller = ", or lower model.max_pixels" if self._spec.vision.is_patch_grid else ""
        if self._max_tokens < (context := self._spec.text.max_positions):
            return f"data.max_tokens={self._max_tokens}. Raise that limit{smaller}"
        return f"the model's context of {context:,} tokens. Shorten it{smaller}"

    def load(self, prepared: Prepared) -> Sample:
        """Decode and tile the images."""
        return self.loader()(prepared)

    def loader(self, remembered: int = REMEMBERED_IMAGES) -> Callable[[Prepared], Sample]:
        """Like `load`, with an LRU cache of `remembered` decoded images."""
        recent: dict[int, TiledImage] = {}

        def tile(reference: ImageRef, canvas: Canvas, content: int) -> TiledImage:
            image = recent.pop(content, None) or self.tiled(reference, canvas, content)
            recent[content] = image
            if len(recent) > remembered:
                del recent[next(iter(recent))]
            return image

        def load(prepared: Prepared) -> Sample:
            contents = identified(prepared, prepared.contents).contents
            with as_bad_row(prepared.origin):
                images = list(map(tile, prepared.images, prepared.canvases, contents))
            return Sample(prepared.tokens, prepared.supervised, images)

        return load

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        return self._tokenizer.decode(ids, keep_special=keep_special)

    def _encode(
        self, conversation: Conversation, generation_prompt: bool
    ) -> tuple[list[int], list[bool]]:
        turns = conversation.turns
        trained = [] if generation_prompt else [i for i, t in enumerate(turns) if t.supervised]
        if conversation.rejected and self._last_turn_only and len(trained) > 1:
            raise BadRow(
                conversation.origin,
                "its sides part before their last answers, and data.supervise=last would score "
                "only those. Leave that key out",
            )
        chosen = set(trained[-1:] if self._last_turn_only else trained)
        marked = [turn._replace(supervised=i in chosen) for i, turn in enumerate(turns)]
        with as_bad_row(conversation.origin):
            tokens, supervised = self._tokenizer.encode(
                marked, generation_prompt, conversation.tools, self._max_tokens
            )
            if conversation.rejected and turns[-1].supervised and supervised[-2:] == [True, False]:
                supervised[-1] = True  # TRL scores the newline that a template ends with, too
            self._check_ids(tokens, supervised)
        return tokens, supervised

    def _check_ids(self, tokens: list[int], supervised: list[bool]) -> None:
        for token, is_label in zip(tokens, supervised, strict=True):
            rows = self._spec.text.vocab_size if is_label else self._embedded_tokens
            if token >= rows:
                raise RowProblem(
                    f"the added token {self.decode([token], keep_special=True)} has id {token}, "
                    f"and the model's {'output head' if is_label else 'embedding'} has only {rows} "
                    "rows. Resize its embeddings and head, or rename a reserved token instead"
                )

    def _place_images(
        self,
        tokens: list[int],
        supervised: list[bool],
        images: list[ImageRef],
        sizes: Sequence[Size],
    ) -> list[tuple[int, Canvas]]:
        """Expand image tokens in place, up to max_tokens. Returns (start, canvas) per image."""
        placed, end = [], 0
        for index, image in enumerate(images[: tokens.count(self._spec.image_token_id)]):
            start = tokens.index(self._spec.image_token_id, end)
            if start >= self._max_tokens:
                break
            size = sizes[index] if index < len(sizes) else upright_size(image, self.decoding)
            canvas = self.canvas(size)
            layout = canvas.rows, canvas.columns
            if layout not in self._image_tokens:
                text = self.family.image_text(canvas)
                self._image_tokens[layout] = self._tokenizer.encode_markup(text)
            own = tokens[start : start + 1] = self._image_tokens[layout]
            supervised[start : start + 1] = [False] * len(own)
            placed.append((start, canvas))
            end = start + len(own)
        return placed

    def canvas(self, size: Size) -> Canvas:
        width, height = fitted_size(size, self.added_fit)
        if max(width, height) > (ratio := self.family.max_aspect_ratio) * min(width, height):
            raise RowProblem(
                f"an image of {width} x {height} px is over {ratio} times as long as it is wide, "
                f"which {self.family.title} does not take. Cut it up, or set data.image_fit=fold"
            )
        return self.family.canvas(width, height)

    def tiled(self, reference: ImageRef, canvas: Canvas, content: int = 0) -> TiledImage:
        image = decode(reference, self.decoding)
        if self.canvas(image.size) != canvas:
            raise RowProblem(f"image {reference.name} does not have the size that its header gave")
        return TiledImage(self.tiles(image, canvas), canvas.rows, canvas.columns, content)

    def tiles(self, image: Image.Image, canvas: Canvas) -> Tensor:
        return self.family.tiles(pixels_of(fitted(image, self.added_fit)), canvas, self.resample)


def _letters(turns: Sequence[Turn]) -> str:
    text = unicodedata.normalize("NFKC", "".join(turn.text for turn in turns))
    return "".join(text.casefold().split())


def identified(prepared: Prepared, contents: Sequence[int] = ()) -> Prepared:
    """Fill in the images' digests: from `contents` if given, or else by reading the files."""
    with as_bad_row(prepared.origin):
        digests = contents[: len(prepared.images)] or map(content_of, prepared.images)
        return replace(prepared, contents=tuple(digests))
