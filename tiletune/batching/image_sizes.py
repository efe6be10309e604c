"""The sizes of a batch's images, which every rank needs to balance it and only one reads."""

from collections.abc import Sequence
from contextlib import suppress

from checkpoint.ranks.agreement import from_every_rank, rank_and_size
from tiletune.data.dataset import Dataset
from tiletune.data.processing.decoding import upright_size
from tiletune.data.processing.processor import Size
from tiletune.data.rows.conversation import RowProblem
from tiletune.errors import UserError

ImageSizes = dict[int, list[Size]]  # by index in the dataset


def gather_sizes(dataset: Dataset, batch: Sequence[int]) -> ImageSizes:
    """Collective. It leaves out a row that fails, whose fault is reported when its step comes."""
    rank, ranks = rank_and_size()
    own: ImageSizes = {}
    for index in batch[rank::ranks]:
        with suppress(UserError, RowProblem):
            own[index] = list(map(upright_size, dataset[index].images))
    return {index: sizes for part in from_every_rank(own) for index, sizes in part.items()}
