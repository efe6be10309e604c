"""Starts a job, after the checks that need no weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from checkpoint.adapter.merge import described_with
from checkpoint.adapter.peft import read_origin
from checkpoint.hub import once_per_node
from checkpoint.open import describe, find_folder, refuse_ambiguous
from checkpoint.run_layout import RECORD
from checkpoint.scale_factor import described_at
from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.builder.defaults import set_inference_defaults
from tiletune.builder.model import chosen_dtype
from tiletune.builder.quantize import check_trainable
from tiletune.config.schema import Config
from tiletune.distributed.mesh import (
    World,
    check_mesh,
    form_world,
    join_ranks,
    launched_ranks,
    local_device,
)
from tiletune.errors import UserError
from tiletune.models.registry import family_of


def target_of(source: Description, config: Config) -> Description:
    """The source with the geometry, numerics and image fit that the config asks for."""
    model = config.model
    spec = source.spec.resized(model.tile_size, model.max_tiles, model.numerics, model.max_pixels)
    spec.check_resize_rule(model.resize)
    return family_of(spec).with_image_fit(replace(source, spec=spec), config.data.image_fit)


def describe_source(config: Config) -> Description:
    source = describe(config.checkpoint.path)
    if config.lora.adapter:
        folder = find_folder(config.lora.adapter, weights=True)
        source = described_with(source, folder, read_origin(folder))
        if config.model.scale_factor not in (None, source.spec.scale_factor):
            raise UserError(
                f"model.scale_factor is not the one that {folder} was trained with. Leave the "
                "key out, or give the merged model as checkpoint.path."
            )
    return described_at(source, config.model.scale_factor)


def describe_target(config: Config) -> Description:
    return target_of(describe_source(config), config)


def is_resized(before: ModelSpec, after: ModelSpec) -> bool:
    """Whether the tiles differ. A new max_pixels changes only the image processor."""
    first, second = ((spec.geometry, spec.scale_factor) for spec in (before, after))
    return first != second and not after.vision.is_patch_grid


def preflight(
    config: Config, ranks: int, ranks_per_node: int, *, trains: bool = False
) -> Description:
    source = Path(config.checkpoint.path).expanduser()
    output = Path(config.output_dir).expanduser()
    if not config.lora.adapter and not (trains and source.resolve() == output.resolve()):
        refuse_ambiguous(source)
    for tracker in ("tensorboard", "wandb"):
        if getattr(config.log, tracker) and find_spec(tracker) is None:
            raise UserError(f"log.{tracker} needs a package. Run `pip install {tracker}`.")
    described = describe_source(config)
    if trains and config.model.tile_size and not (output / RECORD).exists():
        described.spec.vision.check_new_size(config.model.tile_size)
    target = target_of(described, config)
    if trains:
        check_trainable(config, target)
    chosen_dtype(config, target.spec, "fp32")  # refuses a precision that the model cannot take
    check_mesh(config.mesh, target.spec, ranks, ranks_per_node)
    return target


@contextmanager
def start_job(config: Config, *, trains: bool = False) -> Iterator[tuple[World, Description]]:
    """Collective. Yields the device mesh and the description of the configured model."""
    with join_ranks(local_device(), config.mesh.timeout):
        planned = once_per_node(lambda: preflight(config, *launched_ranks(), trains=trains))
        if not trains:
            set_inference_defaults(config, planned)
        yield form_world(config.mesh), planned


def refuse_output_among_data(config: Config) -> None:
    output = Path(config.output_dir).expanduser()
    for key, source in config.data.sources().items():
        if output.resolve().is_relative_to(Path(source.path).expanduser().resolve()):
            raise UserError(
                f"output_dir is within {key}.path, where its files would be taken for "
                f"data. Choose a folder outside {source.path}."
            )
