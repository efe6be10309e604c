"""Where two texts differ, in the words that exact match compares."""

from rapidfuzz.distance import Indel

from tiletune.inference.evaluating.normalizing import words_of


def marked(first: str, second: str) -> tuple[list[str], list[str]]:
    """Each text in pieces, of which the 2nd, 4th and so on are those that the other lacks."""
    words = words_of(first), words_of(second)
    cuts: tuple[list[int], list[int]] = [0], [0]
    for block in Indel.opcodes(*([word.text for word in own] for own in words)):
        spans = slice(block.src_start, block.src_end), slice(block.dest_start, block.dest_end)
        for own, source, span in zip(cuts, words, spans, strict=True):
            if block.tag != "equal" and (lacking := source[span]):
                own += lacking[0].start, lacking[-1].stop
    return _pieces(first, cuts[0]), _pieces(second, cuts[1])


def _pieces(text: str, cuts: list[int]) -> list[str]:
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True)]
