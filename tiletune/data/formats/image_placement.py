"""Places a row's images in its text, so that no placeholder is trained on as text."""

import re
from collections.abc import Callable, Mapping

from tiletune.data.conversation import MAX_IMAGES, ImageRef, RowProblem, Turn
from tiletune.data.formats.image_finder import ImageFinder, looks_like_image

# A placeholder part, until `place_images` puts one of the row's images there.
SLOT = ImageRef("", "")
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
_LINE_END = re.compile(r"\A\r?\n")

Fill = Callable[[re.Match[str]], ImageRef | None]


def place_images(
    turns: list[Turn], images: list[ImageRef], tags: Mapping[str, ImageRef], finder: ImageFinder
) -> list[Turn]:
    """`tags` are the row's own names for its images, such as <image_2>."""
    if len(images) == 1 and not tags and _try_place_first(turns, images[0]):
        return turns
    marked = []
    tagged = bool(tags)
    for turn in turns:
        for part in turn.parts:
            if not isinstance(part, str):
                marked.append(part)
            elif ("<" in part or "![" in part) and turn.role != "assistant":
                tagged = True
    if not tagged:
        return _at_parts(turns, images, marked) if marked else _fill(turns, images, 0)
    texts = (turn.text for turn in turns if turn.role != "assistant")
    if recording := _RECORDING.search("\n".join(texts)):
        raise RowProblem(f"the text has a {recording[0]} tag. {NO_RECORDINGS}")
    if marked:
        turns = _at_parts(_without_repeated_tags(turns, len(marked)), images, marked)
    else:
        turns = _fill(*_at_tags(turns, images, tags, finder))
    _refuse_leftovers(turns)
    return turns


def _refuse_leftovers(turns: list[Turn]) -> None:
    """Refuse a tag that placed no image, unless it may be a mention of an image that is shown."""
    shown = sum(not isinstance(part, str) for turn in turns for part in turn.parts)
    for turn in turns:
        if turn.role == "assistant" or "<" not in (text := turn.text):
            continue
        if turn.role == "system" and _AT_EDGE.search(text):
            raise RowProblem("the system prompt has an image tag. Move it into a user turn")
        if turn.role in ("tool", "ipython") and _AT_EDGE.search(text):
            raise RowProblem("a tool's result has an image tag. Make it an image part")
        if turn.role == "user":
            files = (tag for tag in _ENCLOSED.finditer(text) if looks_like_image(tag[2]))
            beyond = (tag for tag in _NUMBERED.finditer(text) if int(tag[1]) > shown)
            if tag := next(files, None) or next(beyond, None):
                raise RowProblem(
                    f"the placeholder {tag[0]:.80} has no image. Mark all images in one way"
                )


def place_at_plain_tags(
    turns: list[Turn], images: list[ImageRef], tags: Mapping[str, ImageRef], finder: ImageFinder
) -> list[Turn]:
    """Place images at image parts, or else at <image>. Every other tag stays text."""
    if marked := [part for turn in turns for part in turn.parts if not isinstance(part, str)]:
        return _at_parts(turns, images, marked)
    turns, found = _split(turns, _PLAIN, lambda _: SLOT)
    return _fill(turns, images, len(found))


def _at_parts(turns: list[Turn], images: list[ImageRef], marked: list[ImageRef]) -> list[Turn]:
    slots = marked.count(SLOT)
    if not slots and len(images) in (0, len(marked)):  # the column repeats the parts' images
        return turns
    if slots < len(images):
        raise RowProblem(
            f"more images ({len(images)}) than placeholders ({slots}). "
            'Add a {"type": "image"} part for each'
        )
    return _fill(turns, images, slots)


def _try_place_first(turns: list[Turn], image: ImageRef) -> bool:
    """Fast path for one leading image and no other tag. If it applies, it edits `turns`."""
    if not turns or turns[0].role != "user" or not 0 < len(parts := turns[0].parts) < 3:
        return False
    text = parts[-1]
    if not isinstance(text, str) or (len(parts) == 2 and parts[0] is not SLOT):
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


