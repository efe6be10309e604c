"""A model in memory."""

import os
from collections.abc import Sequence

from PIL import Image

from tiletune.api.rows import image_bytes
from tiletune.assembly.preflight import start_job, target_of
from tiletune.assembly.starting_weights import open_weights
from tiletune.config import Config
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.rows.conversation import Conversation, ImageRef
from tiletune.errors import MAX_NEW_TOKENS, UserError, check_flag
from tiletune.inference.decoding.generation import Sampling, generate
from tiletune.inference.loading import load_for_inference

Picture = Image.Image | str | os.PathLike[str]


class LoadedModel:
    def __init__(self, config: Config) -> None:
        self._config = config
        with start_job(config) as (world, planned):
            self._processor = Processor(planned, config.data, today())
            source = open_weights(config, merge_adapter=True).source
            spec = target_of(source.description, config.model).spec
            self._model = load_for_inference(config, source, spec, world)

    def generate(
        self,
        prompt: str,
        images: Picture | Sequence[Picture] = (),
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """Greedy unless `temperature` is above 0. By default, data.system and train.seed apply."""
        if not isinstance(prompt, str):
            raise UserError("generate takes the prompt first, as text, and then the images.")
        check_flag("max_new_tokens", max_new_tokens, MAX_NEW_TOKENS)
        if not temperature >= 0 or not 0 < top_p <= 1:
            raise UserError("temperature takes 0 or more, and top_p above 0 and at most 1.")
        config, processor = self._config, self._processor
        shown = [images] if isinstance(images, Image.Image | str | os.PathLike) else images
        system = config.data.system if system is None else system
        question = Conversation.from_prompt(prompt, map(_reference, shown), system)
        sample = processor.load(processor.prepare_prompt(question))
        seed = config.train.seed if seed is None else seed
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        steps = generate(
            self._model, [sample], processor.normalization, processor.stop_tokens, sampling
        )
        return processor.decode([chosen[0] for chosen in steps])


def _reference(image: Picture) -> ImageRef | str | os.PathLike[str]:
    if isinstance(image, Image.Image):
        return ImageRef("in memory", image_bytes(image))
    if not isinstance(image, str | os.PathLike):
        raise UserError(f"An image is a {type(image).__name__}. Give a PIL image or a path.")
    return image
