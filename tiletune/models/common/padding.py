"""Rounding a micro-batch's sizes up to those of a bucket, so that many have the same shapes."""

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
        """Of tokens that cost as much as so many decoder layers. By default, as all of them."""
        layer = 2 * sum(decoder_layer_weights(self.text))
        # Beyond doubling, fewer buckets would not repay the memory and the attention.
        return min(
            self.size(tokens, (layers or self.text.layers) * layer), next_power_of_two(tokens)
        )

    def labels(self, labels: int, tokens: int) -> int:
        """At least two: a filler has none, and torch.compile treats one as a case of its own."""
        return min(
            self.size(max(labels, 2), 2 * self.text.vocab_size * self.text.hidden_size), tokens
        )


def next_power_of_two(size: int) -> int:
    """Itself, if it is one."""
    return 1 << (size - 1).bit_length()
