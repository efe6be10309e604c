"""PDFs and multi-page TIFFs from other writers, as the images of a row."""

import base64
import io
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pypdf
import pytest
import tifffile
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

import tiletune
from tests.data.rows import load, refusal, write
from tests.support.documents import (
    COLOURS,
    HEIGHT,
    WIDTH,
    by_img2pdf,
    by_pillow,
    by_reportlab,
    by_tifffile,
    colour_of,
    encoded,
)
from tiletune.data.conversation import ImageRef, RowProblem
from tiletune.data.files import image_file, pdf_file
from tiletune.data.files.image_file import content_of, decode, upright_size
from tiletune.data.files.pages import pages_of

TEAL, RED, BLUE = COLOURS


def rewritten(edit, content=None):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(content or by_reportlab()))
    edit(writer)
    writer.write(output := io.BytesIO())
    return output.getvalue()


DOCUMENTS = {
    "reportlab.pdf": by_reportlab,
    "pillow.PDF": lambda: by_pillow("PDF"),
    "img2pdf.pdf": by_img2pdf,
    "no copying.pdf": lambda: rewritten(lambda writer: writer.encrypt("", "owner")),
    "no extension": by_reportlab,
    "pillow.tif": lambda: by_pillow("TIFF", compression="tiff_lzw"),
    "bigtiff.tiff": lambda: by_tifffile(bigtiff=True),
    "big-endian.tif": lambda: by_tifffile(byteorder=">"),
    "thumbnails.tif": lambda: by_tifffile(reduced=True),
    "pyramids.tif": lambda: by_tifffile(subifds=True),
}


def rows_of(folder, image, question="Q"):
    return write(folder / "a.jsonl", [{"image": image, "question": question, "answer": "A"}])


def shown(path):
    [row] = load(path)
    return [p if isinstance(p, str) else colour_of(decode(p)) for p in row.turns[0].parts]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_row_shows_every_page_in_order_or_the_one_that_it_names(name, tmp_path):
    write(tmp_path / name, DOCUMENTS[name]())
    assert shown(rows_of(tmp_path, name)) == [*COLOURS, "Q"]
    assert shown(rows_of(tmp_path, [f"{name}#page=3", f"{name}#page=2"])) == [BLUE, RED, "Q"]
    assert len(set(map(content_of, load(rows_of(tmp_path, name))[0].images))) == 3
    for page in (0, 4):
        assert "has 3 pages" in refusal(rows_of(tmp_path, f"{name}#page={page}"))


def test_each_page_of_a_tiff_has_its_own_size_mode_and_orientation():
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    with tifffile.TiffWriter(content := io.BytesIO()) as file:
        file.write(grey, colormap=np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1)))
        file.write(grey, extratags=[(274, "H", 1, 6)])
        file.write(grey[:2] > 50, photometric="miniswhite")
        file.write(grey)
    expected = [255 - grey, np.rot90(grey, -1), (grey[:2] <= 50) * 255, grey]
    for page, pixels in zip(pages_of(ImageRef("a", content.getvalue())), expected, strict=True):
        assert upright_size(page) == pixels.shape[::-1]
        assert np.array(decode(page))[..., 0].tolist() == pixels.tolist()


def test_a_tiff_of_one_page_and_its_thumbnail_is_that_page(tmp_path):
    write(tmp_path / "a.tif", by_tifffile([RED], reduced=True))
    assert shown(rows_of(tmp_path, "a.tif")) == shown(rows_of(tmp_path, "a.tif#page=1"))
    assert shown(rows_of(tmp_path, "a.tif")) == [RED, "Q"]


