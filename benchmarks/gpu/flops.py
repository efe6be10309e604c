"""The two terms of MFU: the model's FLOPs per sample, and the GPU's peak."""

from benchmarks.gpu.inputs import Inputs
from benchmarks.gpu.workloads import BATCH_SIZE
from checkpoint.open import describe
from tiletune.autotune.hardware import GPUS
from tiletune.config.schema import DataConfig
from tiletune.data.chat.template import today
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor

_COUNTED_ROWS = 24 * BATCH_SIZE


def flops_per_sample(inputs: Inputs) -> float:
    """Twice the forward pass, since frozen weights need only their inputs' gradients.

    A lower bound: the adapters and half of attention's backward pass are left out.
    """
    description, config = describe(str(inputs.checkpoint)), DataConfig(path=str(inputs.dataset))
    processor, dataset = Processor(description, config, today()), open_dataset(config)
    text, rows = description.spec.text, min(len(dataset), _COUNTED_ROWS)
    forward = 0
    for row in range(rows):
        sample = processor.prepare(dataset[row])
        assert sample is not None
        forward += processor.family.forward_flops(len(sample.tokens), sample.canvases)
        forward += 2 * sum(sample.supervised) * text.hidden_size * text.vocab_size
    return 2 * forward / rows


def peak_tflops(gpu_name: str) -> float | None:
    """Dense, in 16 bits. None for a GPU that the planner does not know."""
    # An H200 is an H100 with other memory. The PCIe and NVL cards are slower than the planner's.
    words = (
        gpu_name.lower().replace("h200", "h100").replace("rtx ", "rtx").replace("-", " ").split()
    )
    if "h100" in words and {"pcie", "nvl"} & set(words):
        return None
    return next((GPUS[word].teraflops for word in words if word in GPUS), None)
