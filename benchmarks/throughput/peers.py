"""transformers and torchtune. Their batches are made before the clock starts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torchtune.data import Message, padded_collate_tiled_images_and_mask
from torchtune.models import llama3_2_vision as tune
from torchtune.modules import TransformerCrossAttentionLayer, TransformerSelfAttentionLayer
from torchtune.modules.loss import CEWithChunkedOutputLoss
from torchtune.training import set_activation_checkpointing
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.stock_torchtune import stock_model
from benchmarks.throughput.contender import Contender, Settings, Step
from benchmarks.throughput.workload import TOKENIZER, Asked, rows_of
from checkpoint.open import describe
from tiletune.builder.model import PRECISIONS, fastest_precision
from tiletune.models.mllama.config import MllamaSpec

Batch = dict[str, Any]
_IGNORED = -100


def transformers(settings: Settings, *, tuned: bool = False) -> Contender:
    """`tuned` adds by hand what its Trainer does not do: fewer logits, more checkpointing."""
    folder = settings.folder / "hf"
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="sdpa")
    processor, inner = AutoProcessor.from_pretrained(folder), model.model
    is_mllama = model.config.model_type == "mllama"
    if is_mllama:
        indices = model.config.text_config.cross_attention_layers
        fusion = [inner.multi_modal_projector, *(inner.language_model.layers[i] for i in indices)]
    else:
        fusion = [inner.connector]
    if settings.recompute:
        # By its older name, which every transformers 5 has.
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        if tuned and is_mllama:  # the switch above does not reach its encoder's layers
            set_activation_checkpointing(model, {type(inner.vision_model.transformer.layers[0])})

    def text_of(question: str) -> str:
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        answer = [{"type": "text", "text": settings.answer}]
        turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
        return str(processor.apply_chat_template(turns)).rstrip()

    # The space that SmolVLM's template puts before an answer joins its first token.
    answer = " " * (not is_mllama) + settings.answer
    answer_tokens = len(processor.tokenizer.encode(answer, add_special_tokens=False)) + 1

    def collate(rows: Sequence[Asked]) -> Batch:
        nested, texts = [[image] for image, _ in rows], [text_of(q) for _, q in rows]
        batch = processor(nested, texts, add_special_tokens=False, return_tensors="pt")
        labels = batch["input_ids"].clone()
        labels[:, :-answer_tokens] = _IGNORED
        kept = answer_tokens + 1 if tuned else 0  # every answer comes last; 0 keeps all
        return {**batch, "labels": labels[:, -kept:], "logits_to_keep": kept}

    return _contender(
        settings,
        model,
        trained=[inner.vision_model, *fusion],
        layers=[m for m in model.modules() if type(m).__name__.endswith("Layer")],
        collate=collate,
        loss=lambda wrapped, batch: wrapped(**batch, use_cache=False).loss,
    )


def torchtune(settings: Settings) -> Contender:
    spec = MllamaSpec.of(describe(str(settings.folder / "hf")))
    geometry = {"tile_size": spec.vision.tile_size, "patch_size": spec.vision.patch_size}
    model = stock_model(spec)
    encoder, decoder = model.encoder, model.decoder
    [weights] = (settings.folder / "torchtune").glob("*.pt")
    model.load_state_dict(torch.load(weights, weights_only=True, mmap=True))
    layer_types = (TransformerSelfAttentionLayer, TransformerCrossAttentionLayer)
    layers = [module for module in model.modules() if isinstance(module, layer_types)]
    if settings.recompute:
        set_activation_checkpointing(model, set(layer_types))
    chunked_loss = CEWithChunkedOutputLoss()
    decoder.set_num_output_chunks(chunked_loss.num_output_chunks)
    transform = tune.Llama3VisionTransform(TOKENIZER, **geometry)

    def collate(rows: Sequence[Asked]) -> Batch:
        samples = []
        for image, question in rows:
            parts = [{"type": "image", "content": image}, {"type": "text", "content": question}]
            turns = [Message("user", parts, masked=True), Message("assistant", settings.answer)]
            sample = transform({"messages": turns})
            pairs = zip(sample["tokens"], sample["mask"], strict=True)
            labels = [_IGNORED if masked else token for token, masked in pairs]
            samples.append({**sample, "labels": [*labels[1:], _IGNORED]})
        batch: Batch = padded_collate_tiled_images_and_mask(samples)
        batch["encoder_input"]["images"] = batch["encoder_input"]["images"].float()
        return batch

    def loss(wrapped: nn.Module, batch: Batch) -> Any:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        return chunked_loss(wrapped(**inputs), batch["labels"])

    return _contender(
        settings,
        model,
        trained=[encoder, *(m for m in layers if isinstance(m, TransformerCrossAttentionLayer))],
        layers=layers,
        collate=collate,
        loss=loss,
    )


def _contender(
    settings: Settings,
    model: nn.Module,
    *,
    trained: Sequence[nn.Module],
    layers: Sequence[nn.Module],
    collate: Callable[[Sequence[Asked]], Batch],
    loss: Callable[[nn.Module, Batch], Tensor],
) -> Contender:
    """As in tiletune: fp32 masters for what trains, and its 16 bits for all else on a GPU."""
    world, size = settings.world, settings.micro_batch_size
    dtype = PRECISIONS[fastest_precision(world.device)]
    model.requires_grad_(False).train()
    for module in trained:
        module.requires_grad_(True)
    for weight in model.parameters():
        weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype, copy=True)
    wrapped = model
    if settings.fsdp:
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        for module in (*layers, model):
            fully_shard(module, mesh=world.mesh["shard"], mp_policy=policy)
    elif world.size > 1:
        wrapped = DistributedDataParallel(model.to(world.device), broadcast_buffers=False)
    else:
        model.to(world.device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW([{"params": weights, "peak_lr": 0.0}], lr=0.0, fused=True)
    autocast = partial(torch.autocast, world.device.type, dtype, enabled=dtype != torch.float32)

    def steps_on(data: Path) -> Step:
        rows = rows_of(data)[world.rank :: world.size]
        batches = [collate(rows[start : start + size]) for start in range(0, len(rows), size)]
        batches = tree_map_only(Tensor, lambda tensor: tensor.to(world.device), batches)

        def train() -> Tensor:
            total = torch.zeros((), device=world.device)
            for batch in batches:
                defers = wrapped is not model and batch is not batches[-1]
                with wrapped.no_sync() if defers else nullcontext():  # type: ignore[operator]
                    with autocast():
                        mean = loss(wrapped, batch) * len(batch["labels"]) / len(rows)
                    mean.backward()
                total += mean.detach()
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            return world.sum_over_data(total) / world.size

        return train

    return Contender(optimizer, steps_on)
