"""The images in report.html, as data URIs: each row's own, and the tiles that the model saw."""

import base64
import io
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image

from tiletune.data.conversation import ImageRef, RowProblem
from tiletune.data.files.image_file import decode
from tiletune.data.files.pages import image_at
from tiletune.data.images import joined
from tiletune.data.processor import Processor
from tiletune.data.workers import spare_cores
from tiletune.distributed.heartbeat import heartbeat

# Only the worst rows get large pictures. If all did, 10,000 rows would take 300 MB.
_LARGE_PICTURES = 300
# Sizes are areas, and not longest sides, so that a wide line of text stays legible.
_LARGE_AREA, _SMALL_AREA = 640**2, 96**2
_SHORTEST_SIDE, _LONGEST_SIDE = 24, 4096

Picture = dict[str, Any] | None  # None if the image can no longer be read


class Pictures:
    """Both methods take the worst row's images first."""

    def __init__(self) -> None:
        self.processors: dict[str, Processor] = {}  # by resolution, as text
        self._made: dict[Hashable, Picture] = {}

    def thumbnails(self, paths: Sequence[str]) -> dict[str, Picture]:
        wanted = [
            (path, _LARGE_AREA if rank < _LARGE_PICTURES else _SMALL_AREA)
            for rank, path in enumerate(dict.fromkeys(paths))
        ]
        return dict(zip(dict.fromkeys(paths), self._make(_thumbnail, wanted), strict=True))

    def tiles(self, images: Sequence[tuple[str, str]]) -> dict[str, Picture]:
        """For each path and resolution, under the key "SIZE PATH"."""
        worst = [key for key in dict.fromkeys(images) if key[1] in self.processors]
        del worst[_LARGE_PICTURES:]
        made = self._make(_tiles, [(path, self.processors[size]) for path, size in worst])
        return {f"{size} {path}": one for (path, size), one in zip(worst, made, strict=True)}

    def _make(
        self, draw: Callable[[ImageRef, Any], Picture], wanted: Sequence[tuple[str, Hashable]]
    ) -> list[Picture]:
        def make(key: tuple[str, Hashable]) -> Picture:
            heartbeat()
            path, option = key
            try:
                return draw(image_at(path), option)
            except RowProblem:
                return None

        new = [key for key in wanted if key not in self._made]
        with ThreadPoolExecutor(max(spare_cores(), 1)) as pool:
            self._made.update(zip(new, pool.map(make, new), strict=True))
        return [self._made[key] for key in wanted]


def _thumbnail(reference: ImageRef, area: int) -> Picture:
    return _encoded(decode(reference), area)


def _tiles(reference: ImageRef, processor: Processor) -> Picture:
    image = decode(reference, processor.decoding)
    canvas = processor.canvas(image.size)
    tiles = processor.tiles(image, canvas)
    grid = joined(tiles, canvas.rows, canvas.columns)
    vision = processor.family.spec.vision
    if vision.is_patch_grid:  # each tile is only one token, so no lines are drawn
        layout = {"rows": 1, "columns": 1, "seen": f"it at {grid.width}\u00d7{grid.height} px"}
    else:
        count = (
            f"{canvas.rows}\u00d7{canvas.columns} tiles"
            if canvas.rows * canvas.columns > 1
            else "1 tile"
        )
        whole = ", and the whole image as one more" if canvas.whole_view else ""
        layout = {
            "rows": canvas.rows,
            "columns": canvas.columns,
            "seen": f"{count} of {vision.tile_size} px{whole}",
        }
    return _encoded(grid, _LARGE_AREA) | layout


def _encoded(image: Image.Image, area: int) -> dict[str, Any]:
    scale = max((area / (image.width * image.height)) ** 0.5, _SHORTEST_SIDE / min(image.size))
    side = min(round(scale * max(image.size)), _LONGEST_SIDE)
    image.thumbnail((side, side))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=70, optimize=True, comment=b"")
    uri = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    return {"uri": uri, "width": image.width, "height": image.height}
