"""How far tiletune, transformers and Meta's reference model are from each other, in fp32."""

import tempfile
from itertools import combinations
from pathlib import Path

import torch
from transformers.utils import logging

from tests.support.local_model import all_logits, load_model
from tests.support.meta_reference import meta_logits, meta_model, write_meta
from tests.support.oracle import encode, load_transformers, normalized, our_samples, read_rows
from tests.support.runs import write_dataset
from tests.support.tiny import write_checkpoint


@torch.no_grad()
def every_implementation(folder: Path) -> dict[str, list[torch.Tensor]]:
    checkpoint, data = write_checkpoint(folder / "hf"), write_dataset(folder / "data")
    samples, normalization = our_samples(checkpoint, data)
    model, processor = load_transformers(checkpoint)
    logits = {"transformers": [model(**encode(processor, *r)).logits[0] for r in read_rows(data)]}
    with meta_model(write_meta(checkpoint, folder / "meta")) as reference:
        logits["Meta"] = [
            meta_logits(reference, s.tokens, [normalized(i, normalization) for i in s.images])
            for s in samples
        ]
    for numerics in ("transformers", "meta"):
        ours = all_logits(load_model(checkpoint, numerics), samples, normalization)
        logits[f"tiletune, `{numerics}`"] = list(ours)
    return logits


def main() -> None:
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        logits = every_implementation(Path(folder))
    print("| Between | and | Largest difference in a logit |\n|---|---|---|")
    for first, second in combinations(logits, 2):
        gap = (torch.cat(logits[first]) - torch.cat(logits[second])).abs().max()
        print(f"| {first} | {second} | {gap:.1e} |")


if __name__ == "__main__":
    main()
