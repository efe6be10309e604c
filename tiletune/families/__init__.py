"""What each family of models computes. All else finds a family here, by its spec."""

from importlib import import_module
from typing import Any

from checkpoint.spec import ModelSpec
from tiletune.families.architecture import Architecture


def architecture_of(spec: ModelSpec) -> Architecture[Any]:
    module = import_module(f"{__name__}.{spec.family}.architecture")
    architecture: Architecture[Any] = module.ARCHITECTURE(spec)
    return architecture
