"""Extra DTensor ops, a resizing load hook and gradient clipping. Importing it patches nothing."""

from dtensor_ext._clip import clip_grad_norm_
from dtensor_ext._install import install, uninstall
from dtensor_ext._load_hook import register_resize_hook
from dtensor_ext._position_table import resize_position_table
from dtensor_ext._redistribute import redistribute

__all__ = [
    "clip_grad_norm_",
    "install",
    "redistribute",
    "register_resize_hook",
    "resize_position_table",
    "uninstall",
]
