"""A parameter that a family's TP plan omits, or would sum wrongly, raises."""

import pytest
import torch
from torch import nn

from checkpoint.open import describe
from tiletune.distributed.tensor_parallel import planned_styles
from tiletune.models.registry import family_of


@pytest.fixture
def model(tiny):
    with torch.device("meta"):
        return family_of(describe(str(tiny())).spec).build()


@pytest.mark.parametrize("path", ["decoder.layers.0.attn.gate", "encoder.gate", "decoder.gate"])
def test_a_module_outside_the_plan_raises(model, path):
    assert planned_styles(model)["decoder.layers.0.attn.output_proj"] == "rowwise"
    model.set_submodule(path, nn.Linear(2, 2))
    with pytest.raises(ValueError, match=f"{path}.weight is not in the TP plan"):
        planned_styles(model)


@pytest.mark.parametrize(
    "change", [{"decoder.layers.*.mlp.w3": "replicate"}, {"projector": "colwise"}]
)
def test_a_style_whose_output_would_be_wrong_raises(model, monkeypatch, change):
    family = type(family_of(model.spec))
    monkeypatch.setattr(family, "tp_plan", family.tp_plan | change)
    with pytest.raises(ValueError, match="cannot be"):
        planned_styles(model)