@pytest.mark.parametrize("name", ["reportlab.pdf", "pillow.tif"])
def test_a_document_may_be_embedded_or_in_a_shard_or_captioned(name, tmp_path):
    content = DOCUMENTS[name]()
    row = {"pdf": {"bytes": content, "path": name}, "question": "Q", "answer": "A"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    uri = f"data:application/pdf;base64,{base64.b64encode(content).decode()}"
    assert shown(tmp_path / "a.parquet") == shown(rows_of(tmp_path, uri)) == [*COLOURS, "Q"]
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for file, data in ((name, content), (f"{name[:-4]}.txt", "A")):
            archive.add(write(tmp_path / "captioned" / file, data), file)
    assert shown(tmp_path / "a.tar")[:-1] == shown(tmp_path / "captioned")[:-1] == COLOURS


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Old <image> new <image>?", ["Old ", TEAL, RED, " new ", BLUE, "?"]),
        ("1 <image> 2 <image> 3 <image>?", ["1 ", TEAL, " 2 ", RED, " 3 ", BLUE, "?"]),
        ("Old ![](a.pdf#page=2)?", ["Old ", RED, "?"]),
    ],
)
def test_a_marker_stands_for_a_file_or_for_a_page(question, expected, tmp_path):
    write(tmp_path / "a.pdf", by_reportlab([TEAL, RED]))
    write(tmp_path / "b.pdf", by_reportlab([BLUE]))
    images = ["a.pdf", "b.pdf"] if "<" in question else []
    assert shown(rows_of(tmp_path, images, question)) == expected


def test_a_page_is_cropped_and_rotated_as_it_states(tmp_path, make_processor):
    canvas = Canvas(content := io.BytesIO(), (200, 100))
    canvas.rect(0, 0, 20, 100, fill=1)
    canvas.save()

    def edit(writer):
        writer.pages[0].rotate(90).cropbox.right = 144

    write(tmp_path / "a.pdf", rewritten(edit, content.getvalue()))
    [page], options = (
        load(rows_of(tmp_path, "a.pdf"))[0].images,
        make_processor(pdf_dpi=144).decoding,
    )
    image = np.array(decode(page, options))
    assert image.shape[1::-1] == upright_size(page, options) == (200, 288)
    assert image[:38].max() == 0 and image[44:].min() == 255


@pytest.mark.parametrize("has_appearance", [True, False])
def test_a_filled_form_shows_its_text_and_no_highlight(has_appearance):
    def form(value):
        canvas = Canvas(content := io.BytesIO(), (200, 100))
        canvas.acroForm.textfield(name="total", value=value, x=10, y=10, borderWidth=0)
        canvas.showPage()
        canvas.save()

        def edit(writer):
            field = writer.pages[0]["/Annots"][0].get_object()
            del field["/AP"], field["/MK"]
            writer.set_need_appearances_writer(True)

        pdf = content.getvalue() if has_appearance else rewritten(edit, content.getvalue())
        return np.array(decode(ImageRef("a", pdf, page=1)))

    assert (form("12.50").max(axis=2) < 100).sum() > 50 > (form("").max(axis=2) < 100).sum()
    assert has_appearance or form("").min() == 255


@pytest.mark.parametrize(("tile_size", "max_tiles"), [(28, 4), (280, 4), (560, 1)])
def test_by_default_a_page_is_rendered_at_the_size_that_the_model_takes(
    tile_size, max_tiles, make_processor, tmp_path
):
    processor = make_processor(tile_size=tile_size, max_tiles=max_tiles)
    write(tmp_path / "a.pdf", by_reportlab([RED]))
    prepared = processor.prepare(load(rows_of(tmp_path, "a.pdf"))[0])
    [page], [canvas] = prepared.images, prepared.canvases
    largest = processor.family.canvas(100 * WIDTH, 100 * HEIGHT)
    assert (canvas.width, canvas.height) == pytest.approx((largest.width, largest.height), abs=1)
    size = decode(page, processor.decoding).size
    assert size == pytest.approx((canvas.width, canvas.height), abs=1)
    assert processor.load(prepared).images[0].pixels[0, :, 2, 2].tolist() == [*RED]


