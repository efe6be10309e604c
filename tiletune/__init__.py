"""Fine-tune Llama vision models at any tile size.

The commands, the config keys and these names are the public interface. Every module is private.
"""

from checkpoint.errors import ExpectedError as Error
from tiletune.api.functions import evaluate, fit_image, load, predict, train

__all__ = ["Error", "evaluate", "fit_image", "load", "predict", "train"]
