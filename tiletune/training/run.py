"""Sets up a run: everything that is fixed before its first step, and its starting weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from checkpoint.keys import EMBEDDING
from checkpoint.load import load_weights
from checkpoint.source import Description, Source
from tiletune.autotune.device import hardware_of
from tiletune.autotune.memory import MemoryModel, Weights
from tiletune.autotune.tuner import Search, Tuner, layouts_of
from tiletune.autotune.workload import choose_workload, sampled_workload
from tiletune.builder.defaults import set_training_defaults
from tiletune.builder.lora import LoraPlan, initialize_factors, plan_lora
from tiletune.builder.model import ShardedModel, allocate, build_on_meta, compute_dtype
from tiletune.builder.preflight import (
    describe_source,
    refuse_output_among_data,
    start_job,
    target_of,
)
from tiletune.builder.quantize import QuantPlan, load_quantized, plan_quantization, unquantized
from tiletune.builder.weights import StartingWeights, open_weights
from tiletune.config.schema import Config
from tiletune.data.workers import start_fork_server
from tiletune.display import Display
from tiletune.distributed.collectives import all_or_none, from_rank_zero
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World, launched_ranks
from tiletune.inference.custom_metric import CustomMetric
from tiletune.inference.metrics import is_custom
from tiletune.migrations.run_v1 import keep_rules
from tiletune.training.checks import (
    idle_key_notices,
    refuse_idle_run,
    refuse_stretching,
    refuse_untrained_tokens,
)
from tiletune.training.datasets import RunData, Split, open_run_data
from tiletune.training.objectives.distill import Teacher
from tiletune.training.outputs.prompts import with_prompts
from tiletune.training.resume.identity import identify
from tiletune.training.resume.run_folder import Identity, RunFolder, claim_folder
from tiletune.training.signals import StopRequest

_SAMPLED_ROWS = 128


@dataclass(frozen=True)
class Run:
    config: Config
    world: World
    display: Display
    folder: RunFolder
    data: RunData
    start: StartingWeights
    target: Description  # the model as it is trained
    lora: LoraPlan | None
    identity: Identity
    tuner: Tuner
    quantized: QuantPlan
    metric: CustomMetric | None = None  # validation.metric, if it names a function
    stop: StopRequest = field(default_factory=StopRequest)


@contextmanager
def open_run(config: Config) -> Iterator[Run]:
    """Check the config, the data and the checkpoint, cheapest first, and claim the folder."""
    if config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if config.train.objective == "distill":
        refuse_output_among_data(config)
    with (
        start_job(config, trains=True) as (world, _),
        claim_folder(Path(config.output_dir).expanduser()) as folder,
    ):
        metric = None
        with all_or_none():  # before stored defaults apply, so that a run folder names no code
            if is_custom(name := config.validation.metric):
                metric = CustomMetric.load("validation.metric", name)
        if folder.previous:
            folder.history.keep_defaults(config)
        described = describe_source(config)
        if folder.rules_version == 1:
            keep_rules(config, folder.history.settings)
        else:
            set_training_defaults(config, described)
        if config.data.workers and world.device.type == "cuda":
            start_fork_server()
        set_stage("reading the data")
        data = open_run_data(config, target_of(described, config), folder.date, folder.previous)
        distills = config.train.objective == "distill" and data.steps
        if not distills:
            _check_metric(metric, data)
        start = open_weights(config)
        processor = data.training.processor
        target = target_of(processor.as_trained(start.source.description), config)
        teacher = Teacher.of_run(config, processor, folder.date) if distills else None
        if not folder.previous and "data.image_fit" in config.defaulted and data.steps:
            processors = [processor, teacher.processor] if teacher else [processor]
            from_rank_zero(lambda: refuse_stretching(data.training, processors))
        lora = plan_lora(config, target.spec, start.base.description.spec, start.adapter)
        quantized = plan_quantization(config, start.base, lora.full_weights if lora else ())
        refuse_idle_run(config, target.spec, data, lora)
        with all_or_none():
            identity = identify(config, start, target, data, lora, teacher)
        folder.refuse_another_run(identity, config)
        display = Display(speaks=world.rank == 0)
        learns = lora is None and "decoder" in config.train.trainable
        with all_or_none():
            if world.rank == 0 and data.steps and not (learns or config.is_version_1):
                refuse_untrained_tokens(start.source, processor)
        for notice in idle_key_notices(config, target.spec, lora):
            display.say(notice)
        if teacher:  # before the student takes any memory
            data = teacher.answer(data, folder.path, world, display)
            _check_metric(metric, data)
        if data.steps:
            target = with_prompts(target, config, data.training)
        budget = folder.saved.memory_budget
        tuner = start_tuner(
            config, data.training, start.source, target, lora, quantized, world, budget
        )
        model = start, target, lora
        yield Run(config, world, display, folder, data, *model, identity, tuner, quantized, metric)


def _check_metric(metric: CustomMetric | None, data: RunData) -> None:
    if metric and (held_out := data.validation):
        metric.check(held_out.dataset[held_out.order.samples[0]].answers)


def build_run_model(run: Run) -> ShardedModel:
    """Sharded as the tuner chose, with its weights not yet filled in."""
    config, dtypes = run.tuner.step_config.config, run.start.source.dtypes
    model = build_on_meta(config, run.target.spec, dtypes, run.lora, run.world, run.quantized)
    return allocate(model, config, run.world)


def load_starting_weights(run: Run, model: ShardedModel) -> None:
    """Each rank reads its own slices. Position tables are resized while they are sharded."""
    set_stage("loading the weights")
    targets = unquantized(model.weights, run.target.spec, run.quantized)
    if run.quantized:
        with run.display.bar("load 4-bit", len(run.quantized), transient=True) as advance:
            load_quantized(run.start.base, run.quantized, model.weights, run.world.device, advance)
    with run.display.bar("load", len(targets), transient=True) as advance:
        load_weights(run.start.source, run.target.spec, targets, advance, run.config.model.resize)
    if run.lora:
        initialize_factors(run.lora, model.weights, run.config.train.seed)


def start_tuner(
    config: Config,
    split: Split,
    source: Source,
    target: Description,
    lora: LoraPlan | None,
    quantized: QuantPlan,
    world: World,
    earlier_budget: int | None = None,
) -> Tuner:
    """Collective, before the model takes any memory."""
    dtype = compute_dtype(config, target.spec, world.device)
    weights = Weights.of(config, target.spec, lora, quantized, dtype, source.dtypes[EMBEDDING])
    layouts = layouts_of(MemoryModel.of(config, target.spec, dtype, weights, world.size))
    # Sample on rank 0 only, so that a failed read cannot give the ranks different step configs.
    rows = split.dataset, split.answered, split.processor
    sampled = from_rank_zero(lambda: sampled_workload(*rows, _SAMPLED_ROWS))
    workload = sampled or choose_workload(config, target, None, images=0)
    search = Search(layouts, workload, hardware_of(world.device), launched_ranks()[1])
    return Tuner.start(search, world.device, earlier_budget)
