"""What a run leaves for other tools: a Hugging Face folder and, for LoRA, a PEFT adapter."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import dtensor_ext
from checkpoint.adapter.files import write_adapter
from checkpoint.adapter.lora import LoraLayers, factor_names, merge
from checkpoint.adapter.merging import Adapter, AdapterOrigin
from checkpoint.assets.bundle import TEMPLATE_FILE
from checkpoint.exporting import LazyTensors, save_checkpoint
from checkpoint.families import POSITION_TABLES, family_of, tensor_shapes
from checkpoint.opening import open_source, weights_fingerprint
from checkpoint.ranks.agreement import all_or_none, from_every_rank
from checkpoint.ranks.boxes import (
    as_shard,
    box_on_mesh,
    box_shape,
    local_box,
    local_part,
    sharded_like,
)
from checkpoint.ranks.pulse import begin, waiting
from checkpoint.run_layout import ADAPTER, BASE, BEST, EXPORTED_STEP, FINAL, UNMERGED_STEP
from checkpoint.storage.durable import staged, write_whole
from tiletune.assembly.building import ShardedModel
from tiletune.assembly.preflight import is_resized
from tiletune.training.outputs.metrics import Metrics
from tiletune.training.outputs.model_card import hub_base, papers
from tiletune.training.run import Run
from tiletune.training.stepping.stop_request import stop_for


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
    written = (folder / name for name in (FINAL, ADAPTER, BEST))
    run.display.say("Wrote " + " and ".join(str(path) for path in written if path.is_dir()))
    if notice := family_of(run.target.spec).numerics_notice(run.target.spec, "hf"):
        run.display.say(notice)


def export_best(run: Run, model: ShardedModel, latest: Metrics) -> None:
    if run.lora:
        _write_adapter(run, model, BEST, latest)
    else:
        _write_model(run, model, BEST, {}, latest)


def adapter_origin(run: Run) -> AdapterOrigin:
    spec = run.target.spec
    geometry = spec.vision.tile_size, spec.vision.max_tiles
    return AdapterOrigin(run.start.location, (run.start.fingerprint,), *geometry, spec.numerics)


def needs_own_base(run: Run) -> bool:
    """Whether PEFT would find nothing at checkpoint.path that the adapter fits."""
    base = run.start.base.description
    return base.format != "hf" or run.start.is_merged or is_resized(base.spec, run.target.spec)


def _write_model(
    run: Run, model: ShardedModel, name: str, merged: LoraLayers, latest: Metrics | None = None
) -> None:
    with all_or_none():
        files = {**run.target.assets.files, **papers(run, name, False, latest)}
    target = replace(run.target, assets=replace(run.target.assets, files=files))
    dtypes = run.start.source.dtypes
    tensors = LazyTensors(dtypes, partial(_merged, run, model, merged))
    begin(f"writing {name}/")
    with run.display.bar(f"write {name}", len(tensors), transient=True) as advance:

        def progress(done: int) -> None:
            stop_for(run.stop.signal_number)
            advance(done)

        path = run.folder.path / name
        save_checkpoint(tensors, target, dtypes, path, "hf", overwrite=True, progress=progress)


def _write_adapter(run: Run, model: ShardedModel, name: str, latest: Metrics | None = None) -> None:
    assert run.lora is not None
    origin = adapter_origin(run)
    if needs_own_base(run):
        base = (run.folder.path / BASE).resolve()
        # Once is enough: what training changes, the adapter replaces. Only rank 0 looks, since NFS
        # would let other nodes remember that the folder was absent.
        if from_every_rank(run.world.rank == 0 and not base.exists())[0]:
            _write_model(run, model, BASE, {})
        fingerprints = (*origin.fingerprints, weights_fingerprint(open_source(str(base))))
        origin = replace(origin, base=str(base), fingerprints=fingerprints)
    else:  # a path means nothing to whoever downloads the adapter
        origin = replace(origin, base=hub_base(run) or origin.base)
    begin(f"writing {name}/")
    factors, whole = (
        {key: _gathered(model.weights[key], run.world.device).cpu() for key in keys}
        for keys in (run.lora.factors, run.lora.whole)
    )
    with staged(run.folder.path / name, overwrite=True) as folder:
        if run.world.rank == 0:
            adapter = Adapter(folder, origin, run.lora.layers, factors, whole)
            write_adapter(adapter, run.target, run.config.lora.dropout)
            for file, content in papers(run, name, True, latest).items():
                (folder / file).write_bytes(content)
            template = run.target.assets.chat_template()
            if template and template != run.start.base.description.assets.chat_template():
                (folder / TEMPLATE_FILE).write_bytes(template.encode())


def _gathered(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    whole = [Replicate()] * tensor.device_mesh.ndim
    on_device = cast(DTensor, sharded_like(tensor, local_part(tensor).to(device)))
    with waiting():
        return dtensor_ext.redistribute(on_device, whole).to_local()


def _at_source_precision(run: Run, model: ShardedModel, name: str) -> torch.Tensor:
    """Where the model holds fewer bits than its source, this rank's box is read again."""
    weight, source = model.weights[name], run.start.source
    if name in POSITION_TABLES:  # shards of its channels would be written a few bytes at a time
        return _gathered(weight, run.world.device)
    if name not in run.rounded and weight.dtype in (torch.float32, source.dtypes[name]):
        return weight
    shape = tensor_shapes(run.target.spec)[name]
    # Every rank takes some rows, whatever it held.
    mesh = run.world.mesh
    placements = [Shard(0)] * mesh.ndim
    box = box_on_mesh(shape, mesh, placements)
    is_empty = 0 in box_shape(box)
    local = torch.empty(box_shape(box)) if is_empty else source.read(name, box)
    return as_shard(local, shape, mesh, placements)


def _merged(run: Run, model: ShardedModel, layers: LoraLayers, name: str) -> torch.Tensor:
    """A tensor with its LoRA update added, still sharded."""
    layer = name.removesuffix(".weight")
    if layer not in layers:
        return _at_source_precision(run, model, name)
    # The collectives come first, since the read may fail on one rank alone.
    a, b = (_gathered(model.weights[n], run.world.device) for n in factor_names(layer))
    weight = _at_source_precision(run, model, name)
    values = merge(local_part(weight), local_box(weight), a, b, layers[layer].scale)
    return sharded_like(weight, values)
