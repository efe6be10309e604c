"""Each shipped config, at its real size and rank count, on fake tensors."""

import re
from importlib.resources import files

import pytest
import torch
from transformers import MllamaConfig, MllamaForConditionalGeneration

from tests.support.released import write_released_config
from tiletune.config_loading import compose_config
from tiletune.planning.report import make_plan

CONFIGS = {
    entry.name.removesuffix(".yaml"): entry
    for entry in files("tiletune.configs").iterdir()
    if entry.name[0].isdigit()
}
RELEASED_COUNTS = {"11b": 10_670_220_835, "90b": 88_593_355_323}


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_it_resizes_trains_and_fits_the_hardware_it_names(tmp_path, name):
    gpus, gigabytes = map(
        int, re.search(r"(\d+) GPUs? of (\d+) GB", CONFIGS[name].read_text()).groups()
    )
    folder = write_released_config(tmp_path, name[:3])
    config = compose_config([f"checkpoint.path={folder}"], name)
    # Those that keep the released size must have room for one that is a little larger.
    config.model.tile_size = config.model.tile_size or 574
    plan = make_plan(config, gpus, gpu_bytes=gigabytes * 2**30)
    print(name, plan)
    assert plan["fits"]
    with torch.device("meta"):
        reference = MllamaForConditionalGeneration(MllamaConfig.from_pretrained(folder))
    assert plan["parameters"] == reference.num_parameters() == RELEASED_COUNTS[name[:3]]
    assert plan["parameters_after_resize"] > plan["parameters"]
