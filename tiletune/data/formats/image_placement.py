"""Places a row's images in its text, so that no placeholder is trained on as text."""

import re
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from tiletune.data.conversation import MAX_IMAGES, ImageRef, RowProblem, Turn
from tiletune.data.formats.image_finder import ImageFinder, looks_like_image

SLOT = ImageRef("", "")  # a placeholder part, until one of the row's images is put there
NO_RECORDINGS = "Only text and images can be trained on. List a video's frames as images"

_PLAIN = re.compile("<image>")
# Models' own image tokens, and the tags of their training code.
_TOKEN = re.compile(
    r"<\|image\|>|(?:<\|vision_start\|>)?<\|image_pad\|>(?:<\|vision_end\|>)?|<image_placeholder>"
    r"|<ImageHere>|<start_of_image>|<IMG_CONTEXT>"
)
_NUMBERED = re.compile(r"<\|?(?:image|img)[ _-]?([0-9]{1,3})\|?>", re.IGNORECASE)
_ENCLOSED = re.compile(r"<(img|image)>([^<>\n]{1,2000})</\1>")
_MARKUP = re.compile(
    r"!\[[^\[\]\n]{0,300}\]\(([^()\s]+)\)|<img\s[^<>]{0,300}?src=[\"']([^\"'<>]+)[\"'][^<>]{0,300}>"
)
_AT_EDGE = re.compile(
    r"\A(?:<(?:image|\|image\|)>(?:\r?\n)?)+|(?:(?:\r?\n)?<(?:image|\|image\|)>){1,256}\s*\Z"
)
_RECORDING = re.compile(r"<\|?(video|audio)(?:[ _-]?[0-9]+|_pad|_bos)?\|?>", re.IGNORECASE)

Fill = Callable[[re.Match[str]], ImageRef | None]


def place_images(
    turns: list[Turn], images: list[ImageRef], tags: Mapping[str, ImageRef], finder: ImageFinder
) -> list[Turn]:
    """`tags` are the row's own names for its images, such as <image_2>."""
    if len(images) == 1 and not tags and _try_place_first(turns, images[0]):
        return turns
    text = "\n".join([turn.text for turn in turns if turn.role != "assistant"])
    if recording := _RECORDING.search(text):
        raise RowProblem(f"the text has a {recording[0]} tag. {NO_RECORDINGS}")
    has_tags = tags or "<" in text or "![" in text
    if marked := images_in(turns):
        turns = at_parts(_without_repeated_tags(turns, len(marked)) if has_tags else turns, images)
    else:
        turns = fill(*_at_tags(turns, images, tags, finder)) if has_tags else fill(turns, images)
    if has_tags:
        _refuse_leftovers(turns)
    return turns


def images_in(turns: list[Turn]) -> list[ImageRef]:
    return [part for turn in turns for part in turn.parts if not isinstance(part, str)]


def _refuse_leftovers(turns: list[Turn]) -> None:
    """Refuse a tag that placed no image, unless it may be a mention of an image that is shown."""
    shown = len(images_in(turns))
    for turn in turns:
        if turn.role == "user":
            files = (tag for tag in _ENCLOSED.finditer(turn.text) if looks_like_image(tag[2]))
            beyond = (tag for tag in _NUMBERED.finditer(turn.text) if int(tag[1]) > shown)
            if tag := next(files, None) or next(beyond, None):
                raise RowProblem(f"the placeholder {tag[0]:.80} has no image. Mark all in one way")
        elif turn.role != "assistant" and _AT_EDGE.search(turn.text):
            place = "the system prompt" if turn.role == "system" else "a tool's result"
            raise RowProblem(f"{place} has an image tag. Move it into a user turn")


def at_parts(turns: list[Turn], images: list[ImageRef]) -> list[Turn]:
    slots = (marked := images_in(turns)).count(SLOT)
    if not slots and len(images) in (0, len(marked)):  # the column repeats the parts' images
        return turns
    if slots < len(images):
        remedy = 'Add a {"type": "image"} part for each'
        raise RowProblem(f"more images ({len(images)}) than placeholders ({slots}). {remedy}")
    return fill(turns, images)


def _try_place_first(turns: list[Turn], image: ImageRef) -> bool:
    """Fast path for one leading image and no other tag. If it applies, it edits `turns`."""
    parts = turns[0].parts if turns and turns[0].role == "user" else ()
    if not parts or not isinstance(text := parts[-1], str) or parts[:-1] not in ((), (SLOT,)):
        return False
    if len(parts) == 1 and text.startswith("<image>"):
        text = text[9:] if text.startswith("\r\n", 7) else text[7:].removeprefix("\n")
    if not text or "<" in text:
        return False
    for turn in turns[1:]:
        for part in turn.parts:
            if not isinstance(part, str) or ("<" in part and turn.role != "assistant"):
                return False
    turns[0] = Turn("user", (image, text))
    return True


