"""PDFs, rendered by PDFium as a viewer shows them, with annotations and filled forms."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from threading import Lock
from typing import IO

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import Image

from tiletune.data.conversation import UnreadableFile

POINTS_PER_INCH = 72

# PDFium is not thread-safe, even for different files, and a fork must not copy it in mid-call.
_LOCK = Lock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)
_REPAIR = "is a PDF that is damaged or cut short. Copy it again, or save it anew from a viewer"


def page_sizes(file: IO[bytes]) -> Generator[tuple[float, float], None, None]:
    """Width and height in points, after cropping and rotation. No page's content is read."""
    with _opened(file) as document:
        yield from map(document.get_page_size, range(len(document)))


def render(file: IO[bytes], index: int, scale: float) -> Image.Image:
    """`scale` is in pixels per point."""
    with _opened(file) as document:
        if document.init_forms():
            pdfium_c.FPDF_RemoveFormFieldHighlight(document.formenv)
        with closing(document[index].render(scale, rev_byteorder=True)) as bitmap:
            image: Image.Image = bitmap.to_pil().copy()
        return image


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[pdfium.PdfDocument]:
    """Opened for each use, since an open document keeps all that it has parsed in memory."""
    try:
        with _LOCK, closing(pdfium.PdfDocument(file)) as document:
            # PDFium would rebuild the table, and leave blank whatever it then fails to find.
            if not pdfium_c.FPDF_DocumentHasValidCrossReferenceTable(document):
                raise UnreadableFile(_REPAIR)
            if document.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
                raise UnreadableFile("is an XFA form, which has no pages yet. Print it to a PDF")
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
            raise UnreadableFile("is an encrypted PDF. Save a copy without its password") from None
        raise UnreadableFile(_REPAIR) from None
