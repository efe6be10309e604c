"""The output folder: locks it, checks that all ranks see it, and refuses another run's."""

import json
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from checkpoint.errors import CheckpointError
from checkpoint.open import holds_model
from checkpoint.resume.store import read_progress
from checkpoint.run_layout import (
    CHECKPOINTS,
    CONFIG,
    COST,
    EXPORTS,
    FINAL,
    METRICS,
    PLOT,
    RECORD,
    REFERENCE,
    TRAINED_IMAGES,
    exported_step,
    saved_steps,
)
from checkpoint.storage import durable
from checkpoint.storage.durable import locked
from tiletune.config.schema import Config, flattened
from tiletune.data.chat.template import today
from tiletune.distributed.collectives import all_gather_objects, all_or_none, rank_and_size
from tiletune.errors import UserError
from tiletune.migrations.run_v1 import FORMAT_VERSION, migrated_record, read_record
from tiletune.training.resume.state import Change, History, Progress

_REPORTS = ("README.md", CONFIG, METRICS, COST, REFERENCE, PLOT, TRAINED_IMAGES)
# The identity's digests, as a message names them.
_DIGESTS = {
    "weights": "the model (checkpoint.path)",
    "chat_template": "the model's chat template",
    "tokenizer": "the model's tokenizer",
    "special_token_rows": "the model's special-token rows",
    "teacher": "the teacher (distill.teacher)",
    "dataset": "the dataset (data.path)",
    "validation_data": "the validation data",
    "validation_rows": "the set of rows that validation.by holds out",
}
_DIGESTS_OF_ROWS = ("dataset", "validation_data")
# Keys that change the dataset digests even if the files stay the same.
_SHAPING_ROWS = (
    *("data.prompt", "data.system", "data.caption_prompt", "data.columns.", "data.ignore_columns"),
    *("data.split", "data.subset", "data.weight", "data.mix", "validation.split"),
)
# NFS may take this long to show a new file to another node.
_SHARING_SECONDS = 10.0

Identity = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path
    run_id: str
    # Chat templates may insert today's date. Fixed, it cannot change the tokens at midnight.
    date: str
    # The identity of the run that has results in this folder, if there is one.
    previous: Identity | None = None
    history: History = field(default_factory=History)
    saved: Progress = field(default_factory=Progress)  # of the newest checkpoint, not yet verified
    exported_step: int | None = None
    rules_version: int = FORMAT_VERSION  # the version that began the run, and so reads its rows

    def record(self, identity: Identity) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "rules_version": self.rules_version,
            "run_id": self.run_id,
            "date": self.date,
            "identity": identity,
            **asdict(self.history),
            "changes": [change._asdict() for change in self.history.changes],
        }

    def refuse_another_run(self, identity: Identity, config: Config) -> None:
        if self.previous is None:
            return
        changed = {key: was for key, was in self.previous.items() if identity.get(key) != was}
        keys = self.history.differences(flattened(asdict(config)), 0)
        causes = {c.key: c for c in keys if c.key in changed or c.key.startswith(_SHAPING_ROWS)}
        differences = []
        for key, was in changed.items():
            if key in _DIGESTS_OF_ROWS and causes.keys() - changed.keys():
                continue  # the keys that follow are the cause
            change = causes.pop(key, None) or Change(0, key, was, identity.get(key))
            differences.append(
                f"{_DIGESTS[key]} has changed" if key in _DIGESTS else _was_and_now(change)
            )
        if not changed.keys().isdisjoint(_DIGESTS_OF_ROWS):
            differences += map(_was_and_now, causes.values())
        if differences:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                "Restore that to resume, or choose another output_dir."
            )

    def write_record(self, identity: Identity, config_yaml: str) -> None:
        """Collective."""
        with all_or_none():
            if rank_and_size()[0] == 0:
                durable.write_whole(self.path / RECORD, json.dumps(self.record(identity), indent=2))
                durable.write_whole(self.path / CONFIG, config_yaml)


def _was_and_now(change: Change) -> str:
    show = repr if change.key.startswith(_SHAPING_ROWS) else str
    was, now = (str(v).lower() if isinstance(v, bool) else show(v) for v in change[2:])
    return f"{change.key} was {was} and is now {now}"


