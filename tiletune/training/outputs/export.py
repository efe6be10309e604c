"""What a run leaves for other tools: a Hugging Face folder and, for LoRA, a PEFT adapter."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import dtensor_ext
from checkpoint.adapter.lora import LoraLayers, factor_names, merge
from checkpoint.adapter.merge import Adapter, AdapterOrigin
from checkpoint.adapter.peft import is_adapter, write_adapter
from checkpoint.assets.bundle import DEFAULTS_FILE
from checkpoint.export import LazyTensors, save_checkpoint
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.hub import CARD
from checkpoint.open import open_source
from checkpoint.quantization.bitsandbytes_folder import FourBitSource
from checkpoint.quantization.load import as_nf4, marked_as_merged
from checkpoint.run_layout import (
    ADAPTER,
    BASE,
    BASE_LOCATION,
    BEST,
    EXPORTED_STEP,
    FINAL,
    UNMERGED_STEP,
)
from checkpoint.source import Source
from checkpoint.storage.durable import staged, write_whole
from tiletune.builder.defaults import prompts_notice
from tiletune.builder.model import ShardedModel
from tiletune.builder.preflight import is_resized
from tiletune.distributed.collectives import all_gather_objects, all_or_none
from tiletune.distributed.heartbeat import set_stage, waiting
from tiletune.distributed.shards import (
    as_shard,
    local_slices,
    local_tensor,
    shape_of,
    shard_slices,
    sharded_like,
)
from tiletune.models.registry import POSITION_TABLES, family_of, tensor_shapes
from tiletune.training.outputs.metrics import Metrics
from tiletune.training.outputs.model_card import card_files, hub_base
from tiletune.training.run import Run
from tiletune.training.signals import stop_for
from tiletune.training.validation.best import stated_validation


def export(run: Run, model: ShardedModel, step: int) -> None:
    """Collective. `final` is written last, so a folder that has it is complete."""
    folder, merges = run.folder.path, run.config.lora.merge
    if run.lora:
        _write_adapter(run, model, ADAPTER)
    if merges:
        _write_model(run, model, FINAL, run.lora.layers if run.lora else {})
    with all_or_none():
        if run.world.rank == 0:
            write_whole(folder / (EXPORTED_STEP if merges else UNMERGED_STEP), str(step))
            if merges:
                (folder / UNMERGED_STEP).unlink(missing_ok=True)
    rewrite_prompts(run, [BEST])
    written = [folder / name for name in (FINAL, ADAPTER, BEST) if (folder / name).is_dir()]
    run.display.say("Wrote " + " and ".join(map(str, written)))
    if stated_validation(folder):
        run.display.say(f"checkpoint.path={folder} now means {folder / BEST}.")
    if notice := prompts_notice(run.target, *written):
        run.display.say(notice)
    for notice in family_of(run.target.spec).export_notices("hf", run.target.assets):
        run.display.say(notice)


def export_best(run: Run, model: ShardedModel, latest: Metrics) -> None:
    if run.lora:
        _write_adapter(run, model, BEST, latest)
    else:
        _write_model(run, model, BEST, {}, latest)


def rewrite_prompts(run: Run, names: Sequence[str] = (FINAL, ADAPTER, BEST)) -> None:
    """Collective. Updates the prompts and cards of existing exports to checkpoint.save_prompts."""
    with all_or_none():
        for name in names if run.world.rank == 0 else ():
            if run.data.steps and ((folder := run.folder.path / name) / DEFAULTS_FILE).exists():
                latest = stated_validation(run.folder.path) if name == BEST else None
                files = card_files(run, name, is_adapter(folder), latest)
                files[DEFAULTS_FILE] = run.target.assets.files[DEFAULTS_FILE]
                for file in files.keys() & {CARD, DEFAULTS_FILE}:
                    write_whole(folder / file, files[file].decode())


def adapter_origin(run: Run) -> AdapterOrigin:
    spec = run.target.spec
    return AdapterOrigin(
        run.start.location,
        (run.start.fingerprint,),
        tile_size=spec.resolution.tile_size,
        max_tiles=spec.geometry.get("model.max_tiles"),
        max_pixels=spec.resolution.max_pixels,
        scale_factor=spec.scale_factor,
        numerics=spec.numerics,
        quantize="nf4" if run.quantized else None,
    )


def needs_own_base(run: Run) -> bool:
    """Whether the run must export base/, since PEFT could not use checkpoint.path as the base."""
    is_plain = run.start.base.description.format == "hf" and not run.start.is_merged
    return not is_plain or is_resized(run.start.stored, run.target.spec)


def _write_model(
    run: Run, model: ShardedModel, name: str, merged: LoraLayers, latest: Metrics | None = None
) -> None:
    with all_or_none():
        files = {**run.target.assets.files, **card_files(run, name, False, latest)}
    target = replace(run.target, assets=replace(run.target.assets, files=files))
    source, dtypes = run.start.source, run.start.source.dtypes
    if name == BASE:
        files.pop(DEFAULTS_FILE, None)
    elif run.quantized:  # the adapter was trained and validated on the quantized weights
        target = marked_as_merged(target)
        if not isinstance(run.start.base, FourBitSource):
            source = as_nf4(source, dtypes.keys() - run.quantized.keys(), run.world.device)
    elif not run.lora and run.data.steps:
        target = marked_as_merged(target, False)
    tensors = LazyTensors(dtypes, partial(_merged, run, model, source, merged))
    set_stage(f"writing {name}/")
    with run.display.bar(f"write {name}", len(tensors), transient=True) as advance:

        def progress(done: int) -> None:
            stop_for(run.stop.signal_number)
            advance(done)

        path = run.folder.path / name
        save_checkpoint(tensors, target, dtypes, path, "hf", overwrite=True, progress=progress)


def _write_adapter(run: Run, model: ShardedModel, name: str, latest: Metrics | None = None) -> None:
    assert run.lora is not None
    # A local path means nothing to whoever downloads the adapter, and may be private.
    origin = replace(adapter_origin(run), base=hub_base(run) or "")
    if needs_own_base(run):
        base = (run.folder.path / BASE).resolve()
        # Write base/ only once, since the adapter holds all that training changes. Only rank 0
        # checks, since NFS would cache the folder's absence on other nodes.
        if all_gather_objects(run.world.rank == 0 and not base.exists())[0]:
            _write_model(run, model, BASE, {})
        fingerprints = (*origin.fingerprints, weights_fingerprint(open_source(str(base))))
        origin = replace(origin, fingerprints=fingerprints)
    set_stage(f"writing {name}/")
    factors, full_weights = (
        {key: _gathered(model.weights[key], run.world.device).cpu() for key in keys}
        for keys in (run.lora.factors, run.lora.full_weights)
    )
    with staged(run.folder.path / name, overwrite=True) as folder:
        if run.world.rank == 0:
            adapter = Adapter(folder, origin, run.lora.layers, factors, full_weights)
            write_adapter(adapter, run.target, run.config.lora.dropout, needs_own_base(run))
            (run.folder.path / BASE_LOCATION).write_bytes(os.fsencode(run.start.location))
            for file, content in card_files(run, name, True, latest).items():
                (folder / file).write_bytes(content)


def _gathered(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    replicated = [Replicate()] * tensor.device_mesh.ndim
    on_device = cast(DTensor, sharded_like(tensor, local_tensor(tensor).to(device)))
    with waiting():
        return dtensor_ext.redistribute(on_device, replicated).to_local()


def _at_source_precision(run: Run, model: ShardedModel, source: Source, name: str) -> torch.Tensor:
    """The weight, sharded. If the model holds it in fewer bits than `source`, it is reread."""
    weight = model.weights[name]
    if name in POSITION_TABLES:  # shards of its channels would be written a few bytes at a time
        return _gathered(weight, run.world.device)
    if name not in run.quantized and weight.dtype in (torch.float32, source.dtypes[name]):
        return weight
    shape = tensor_shapes(run.target.spec)[name]
    # Shard dim 0 over all ranks, whatever the placements were in training.
    mesh = run.world.mesh
    placements = [Shard(0)] * mesh.ndim
    slices = shard_slices(shape, mesh, placements)
    is_empty = 0 in shape_of(slices)
    local = torch.empty(shape_of(slices)) if is_empty else source.read(name, slices)
    return as_shard(local, shape, mesh, placements)


def _as_computed(run: Run, model: ShardedModel, name: str, weight: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest if the model computed with that value, or if no update can be lost.

    The export rounds any other weight stochastically.
    """
    dtype = run.start.source.dtypes[name]
    is_trained = name in model.trainable and run.data.steps > 0
    is_interpolated = name in POSITION_TABLES and not is_trained and not run.start.is_merged
    if (is_trained and model.compute_dtype == dtype) or is_interpolated:
        return sharded_like(weight, local_tensor(weight).to(dtype))
    return weight


def _merged(
    run: Run, model: ShardedModel, source: Source, layers: LoraLayers, name: str
) -> torch.Tensor:
    """A tensor with its LoRA update added, still sharded."""
    layer = name.removesuffix(".weight")
    if layer not in layers:
        weight = _at_source_precision(run, model, source, name)
        return _as_computed(run, model, name, weight)
    # The collectives come first, since the read may fail on one rank alone.
    a, b = (_gathered(model.weights[n], run.world.device) for n in factor_names(layer))
    weight = _at_source_precision(run, model, source, name)
    values = merge(local_tensor(weight), local_slices(weight), a, b, layers[layer].scale)
    return sharded_like(weight, values)
