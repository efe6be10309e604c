"""Runs and predictions of format version 1 go on with the files and pixels that they began with.

Release 002c9a1 read no PDF or workbook, only the first page of a TIFF, and only the first of joined
tar files. It scaled 16-bit images from their full range.
"""

from tiletune.config.schema import DataConfig
from tiletune.data.files.suffixes import IMAGE_SUFFIXES

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".ppm"),
)


def keep_files(config: DataConfig) -> None:
    for source in config.sources().values():
        source.has_version_1_files = True


def image_suffixes(is_version_1: bool) -> tuple[str, ...]:
    return _IMAGE_SUFFIXES if is_version_1 else IMAGE_SUFFIXES
