"""What TRL's DPOTrainer makes of preference pairs, each run alone unless their loss is shared."""

import json
from collections import Counter

import torch
from datasets import Dataset
from PIL import Image
from trl import DPOConfig, DPOTrainer

from tests.support.oracle import load_transformers

_FIGURES = {
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
}


def trl_step(policy, reference, data, output, **settings):
    """The mean figures over all rows, and the loss's gradients."""
    (model, processor), (start, _) = load_transformers(policy), load_transformers(reference)
    arguments = DPOConfig(
        str(output), use_cpu=True, bf16=False, max_length=None, report_to=[], **settings
    )
    outline = Dataset.from_list([{"images": [], "prompt": "", "chosen": "", "rejected": ""}])
    trainer = DPOTrainer(model, start, arguments, train_dataset=outline, processing_class=processor)
    rows, means = list(map(json.loads, data.read_text().splitlines())), Counter()
    model.train()
    for row in rows:
        row["images"] = [Image.open(data.parent / name) for name in row["images"]]
    # The supervised loss is a mean over a batch's tokens.
    batches = [rows] if "sft" in arguments.loss_type else [[row] for row in rows]
    for members in batches:
        batch = trainer.data_collator(members)
        if model.config.model_type == "mllama":
            _mend_for_mllama(batch, processor.tokenizer.bos_token_id)
        loss = trainer.compute_loss(model, batch) / len(batches)
        loss.backward()
        means["loss"] += loss.item()
        logged = trainer._metrics["train"]
        means.update({ours: logged[theirs][-1] / len(batches) for ours, theirs in _FIGURES.items()})
    return dict(means), {name: weight.grad for name, weight in model.named_parameters()}


def _mend_for_mllama(batch, bos):
    """TRL starts its answers with a second BOS, and leaves its mask at the prompt's length."""
    answered = batch["completion_mask"][0].argmax()
    assert (batch["input_ids"][:, answered] == bos).all()
    kept = torch.arange(batch["input_ids"].shape[1]) != answered
    for name in ("input_ids", "attention_mask", "completion_mask"):
        batch[name] = batch[name][:, kept]
    if (mask := batch.get("cross_attention_mask")) is not None:
        batch["cross_attention_mask"] = mask[:, torch.arange(len(kept) - 1).clamp(max=answered - 1)]
