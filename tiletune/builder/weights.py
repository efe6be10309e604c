"""The weights that a run starts from."""

from dataclasses import dataclass
from pathlib import Path

from checkpoint.adapter.merge import Adapter, adapted
from checkpoint.adapter.peft import is_adapter, read_adapter
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import find_folder, open_apart, open_source
from checkpoint.run_layout import ADAPTER, FINAL, latest_model
from checkpoint.scale_factor import opened_at
from checkpoint.source import Source
from checkpoint.spec import ModelSpec
from tiletune.config.schema import Config
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError


@dataclass(frozen=True)
class StartingWeights:
    base: Source  # checkpoint.path, at the run's scale factor
    stored: ModelSpec  # of checkpoint.path as it is
    is_merged: bool  # checkpoint.path is itself an adapter
    location: str  # an absolute path or a hub id
    fingerprint: str
    adapter: Adapter | None  # lora.adapter
    source: Source  # the base, with any tensors that the adapter replaces


def open_weights(config: Config, *, merge_adapter: bool = False) -> StartingWeights:
    """Collective. Reads headers and a few values of each tensor."""
    set_stage("opening the checkpoint")
    base = open_source(config.checkpoint.path)
    stored, adapter = base.description.spec, None
    with all_or_none():
        fingerprint = weights_fingerprint(base)
        base_folder = find_folder(config.checkpoint.path, weights=False)
        if config.lora.adapter:
            folder = find_folder(config.lora.adapter, weights=True)
            adapter = read_adapter(folder, base.description.spec)
        base = opened_at(
            base, adapter.origin.scale_factor if adapter else config.model.scale_factor
        )
    source = adapted(base, fingerprint, adapter, merged=merge_adapter) if adapter else base
    is_local = Path(config.checkpoint.path).expanduser().exists()
    location = str(base_folder.resolve()) if is_local else config.checkpoint.path
    is_merged = is_adapter(base_folder)
    return StartingWeights(base, stored, is_merged, location, fingerprint, adapter, source)


def model_name(config: Config) -> str:
    """checkpoint.path and lora.adapter for display. A run's folder resolves to its export."""
    names = filter(None, (config.checkpoint.path, config.lora.adapter))
    return " + ".join(
        str(find_folder(name, weights=False)) if Path(name).expanduser().is_dir() else name
        for name in names
    )


def open_unmerged(config: Config) -> tuple[Source, Adapter | None, Source]:
    """Collective. Returns (base, adapter, source) as in StartingWeights, with LoRA unmerged."""
    if config.lora.adapter:
        start = open_weights(config)
        return start.base, start.adapter, start.source
    location, run = config.checkpoint.path, Path(config.checkpoint.path).expanduser()
    if latest_model(run) == run / FINAL and (run / ADAPTER).is_dir():
        location = str(run / ADAPTER)  # the run's folder would resolve to the merged final/
    base, adapter = open_apart(location)
    with all_or_none():
        fingerprint = weights_fingerprint(base)
        own = adapter and adapter.origin.applied_to(base.description.spec).scale_factor
        if own and config.model.scale_factor not in (None, own):
            raise UserError(
                f"model.scale_factor is not the one that {location} was trained with. Leave "
                "the key out, or set model.quantize=none."
            )
        base = opened_at(base, own or config.model.scale_factor)
    return base, adapter, adapted(base, fingerprint, adapter, merged=False) if adapter else base
