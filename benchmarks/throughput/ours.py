"""tiletune, through the functions that its trainer calls."""

from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.throughput.contender import Contender, Settings, Step
from checkpoint.loading import load_weights
from checkpoint.opening import open_source
from tiletune.assembly.building import build_model
from tiletune.assembly.capacity import micro_batch_limit
from tiletune.config_loading import compose_config
from tiletune.data.processing.chat_template import today
from tiletune.parallel.world import World
from tiletune.training.datasets import open_run_data
from tiletune.training.stepping import arithmetic
from tiletune.training.stepping.optimizer import build_optimizer


def tiletune(settings: Settings) -> Contender:
    recompute = "selective" if settings.recompute == "default" else settings.recompute
    config = compose_config(
        [
            "train.batch_size=65536",
            f"train.micro_batch_size={settings.micro_batch_size}",
            f"train.activation_checkpointing={recompute}",
            f"mesh.replicate={1 if settings.fsdp else settings.world.size}",
            "data.shuffle=false",
        ]
    )
    world = World.of_process_group(config.mesh, settings.world.device)
    source = open_source(str(settings.folder / "hf"))
    spec = source.description.spec
    model = build_model(config, spec, source.dtypes, None, world)
    load_weights(source, spec, model.weights)
    optimizer = build_optimizer(model.trainable, spec, config.optimizer)

    def steps_on(data: Path) -> Step:
        config.data.path = str(data)
        split = open_run_data(config, source.description, today()).training
        # The trainer's workers make this ahead of the step, as a loader would for the peers.
        share = split.shares(spec, micro_batch_limit(config, model, world, None, {}), world)[1]
        batches = [replace(m, inputs=m.inputs.to(world.device)) for m in share.micro_batches]

        def train() -> torch.Tensor:
            tokens = world.sum_over_data(torch.tensor(float(share.counts["supervised_tokens"])))
            loss = arithmetic.accumulate_gradients(model, batches, int(tokens), world)
            arithmetic.clip_gradients(model, 1.0)
            arithmetic.update_weights(optimizer, 0.0)
            optimizer.zero_grad()
            return loss[0]

        return train

    return Contender(optimizer, steps_on)
