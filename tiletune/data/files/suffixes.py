"""What a file's extension says about it."""

import os

ONE_PAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".avif", ".jp2", ".ppm"),
    *(".jfif", ".jpe", ".pgm", ".pbm"),
)
IMAGE_SUFFIXES = (*ONE_PAGE_SUFFIXES, ".tif", ".tiff", ".pdf")
# Formats that cannot be read. Such files become bad rows, so that none is skipped silently.
UNREADABLE_SUFFIXES = (".heic", ".heif", ".svg", ".jxl", ".dng")


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def without_originals(names: list[str]) -> list[str]:
    """Of the images with one stem, all but a PDF that the others were probably made from."""
    return [name for name in names if suffix_of(name) != ".pdf"] or names
