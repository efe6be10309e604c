"""What could fail at the end of a run, checked before its first step."""

import shutil
from math import prod

from checkpoint.export import exported_assets
from checkpoint.run_layout import BASE, BEST, CHECKPOINTS, FINAL
from tiletune.builder.model import ShardedModel
from tiletune.distributed.collectives import all_or_none
from tiletune.errors import UserError
from tiletune.models.registry import tensor_shapes
from tiletune.training.outputs.export import needs_own_base
from tiletune.training.resume.state import Progress
from tiletune.training.run import Run
from tiletune.training.validation.best import refuse_outdating_best

_BYTES_PER_TRAINED_VALUE = 12  # the fp32 weight, and Adam's two moments


def check_ending(run: Run, model: ShardedModel, saved: Progress) -> None:
    """Collective."""
    with all_or_none():
        if run.world.rank == 0:
            _refuse_stale_final(run)
            refuse_outdating_best(run.folder.path, run.config.validation, saved)
            exported_assets(run.target, run.start.source.dtypes, "hf")
            _check_room(run, model, saved.step)


def _refuse_stale_final(run: Run) -> None:
    if not run.config.lora.merge and (run.folder.path / FINAL).exists():
        raise UserError(
            f"With lora.merge=false, {run.folder.path / FINAL} would stay as an earlier step "
            "left it. Move it out of the run's folder, or leave lora.merge out."
        )


def _check_room(run: Run, model: ShardedModel, step: int) -> None:
    """Checks the free disk space against a lower bound, so that no run that fits is refused."""
    folder, config, dtypes = run.folder.path, run.config, run.start.source.dtypes
    shapes = tensor_shapes(run.target.spec)
    export = sum(prod(shape) * dtypes[name].itemsize for name, shape in shapes.items())
    second = BASE if run.lora else BEST
    has_second = needs_own_base(run) if run.lora else config.validation.keeps_best
    exports = export * (config.lora.merge + (has_second and not (folder / second).exists()))

    every, keep, steps = config.checkpoint.every, config.checkpoint.keep, run.data.steps
    saves = -(-steps // every) - step // every if every and step < steps else 0
    kept = min(saves, keep)
    trained = _BYTES_PER_TRAINED_VALUE * sum(w.numel() for w in model.trainable.values())
    frozen = sum(w.nbytes for w in model.resumable(run.lora).values() if not w.requires_grad)
    written = sum(path.stat().st_size for path in (folder / CHECKPOINTS).rglob("*.distcp"))
    checkpoints = max(kept * trained + min(kept, 2) * frozen - written, 0)

    needed, disk = checkpoints + max(exports, trained * (saves > keep)), shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # some network file systems report no size
        raise UserError(
            f"The run needs {needed / 1e9:.3g} GB, of which {exports / 1e9:.3g} for its exports, "
            f"and the disk of {folder} has {disk.free / 1e9:.3g} GB free. Make room, choose "
            "another output_dir, or lower checkpoint.keep."
        )
