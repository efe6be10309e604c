"""tiletune beside transformers, on each row of a dataset run alone there."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import get_total_norm

from checkpoint.open import describe
from tests.support.decoding import generations
from tests.support.local_model import load_model
from tests.support.oracle import load_transformers, read_rows
from tiletune.config.schema import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor
from tiletune.distributed.loss_parallel import summed_cross_entropy
from tiletune.models.registry import family_of


def their_inputs(processor, messages, images, prompt=False):
    waiting = iter(images)

    def parts(content):
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [p | {"image": next(waiting)} if p["type"] == "image" else p for p in listed]

    turns = [turn | {"content": parts(turn["content"])} for turn in messages]
    return processor.apply_chat_template(
        turns, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
    )


def answer_positions(processor, messages, images):
    """From each generation prompt's end through the next end-of-turn token."""
    ids = their_inputs(processor, messages, images)["input_ids"][0].tolist()
    tokenizer, positions = processor.tokenizer, []
    turn_end = tokenizer.get_added_vocab().get("<end_of_turn>", tokenizer.eos_token_id)
    for index in range(1, len(messages), 2):
        start = their_inputs(processor, messages[:index], images, True)["input_ids"].shape[1]
        positions += range(start, ids.index(turn_end, start) + 1)
    return positions


def our_samples(folder, data, prompts=False):
    config = DataConfig(path=str(data))
    processor, dataset = (
        Processor(describe(str(folder)), config, "26 Jul 2024"),
        open_dataset(config),
    )
    rows = [dataset[i].prompt() if prompts else dataset[i] for i in range(len(dataset))]
    return processor, [
        processor.load(processor.prepare(r, generation_prompt=prompts)) for r in rows
    ]


def check_samples(folder, data, theirs):
    """Returns how many tiles each row has."""
    processor, samples = our_samples(folder, data)
    scale, shift = torch.tensor(processor.normalization)[:, :, None, None]
    for sample, (messages, images) in zip(samples, read_rows(data), strict=True):
        inputs = their_inputs(theirs, messages, images)
        assert sample.tokens == inputs["input_ids"][0].tolist()
        trained = [index for index, flag in enumerate(sample.supervised) if flag]
        assert trained == answer_positions(theirs, messages, images)
        if images:
            ours, pixels = (
                torch.cat([image.pixels for image in sample.images]),
                inputs["pixel_values"],
            )
            if pixels.ndim == 2:  # patches: [tiles, 2, 2, channels, frames, patch, patch]
                patch = ours.shape[-1] // 2
                frame = pixels.view(-1, 2, 2, 3, 2, patch, patch)[:, :, :, :, 0]
                pixels = frame.permute(0, 3, 1, 4, 2, 5).reshape(-1, *ours.shape[1:])
            levels = ((pixels.flatten(0, -4) - shift) / scale).round()
            torch.testing.assert_close(ours.float(), levels, atol=1, rtol=0)
    return [sum(len(image.pixels) for image in sample.images) for sample in samples]


def check_model(folder, data, dtype=torch.float32, gradient_as_a_whole=False):
    """Logits, loss and every gradient to 1e-4, and greedy replies with their confidence."""
    theirs, their_processor = load_transformers(folder)
    model, (processor, samples) = load_model(folder), our_samples(folder, data)
    model, theirs = model.to(dtype), theirs.to(dtype)
    inputs = processor.family.pack(samples, processor.normalization)
    count, logits = len(inputs.labels), []

    def read_out(states, head):
        logits.append(F.linear(states, head).detach())
        return partial(summed_cross_entropy, labels=inputs.labels)(
            states[inputs.logits_to_keep], head
        )

    loss = (
        model(replace(inputs, logits_to_keep=torch.arange(len(inputs.input_ids))), read_out) / count
    )
    loss.backward()

    their_loss, their_logits, their_replies, their_log_probs = 0, [], [], []
    for messages, images in read_rows(data):
        row = their_inputs(their_processor, messages, images)
        targets = torch.tensor(answer_positions(their_processor, messages, images))
        found = theirs(**row).logits[0]
        own = F.cross_entropy(found[targets - 1], row["input_ids"][0, targets], reduction="sum")
        (own / count).backward()
        their_loss += own.detach() / count
        their_logits.append(found.detach())
        prompt = their_inputs(their_processor, messages[:-1], images, prompt=True)
        reply = theirs.generate(
            **prompt,
            max_new_tokens=6,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        their_replies.append(reply.sequences[0, prompt["input_ids"].shape[1] :].tolist())
        steps = theirs.compute_transition_scores(
            reply.sequences, reply.logits, normalize_logits=True
        )
        their_log_probs.append(steps.sum().item())

    close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
    close(logits[0], torch.cat(their_logits))
    close(loss.item(), their_loss.item())
    key = family_of(model.spec).module_key
    gradients = {key(name): weight.grad for name, weight in model.weights().items()}
    wanted = {name: weight.grad for name, weight in theirs.named_parameters()}
    if gradient_as_a_whole:
        errors = get_total_norm([gradients[name] - wanted[name] for name in wanted])
        assert errors <= 1e-4 * get_total_norm(list(wanted.values()))
    else:
        close(gradients, wanted)

    _, prompts = our_samples(folder, data, prompts=True)
    replies = generations(model, processor, prompts, 6)
    assert [reply.tokens for reply in replies] == their_replies
    assert [reply.log_prob for reply in replies] == pytest.approx(their_log_probs, abs=1e-3)


@torch.no_grad()
def their_loss(model, processor, data):
    return their_token_mean(model, processor, data).item()


def their_token_mean(model, processor, data):
    total, count = 0, 0
    for messages, images in read_rows(data):
        row = their_inputs(processor, messages, images)
        targets = torch.tensor(answer_positions(processor, messages, images))
        logits = model(**row).logits[0, targets - 1]
        total += F.cross_entropy(logits, row["input_ids"][0, targets], reduction="sum")
        count += len(targets)
    return total / count
