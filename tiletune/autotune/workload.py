"""The rows that `tiletune plan` and `auto` base their estimates on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from checkpoint.errors import ExpectedError
from checkpoint.source import Description
from tiletune.config.schema import Config
from tiletune.data.batching.bin_packing import RowSamples, shared_flops
from tiletune.data.batching.sampler import Indices
from tiletune.data.chat.template import today
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.formats.preference import READERS
from tiletune.data.processor import Prepared, Processor
from tiletune.data.sample import Canvas
from tiletune.errors import UserError, check_flag, count
from tiletune.models.common.flops import count_flops
from tiletune.models.family import Family
from tiletune.models.registry import family_of

_SAMPLED_ROWS, _TIMED_ROWS = 2000, 25


class RowCost(NamedTuple):
    """For a preference pair, the sums over the chosen and the rejected sample."""

    tokens: int
    supervised: int
    canvases: Sequence[Canvas]
    forward_flops: int

    @classmethod
    def of(cls, samples: RowSamples, family: Family[Any]) -> "RowCost":
        tokens = sum(len(sample.tokens) for sample in samples)
        supervised = sum(sum(sample.supervised) for sample in samples)
        return cls(tokens, supervised, samples[0].canvases, shared_flops(samples, family))


class Work(NamedTuple):
    """A row's tokens, and the FLOPs of its forward pass."""

    tokens: float
    supervised: float
    encoder_tokens: float
    encoder_matmuls: float
    encoder_attention: float
    decoder_matmuls: float  # including the projector's and cross-attention's
    decoder_attention: float

    @property
    def forward_flops(self) -> float:
        return sum(self[3:])

    @classmethod
    def mean_of(cls, rows: Sequence[RowCost], family: Family[Any]) -> "Work":
        each = (cls._of(row, family) for row in rows)
        return cls(*map(fmean, zip(*each, strict=True)))

    @classmethod
    def _of(cls, row: RowCost, family: Family[Any]) -> "Work":
        images = family.image_sizes(row.canvases)
        *encoder, matmuls, _ = count_flops(family.spec, row.tokens, images)
        decoder = row.forward_flops - sum(encoder)  # which counts a pair's prompt once
        matmuls = min(matmuls, decoder)
        sizes = row.tokens, row.supervised, images.encoder_tokens
        return cls(*sizes, encoder[0], encoder[1], matmuls, decoder - matmuls)


@dataclass(frozen=True)
class Workload:
    costliest_samples: RowSamples  # the row that decides peak memory
    costliest: RowCost
    typical: Sequence[RowCost]  # evenly spaced by cost, cheapest first. `auto` tunes for these
    work: Work  # their mean, which decides the time
    explanation: str  # where the costliest row comes from
    dataset_rows: int | None = None
    large_samples: RowSamples | None = None  # of the last typical row, which `auto` makes room for

    def without_outliers(self) -> "Workload":
        samples = self.large_samples or self.costliest_samples
        explanation = f"{samples[0].origin}, a large row among those sampled"
        return replace(
            self, costliest_samples=samples, costliest=self.typical[-1], explanation=explanation
        )


def samples_per_rank(batch_size: int, ranks: int, tp: int) -> int:
    """Samples per step on one data parallel rank. The ranks of a TP group share theirs."""
    return -(-batch_size * tp // ranks)


def choose_workload(
    config: Config, target: Description, tokens: int | None, images: int | None
) -> Workload:
    """The dataset's rows if it can be read, or else the costliest row that the limits allow."""
    note = ""
    if config.data.path and tokens is None and images is None:
        try:
            return _of_dataset(config, target)
        except ExpectedError as error:
            note = f". data.path was not used: {str(error).splitlines()[0]}"
    tokens, images = tokens or config.data.max_tokens, 1 if images is None else images
    check_flag("--tokens, or else data.max_tokens,", tokens, 2**20)
    spec, family = target.spec, family_of(target.spec)
    canvas = family.fullest_canvas(max((tokens - 2) // max(images, 1), 1))
    image_tokens = images * family.image_text(canvas).count(family.chat.image_token)
    if images < 0 or tokens < image_tokens + 2:
        raise UserError(
            "--images takes 0 or more, and --tokens at least two more than the images take: "
            f"{max(image_tokens, 0) + 2:,}."
        )
    ids = [0, *[spec.image_token_id] * image_tokens, *[0] * (tokens - image_tokens - 1)]
    supervised = [position > image_tokens for position in range(tokens)]
    sample = Prepared("", ids, supervised, [], [canvas] * images, False, tuple(range(images)))
    samples = [sample] * (2 if config.train.objective == "dpo" else 1)
    row, answers = RowCost.of(samples, family), "2 answers of " if len(samples) > 1 else ""
    size = (
        f"{canvas.width * canvas.height:,} pixels"
        if spec.vision.is_patch_grid
        else count(canvas.tiles, "tile")
    )
    explanation = f"({answers}{tokens:,} tokens, {images} x {size}){note}"
    return Workload(samples, row, [row], Work.mean_of([row], family), explanation)


def _of_dataset(config: Config, target: Description) -> Workload:
    processor = Processor(target, config.data, today())
    dataset = open_dataset(config.data, processor, READERS[config.train.objective])
    workload = sampled_workload(dataset, range(len(dataset)), processor, _SAMPLED_ROWS)
    if workload is None:
        raise UserError("every sampled row is too long.")
    return workload


def sampled_workload(
    dataset: Dataset, indices: Sequence[int] | Indices, processor: Processor, most: int
) -> Workload | None:
    """From up to `most` evenly spaced rows. None if none of them can be trained on."""
    found = []
    for index in indices[:: -(-len(indices) // most)]:
        with suppress(BadRow):  # which is reported when its step comes
            if samples := processor.prepare_samples(dataset[index]):
                found.append([replace(s, contents=tuple(range(len(s.images)))) for s in samples])
    return workload_of(found, processor.family, len(dataset)) if found else None


def workload_of(
    sampled: Sequence[RowSamples], family: Family[Any], dataset_rows: int | None = None
) -> Workload:
    found = sorted(sampled, key=lambda samples: shared_flops(samples, family))
    rows = [RowCost.of(samples, family) for samples in found]
    step = -(-len(rows) // _TIMED_ROWS)
    typical = slice(step // 2, None, step)
    work = Work.mean_of(rows[typical], family)
    explanation = f"{found[-1][0].origin}, the costliest row sampled"
    return Workload(
        found[-1], rows[-1], rows[typical], work, explanation, dataset_rows, found[typical][-1]
    )
