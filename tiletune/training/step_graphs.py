"""A micro-batch's forward and backward pass, replayed from a CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.builder.model import ShardedModel
from tiletune.cuda_graphs import CudaGraphs, Work, bucket_of

_COMPARED_VALUES = 2**22


class StepGraphs(CudaGraphs):
    """The work adds to the gradients, so a replay is checked on those too."""

    def __init__(
        self, model: ShardedModel, device: torch.device, say: Callable[[str], None]
    ) -> None:
        def on_failure(fault: str) -> None:
            say(
                f"Training goes on without CUDA graphs: {fault}\n"
                "train.cuda_graphs=false would give their memory to larger micro-batches."
            )

        super().__init__(device, model.compute_dtype, on_failure)
        assert model.gradients and model.mixed_precision
        self._gradients, self._weights = model.gradients, model.mixed_precision
        self._reached: dict[Hashable, frozenset[str]] = {}  # the weights that get gradients

    def prepare(self, work: Work, coming: Sequence[Any]) -> None:
        """Call it before a step, since a capture overwrites the gradients."""
        self._weights.refresh()  # outside of every graph
        super().prepare(work, coming)

    def replay(self, inputs: Any) -> Tensor | None:
        if (sums := super().replay(inputs)) is not None:
            self._gradients.reached |= self._reached[bucket_of(inputs)]
        return sums

    def _capture(self, work: Work, inputs: Any) -> str | None:
        seed = torch.initial_seed()
        fault = super()._capture(work, inputs)
        torch.manual_seed(seed)
        return fault

    def _result(self, run: Callable[[], Tensor | None], inputs: Any) -> tuple[Tensor, list[Tensor]]:
        """Checks the metrics' sums, the gradient's norm and a sample of the gradient."""
        self._gradients.zero()
        torch.manual_seed(torch.initial_seed())  # for the same dropout masks in both passes
        (sums, _), flat = super()._result(run, inputs), self._gradients.flat
        self._reached[bucket_of(inputs)] = frozenset(self._gradients.reached)
        stride = len(flat) // _COMPARED_VALUES | 1
        return sums, [sums.clone(), flat.norm(), flat[::stride].clone()]
