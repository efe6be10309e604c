"""How a worker hands a batch to its rank: as one file in memory, which the rank maps.

Through a pipe, the rank would copy the pixels while it holds the GIL, and so launch no kernel.
torch's own sharing takes a file descriptor for each tensor, and more of /dev/shm than a container
has by default.
"""

import ctypes
import io
import mmap
import os
import pickle
from multiprocessing.reduction import DupFd
from typing import Any

import torch

_ALIGNMENT = 64


class InSharedMemory:
    """It is pickled once, and is unpickled as its content."""

    def __init__(self, content: object) -> None:
        stream, spans = io.BytesIO(), []
        with open(_memory_file(), "wb") as file:

            def write(buffer: pickle.PickleBuffer) -> None:
                start = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
                spans.append(slice(start, start + file.write(buffer.raw())))

            _Pickler(stream, protocol=5, buffer_callback=write).dump(content)
            file.write(b"\0")  # an empty file cannot be mapped
            self._parts = stream.getvalue(), spans, DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, self._parts


def _memory_file() -> int:
    """From the C library, since conda's Python has no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"tiletune-batch", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Unlike a tensor, an array hands its memory to `buffer_callback`."""
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.contiguous().numpy(),)
        return NotImplemented


def _mapped(pickled: bytes, spans: list[slice], descriptor: Any) -> Any:
    with open(descriptor.detach(), "r+b") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0))
    return pickle.loads(pickled, buffers=[memory[span] for span in spans])