@contextmanager
def claim_folder(path: Path) -> Iterator[RunFolder]:
    """Collective."""
    token, folder = uuid.uuid4().hex, None
    with ExitStack() as held:
        with all_or_none():
            if rank_and_size()[0] == 0:
                _refuse_nesting(path.resolve())
                _refuse_model_folder(path)
                _refuse_sweep_folder(path)
                path.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(path))
                folder = _inspect(path)
                (path / f".shared-{token}").touch()
        token, folder = all_gather_objects((token, folder))[0]
        assert folder is not None
        _check_shared(path / f".shared-{token}")
        yield folder


def _refuse_nesting(path: Path) -> None:
    for folder in (path, *path.parents):
        if folder.name in (*EXPORTS, CHECKPOINTS) and (folder.parent / RECORD).exists():
            raise CheckpointError(
                f"{path} belongs to the run in {folder.parent}, which may replace it. "
                "Give that folder as output_dir to resume the run, or one outside it."
            )


def _refuse_model_folder(path: Path) -> None:
    if path.is_dir() and holds_model(path) and not (path / RECORD).exists():
        raise CheckpointError(
            f"{path} holds a model, and with a run in it too, its name would mean both. "
            f"Choose another output_dir, such as {path.resolve()}-tuned."
        )


def _refuse_sweep_folder(path: Path) -> None:
    if not (path / RECORD).exists() and (inner := next(path.glob(f"*/{RECORD}"), None)):
        raise CheckpointError(
            f"{path} holds other runs, such as {inner.parent.name}, and one in the folder itself "
            "would hide them. Add --multirun to resume a sweep, or choose another output_dir."
        )


def _inspect(path: Path) -> RunFolder:
    for name in EXPORTS:
        durable.recover(path / name)
    for stale in path.glob(f".shared-{'[0-9a-f]' * 32}"):
        stale.unlink()
    steps = list(saved_steps(path).values())
    results = steps + [path / name for name in EXPORTS if (path / name).exists()]
    own, newest = read_record(path), _newest_progress(steps)
    # Each checkpoint has a copy of the record, so it resumes even when moved on its own.
    record = migrated_record(newest["record"], path) if "record" in newest else own
    taken = results + [path / name for name in (*_REPORTS, RECORD) if (path / name).exists()]
    if record is None and taken:
        raise CheckpointError(
            f"A run would overwrite {taken[0]}, and {path} is not a run's folder. "
            "Choose another output_dir."
        )
    if record is None:
        return RunFolder(path, uuid.uuid4().hex[:12], today())
    if record["format_version"] > FORMAT_VERSION:
        raise CheckpointError(f"{path} was written by a newer tiletune. Upgrade to resume it.")
    latest = own or record
    changes = [Change(**change) for change in latest["changes"]]
    exported, log = exported_step(path), path / METRICS
    if exported is None and not steps and (path / FINAL).exists() and log.exists():
        exported = log.read_bytes().count(b"\n")
    return RunFolder(
        path,
        record["run_id"],
        record["date"],
        previous=record["identity"] if results else None,
        history=History(latest["settings"], changes, latest["defaulted"]),
        saved=Progress(**newest.get("trainer", {})),
        exported_step=exported,
        rules_version=record["rules_version"] if results else FORMAT_VERSION,
    )


def _newest_progress(steps: list[Path]) -> dict[str, Any]:
    for step in steps:
        with suppress(CheckpointError):
            return read_progress(step)
    return {}


def _check_shared(marker: Path) -> None:
    rank, _ = rank_and_size()
    try:
        with all_or_none():
            deadline = time.monotonic() + _SHARING_SECONDS
            while not marker.exists():
                if time.monotonic() > deadline:
                    raise CheckpointError(
                        f"Rank {rank} on {socket.gethostname()} does not see the same "
                        f"{marker.parent} as rank 0. Put output_dir on a file system that all "
                        "nodes share."
                    )
                time.sleep(0.2)
    finally:
        if rank == 0:
            marker.unlink(missing_ok=True)
