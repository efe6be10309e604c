import io
import pickle
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers import AutoImageProcessor
from transformers.models.mllama.image_processing_mllama import (
    get_image_size_fit_to_canvas,
    get_optimal_tiled_canvas,
)

from tests.data.rows import chat, load, refusal, seeded, write
from tests.support.tiny import PHOTOS
from tiletune.data.conversation import BadRow, Conversation, ImageRef
from tiletune.data.files.image_file import decode, upright_size
from tiletune.models.mllama.config import aspect_ratios
from tiletune.models.mllama.images import choose_canvas

TILE = 56


@pytest.fixture(scope="module")
def photo():
    return Image.open(PHOTOS[0]).resize((150, 90))


@pytest.fixture(scope="module")
def assert_tiled_like(tiny, make_processor):
    """Our tiles of a file against transformers' tiles of a picture, to one 8-bit level."""
    theirs = AutoImageProcessor.from_pretrained(tiny())

    def check(path, picture, tile_size=TILE, max_tiles=4):
        ours = make_processor(tile_size=tile_size, max_tiles=max_tiles)
        prepared = ours.prepare(Conversation.from_prompt("Q", [path]), generation_prompt=True)
        (tiled,) = ours.load(prepared).images
        size = {"height": tile_size, "width": tile_size}
        expected = theirs([[picture]], size=size, max_image_tiles=max_tiles, return_tensors="pt")
        layout = aspect_ratios(max_tiles)[expected["aspect_ratio_ids"].item() - 1]
        assert (
            [canvas[:2] for canvas in prepared.canvases]
            == [layout]
            == [(tiled.rows, tiled.columns)]
        )
        assert tiled.pixels.dtype == torch.uint8
        scale, shift = (torch.tensor(values).view(3, 1, 1) for values in ours.normalization)
        gap = tiled.pixels * scale + shift - expected["pixel_values"][0, 0, : len(tiled.pixels)]
        assert (gap / scale).abs().max() <= 1

    return check


def encoded(image, format, **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def png_chunk(kind, content):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@settings(seeded, max_examples=500)
@given(
    width=st.integers(1, 3000) | st.sampled_from([560, 1120, 10_000]),
    height=st.integers(1, 3000) | st.sampled_from([560, 1120, 10_000]),
    tile_size=st.sampled_from([14, 448, 560]),
    max_tiles=st.integers(1, 9),
)
def test_the_canvas_is_the_one_transformers_chooses(width, height, tile_size, max_tiles):
    ours = choose_canvas(width, height, tile_size, max_tiles)
    theirs = get_optimal_tiled_canvas(height, width, max_tiles, tile_size)
    assert (ours.rows * tile_size, ours.columns * tile_size) == theirs
    size = get_image_size_fit_to_canvas(height, width, *theirs, tile_size)
    assert (ours.height, ours.width) == size


@pytest.mark.parametrize("path", PHOTOS, ids=lambda path: path.name)
@pytest.mark.parametrize(("tile_size", "max_tiles"), [(70, 4), (224, 6), (560, 4), (1120, 1)])
def test_photos_are_tiled_as_by_transformers(path, tile_size, max_tiles, assert_tiled_like):
    assert_tiled_like(path, Image.open(path), tile_size, max_tiles)


@pytest.mark.parametrize("size", [(1, 1), (10_000, 1), (1, 10_000), (57, 30), (60, 170), (3, 3)])
def test_extreme_sizes_are_tiled_as_by_transformers(size, photo, tmp_path, assert_tiled_like):
    picture = photo.resize(size)
    assert_tiled_like(write(tmp_path / "a.png", encoded(picture, "PNG")), picture)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *[("P", "PNG"), ("1", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
        *[("RGB", "WEBP"), ("RGB", "TIFF"), ("RGB", "BMP"), ("RGB", "AVIF"), ("P", "GIF")],
        *[("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG")],
    ],
)
def test_colour_modes_are_read_as_by_transformers(mode, format, photo, tmp_path, assert_tiled_like):
    picture = photo.convert(mode)
    if mode.endswith("A"):
        picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    path = write(tmp_path / "misnamed.jpg", encoded(picture, format))
    assert_tiled_like(path, Image.open(path))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGBA", {}),
        ("P", {"transparency": 0}),
        ("RGB", {"transparency": (0, 0, 0)}),
        ("I;16", {"transparency": 0}),
    ],
)
def test_transparency_goes_onto_white(mode, options):
    content = encoded(Image.new(mode, (2, 2)), "PNG", **options)
    assert (np.array(decode(ImageRef("a", content))) == 255).all()


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "<u2", 65535), ("TIFF", "f4", 1)],
)
def test_deep_images_keep_their_greys(format, dtype, white, photo):
    grey = np.array(photo.convert("L"))
    deep = Image.fromarray((grey.astype(float) * white / 255).astype(dtype))
    assert (np.array(decode(ImageRef("a", encoded(deep, format)))) == grey[..., None]).all()


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    content = encoded(red, format, save_all=True, append_images=[blue], lossless=True)
    assert decode(ImageRef("a", content)).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "late PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_as_by_pillow(format, orientation, photo):
    if format == "late PNG":
        plain = encoded(photo, "PNG")
        content = plain[:-12] + png_chunk(b"eXIf", turned(orientation).tobytes()[6:]) + plain[-12:]
    else:
        content = encoded(photo, format, exif=turned(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert expected.size == ((90, 150) if orientation >= 5 else (150, 90))
    assert upright_size(ImageRef("a", content)) == expected.size
    assert decode(ImageRef("a", content)).tobytes() == expected.tobytes()


def test_a_truncated_image_is_named_with_its_row_when_decoded(folder, make_processor):
    write(folder / "cut.jpg", PHOTOS[0].read_bytes()[:20_000])
    dataset = load(write(folder / "a.jsonl", [chat("Q", "A", image="cut.jpg")]), make_processor())
    with pytest.raises(BadRow, match=r"^a\.jsonl:1: image .*cut\.jpg is corrupt") as caught:
        make_processor().load(make_processor().prepare(dataset[0]))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, folder, make_processor):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    write(folder / "huge.png", b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b""))
    path = write(folder / "a.jsonl", [chat("Q", "A", image="huge.png")])
    assert "more than the limit of 256,000,000 pixels" in refusal(path, make_processor())


def test_a_file_that_is_no_image_is_found_up_front(folder, make_processor):
    write(folder / "page.jpg", "<html>")
    path = write(folder / "a.jsonl", [chat("Q", "A", image="page.jpg")])
    assert "page.jpg is corrupt, or in none of the formats" in refusal(path, make_processor())
