"""A model in memory."""

import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from tiletune.api.inputs import Picture, image_reference
from tiletune.api.torch_state import own_torch_state
from tiletune.builder.defaults import default_max_new_tokens
from tiletune.builder.preflight import start_job, target_of
from tiletune.builder.weights import open_weights
from tiletune.config.schema import Config
from tiletune.data.chat.template import today
from tiletune.data.processor import Processor
from tiletune.errors import MAX_NEW_TOKENS, UserError, whole_number
from tiletune.inference.generate import Question, cut_notice, stream_reply
from tiletune.inference.load import load_for_inference
from tiletune.inference.request import Request
from tiletune.inference.sampling import Sampling


class LoadedModel:
    def __init__(self, config: Config) -> None:
        self._config = config
        with start_job(config) as (world, self._planned):
            self._processor = Processor(self._planned, config.data, today(), for_inference=True)
            source = open_weights(config, merge_adapter=True).source
            spec = target_of(source.description, config).spec
            self._model = load_for_inference(config, source, spec, world)

    def generate(
        self,
        prompt: str | None = None,
        images: Picture | Sequence[Picture] | None = None,
        *,
        system: str | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """Greedy unless `temperature` is above 0.

        By default, data.prompt, data.system and train.seed apply. A cut reply gives a warning.
        """
        if not isinstance(prompt, str | None) or not isinstance(system, str | None):
            raise UserError("generate takes the prompt first, as text, and then the images.")
        if max_new_tokens is not None:
            whole_number("max_new_tokens", max_new_tokens, MAX_NEW_TOKENS)
        are_numbers = isinstance(temperature, Real) and isinstance(top_p, Real)
        if not (are_numbers and temperature >= 0 and 0 < top_p <= 1):
            raise UserError("temperature takes 0 or more, and top_p above 0 and at most 1.")
        config, processor = self._config, self._processor
        is_list = isinstance(images, Iterable) and not isinstance(images, str | bytes)
        shown: Any = images if is_list else [] if images is None else [images]
        question = Question(prompt, list(map(image_reference, shown)), system, max_new_tokens)
        sample = processor.load(processor.prepare_prompt(question.conversation(config)))
        seed = config.train.seed if seed is None else seed
        sampling = Sampling(temperature=temperature, top_p=top_p, seed=seed)
        request = Request(0, sample, max_new_tokens or default_max_new_tokens(self._planned))
        with own_torch_state():
            replies = stream_reply(self._model, processor, config, request, sampling, warnings.warn)
            [reply] = deque(replies, maxlen=1)
        if notice := cut_notice(reply, "max_new_tokens"):
            warnings.warn(notice, stacklevel=2)
        return reply.text
