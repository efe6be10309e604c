"""Finds the tokens of a chat that a base model never saw in its own training."""

from checkpoint.families.layers import EMBEDDING
from checkpoint.source import Source
from tiletune.data.processing.processor import Processor
from tiletune.errors import UserError

_SAMPLED_ROWS = 32
# Weight decay takes a row that no gradient reaches many orders of magnitude below the others.
_UNTRAINED_BELOW = 0.01


def refuse_untrained_tokens(source: Source, processor: Processor) -> None:
    """For a run that leaves the embedding as it is. Reads a few of its rows."""
    text = source.description.spec.text

    def norm(token: int) -> float:
        row = source.read(EMBEDDING, (slice(token, token + 1), slice(0, text.width)))
        return float(row.float().norm())

    sampled = sorted(norm(text.vocab_size * i // _SAMPLED_ROWS) for i in range(_SAMPLED_ROWS))
    floor = _UNTRAINED_BELOW * sampled[-_SAMPLED_ROWS // 4]
    untrained = [token for token in processor.turn_markers if norm(token) < floor]
    if not untrained:
        return
    names = ", ".join(processor.decode([token], keep_special=True) for token in untrained)
    raise UserError(
        f"The embeddings of {names} are untrained, as in a base model, and this run "
        "would leave them so. The model may not learn to end its turn. Start from the Instruct "
        "release, or train without LoRA and with decoder in train.trainable."
    )