@pytest.mark.parametrize(
    ("fit", "points"),
    [("crop", (612, 792)), ("stretch", (612, 792)), ("fold", (100, 2000)), ("fold", (900, 100))],
)
def test_by_default_a_page_fills_the_tiles_after_its_fit(fit, points, make_processor):
    processor = make_processor(tile_size=280, max_tiles=4, image_fit=fit)
    pdf = encoded(Image.new("RGB", points), "PDF", resolution=72)
    image = decode(ImageRef("a", pdf, page=1), processor.decoding)
    sharp_edge = min(image.size) if fit == "stretch" else tiletune.fit_image(image, fit).width
    assert sharp_edge == pytest.approx(2 * 280, abs=5)  # a fold rounds up each of its strips


def test_checking_the_rows_renders_no_page(make_processor, tmp_path, monkeypatch):
    monkeypatch.delattr(pdf_file, "render")
    write(tmp_path / "a.pdf", by_reportlab())
    assert len(load(rows_of(tmp_path, "a.pdf"), make_processor())[0].images) == 3


def test_threads_render_the_right_pages():
    pages = [ImageRef("a", by_reportlab(), page=page) for page in (1, 2, 3)] * 30
    with ThreadPoolExecutor(8) as pool:
        assert list(map(colour_of, pool.map(decode, pages))) == COLOURS * 30


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", lambda: rewritten(lambda writer: writer.encrypt("pw")), "is an encrypted PDF"),
        ("a.pdf", lambda: by_reportlab().replace(b"\n", b"\r\n"), "is a PDF that is damaged"),
        ("a.pdf", lambda: b"<html>Not found</html>", "is corrupt"),
        ("a.png", by_reportlab, "is a PDF. Give it the extension .pdf"),
        ("a.png", by_tifffile, "is a TIFF of 3 pages"),
    ],
)
def test_an_unreadable_document_is_refused_by_name(
    name, content, message, make_processor, tmp_path
):
    write(tmp_path / name, content())
    assert f"{name} {message}" in refusal(rows_of(tmp_path, name), make_processor())


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
@pytest.mark.parametrize("name", ["reportlab.pdf", "img2pdf.pdf", "pillow.tif", "big-endian.tif"])
def test_a_document_that_is_cut_short_loses_no_page_in_silence(name):

    content, refused = DOCUMENTS[name](), 0
    for size in range(1, len(content), max(len(content) // 900, 3)):
        try:
            pages = list(map(decode, pages_of(ImageRef(name, content[:size]))))
        except RowProblem:
            refused += 1
        else:
            assert list(map(colour_of, pages)) == COLOURS, size
    assert refused > 100


def test_pages_have_limits(tmp_path, monkeypatch):
    write(tmp_path / "a.pdf", by_reportlab([RED] * 257))
    assert "257 pages, over the limit of 256" in refusal(rows_of(tmp_path, "a.pdf"))
    monkeypatch.setattr(image_file, "MAX_PAGES", 2)
    for name in ("reportlab.pdf", "pillow.tif"):
        write(tmp_path / name, DOCUMENTS[name]())
        assert "limit of 2 pages" in refusal(rows_of(tmp_path, f"{name}#page=1"))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_sensors_ramp_runs_from_black_to_white(bits, format):
    ramp = np.linspace(0, 2**bits - 1, 256).round().astype(np.uint16)[None]
    image = decode(ImageRef("a", encoded(Image.fromarray(ramp), format)))
    assert np.array(image)[0, :, 0].tolist() == [*range(256)]


@pytest.mark.parametrize("bits", [12, 16])
def test_so_does_one_in_colour(bits):
    ramp = np.linspace(0, 2**bits - 1, 256).round().astype(np.uint16)
    tifffile.imwrite(content := io.BytesIO(), np.dstack([ramp, ramp // 2, ramp * 0]))
    found = np.array(decode(ImageRef("a", content.getvalue())), int)[0]
    assert abs(found - np.arange(256)[:, None] * [1, 0.5, 0]).max() < (17 if bits == 12 else 2)