def fill(turns: list[Turn], images: list[ImageRef]) -> list[Turn]:
    """The last images go into the slots, and any others before the first question."""
    slots = sum([turn.parts.count(SLOT) for turn in turns])
    if slots > len(images):
        raise RowProblem(f"more placeholders ({slots}) than images ({len(images)})")
    unmarked = len(images) - slots
    waiting = iter(images[unmarked:])
    for index, turn in enumerate(turns):
        if SLOT in turn.parts or (unmarked and turn.role == "user"):
            filled = [next(waiting) if part is SLOT else part for part in turn.parts]
            turns[index] = Turn(turn.role, (*images[:unmarked], *filled), *turn[2:])
            unmarked = 0
    if unmarked:
        raise RowProblem("images, but no user turn to show them in")
    return turns


def _at_tags(
    turns: list[Turn], images: list[ImageRef], tags: Mapping[str, ImageRef], finder: ImageFinder
) -> tuple[list[Turn], list[ImageRef]]:
    """Replace tags by images or slots. Also returns the images that are still to be placed."""
    text = "\n".join([turn.text for turn in turns if turn.role == "user"])
    token = _TOKEN.search(text)
    if enclosed := _ENCLOSED.findall(text):
        listed = len(images) == len(enclosed)  # then what is enclosed only repeats the list
        turns = split(turns, _ENCLOSED, lambda tag: SLOT if listed else finder.find(tag[2]))
        return split(turns), images
    if "<image>" in text and "<image>" not in tags:
        if token and text.count("<image>") < len(images):
            raise RowProblem(f"images are marked with both <image> and {token[0]}. Keep to one")
        return split(turns), images
    if token:
        if (found := len(_TOKEN.findall(text))) != len(images):
            cause = f"the text has {found} of {token[0]} and the row lists {len(images)} images"
            raise RowProblem(f"{cause}. Write one for each image")
        return split(turns, _TOKEN), images
    if tags or _NUMBERED.search(text):
        names = [*map(re.escape, sorted(tags, key=len, reverse=True)), _NUMBERED.pattern]
        turns = split(turns, re.compile(f"(?i){'|'.join(names)}"), _by_name(images, tags, text))
        return turns, [image for image in images if image not in images_in(turns)]
    if not images:  # a question about HTML or Markdown names files that are not there
        turns = split(turns, _MARKUP, lambda tag: finder.find_local(tag[1] or tag[2]))
    return turns, images


def _by_name(images: list[ImageRef], tags: Mapping[str, ImageRef], text: str) -> Fill:
    numbered = {int(n[1]): image for tag, image in tags.items() if (n := _NUMBERED.fullmatch(tag))}
    if not tags:
        first = 0 if 0 in map(int, _NUMBERED.findall(text)) else 1
        numbered = dict(enumerate(images, first))

    def image_for(tag: re.Match[str]) -> ImageRef:
        number = _NUMBERED.fullmatch(tag[0])
        if image := tags.get(tag[0]) or (number and numbered.get(int(number[1]))):
            return image
        raise RowProblem(f"the placeholder {tag[0]} has no image. List one, or remove it")

    return image_for


def split(
    turns: list[Turn], pattern: re.Pattern[str] = _PLAIN, image_for: Fill = lambda _: SLOT
) -> list[Turn]:
    """Replace each tag in user turns by its image."""

    def pieces(text: str) -> list[str | ImageRef]:
        parts: list[str | ImageRef] = []
        done = 0
        for tag in islice(pattern.finditer(text), MAX_IMAGES + 1):  # more make a bad row
            if (image := image_for(tag)) is not None:
                parts += (text[done : tag.start()], image)
                done = tag.end()
        return _strip_tag_newlines([*parts, text[done:]])

    return _with_user_texts(turns, pieces)


def _with_user_texts(turns: list[Turn], edit: Callable[[str], list[Any]]) -> list[Turn]:
    def edited(turn: Turn) -> Turn:
        parts = (p for x in turn.parts for p in (edit(x) if isinstance(x, str) else [x]))
        return Turn("user", tuple(filter(None, parts)))

    return [edited(turn) if turn.role == "user" else turn for turn in turns]


def _strip_tag_newlines(parts: list[str | ImageRef]) -> list[str | ImageRef]:
    """LLaVA sets its tags off with newlines, which belong to the tags and not to the question.

    Text and images alternate, with text at both ends.
    """
    only_tags_follow = False
    for index in range(len(parts) - 1, -1, -2):
        text = str(parts[index])
        if only_tags_follow and text.endswith("\n"):
            text = text[:-1].removesuffix("\r")
        only_tags_follow = (only_tags_follow or index == len(parts) - 1) and not text.strip()
        parts[index] = re.sub(r"\A\r?\n", "", text) if index else text
    return parts


def _without_repeated_tags(turns: list[Turn], images: int) -> list[Turn]:
    """Strip <image> tags that a converter left behind when it added image parts for them."""
    texts = (p for turn in turns if turn.role == "user" for p in turn.parts if isinstance(p, str))
    if (tags := sum("".join(_AT_EDGE.findall(text)).count("<") for text in texts)) > images:
        raise RowProblem(f"more placeholders ({tags}) than images ({images})")
    return _with_user_texts(turns, lambda text: [_AT_EDGE.sub("", text)])
