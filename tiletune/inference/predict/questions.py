"""Asking a model each row's question, and what its replies depend on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import xxhash

from checkpoint.fingerprint import weights_fingerprint
from checkpoint.source import Description, Source
from tiletune.builder.preflight import target_of
from tiletune.builder.weights import open_weights
from tiletune.config.schema import Config
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Processor
from tiletune.inference.dataloader import Load, PreparedRow
from tiletune.inference.predict.output_file import Digests, row_digests
from tiletune.inference.request import Reply, Request
from tiletune.models.registry import family_of

Answered = Mapping[int, tuple[Reply | BadRow, Digests]]  # by row


@dataclass(frozen=True)
class Questions:
    """The task for RowRunner. Workers also compute the digests for the journal."""

    dataset: Dataset
    processor: Processor
    max_new_tokens: int

    def prepare(self, row: int, load: Load) -> PreparedRow:
        try:
            prompt = load(self.processor.prepare_prompt(self.dataset[row].prompt()))
        except BadRow as error:
            return PreparedRow([], (error, row_digests(self.dataset, row)))
        request = Request((row, 0), prompt, self.max_new_tokens)
        return PreparedRow([request], (None, row_digests(self.dataset, row)))

    def finish(
        self, details: tuple[BadRow | None, Digests], replies: Sequence[Reply]
    ) -> tuple[Reply | BadRow, Digests]:
        error, digests = details
        return error or replies[0], digests


@dataclass(frozen=True)
class Answerer:
    """A model that is opened but not loaded."""

    config: Config
    source: Source
    target: Description
    processor: Processor

    @classmethod
    def open(cls, config: Config, date: str) -> Self:
        """Collective."""
        source = open_weights(config, merge_adapter=True).source
        target = target_of(source.description, config)
        return cls(config, source, target, Processor(target, config.data, date, for_inference=True))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a reply depends on, apart from its row. The mesh and the batch size do not count."""

        def digest(value: object) -> str:
            return xxhash.xxh3_64_hexdigest(repr(value).encode())

        config, source, target, processor = self.config, self.source, self.target, self.processor
        spec, family = target.spec, family_of(target.spec)
        rule = family.resize_rule(config.model.resize, source.description.spec)
        return {
            "the model (checkpoint.path)": weights_fingerprint(source),
            "the chat template": digest(processor.as_trained(target).assets.chat_template()),
            "the model's image normalization": digest(
                (processor.normalization, processor.resample)
            ),
            "the model's set of stop tokens": digest(sorted(processor.stop_tokens)),
            **spec.geometry,
            **({"model.resize": rule} if rule else {}),
            "model.numerics": spec.numerics,
            "model.quantize": config.model.quantize,
            "data.image_fit": family.image_fit(target.assets),
            "data.pdf_dpi": config.data.pdf_dpi,
        }
