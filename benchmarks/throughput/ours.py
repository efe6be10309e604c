"""tiletune, through the functions that its trainer calls."""

from pathlib import Path

import torch

from benchmarks.throughput.contender import Contender, Settings, Step
from checkpoint.load import load_weights
from checkpoint.open import open_source
from tiletune.builder.model import allocate, build_on_meta
from tiletune.config.load import compose_config
from tiletune.data.chat.template import today
from tiletune.distributed.mesh import World
from tiletune.models.common.sample_packing import to_device
from tiletune.training import train_step
from tiletune.training.datasets import open_run_data
from tiletune.training.optimizer import build_optimizer
from tiletune.training.run import start_tuner


def tiletune(settings: Settings) -> Contender:
    recompute = "selective" if settings.recompute == "default" else settings.recompute
    config = compose_config(
        [
            "train.batch_size=65536",
            f"train.micro_batch_size={settings.micro_batch_size}",
            f"train.activation_checkpointing={recompute}",
            f"mesh.replicate={1 if settings.fsdp else settings.world.size}",
            f"mesh.reshard_after_forward={settings.fsdp and settings.world.size > 1}",
            *("data.shuffle=false", "train.cuda_graphs=false"),
        ]
    )
    world = World.of_process_group(config.mesh, settings.world.device)
    source = open_source(str(settings.folder / "hf"))
    spec = source.description.spec
    model = allocate(build_on_meta(config, spec, source.dtypes, None, world), config, world)
    load_weights(source, spec, model.weights)
    optimizer = build_optimizer(model.trainable, spec, config.optimizer)

    def steps_on(data: Path) -> Step:
        config.data.path = str(data)
        split = open_run_data(config, source.description, today()).training
        setting = start_tuner(
            config, split, source, source.description, None, {}, world
        ).step_config
        # The trainer's workers make this ahead of the step, as a loader would for the peers.
        own = split.rank_batches(spec, setting.packing, world)[1]
        batches = [to_device(micro, world.device) for micro in own.micro_batches]

        def train() -> torch.Tensor:
            tokens = world.sum_over_data(torch.tensor(float(own.counts["supervised_tokens"])))
            loss = train_step.accumulate_gradients(model, batches, int(tokens), world, setting)
            train_step.clip_gradients(model, 1.0)
            train_step.update_weights(optimizer, 0.0)
            optimizer.zero_grad()
            return loss[0]

        return train

    return Contender(optimizer, steps_on, model.gradients.flat.nbytes if model.gradients else 0)
