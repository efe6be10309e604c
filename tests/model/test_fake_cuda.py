"""Fake CUDA tensors refuse mixed devices, and any read of a value, which would stall a GPU."""

from functools import partial
from types import SimpleNamespace

import torch

from checkpoint.reading import describe
from dtensor_ext._torch_internals import FakeTensorMode
from tests.support.oracle import our_samples
from tests.support.runs import write_dataset
from tiletune.model.inputs import map_tensors, pack_samples
from tiletune.model.mllama import Mllama
from tiletune.parallel.loss import _CrossEntropy, summed_cross_entropy


def test_forward_and_loss_stay_on_the_device_and_read_no_value(tiny, tmp_path):
    spec = describe(str(tiny())).spec
    samples, normalization = our_samples(tiny(), write_dataset(tmp_path))
    inputs, _ = pack_samples(samples, spec, normalization)
    with torch.device("meta"):
        model = Mllama(spec).to(torch.bfloat16)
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
        context = SimpleNamespace(needs_input_grad=(True, True))
        _CrossEntropy.forward(context, states, head, inputs.labels, 16, None, True)
    assert [gradient.device.type for gradient in context.gradients] == ["cuda", "cuda"]
    assert (loss.device.type, loss.dtype, loss.shape) == ("cuda", torch.float32, ())
