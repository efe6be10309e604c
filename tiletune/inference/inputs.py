"""The rows that `eval` and `predict` read: their split, their cost, and which were trained on."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from checkpoint.run_layout import TRAINED_IMAGES
from checkpoint.source import Description
from tiletune.builder.weights import model_name
from tiletune.config.schema import Config
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.files.discovery import held_out_split
from tiletune.data.formats.reader import RowReader
from tiletune.data.processor import Processor
from tiletune.models.registry import family_of

_MEASURED_ROWS = 200


def open_held_out(config: Config, processor: Processor | None, reader: type[RowReader]) -> Dataset:
    """Collective. Of a dataset with splits, the test split, or else the validation split."""
    for key, source in config.data.sources().items():
        preferred = "test", "validation"
        source.split = source.split or held_out_split(key, source, preferred, reader.needs_answers)
    return open_dataset(config.data, processor, reader)


def input_facts(config: Config, model: Description, dataset: Dataset) -> dict[str, str]:
    turns, data = dataset[0].prompt().turns, config.data
    split = f", split {data.split}" if data.split else ""
    facts = {
        "model": model_name(config),
        "data": f"{data.path}{split}: {dataset.summary()}",
        "columns": dataset.columns,
        "question": f"{turns[-1].text!r:.200}",
    }
    if turns[0].role == "system":
        facts["system prompt"] = f"{turns[0].text!r:.200}"
    return facts | crop_facts(model)


def crop_facts(model: Description) -> dict[str, str]:
    if family_of(model.spec).image_fit(model.assets) != "crop":
        return {}
    return {"images": "cut to their middle square. data.image_fit=pad would keep all of each"}


def gflop_per_image(dataset: Dataset, rows: Sequence[int], processor: Processor) -> float | None:
    """Over evenly spaced rows. None if they show no image."""
    flops = images = 0
    for row in rows[:: -(-len(rows) // _MEASURED_ROWS)]:
        with suppress(BadRow):
            prompt = processor.prepare(dataset[row].prompt(), generation_prompt=True)
            if prompt and prompt.images:
                flops += processor.family.forward_flops(len(prompt.tokens), prompt.canvases)
                images += len(prompt.images)
    return flops / images / 1e9 if images else None


def short_digest(content: int) -> str:
    return f"{content % 2**64:016x}"


def record_images(run: Path, contents: Iterable[int]) -> None:
    with (run / TRAINED_IMAGES).open("a") as file:
        file.write("".join(f"{short_digest(content)}\n" for content in contents))


def trained_among(run: Path, contents: Iterable[int]) -> set[int]:
    by_digest = {short_digest(content): content for content in contents}
    with suppress(FileNotFoundError), (run / TRAINED_IMAGES).open(errors="replace") as file:
        return {by_digest[digest] for line in file if (digest := line.strip()) in by_digest}
    return set()
