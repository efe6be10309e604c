"""Where two texts differ, word by word."""

import re

from rapidfuzz.distance import Indel

# Scripts that put no space between words are compared by character.
_WORD = re.compile(r"\s*(?:[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S)|\s+")


def marked(first: str, second: str) -> tuple[list[str], list[str]]:
    """Each text in pieces, of which the 2nd, 4th and so on are those that the other lacks."""
    words = [_WORD.findall(text) for text in (first, second)]
    blocks = Indel.opcodes(*([word.strip().lower() for word in own] for own in words))
    pieces: tuple[list[str], list[str]] = [""], [""]
    for block in blocks:
        spans = slice(block.src_start, block.src_end), slice(block.dest_start, block.dest_end)
        for own, source, span in zip(pieces, words, spans, strict=True):
            text = "".join(source[span])
            if block.tag == "equal":
                own[-1] += text
            elif text:
                own[-1] += text.removesuffix(text.lstrip())
                own += [text.lstrip(), ""]
    return pieces
