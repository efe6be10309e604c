"""Finds the rows of a dataset that share images. Images are equal if their files' bytes are."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from tiletune.data.batching.bin_packing import linked
from tiletune.data.batching.sampler import Indices
from tiletune.data.conversation import BadRow, Excerpt, ImageRef, RowProblem
from tiletune.data.dataset import Dataset
from tiletune.data.files.image_file import DecodeOptions, content_of, upright_size
from tiletune.data.processor import Size
from tiletune.distributed.collectives import all_gather_objects, on_every_rank, rank_and_size
from tiletune.distributed.heartbeat import heartbeat
from tiletune.errors import UserError

_Value = TypeVar("_Value")
_Content = tuple[int, int]  # a file's size and digest


def linked_by_images(dataset: Dataset, samples: Sequence[int]) -> list[list[int]]:
    """Collective. Group samples that a chain of shared images connects, sorted by their images."""
    sizes = Counter(size for _, size in _each_image(dataset, samples, _file_size))
    # A file whose size is unique is not shared, so it need not be read.
    shown = _images_per_sample(dataset, samples, {size for size, n in sizes.items() if n > 1})
    groups = (sorted(group, key=shown.__getitem__) for group in linked(shown))
    return [[samples[position] for position in group] for group in groups]


def image_groups(dataset: Dataset, row_ids: Indices, values: Mapping[int, str]) -> Indices:
    """Collective. A group id per sample, equal where a chain of shared images connects them.

    `values` holds some samples' cells of a column. An equal value connects samples too.
    """
    _, first_samples, rows = np.unique(row_ids, return_index=True, return_inverse=True)
    leaders = np.empty_like(first_samples)
    samples = first_samples.tolist()
    keys = [
        [*images, values[sample]] if sample in values else images
        for sample, images in zip(samples, _images_per_sample(dataset, samples), strict=True)
    ]
    for group in linked(keys):
        leaders[group] = group[0]
    return leaders[rows]


def alike_groups(dataset: Dataset, samples: Indices) -> Indices:
    """Collective. For each sample, the position of the first sample with the same set of images.

    The repeats of a row in a weighted mix go to different groups.
    """
    first: dict[object, int] = {}
    draws, groups = Counter[int](), []
    for position, shown in enumerate(_images_per_sample(dataset, samples.tolist())):
        draws[row := dataset.row_id(samples[position])] += 1
        key = (frozenset(shown), draws[row]) if shown else position
        groups.append(first.setdefault(key, position))
    return np.array(groups, dtype=np.int64)


def split_over_ranks(groups: list[list[int]], ranks: int) -> list[list[list[int]]]:
    """Each rank's groups. A group stays on one rank, unless it exceeds an even share."""
    most = max(-(-sum(map(len, groups)) // ranks), 1)
    own: list[list[list[int]]] = [[] for _ in range(ranks)]
    counts = [0] * ranks
    for group in groups:
        for start in range(0, len(group), most):
            rank = counts.index(min(counts))
            own[rank].append(group[start : start + most])
            counts[rank] += len(own[rank][-1])
    return own


def trained_on(training: tuple[Dataset, Indices], validation: tuple[Dataset, Indices]) -> list[int]:
    """Collective. The validation samples with an image that also occurs in training."""
    held = _contents(validation[0], validation[1].tolist())
    sizes, rows = {size for _, (size, _) in held}, training[0].distinct(training[1].tolist())
    trained = {content for _, content in _contents(training[0], rows, sizes)} if held else set()
    return sorted({sample for sample, content in held if content in trained})


def _images_per_sample(
    dataset: Dataset, samples: Sequence[int], sizes: Container[int] | None = None
) -> list[list[_Content]]:
    shown = defaultdict(list)
    for sample, content in _contents(dataset, samples, sizes):
        shown[sample].append(content)
    return [shown[sample] for sample in samples]


def _file_size(image: ImageRef) -> int:
    if isinstance(image.source, bytes):
        return len(image.source)
    return image.source.size if isinstance(image.source, Excerpt) else os.path.getsize(image.source)


def _contents(
    dataset: Dataset, samples: Sequence[int], sizes: Container[int] | None = None
) -> list[tuple[int, _Content]]:
    """Collective. (sample, image id) pairs. Given `sizes`, files of other sizes are not read."""
    cached_digest = lru_cache(maxsize=1024)(content_of)  # neighbouring rows often share a file

    def content(image: ImageRef) -> _Content | None:
        size, digest = (
            _file_size(image),
            content_of if isinstance(image.source, bytes) else cached_digest,
        )
        return (size, digest(image)) if sizes is None or size in sizes else None

    return _each_image(dataset, samples, content)


def _each_image(
    dataset: Dataset, samples: Sequence[int], read: Callable[[ImageRef], _Value | None]
) -> list[tuple[int, _Value]]:
    """Collective. (sample, value) for each image for which `read` returns a value."""
    rank, ranks = rank_and_size()

    def read_own_samples() -> list[tuple[int, _Value]]:
        found = []
        for sample in samples[rank::ranks]:
            heartbeat()
            with suppress(BadRow, RowProblem, OSError):  # reported when the row is loaded
                for image in dataset[sample].images:
                    if (value := read(image)) is not None:
                        found.append((sample, value))
        return found

    return [pair for part in on_every_rank(read_own_samples) for pair in part]


class RowImages(NamedTuple):
    sizes: Sequence[Size] = ()
    contents: Sequence[int] = ()


ImageHeaders = dict[int, RowImages]  # by index in the dataset


def gather_image_headers(
    dataset: Dataset, batch: Sequence[int], options: DecodeOptions
) -> ImageHeaders:
    """Collective. Each row's image sizes and digests. A bad row is left for its step to report."""
    rank, ranks = rank_and_size()
    size, content = cache(partial(upright_size, options=options)), cache(content_of)
    own: ImageHeaders = {}
    for index in batch[rank::ranks]:
        with suppress(UserError, RowProblem):
            images = dataset[index].images
            own[index] = RowImages(list(map(size, images)), list(map(content, images)))
    return {index: headers for part in all_gather_objects(own) for index, headers in part.items()}
