"""What every rank needs to know of a batch's images to share it out, and only one reads."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from checkpoint.ranks.agreement import from_every_rank, rank_and_size
from tiletune.data.dataset import Dataset
from tiletune.data.processing.image_files import content_of, upright_size
from tiletune.data.processing.processor import Size
from tiletune.data.rows.conversation import RowProblem
from tiletune.errors import UserError


class RowImages(NamedTuple):
    sizes: Sequence[Size] = ()
    contents: Sequence[int] = ()


ImageFacts = dict[int, RowImages]  # by index in the dataset


def gather_facts(dataset: Dataset, batch: Sequence[int]) -> ImageFacts:
    """Collective. It leaves out a row that fails, whose fault is reported when its step comes."""
    rank, ranks = rank_and_size()
    size, content = cache(upright_size), cache(content_of)
    own: ImageFacts = {}
    for index in batch[rank::ranks]:
        with suppress(UserError, RowProblem):
            images = dataset[index].images
            own[index] = RowImages(list(map(size, images)), list(map(content, images)))
    return {index: facts for part in from_every_rank(own) for index, facts in part.items()}
