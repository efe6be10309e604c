"""Small copies of the rows' images, to embed in the page."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from checkpoint.ranks.pulse import beat
from tiletune.data.forks import spare_cores
from tiletune.data.processing.image_files import decode
from tiletune.data.rows.conversation import ImageRef, RowProblem

# The worst rows are the ones that people study. Were all that large, 10,000 would take 300 MB.
_LEGIBLE_IMAGES, _LEGIBLE_SIDE, _SMALL_SIDE = 300, 640, 112


class Thumbnails:
    def __init__(self) -> None:
        self._made: dict[tuple[str, int], str] = {}

    def of(self, paths: Sequence[str]) -> dict[str, str]:
        """A data URI for each, given the worst row's first. Empty for an image that has gone."""
        wanted = [
            (path, _LEGIBLE_SIDE if place < _LEGIBLE_IMAGES else _SMALL_SIDE)
            for place, path in enumerate(dict.fromkeys(paths))
        ]
        new = [key for key in wanted if key not in self._made]
        with ThreadPoolExecutor(max(spare_cores(), 1)) as pool:
            self._made.update(zip(new, pool.map(lambda key: _data_uri(*key), new), strict=True))
        return {path: self._made[path, side] for path, side in wanted}


def _data_uri(path: str, side: int) -> str:
    beat()
    try:
        image = decode(ImageRef(path, path))
    except RowProblem:
        return ""
    image.thumbnail((side, side))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=70, optimize=True, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
