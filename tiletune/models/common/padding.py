"""Pads a micro-batch's sizes to bucket sizes, so that many micro-batches have equal shapes."""

from dataclasses import dataclass
from math import floor, log2

from checkpoint.spec import TextSpec
from tiletune.models.common.flops import decoder_layer_weights


@dataclass(frozen=True)
class Padding:
    """Each size becomes a multiple of a power of two: a large one where padding it is cheap.

    The result depends on the micro-batch alone, so a resumed run pads as the first launch did.
    """

    flops: float  # the most that rounding one size up may add to the forward pass
    text: TextSpec

    def size(self, size: int, flops_each: float) -> int:
        step = 1 << floor(log2(max(self.flops / flops_each, 1)))
        return -(-size // step) * step

    def tokens(self, tokens: int, layers: float | None = None) -> int:
        """Pad a count of tokens that each cost `layers` decoder layers, by default all."""
        flops_each = (layers or self.text.layers) * (2 * sum(decoder_layer_weights(self.text)))
        # Beyond doubling, fewer buckets would not repay the memory and the attention.
        return min(self.size(tokens, flops_each), next_power_of_two(tokens))

    def repeats(self, tokens: int) -> int:
        """Pad tokens that only attention sees again, estimated at a tenth of a layer's FLOPs."""
        return self.tokens(tokens, self.text.layers / 10)

    def labels(self, labels: int, tokens: int) -> int:
        """At least two: a dummy batch has no labels, and torch.compile specializes on size 1."""
        flops_each = 2 * self.text.vocab_size * self.text.hidden_size
        return min(self.size(max(labels, 2), flops_each), tokens)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
