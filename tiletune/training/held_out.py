"""Keeping an image to one side of the split. Images are the same if their files' bytes are."""

import os
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from checkpoint.ranks.agreement import on_every_rank, rank_and_size
from checkpoint.ranks.pulse import beat
from tiletune.batching.order import Indices
from tiletune.data.dataset import Dataset
from tiletune.data.rows.conversation import BadRow, Excerpt
from tiletune.errors import count

_COMPARED_ROWS = 50_000  # of each side. A warning is not worth minutes at every launch

_Content = tuple[int, int]  # a file's size and digest


def image_groups(dataset: Dataset, row_ids: Indices) -> Indices:
    """Collective. A number per sample, equal for those that images link, however indirectly."""
    _, first_samples, rows = np.unique(row_ids, return_index=True, return_inverse=True)
    leaders = list(range(len(first_samples)))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    first_rows: dict[_Content, int] = {}
    for sample, content in _contents(dataset, first_samples.tolist()):
        row = int(rows[sample])
        lower, higher = sorted((leader(row), leader(first_rows.setdefault(content, row))))
        leaders[higher] = lower
    return np.array([leader(row) for row in rows], dtype=np.int64)


def leak_notice(
    training: tuple[Dataset, Indices], validation: tuple[Dataset, Indices], remedy: str
) -> str | None:
    """Collective."""
    strides = [-(-len(samples) // _COMPARED_ROWS) for _, samples in (training, validation)]
    held = _contents(validation[0], validation[1][:: strides[1]].tolist())
    sizes = {size for _, (size, _) in held}
    trained = {c for _, c in _contents(training[0], training[1][:: strides[0]].tolist(), sizes)}
    if not (leaked := sorted({sample for sample, content in held if content in trained})):
        return None
    first = validation[0][leaked[0]].origin
    return (
        f"Warning: training sees the image of {'at least ' * (max(strides) > 1)}{len(leaked):,} of "
        f"{count(len(validation[1]), 'validation sample')}, first {first}, "
        f"so the scores may flatter. {remedy}"
    )


def _contents(
    dataset: Dataset, samples: Sequence[int], sizes: Container[int] | None = None
) -> list[tuple[int, _Content]]:
    """Collective. Each image with its sample. Given `sizes`, files of any other go unread."""
    rank, ranks = rank_and_size()

    @lru_cache(maxsize=1024)  # rows that share a file tend to be neighbours
    def digest(source: str | Excerpt) -> int:
        content = source.read() if isinstance(source, Excerpt) else Path(source).read_bytes()
        return xxhash.xxh3_128_intdigest(content)

    def own_share() -> list[tuple[int, _Content]]:
        found = []
        for sample in samples[rank::ranks]:
            beat()
            with suppress(BadRow):  # which is reported when its step comes
                for source in (image.source for image in dataset[sample].images):
                    if isinstance(source, bytes):
                        found.append((sample, (len(source), xxhash.xxh3_128_intdigest(source))))
                        continue
                    size = source.size if isinstance(source, Excerpt) else os.path.getsize(source)
                    if sizes is None or size in sizes:
                        found.append((sample, (size, digest(source))))
        return found

    return [pair for share in on_every_rank(own_share) for pair in share]
