"""What each value of data.image_fit does to a dataset's images, and which one to recommend."""

from collections import Counter
from collections.abc import Mapping
from statistics import median_low
from typing import Any, NamedTuple, get_args

from checkpoint.spec import ImageFit
from tiletune.data.image_fit import Size, fitted_size, square_edge
from tiletune.data.processor import Processor
from tiletune.models.family import Family

FITS: tuple[str, ...] = get_args(ImageFit)
MOST_STRETCH = 3
_HARMLESS_STRETCH = 2  # as of a photo or a page, which the models were pretrained on
_GAIN_WORTH_A_FOLD = 1.5


class Effect(NamedTuple):
    stretch: float  # how many times the aspect ratio changes
    cropped: float  # the share of the area that is lost
    scale: float  # the model's pixels per image pixel, along the more shrunken side


def effect_of(family: Family[Any], fit: str, size: Size) -> Effect:
    (width, height), edge = size, square_edge(size, fit)
    if fit == "crop":
        canvas = family.canvas(*fitted_size(size, fit))
        return Effect(1, 1 - min(size) / max(size), canvas.width / edge)
    if fit in family.image_fits and family.spec.vision.max_tiles > 1:  # tiles follow the shape
        canvas = family.canvas(width, height)
        scales = canvas.width / width, canvas.height / height
    else:
        side = family.canvas(*fitted_size(size, fit)).width
        scales = (side / width, side / height) if fit == "stretch" else (side / edge,) * 2
    return Effect(max(scales) / min(scales) if fit != "pad" else 1, 0, min(scales))


def effects_of(family: Family[Any], fit: str, sizes: Mapping[Size, int]) -> Counter[Effect]:
    effects = Counter[Effect]()
    for size, times in sizes.items():
        effects[effect_of(family, fit, size)] += times
    return effects


def recommended_fit(family: Family[Any], sizes: Mapping[Size, int]) -> str:
    """The family's own, unless it distorts the median image, or a fold shows far more detail."""
    own = next(iter(family.image_fits))
    plain, padded, folded = (_median(effects_of(family, f, sizes)) for f in (own, "pad", "fold"))
    is_shrunk = padded.scale < 1 or plain.stretch > _HARMLESS_STRETCH
    if is_shrunk and folded.scale >= _GAIN_WORTH_A_FOLD * plain.scale:
        return "fold"
    return own if plain.stretch <= _HARMLESS_STRETCH else "pad"


def stretch_refusal(processor: Processor, sizes: Mapping[Size, int]) -> str | None:
    """Why a run needs data.image_fit to be set, if it does."""
    effects = effects_of(processor.family, processor.image_fit, sizes)
    stretched = sum(times for effect, times in effects.items() if effect.stretch > MOST_STRETCH)
    if 2 * stretched <= effects.total():
        return None
    return (
        f"Most of the images would be stretched over {MOST_STRETCH} times, and the median "
        f"{_median(effects).stretch:.1f} times, which costs accuracy. Choose how they meet the "
        f"model's tiles: data.image_fit={recommended_fit(processor.family, sizes)} is recommended, "
        "and data.image_fit=stretch goes on as it is. `tiletune check-data` compares all four."
    )


def _median(effects: Counter[Effect]) -> Effect:
    return Effect(*map(median_low, zip(*effects.elements(), strict=True)))
