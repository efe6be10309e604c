"""Samples that show the same images and start alike have the same states there, computed once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Text(Protocol):
    @property
    def tokens(self) -> list[int]: ...

    @property
    def supervised(self) -> list[bool]: ...

    @property
    def contents(self) -> tuple[int | None, ...]:
        """Of its images."""


class SampleRows(NamedTuple):
    all: Tensor  # for each token, its packed row
    borrowed: int  # how many of the first ones are another sample's


def loans(samples: Sequence[Text]) -> Iterator[tuple[int, int, int]]:
    """(borrower, lender, tokens). A lender's own loan comes before those that it makes."""
    alike = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.contents and None not in sample.contents:
            alike[sample.contents].append(index)
    for group in alike.values():
        # In this order, no earlier sample has more in common with one than its neighbour.
        for lender, borrower in pairwise(sorted(group, key=lambda i: samples[i].tokens)):
            tokens, supervised = samples[borrower].tokens, samples[borrower].supervised
            common = len(commonprefix([samples[lender].tokens, tokens]))  # noqa: RUF071
            # A row that the loss reads twice would get its gradients in any order on a GPU.
            first_read = [*supervised[1:], True].index(True)
            yield borrower, lender, min(common, first_read)


def sample_rows(samples: Sequence[Text]) -> list[SampleRows]:
    """Each sample's own tokens lie end to end."""
    lent, borrowed = list(loans(samples)), [0] * len(samples)
    for borrower, _, count in lent:
        borrowed[borrower] = count
    lengths = [len(sample.tokens) - count for sample, count in zip(samples, borrowed, strict=True)]
    rows = list(torch.arange(sum(lengths)).split_with_sizes(lengths))
    for borrower, lender, count in lent:
        rows[borrower] = torch.cat([rows[lender][:count], rows[borrower]])
    return list(map(SampleRows, rows, borrowed))
