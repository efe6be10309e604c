"""DPO's reference log-probabilities: the starting model's, computed before step 1 and cached."""

import json
import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoint.run_layout import REFERENCE
from tiletune.builder.model import ShardedModel, compute_dtype
from tiletune.data.batching.micro_batches import RankBatch
from tiletune.distributed.collectives import all_gather_objects, all_or_none, from_rank_zero
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError
from tiletune.migrations.run_v1 import migrated_identity
from tiletune.models.common.sample_packing import to_device
from tiletune.training.dataloader import RunDataLoader
from tiletune.training.datasets import Split
from tiletune.training.objectives.cache_file import append_records, read_records, write_records
from tiletune.training.objectives.dpo import Pairs
from tiletune.training.run import Run
from tiletune.training.validation.scores import evaluating

_FORMAT_VERSION = 1


class Reference:
    """Every method but `of_rows` is collective."""

    def __init__(self, run: Run) -> None:
        self._run, self._path, data = run, run.folder.path / REFERENCE, run.data
        # A run shorter than an epoch needs only the rows that it reaches.
        wanted = {"training": (data.training, min(data.steps, data.training.order.steps_per_epoch))}
        if data.validation and data.steps:
            wanted["validation"] = data.validation, data.validation.order.steps_per_epoch
        self._splits = {name: split for name, (split, _) in wanted.items()}
        self._values = {
            n: torch.full((len(s.dataset), 2), torch.nan) for n, s in self._splits.items()
        }
        self._missing = {name: set(range(1, steps + 1)) for name, (_, steps) in wanted.items()}
        header = {"format_version": _FORMAT_VERSION, "date": run.folder.date, **run.identity}
        header["computed_in"] = str(compute_dtype(run.config, run.target.spec, run.world.device))
        for record in from_rank_zero(lambda: _kept_records(self._path, header)):
            if record["split"] in wanted:
                self._remember(record)

    @property
    def is_whole(self) -> bool:
        return not any(self._missing.values())

    def complete(self, model: ShardedModel, dataloader: RunDataLoader) -> None:
        """Computes what the cache lacks. `model` must hold the starting weights."""
        for name, split in self._splits.items():
            if not (steps := sorted(self._missing[name])):
                continue
            with (
                evaluating(model),
                closing(dataloader.batches(split, steps, "the reference")) as batches,
                self._run.display.bar(f"reference, {name}", len(steps), transient=True) as advance,
            ):
                for done, step in enumerate(steps, start=1):
                    rank_batch, counts = next(batches)
                    parts = all_gather_objects(self._forward(model, rank_batch))
                    rows = [row for part in parts[:: self._run.world.tp] for row in part]
                    _refuse_overflow(split, rows)
                    # Step 0 keeps a batch with a bad row missing, so the next launch retries it.
                    finished = 0 if counts["bad_rows"] else step
                    record = {"split": name, "step": finished, "rows": rows}
                    with all_or_none():
                        if self._run.world.rank == 0:
                            append_records(self._path, [record])
                    self._remember(record)
                    advance(done, "")

    def of_rows(self, split: Split, rows: Sequence[int]) -> Tensor:
        [name] = (name for name, known in self._splits.items() if known is split)
        values = self._values[name][list(rows)]
        for row, pair in zip(rows, values, strict=True):
            if pair.isnan().any():
                raise UserError(
                    f"{split.dataset[row].origin} could not be read when the reference was found. "
                    "Run the same command again."
                )
        return values

    def _forward(self, model: ShardedModel, batch: RankBatch) -> list[tuple[int, float, float]]:
        """Each pair's row index, and its chosen and rejected log-probabilities."""
        found: list[tuple[int, float, float]] = []
        for micro in batch.micro_batches:
            set_stage("the reference, forward")
            packed, targets = to_device((micro.batch, Pairs.of(micro)), self._run.world.device)
            pairs = model.module(packed, targets.log_probabilities)
            found += zip(micro.rows, *pairs.T.tolist(), strict=False)
        return found

    def _remember(self, record: dict[str, Any]) -> None:
        values = self._values[record["split"]]
        for row, *pair in record["rows"]:
            if values[row].isnan().any():  # keep the first value, since steps may have used it
                values[row] = torch.tensor(pair)
        self._missing[record["split"]].discard(record["step"])


def _refuse_overflow(split: Split, rows: list[tuple[int, float, float]]) -> None:
    for row, chosen, rejected in rows:
        if not math.isfinite(chosen + rejected):
            raise UserError(
                f"{split.dataset[row].origin}: the starting model gives it no finite "
                "probability. Try train.precision=fp32, or check the checkpoint."
            )


def _kept_records(path: Path, header: dict[str, Any]) -> list[dict[str, Any]]:
    """Drops damaged lines from the cache, or all if its header differs. Returns the rest."""
    records = [record for _, record in read_records(path)]
    same_header = [*map(migrated_identity, records[:1])] == [json.loads(json.dumps(header))]
    kept = records[1:] if same_header else []
    write_records(path, [header, *kept])
    return kept
