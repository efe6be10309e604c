"""DPO's reference is the starting model. It reads every pair once, before the first step."""

import json
import math
import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoint.run_layout import REFERENCE
from checkpoint.storage.durable import write_whole
from tiletune.builder.model import ShardedModel, compute_dtype
from tiletune.data.batching.micro_batches import RankBatch
from tiletune.distributed.collectives import all_gather_objects, all_or_none, from_rank_zero
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError
from tiletune.migrations.run_v1 import migrated_identity
from tiletune.models.common.sample_packing import to_device
from tiletune.training.dataloader import RunDataLoader
from tiletune.training.datasets import Split
from tiletune.training.objectives.dpo import Pairs
from tiletune.training.run import Run
from tiletune.training.validation.scores import evaluating

_FORMAT_VERSION = 1


class Reference:
    """All but `of_rows` is collective."""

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
        header["computed_in"] = str(compute_dtype(run.config, run.world.device))
        for record in from_rank_zero(lambda: keep_sound_lines(self._path, header)):
            if record["split"] in wanted:
                self._learn(record)

    @property
    def is_whole(self) -> bool:
        return not any(self._missing.values())

    def complete(self, model: ShardedModel, dataloader: RunDataLoader) -> None:
        """`model` holds the starting weights."""
        for name, split in self._splits.items():
            if not (steps := sorted(self._missing[name])):
                continue
            with (
                evaluating(model),
                closing(dataloader.batches(split, steps, "the reference")) as batches,
                self._run.display.bar(f"reference, {name}", len(steps), transient=True) as advance,
            ):
                for done, (step, (rank_batch, counts)) in enumerate(
                    zip(steps, batches, strict=True), 1
                ):
                    parts = all_gather_objects(self._read(model, rank_batch))[:: self._run.world.tp]
                    rows = [row for part in parts for row in part]
                    _refuse_overflow(split, rows)
                    # A batch with a bad row is read again at the next launch, when it may be good.
                    record = {
                        "split": name,
                        "step": 0 if counts["bad_rows"] else step,
                        "rows": rows,
                    }
                    with all_or_none():
                        if self._run.world.rank == 0:
                            append(self._path, record)
                    self._learn(record)
                    advance(done, "")

    def of_rows(self, split: Split, rows: Sequence[int]) -> Tensor:
        [values] = (
            self._values[name][list(rows)] for name, s in self._splits.items() if s is split
        )
        for row, pair in zip(rows, values, strict=True):
            if pair.isnan().any():
                raise UserError(
                    f"{split.dataset[row].origin} could not be read when the reference was found. "
                    "Run the same command again."
                )
        return values

    def _read(self, model: ShardedModel, rank_batch: RankBatch) -> list[tuple[int, float, float]]:
        found: list[tuple[int, float, float]] = []
        for micro in rank_batch.micro_batches:
            set_stage("the reference, forward")
            batch, targets = to_device((micro.batch, Pairs.of(micro)), self._run.world.device)
            pairs = model.module(batch, targets.log_probabilities)
            found += zip(micro.rows, *pairs.T.tolist(), strict=False)
        return found

    def _learn(self, record: dict[str, Any]) -> None:
        values = self._values[record["split"]]
        for row, *pair in record["rows"]:
            if values[row].isnan().any():  # the first stands, since steps may have used it
                values[row] = torch.tensor(pair)
        self._missing[record["split"]].discard(record["step"])


def _refuse_overflow(split: Split, rows: list[tuple[int, float, float]]) -> None:
    for row, chosen, rejected in rows:
        if not math.isfinite(chosen + rejected):
            raise UserError(
                f"{split.dataset[row].origin}: the starting model gives it no finite "
                "probability. Try train.precision=fp32, or check the checkpoint."
            )


def keep_sound_lines(path: Path, header: dict[str, Any]) -> list[dict[str, Any]]:
    """Drops what a kill or a fault has damaged, and all if it was written under another header."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    texts = (line.partition(b" ") for line in lines)
    records = [json.loads(text) for check, _, text in texts if check == _checksum(text)]
    kept = (
        records[1:]
        if [*map(migrated_identity, records[:1])] == [json.loads(json.dumps(header))]
        else []
    )
    write_whole(path, "".join(map(_line, (header, *kept))))
    return kept


def append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(_line(record))


def _line(record: dict[str, Any]) -> str:
    text = json.dumps(record)
    return f"{_checksum(text.encode()).decode()} {text}\n"


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
