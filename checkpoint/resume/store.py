"""A run's resumable checkpoints: saved atomically in the background, and restored on any mesh."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from threading import Thread
from typing import Any, cast

import torch
import torch.distributed as dist

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import STATE_PREFIX, check_names, check_shape
from checkpoint.formats.dcp.index import INDEX
from checkpoint.formats.dcp.manifest import (
    MANIFEST,
    DamagedCheckpoint,
    Manifest,
    read_manifest,
    verified_manifest,
)
from checkpoint.formats.dcp.reader import DcpReader
from checkpoint.formats.dcp.writer import ASSETS, complete_folder, local_chunk
from checkpoint.resume.snapshot import RankFiles, Snapshot
from checkpoint.run_layout import STEP
from checkpoint.source import Description
from checkpoint.storage import durable
from tiletune.distributed.collectives import (
    COLLECTIVE_TIMEOUT,
    Group,
    all_gather_objects,
    all_or_none,
    rank_and_size,
    shareable,
)
from tiletune.distributed.shards import local_slices, local_tensor

Tensors = Mapping[str, torch.Tensor]

_UNFINISHED = re.compile(r"\.+(step-[0-9]+)\..+")
_OWN = ("*.distcp", INDEX, MANIFEST, ASSETS)


@dataclass(frozen=True)
class Restored:
    step: int
    progress: dict[str, Any]


class CheckpointStore:
    """The `step-N` folders under `folder`, which no other live run may be using.

    Every rank makes the same calls in the same order, apart from `failed`. Only rank 0 calls
    `notify`.
    """

    def __init__(
        self,
        folder: Path,
        keep: int,
        description: Description,
        dtypes: Mapping[str, torch.dtype],
        notify: Callable[[str], None],
    ) -> None:
        if keep < 1:
            raise CheckpointError(f"Cannot keep {keep} checkpoints. Keep 1 or more.")
        self._folder, self._keep, self._notify = folder, keep, notify
        self._assets = description.assets
        self._manifest = Manifest(description.spec, dict(dtypes))
        rank, ranks = rank_and_size()
        self._is_rank_zero = rank == 0
        # Collectives from the saving thread would interleave with training's on a shared group.
        self._group: Group = None
        if ranks > 1:
            self._group = cast(Group, dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT))
        self._snapshot = Snapshot(self._group)
        self._files = RankFiles(rank, keep)
        self._saving: Thread | None = None
        self._failure: Exception | None = None
        self._newest: tuple[int, Manifest] | None = None
        with all_or_none(self._group):
            if self._is_rank_zero:
                self._clear_unfinished()

    def save(
        self,
        step: int,
        weights: Tensors,
        state: Tensors,
        progress: dict[str, Any],
        frozen: Collection[str] = (),
    ) -> None:
        """Copy what changes to host memory, and write `step-N` in the background.

        Weights named in `frozen` are read in place later, and must never change.
        """
        self.wait()
        self._newest = None
        manifest = replace(self._manifest, progress=json.loads(json.dumps(progress)))
        self._snapshot.take(_state_dict(weights, state), frozen)
        self._saving = Thread(target=self._write, args=(step, manifest), name="save", daemon=True)
        self._saving.start()

    def failed(self) -> bool:
        """Whether this rank knows yet that the background save failed. Never blocks."""
        return self._failure is not None

    def wait(self) -> None:
        """Block until the last save is complete. If it failed, raise its error, only once."""
        if saving := self._saving:
            saving.join()
        failure, self._failure, self._saving = self._failure, None, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Like wait, and releases the buffers. Starts no collective, so it suits a `finally`."""
        try:
            self.wait()
        finally:
            self._snapshot = Snapshot(None)
            if self._group is not None and dist.is_initialized():
                dist.destroy_process_group(self._group)
            self._group = None

    def latest(self) -> Restored | None:
        """The newest intact checkpoint. Newer, damaged ones are reported and renamed."""
        self.wait()
        self._newest = self._newest or self._find_newest()
        if self._newest is None:
            return None
        step, manifest = self._newest
        return Restored(step, _progress(self._path(step), manifest))

    def restore(self, weights: Tensors, state: Tensors) -> Restored | None:
        """Load the latest checkpoint in place, whatever mesh saved it."""
        restored = self.latest()
        if self._newest is not None:
            step, manifest = self._newest
            with all_or_none(self._group):
                _load(DcpReader(self._path(step), manifest), _state_dict(weights, state))
        return restored

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _steps(self) -> list[int]:
        """Newest first."""
        matches = (STEP.fullmatch(path.name) for path in self._folder.iterdir())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _clear_unfinished(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        durable.sync(self._folder.parent)
        for path in list(self._folder.iterdir()):
            if match := _UNFINISHED.fullmatch(path.name):
                durable.recover(self._folder / match[1])

    def _write(self, step: int, manifest: Manifest) -> None:
        destination = self._path(step)
        try:
            with durable.staged(destination, True, self._group, _OWN) as staging:
                with all_or_none(self._group):
                    files = self._files.write(staging, destination, self._snapshot)
                complete_folder(staging, files, manifest, self._assets, self._group)
            with all_or_none(self._group):
                if self._is_rank_zero:
                    for old in [other for other in self._steps() if other <= step][self._keep :]:
                        self._prune(self._path(old))
        except Exception as error:  # including gloo's, when a peer has died
            cause = shareable(error)
            self._failure = type(cause)(
                f"Saving {destination} failed, and earlier checkpoints are unharmed. {cause}"
            )
            self._failure.__cause__ = error

    def _prune(self, folder: Path) -> None:
        if foreign := durable.others(folder, _OWN):
            kept = self._free_name(f"kept-from-{folder.name}")
            kept.mkdir()
            for entry in foreign:
                entry.rename(kept / entry.name)
            self._notify(f"{folder.name} is deleted. What others put in it is now in {kept}.")
        durable.remove(folder)

    def _free_name(self, name: str) -> Path:
        paths = (self._folder / (name + (f".{n}" if n else "")) for n in count())
        return next(path for path in paths if not path.exists())

    def _find_newest(self) -> tuple[int, Manifest] | None:
        with all_or_none(self._group):
            steps = self._steps() if self._is_rank_zero else []
        damaged: dict[int, DamagedCheckpoint] = {}
        for step in all_gather_objects(steps, self._group)[0]:
            try:
                manifest = verified_manifest(self._path(step), self._group)
            except DamagedCheckpoint as damage:
                damaged[step] = damage
                continue
            with all_or_none(self._group):
                if self._is_rank_zero:
                    self._set_aside(damaged, fallback=step)
            return step, manifest
        if damaged:
            findings = " ".join(damage.finding for damage in damaged.values())
            raise CheckpointError(
                f"No checkpoint in {self._folder} is whole. {findings} "
                "Restore those files, or move the folder away to start from the beginning."
            )
        return None

    def _set_aside(self, damaged: Mapping[int, DamagedCheckpoint], fallback: int) -> None:
        for step, damage in damaged.items():
            name = self._path(step).rename(self._free_name(f"damaged-step-{step}")).name
            self._notify(
                f"{damage.finding} Set step-{step} aside as {name}, "
                f"and fell back to step-{fallback}."
            )


def read_progress(folder: Path) -> dict[str, Any]:
    """What was passed to `save` as progress. Not collective."""
    return _progress(folder, read_manifest(folder))


def _progress(folder: Path, manifest: Manifest) -> dict[str, Any]:
    if manifest.progress is None:
        raise CheckpointError(
            f"{folder} holds weights, but no run to resume. Pass it as checkpoint.path instead."
        )
    return manifest.progress


def _state_dict(weights: Tensors, state: Tensors) -> Tensors:
    return {**weights, **{STATE_PREFIX + name: tensor for name, tensor in state.items()}}


def _load(reader: DcpReader, tensors: Tensors) -> None:
    check_names(str(reader.folder), reader.tensors, tensors)
    for name, tensor in tensors.items():
        shape = local_chunk(name, tensor, local_tensor(tensor)).shape
        check_shape(f"{name} in {reader.folder}", reader.tensors[name].shape, shape)
    for name, tensor in tensors.items():
        slices, local = local_slices(tensor), local_tensor(tensor)
        if reader.tensors[name].dtype == local.dtype:
            reader.read_into(name, slices, local)
            continue
        # A frozen weight's dtype follows the run's precision, which may change between launches.
        stored = reader.read(name, slices)
        if not torch.equal(stored.to(local.dtype).to(stored.dtype), stored):
            raise CheckpointError(
                f"{name} in {reader.folder} is {stored.dtype}, and would be rounded in this run's "
                f"{local.dtype}. Resume with the precision that the run started with."
            )
        local.copy_(stored)