def _fill(turns: list[Turn], images: list[ImageRef], slots: int) -> list[Turn]:
    """The last images go into the slots, and any others before the first question."""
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
) -> tuple[list[Turn], list[ImageRef], int]:
    """Replace tags by images or slots. Returns turns, unplaced images and the slot count."""
    text = "\n".join([turn.text for turn in turns if turn.role == "user"])
    if "</im" in text and (enclosed := _ENCLOSED.findall(text)):
        listed = len(images) == len(enclosed)  # then what is enclosed only repeats the list
        turns, found = _split(turns, _ENCLOSED, lambda tag: SLOT if listed else finder.find(tag[2]))
        turns, more = _split(turns, _PLAIN, lambda _: SLOT)
        return turns, images, (found + more).count(SLOT)
    if "<image>" in text and "<image>" not in tags:
        turns, found = _split(turns, _PLAIN, lambda _: SLOT)
        if len(found) < len(images) and (token := _TOKEN.search(text)):
            raise RowProblem(f"images are marked with both <image> and {token[0]}. Keep to one")
        return turns, images, len(found)
    if token := _TOKEN.search(text):
        turns, found = _split(turns, _TOKEN, lambda _: SLOT)
        if len(found) != len(images):
            raise RowProblem(
                f"the text has {len(found)} of {token[0]} and the row lists {len(images)} "
                "images. Write one for each image"
            )
        return turns, images, len(found)
    if tags or _NUMBERED.search(text):
        names = [*map(re.escape, sorted(tags, key=len, reverse=True)), _NUMBERED.pattern]
        fill = _by_name(images, tags, text)
        turns, found = _split(turns, re.compile("|".join(names), re.IGNORECASE), fill)
        return turns, [image for image in images if image not in found], 0
    if not images:  # a question about HTML or Markdown names files that are not there
        turns, _ = _split(turns, _MARKUP, lambda tag: finder.find_local(tag[1] or tag[2]))
    return turns, images, 0


def _by_name(images: list[ImageRef], tags: Mapping[str, ImageRef], text: str) -> Fill:
    numbered = {int(n[1]): image for tag, image in tags.items() if (n := _NUMBERED.fullmatch(tag))}
    if not tags:
        first = 0 if 0 in map(int, _NUMBERED.findall(text)) else 1
        numbered = dict(enumerate(images, first))

    def fill(tag: re.Match[str]) -> ImageRef:
        number = _NUMBERED.fullmatch(tag[0])
        image = tags.get(tag[0]) or (numbered.get(int(number[1])) if number else None)
        if image is None:
            raise RowProblem(f"the placeholder {tag[0]} has no image. List one, or remove it")
        return image

    return fill


def _split(
    turns: list[Turn], pattern: re.Pattern[str], fill: Fill
) -> tuple[list[Turn], list[ImageRef]]:
    """Replace each tag in user turns by `fill(tag)`. Returns the turns and the inserted images."""
    found: list[ImageRef] = []

    def pieces(text: str) -> list[str | ImageRef]:
        parts: list[str | ImageRef] = []
        done = 0
        for tag in pattern.finditer(text):
            if (image := fill(tag)) is not None:
                parts += (text[done : tag.start()], image)
                done = tag.end()
                found.append(image)
                if len(found) > MAX_IMAGES:
                    raise RowProblem(f"more placeholders than the limit of {MAX_IMAGES} images")
        return _strip_tag_newlines([*parts, text[done:]]) if parts else [text]

    split = []
    for turn in turns:
        if turn.role == "user":
            parts = [p for x in turn.parts for p in (pieces(x) if isinstance(x, str) else [x])]
            turn = Turn("user", tuple(parts))
        split.append(turn)
    return split, found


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
        parts[index] = _LINE_END.sub("", text) if index else text
    return [part for part in parts if part != ""]


def _without_repeated_tags(turns: list[Turn], images: int) -> list[Turn]:
    """Strip <image> tags that a converter left behind when it added image parts for them."""
    tags = 0

    def stripped(part: str | ImageRef) -> str | ImageRef:
        nonlocal tags
        if not isinstance(part, str):
            return part
        tags += sum(edge.count("<") for edge in _AT_EDGE.findall(part))
        return _AT_EDGE.sub("", part)

    turns = [
        Turn("user", tuple(filter(None, map(stripped, turn.parts))))
        if turn.role == "user"
        else turn
        for turn in turns
    ]
    if tags > images:
        raise RowProblem(f"more placeholders ({tags}) than images ({images})")
    return turns
