"""A run's first step, stopped before the optimizer so that its gradients can be read."""

from contextlib import contextmanager

import torch

from tests.support.runs import config_of, whole_gradients
from tiletune.training.run import build_run_model, load_starting_weights, open_run
from tiletune.training.train_step import accumulate_gradients


@contextmanager
def after_first_backward(pairs):
    """Collective. Gives the run, its model, the loss and each whole gradient."""
    config = config_of(pairs)
    with open_run(config) as run:
        model, world, setting = build_run_model(run), run.world, run.tuner.step_config
        load_starting_weights(run, model)
        own = run.data.training.rank_batches(run.target.spec, setting.packing, world)[1]
        tokens = world.sum_over_data(torch.tensor(float(own.counts["supervised_tokens"])))
        loss = accumulate_gradients(model, own.micro_batches, int(tokens), world, setting)
        yield run, model, float(loss), whole_gradients(model)


def first_step(pairs):
    with after_first_backward(pairs) as (run, _, loss, gradients):
        return loss, gradients if run.world.rank == 0 else None, run.target.spec
