"""Relaunching in a run's folder: whether the run is finished, and which settings changed."""

from dataclasses import asdict

from checkpoint.run_layout import ADAPTER, FINAL, latest_model
from tiletune.config.load import config_yaml
from tiletune.config.schema import flattened
from tiletune.distributed.collectives import all_gather_objects
from tiletune.errors import UserError
from tiletune.training.optimizer import lr_factor
from tiletune.training.outputs.export import rewrite_prompts
from tiletune.training.outputs.metrics import read_metrics
from tiletune.training.resume.state import Progress
from tiletune.training.run import Run

# Keys that change a run's results, but are not part of its identity.
_SHAPING = (
    *("optimizer.", "dpo.", "train.precision", "lora.dropout"),
    *("validation.every", "validation.keep_best", "validation.metric"),
)
_LENGTH = ("train.steps", "train.epochs", "validation.patience")


def is_finished(run: Run) -> bool:
    """Collective. If the run is finished, refuses changed settings that could have no effect."""
    folder, saved = run.folder, run.folder.saved
    exported = folder.exported_step
    cannot_go_on = bool(exported) and not saved.step
    is_exported = exported and exported >= saved.step
    ends_there = exported == run.data.steps or (exported == saved.step and _has_ended(run, saved))
    is_done = cannot_go_on or (is_exported and ends_there)
    if not (is_done or _has_ended(run, saved)):
        return False
    step = max(exported or 0, saved.step)
    changes = folder.history.differences(flattened(asdict(run.config)), step)
    finding = f"Already finished: {folder.path} holds a finished run of {step:,} steps."
    if changes:
        finding += f" This command changes {'; '.join(map(str, changes))}, but no step is left."
    refused = _SHAPING + _LENGTH if cannot_go_on else _SHAPING
    if any(change.key.startswith(refused) for change in changes):
        further = "pass it as checkpoint.path" if cannot_go_on else "raise train.steps"
        raise UserError(
            f"{finding} To start again, choose another output_dir. To train it further, {further}."
        )
    wanted = [name for name, on in ((FINAL, run.config.lora.merge), (ADAPTER, run.lora)) if on]
    lacking = all_gather_objects([name for name in wanted if not (folder.path / name).is_dir()])[0]
    if not is_done or (lacking and not cannot_go_on):
        return False
    if FINAL in lacking:
        raise UserError(
            f"{finding} It kept no checkpoint to merge from. Run `tiletune convert "
            f"{folder.path / ADAPTER} DESTINATION --to hf`."
        )
    if any(change.key == "checkpoint.save_prompts" for change in changes):
        rewrite_prompts(run)
        folder.history.settings["checkpoint.save_prompts"] = run.config.checkpoint.save_prompts
        folder.write_record(run.identity, config_yaml(run.config))
        finding = f"Already finished: {folder.path}. Its prompts and cards were written anew."
    run.display.say(f"{finding} Its model is in {latest_model(folder.path)}.")
    return True


def record_settings(run: Run, saved: Progress) -> None:
    """Collective. Announce and record what changes from `saved` on, if any step is left."""
    if _has_ended(run, saved):
        return
    changes = run.folder.history.go_on(flattened(asdict(run.config)), saved.step)
    run.folder.history.defaulted = sorted(run.config.defaulted)
    for change in changes:
        run.display.say(f"After step {saved.step}, this launch changes {change}.")
    if run.world.rank == 0 and any(c.key.startswith(("optimizer.", *_LENGTH)) for c in changes):
        optimizer = run.config.optimizer
        rates = [row["lr"] for row in read_metrics(run.folder.path)[: saved.step]]
        if rates and saved.step < run.data.steps:
            rate = optimizer.lr * lr_factor(optimizer, saved.step + 1, run.data.steps)
            run.display.say(f"The learning rate goes from {rates[-1]:.3g} to {rate:.3g}.")
    run.folder.write_record(run.identity, config_yaml(run.config))


def _has_ended(run: Run, saved: Progress) -> bool:
    if not saved.step or saved.unlogged or saved.diverged_with:
        return False
    return saved.step == run.data.steps or saved.is_out_of_patience(run.config.validation.patience)
