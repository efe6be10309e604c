"""The product loads on dtensor_ext's strategies, and never needs its windows."""

import sys
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor import DTensor

import dtensor_ext
from dtensor_ext.strategies._torch_internals import Strategy
from dtensor_ext.windows._torch_internals import NAMES
from tests.checkpoint.weights import assert_same_bits, loaded
from tests.dtensor_ext.test_install import dispatcher_state
from tests.support.later_torch import hiding
from tests.support.runs import metrics, overrides, write_dataset
from tiletune.cli import main


def run_without_the_windows(*arguments):
    """The ops for which the propagator asked our strategies."""
    stock = dispatcher_state()
    windows = [name for name in sys.modules if name.startswith("dtensor_ext.windows")]
    imported = {name: sys.modules.pop(name) for name in windows}
    with (
        hiding(lambda path: path in NAMES.paths.values()),
        patch.object(Strategy, "__call__", autospec=True, side_effect=Strategy.__call__) as calls,
    ):
        main(list(map(str, arguments)))
        assert not set(windows) & set(sys.modules)
        sys.modules.update(imported)
        with pytest.raises(RuntimeError, match=r"2\.11 to 2\.16.*install\(windows=False\)"):
            dtensor_ext.install()
    assert dispatcher_state() == stock
    assert not any(isinstance(rule, Strategy) for rule in _rules())
    return {str(call.args[1].op) for call in calls.call_args_list}


def _rules():
    return DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs.values()


@pytest.mark.parametrize("family", ["mllama", "idefics3"])
def test_train_resizes_by_the_strategies(ranks, shallow, idefics3, tmp_path, family):
    source, size = (shallow(), 42) if family == "mllama" else (idefics3("smolvlm"), 24)
    settings = ("train.steps=1", "mesh.tp=2", f"model.tile_size={size}", "model.resize=bilinear")
    pairs = overrides(source, write_dataset(tmp_path / "data"), tmp_path / "out", *settings)
    for asked in ranks(2).run(run_without_the_windows, "train", *pairs):
        assert {"aten.upsample_bilinear2d.default", "aten.view.default"} <= asked
    assert torch.tensor(metrics(tmp_path / "out", "loss")).isfinite().tolist() == [True]


def test_convert_gives_the_same_tables(ranks, shallow, tmp_path):
    arguments = ("convert", shallow(), tmp_path / "out", "--to", "dcp", "--tile-size", 42)
    ranks(2).run(run_without_the_windows, *arguments)
    assert_same_bits(loaded(tmp_path / "out"), loaded(shallow(), 42))
