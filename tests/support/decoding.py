"""The engine on prompts that are already tokens and tiles."""

from contextlib import closing

from tiletune.inference.engine import Engine
from tiletune.inference.request import Request
from tiletune.inference.sampling import GREEDY
from tiletune.inference.scheduler import Limits


def generations(model, processor, prompts, new_tokens, limits=None, sampling=GREEDY, say=print):
    """One for each prompt, in order. By default, all prompts are decoded together."""
    limits = limits or Limits(len(prompts), len(prompts))
    requests = (Request(index, prompt, new_tokens) for index, prompt in enumerate(prompts))
    device = model.decoder.norm.scale.device
    with closing(Engine(model, processor, limits, device, say, sampling)) as engine:
        found = {one.key: one for grown in engine.generate(requests) for one in grown}
    return [found[index] for index in range(len(prompts))]
