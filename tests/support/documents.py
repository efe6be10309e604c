"""PDFs and TIFFs with one colour to a page, from several writers."""

import io

import img2pdf
import numpy as np
import tifffile
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

COLOURS = [(0, 128, 128), (255, 0, 0), (0, 0, 255)]
WIDTH, HEIGHT = 72, 144


def pictures(colours=COLOURS):
    return [Image.new("RGB", (WIDTH, HEIGHT), colour) for colour in colours]


def encoded(image, format, **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def by_reportlab(colours=COLOURS, **options):
    canvas = Canvas(content := io.BytesIO(), (WIDTH, HEIGHT), **options)
    for colour in colours:
        canvas.setFillColorRGB(*(value / 255 for value in colour))
        canvas.rect(0, 0, WIDTH, HEIGHT, stroke=0, fill=1)
        canvas.showPage()
    canvas.save()
    return content.getvalue()


def by_pillow(format, colours=COLOURS, **options):
    first, *others = pictures(colours)
    return encoded(first, format, save_all=True, append_images=others, **options)


def by_img2pdf():
    return img2pdf.convert([encoded(picture, "PNG") for picture in pictures()])


def by_tifffile(colours=COLOURS, *, reduced=False, subifds=False, **options):
    """With `reduced`, a thumbnail comes first, and a smaller copy and a mask follow each page."""
    with tifffile.TiffWriter(content := io.BytesIO(), **options) as file:
        if reduced:
            file.write(np.zeros((8, 8, 3), np.uint8), subfiletype=1)
        for page in map(np.asarray, pictures(colours)):
            file.write(page, subifds=int(subifds))
            if reduced or subifds:
                file.write(page[::2, ::2], subfiletype=1)
            if reduced:
                file.write(np.ones(page.shape[:2], bool), subfiletype=4, photometric="mask")
    return content.getvalue()


def colour_of(image):
    """The nearest of COLOURS, since some writers compress with loss."""
    pixel = np.array(image.getpixel((image.width // 2, image.height // 2)))
    [colour] = [colour for colour in COLOURS if abs(pixel - colour).max() < 8]
    return colour
