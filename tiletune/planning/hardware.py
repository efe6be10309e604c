"""The figures that times are estimated from. Rates are per second, and links' one way."""

from typing import NamedTuple


class Gpu(NamedTuple):
    teraflops: float  # dense, in 16 bits with fp32 sums
    memory_gb: float
    node_link_gb: float  # to the other GPUs of its node
    host_link_gb: float
    network_gb: float  # of one GPU's own adapter
    precision: str = "bf16"


# The makers' peak rates. Cards without NVLink talk over PCIe. The network is a usual one.
GPUS = {
    "h100": Gpu(989, 3350, 450, 64, 50),
    "a100": Gpu(312, 2039, 300, 32, 25),
    "l40s": Gpu(362, 864, 32, 32, 12.5),
    "rtx4090": Gpu(165, 1008, 32, 32, 1.25),
    "rtx3060": Gpu(25.5, 360, 32, 32, 1.25),
    "t4": Gpu(65, 320, 16, 16, 1.25, "fp16"),
}
# Assumed, not measured.
SHARE_OF_PEAK_FLOPS, SHARE_OF_PEAK_BANDWIDTH = 0.4, 0.8
SECONDS_PER_OP = 20e-6  # for the host to launch it
HOST_MEMORY_GB = 20  # as offloaded AdamW gets it
