"""The fork server's last import: what every rank would otherwise do on its first run."""

import sys
from importlib import import_module

if "tiletune.recipes.finetune" in sys.modules:
    from PIL import Image

    from tiletune.config.load import compose_config

    import_module("tiletune.models.mllama.model")
    import_module("matplotlib.figure")
    import_module("matplotlib.backends.backend_agg")
    Image.init()
    compose_config([])
