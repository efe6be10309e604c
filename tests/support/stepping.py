"""A run's first step, stopped before the optimizer so that its gradients can be read."""

from contextlib import contextmanager

import torch

from tests.support.runs import config_of, whole_gradients
from tiletune.assembly.building import build_model
from tiletune.assembly.capacity import micro_batch_limit
from tiletune.training.run import load_starting_weights, open_run
from tiletune.training.stepping.arithmetic import accumulate_gradients


@contextmanager
def after_first_backward(pairs):
    """Collective. Gives the run, its model, the loss and each whole gradient."""
    config = config_of(pairs)
    with open_run(config) as run:
        spec, world = run.target.spec, run.world
        model = build_model(config, spec, run.start.source.dtypes, run.lora, world, run.rounded)
        load_starting_weights(run, model)
        limit = micro_batch_limit(config, model, world, run.lora, run.rounded)
        share = run.data.training.shares(spec, limit, world)[1]
        tokens = world.sum_over_data(torch.tensor(float(share.counts["supervised_tokens"])))
        loss = accumulate_gradients(model, share.micro_batches, int(tokens), world)
        yield run, model, float(loss), whole_gradients(model)


def first_step(pairs):
    with after_first_backward(pairs) as (run, _, loss, gradients):
        return loss, gradients if run.world.rank == 0 else None, run.target.spec
