"""One exchange on the CPU before each batch: its totals, and any reason not to take it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from checkpoint.ranks.pulse import waiting
from tiletune.batching.rank_batches import COUNTS, RankBatch
from tiletune.parallel.world import World


@dataclass(frozen=True)
class Roll:
    counts: dict[str, int]  # of the whole batch
    stop_signal: int  # that some rank received, or 0
    save_failed: bool
    # False if a read failed on some ranks only. They would then run different collectives.
    same_batch: bool


def call_roll(rank_batch: RankBatch, stop_signal: int, save_failed: bool, world: World) -> Roll:
    own = [
        *(rank_batch.counts[name] for name in COUNTS),
        stop_signal,
        save_failed,
        rank_batch.batch_digest,
    ]
    table = torch.zeros(world.size, len(own), dtype=torch.long)
    table[world.rank] = torch.tensor(own)
    if world.size > 1:
        with waiting():
            dist.all_reduce(table)
    counts = table[:, : len(COUNTS)].unflatten(0, (world.data_size, world.tp))
    signals, failures, digests = table[:, len(COUNTS) :].T
    samples = counts[..., COUNTS.index("samples")]
    return Roll(
        counts=dict(zip(COUNTS, counts.amax(dim=1).sum(dim=0).tolist(), strict=True)),
        stop_signal=int(signals.max()),
        save_failed=bool(failures.any()),
        same_batch=bool((digests == digests[0]).all() and (samples == samples[:, :1]).all()),
    )
