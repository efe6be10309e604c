"""Fake CUDA tensors refuse mixed devices, and any read of a value, which would stall a GPU."""

from functools import partial
from unittest.mock import patch

import torch

from checkpoint.opening import describe
from dtensor_ext._torch_internals import FakeTensorMode
from tests.support.oracle import our_samples
from tests.support.runs import write_dataset
from tiletune.families import architecture_of
from tiletune.families.mllama.packing import pack_samples
from tiletune.model.inputs import map_tensors
from tiletune.parallel.loss import _KnownGradients, summed_cross_entropy


def test_forward_and_loss_stay_on_the_device_and_read_no_value(tiny, tmp_path):
    spec = describe(str(tiny())).spec
    samples, normalization = our_samples(tiny(), write_dataset(tmp_path))
    inputs, _ = pack_samples(samples, spec, normalization)
    with torch.device("meta"):
        model = architecture_of(spec).build().to(torch.bfloat16)
    with FakeTensorMode(), torch.no_grad():

        def on_gpu(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:0")

        weights = {name: on_gpu(weight) for name, weight in model.named_parameters()}
        inputs = map_tensors(inputs, on_gpu)
        read_out = partial(summed_cross_entropy, labels=inputs.labels)
        loss = torch.func.functional_call(model, weights, (inputs, read_out))
        head = weights["decoder.output.weight"]
        states = head.new_empty(len(inputs.labels), head.shape[1])
        # The loss finds its gradients in forward, which needs no autograd thread for the device.
        with torch.enable_grad(), patch.object(_KnownGradients, "apply") as attach:
            for trains in (False, True):
                leaves = states.requires_grad_(), head.detach().requires_grad_(trains)
                summed_cross_entropy(*leaves, inputs.labels)
    gradients = [gradient for call in attach.call_args_list for gradient in call.args[-1]]
    assert [g.device.type for g in gradients if g is not None] == ["cuda"] * 3
    assert (loss.device.type, loss.dtype, loss.shape) == ("cuda", torch.float32, ())
