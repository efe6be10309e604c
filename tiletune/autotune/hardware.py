"""GPU specifications for the step time estimate. Bandwidths are in GB/s, in one direction."""

from typing import NamedTuple


class Gpu(NamedTuple):
    teraflops: float  # dense, in 16 bits with fp32 accumulation
    memory_gb: float  # bandwidth
    node_link_gb: float  # to the other GPUs of its node
    host_link_gb: float
    network_gb: float  # of one GPU's own adapter
    gibibytes: float = 0
    capability: float = 0
    multiprocessors: int = 1
    attention_share: float = 0.5  # of the peak FLOPs, that attention kernels reach
    has_flash_attention: bool = True
    precision: str = "bf16"


# The vendors' peak rates. Cards without NVLink use PCIe. The network rates are typical ones.
GPUS = {
    "h100": Gpu(989, 3350, 450, 64, 50, 80, 9.0, 132, attention_share=0.35),
    "a100": Gpu(312, 2039, 300, 32, 25, 80, 8.0, 108),
    "l40s": Gpu(362, 864, 32, 32, 12.5, 48, 8.9, 142),
    "rtx4090": Gpu(165, 1008, 32, 32, 1.25, 24, 8.9, 128),
    "rtx3060": Gpu(25.5, 360, 32, 32, 1.25, 12, 8.6, 28),
    "t4": Gpu(65, 320, 16, 16, 1.25, 16, 7.5, 40, 0.2, False, "fp16"),
}
CPU = Gpu(0.3, 20, 2, 20, 1.25, precision="fp32")
# These, and the H100's attention share, are fitted to profiles of training steps on an H100.
MATMUL_SHARE, BANDWIDTH_SHARE = 0.62, 0.8  # of the peak
SECONDS_PER_LAUNCH = 35e-6  # host time to launch one kernel
SECONDS_PER_KERNEL = 2.5e-6  # GPU time of even the smallest kernel
HOST_MEMORY_GB = 20  # the bandwidth that offloaded AdamW reaches. Assumed, not measured
