"""How many replies are made at once."""

import torch

from checkpoint.ranks.agreement import from_every_rank
from tiletune.assembly.building import compute_dtype
from tiletune.config import Config
from tiletune.families import architecture_of
from tiletune.model.whole import Model
from tiletune.tuning.device import free_bytes

# With more, a token's arithmetic outlasts the reading of the weights, and little is gained.
_MOST_ON_CPU, _MOST_ON_GPU = 16, 64


def slots_for(config: Config, model: Model, device: torch.device, max_new_tokens: int) -> int:
    """Collective. With `auto`, the longest samples' caches fill half of the free memory."""
    if isinstance(config.train.micro_batch_size, int):
        return config.train.micro_batch_size
    text, architecture = model.spec.text, architecture_of(model.spec)
    image = architecture.extent([architecture.fullest_canvas()])
    tokens = min(config.data.max_tokens, text.max_positions) + max_new_tokens
    keys = tokens * (text.layers - image.cross_layers) + image.image_states * image.cross_layers
    key_bytes = text.kv_heads * text.head_dim * compute_dtype(config, device).itemsize
    room = min(from_every_rank(free_bytes(device))) / 2
    fitting = int(room * config.mesh.tp / (2 * keys * key_bytes))
    return max(min(fitting, _MOST_ON_GPU if device.type == "cuda" else _MOST_ON_CPU), 1)
