"""The pages of PDFs and TIFFs. Each page is an image, and `file.pdf#page=2` names one."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from tiletune.data.conversation import MAX_IMAGES, Conversation, ImageRef, RowProblem, Turn
from tiletune.data.files.image_file import page_count
from tiletune.data.files.suffixes import ONE_PAGE_SUFFIXES
from tiletune.errors import count

_PAGE = re.compile(r"(.+)#page=([0-9]{1,9})", re.DOTALL)


def split_page(name: str) -> tuple[str, int | None]:
    found = _PAGE.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, None)


def with_page(name: str, page: int | None) -> str:
    return name if page is None else f"{name}#page={page}"


def page_of(file: ImageRef, page: int | None) -> ImageRef:
    return ImageRef(with_page(file.name, page), file.source, with_page(file.identity, page), page)


def image_at(path: str) -> ImageRef:
    """The file or the page that a path names."""
    full = os.path.expanduser(path)
    file, page = (full, None) if os.path.exists(full) else split_page(full)
    return ImageRef(path, file, page=page)


def pages_of(image: ImageRef) -> list[ImageRef]:
    """A reference to each page. An image that is no document stays as it is."""
    # The name spares most files from being opened. Decoding refuses a document that it hides.
    if image.page is None and image.name.lower().endswith(ONE_PAGE_SUFFIXES):
        return [image]
    pages = page_count(image)
    if image.page is None:
        return [page_of(image, page) for page in range(1, pages + 1)] if pages else [image]
    if not 1 <= image.page <= max(pages, 1):
        raise RowProblem(
            f"image {image.name} is not in its file, which has {count(max(pages, 1), 'page')}. "
            "Count from page=1"
        )
    return [image if pages else image._replace(page=None)]


def with_pages(row: Conversation) -> Conversation:
    """The conversation with each document replaced by its pages."""
    for turn in row.turns + row.rejected:
        for part in turn.parts:
            if isinstance(part, str) or (
                part.name.endswith(ONE_PAGE_SUFFIXES) and part.page is None
            ):
                continue  # most rows, at little cost
            if pages_of(part) != [part]:
                return _with_paged_turns(row)
    return row


def _with_paged_turns(row: Conversation) -> Conversation:
    row = replace(row, turns=_paged(row.turns), rejected=_paged(row.rejected))
    if len(row.images) > MAX_IMAGES:
        raise RowProblem(
            f"the row has {len(row.images):,} pages, over the limit of {MAX_IMAGES} images. Name "
            "single pages, as in file.pdf#page=2"
        )
    return row


def _paged(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    def parts_of(turn: Turn) -> Iterable[str | ImageRef]:
        for part in turn.parts:
            yield from [part] if isinstance(part, str) else pages_of(part)

    return tuple(turn._replace(parts=tuple(parts_of(turn))) for turn in turns)
