"""The time and the tensor memory that a call takes."""

import gc
import time
from collections.abc import Callable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Of the slowest rank, if there are ranks."""

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1))
        return time.perf_counter()

    began = clock()
    work()
    return clock() - began


def added_peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """As torch's allocator counts it."""
    gc.collect()  # earlier garbage, freed during the call, would count against its peak
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    assert recorded.profiler is not None and recorded.profiler.kineto_results is not None
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events)))
